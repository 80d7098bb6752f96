"""The token loop: each step gives every running text one more token, and waiting texts take the rows that are free.

Texts run together on a `SharedCache`. One that cannot, because of the model or of its hooks, runs alone on a cache of
the model's own, in a pass of its own in each step.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from .cache import SharedCache
from .choosing import go_on, scored
from .continuation import Continuation, Piece
from .passes import OwnCache, SharedPasses
from .prefill import Prefill
from .recording import Recording
from .replaying import Replays
from .sharing import Path, paths_of
from .speculation import Speculation
from .suitability import Suitability

_SIMILAR = 128  # prompts whose lengths differ by less may keep their order


class TokenLoop:
    """Runs texts under the hooks of an engine, inside a `with` block, on one thread. `checks.py` finds what `suits`.

    At most `rows` run at once; by default, as many as pay and fit in memory. With a `speculation`, one does.
    """

    def __init__(self, suits: Suitability, rows: int | None = None, speculation: Speculation | None = None) -> None:
        self._engine = engine = suits.engine
        self._suits, self._speculation, self._stack = suits, speculation, ExitStack()
        self._rows = 1 if speculation is not None else rows or self._suits.most_rows
        self._cache = SharedCache(self._suits.earliest, engine.device)
        self._passes = SharedPasses(engine, self._cache)
        self._replays = Replays(suits, self._cache, self._passes)
        self._waiting: deque[Continuation] = deque()
        self._paths: dict[Continuation, Path] = {}  # of the waiting texts that will run on the shared cache
        self._alone: dict[Continuation, OwnCache] = {}

    def __enter__(self) -> Self:
        if self._engine.streamer is not None:
            self._stack.enter_context(self._engine.streamer.running(loops=True))
        self._stack.callback(self._passes.close)
        self._stack.callback(self._replays.close)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its reply may have."""
        return self._suits.longest

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._cache.texts or self._alone)

    def add(self, texts: Sequence[Continuation]) -> None:
        """They start as rows become free. The texts of one call share what they have in common."""
        together = [text for text in texts if self._suits.may_join(text)]
        paths = [Path(kind=id(text.wiring)) for text in together]
        if len(together) > 1 and self._suits.may_share(together):
            paths = paths_of(
                together, self._engine.wiring, len(self._engine.anatomy.blocks), self._rows, self._engine.device
            )
        self._paths.update(zip(together, paths, strict=True))

        def order(text: Continuation) -> Any:
            """Texts with one prefix follow one another, so it is soon let go. So do those of similar length."""
            path = self._paths.get(text, Path())
            size = len(text.ids) // _SIMILAR if self._rows > 1 else 0
            return ([] if path.early_nodes else [prefix.number for prefix in path.prefixes]), -size

        is_cohort = len(texts) > 1 and texts[0].cohort is not None and texts[0].cohort is texts[-1].cohort
        self._waiting += texts if is_cohort else sorted(texts, key=order)

    def stop(self, text: Continuation) -> None:
        """End a text now. If it has a layout, it is finished only after one more step."""
        text.end = "stop"
        if text.is_finished:
            self.cancel(text)

    def cancel(self, text: Continuation) -> None:
        """Forget a text, whether it waits or runs."""
        if text in self._cache.paths:
            self._cache.release(text)
        elif self._alone.pop(text, None) is None and text in self._waiting:
            self._waiting.remove(text)
            self._paths.pop(text, None)

    def step(self) -> list[Continuation]:
        """Gives the texts that got tokens, finished or failed."""
        running = [*self._cache.texts, *self._alone]
        starting = self._admit()
        if self._speculation is not None and running:
            self._check_guesses(running[0], self._speculation)
        elif running or starting:
            self._go_on(running, starting)
        for text in (touched := running + starting):
            if text.is_finished:
                self.cancel(text)
        return touched

    def _admit(self) -> list[Continuation]:
        """A cohort starts all at once, whatever room there is."""
        cache, starting = self._cache, list[Continuation]()
        while self._waiting:
            text, count = self._waiting[0], len(cache.texts) + len(self._alone)
            must_follow = starting and text.cohort is not None and text.cohort is starting[-1].cohort
            if count and not must_follow:
                everyone = cache.paths | dict.fromkeys(self._alone, Path()) | {text: self._paths.get(text, Path())}
                if count >= self._rows or not self._suits.fit_in_memory(everyone):
                    break
            starting.append(self._waiting.popleft())
            if text in self._paths:
                cache.admit(text, self._paths.pop(text))
            else:
                self._alone[text] = OwnCache(self._engine, self._suits.given_cache)
        if starting:
            self._passes.tap(cache.texts)
        return starting

    def _go_on(self, running: list[Continuation], starting: list[Continuation]) -> None:
        texts, parts = [], []
        for pieces, logits in self._read(running, starting):
            rows, top = [], 0
            for piece in pieces:
                text, top = piece.text, top + piece.wanted
                text.read = piece.stop
                if piece.wanted > 1:
                    text.prompt_scores = scored(
                        logits[top - piece.wanted : top - 1], piece.ids[1:], text.alternatives or 0
                    )
                if not text.most:
                    text.end = "length"
                if text.end is None and text.error is None:
                    texts.append(text)
                    rows.append(top - 1)
            if rows:
                parts.append(logits if len(rows) == len(logits) else logits[rows])
        if texts:
            go_on(texts, parts[0] if len(parts) == 1 else torch.cat(parts))

    def _read(
        self, running: list[Continuation], starting: list[Continuation]
    ) -> Iterator[tuple[Sequence[Piece], Tensor]]:
        """Have the model read the tokens that it has not, in as few passes as may be."""
        cache, suits = self._cache, self._suits
        for text in self._alone:
            ids = text.ids[text.read :]
            piece = Piece(text, text.read, ids, len(ids) if text.scores_prompt else 1)
            yield [piece], self._run_one(piece)
        if not cache.texts:
            return
        cache.make_room({text: len(text.ids) for text in cache.texts})
        steps = [Piece(text, text.read, text.ids[-1:]) for text in running if text in cache.paths]
        prompts = deque(text for text in starting if text in cache.paths)
        packs = bool(prompts) and len(cache.texts) > 1 and suits.may_pack(cache.texts)
        if steps and not (packs and suits.may_mix(cache.texts)):
            yield steps, self._run(steps, None, may_replay=not prompts)
            steps = []
        while prompts:
            prefill, room = Prefill(), (self._engine.batch_tokens, suits.longest_packed - len(steps))
            while prompts and (packs or not prefill.pieces):
                if (prefill.pieces or steps) and not prefill.has_room(prompts[0], cache.paths[prompts[0]], *room):
                    break
                prefill.add(prompts[0], cache.paths[prompts.popleft()])
            yield [*steps, *prefill.pieces], self._run(steps, prefill if prefill.pieces else None)
            steps = []

    def _run(
        self, steps: Sequence[Piece], prefill: Prefill | None, records: bool = True, may_replay: bool = False
    ) -> Tensor:
        replayed = self._replays.run(steps) if may_replay else None
        logits, recording = replayed or self._passes.run(steps, prefill, records)
        if recording is not None:
            _note_records(recording, steps, prefill)
        return logits

    def _run_one(self, piece: Piece, records: bool = True) -> Tensor:
        if piece.text not in self._alone:
            self._cache.make_room({piece.text: piece.stop})
            return self._run([piece], None, records)
        logits, recording = self._alone[piece.text].run(piece, records)
        if recording is not None:
            _note_records(recording, [piece], None)
        return logits

    def _check_guesses(self, text: Continuation, speculation: Speculation) -> None:
        """One pass over a text's newest token and the guesses after it. Each guess that is picked saves a pass."""
        own, start = self._alone.get(text), text.read
        guesses = speculation.guesses(text, lambda piece: self._run_one(piece, records=False))
        if own is not None:
            own.cut(start)
        logits = self._run_one(Piece(text, start, [text.ids[-1], *guesses], 1 + len(guesses)))
        text.read += 1
        for row, guess in itertools.zip_longest(logits, guesses):
            if text.end is None:
                go_on([text], row[None])
            if text.is_finished or text.ids[-1] != guess:
                break
            text.read += 1
        speculation.note(len(guesses), text.read - start - 1)
        del text.records[text.read :]
        if own is not None:
            own.cut(text.read)


def _note_records(recording: Recording, steps: Sequence[Piece], prefill: Prefill | None) -> None:
    """Tell each text that captures where the values of its newest tokens lie."""
    recording.to_host()
    top = 0
    for piece in steps:
        if piece.text.layout is not None:
            piece.text.records += [(recording, top + i, piece.stop) for i in range(len(piece.ids))]
        top += len(piece.ids)
    for index, piece in enumerate(prefill.pieces) if prefill else ():
        if piece.text.layout is not None and prefill is not None:
            records = [record for prefix in prefill.held_prefixes(index) for record in prefix.records]
            piece.text.records = records + [(recording, top + place, piece.stop) for place in prefill.places[index]]
            for prefix in prefill.paths[index].prefixes:
                prefix.records = prefix.records or piece.text.records[prefix.start : prefix.stop]
