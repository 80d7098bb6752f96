"""The passes over one group of pairs: one run of one side's prompts, and any number of runs of the other side's.

Before a pair's first difference every run has the same values. So in a packed batch the later runs start there, with
the earlier keys and values of the first run, and those tokens have no backward pass either.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...engine.batches import Batch, plain_batch
from ...engine.engine import Engine
from ...engine.packing import Bank
from ...engine.pairs import Pair, first_difference, sharing_repeats
from ...engine.reruns import FirstRuns
from ...engine.scoring import Outcome
from ...inputs.rows import Row, common_prefix
from ...transfers import to_device
from ...variables.names import V
from ...variables.variable import Point
from .building import EMBEDDING
from .graph import Graph
from .tapping import Tapping


@dataclass
class Values:
    """Of one run, by stage: its senders' value, and the stream that its receivers read."""

    sent: dict[int, Tensor] = field(default_factory=dict)
    read: dict[int, Tensor] = field(default_factory=dict)


class Runs:
    """`batch` holds the prompts that are run many times: the corrupt ones, or with `on_clean` the clean ones.

    Values have a row for each of its tokens, and `other` has those of the token's counterpart in the other prompt. With
    `whole_rows` the batch has all tokens, for a job in which even the shared ones change.
    """

    def __init__(
        self, first: FirstRuns, graph: Graph, pairs: Sequence[Pair], packed: bool, whole_rows: bool, on_clean: bool
    ) -> None:
        engines = first.clean_engine.plain() if first.engine.is_plain else first.clean_engine, first.engine
        other_engine, self.engine = engines[::-1] if on_clean else engines
        self.scorer, self.graph, self._confirm = first.scorer, graph, first.engine.confirm
        # In this order, neighbours share most.
        self.pairs = pairs = sorted(pairs, key=lambda pair: (pair.corrupt if on_clean else pair.clean).ids.tolist())
        sides = [pair.clean for pair in pairs], [pair.corrupt for pair in pairs]
        other_rows, self.rows = sides[::-1] if on_clean else sides
        # The last MLP has an edge to nothing but the logits.
        self._trimming = {"last_mlp": packed and not whole_rows, "needs_read_only": True}
        if packed:
            other = self.engine.pack(self._sharing(other_rows, other_engine), Bank())
            counts = [0 if whole_rows else self._shared(pair, *engines) for pair in pairs]
            known = [slots[:count] for slots, count in zip(other.slots, counts, strict=True)]
            assert other.packing is not None
            other.packing.keep = kept = np.unique(np.concatenate(known))
            rows = [replace(row, known=kept.searchsorted(slots)) for row, slots in zip(self.rows, known, strict=True)]
            self.batch = self.engine.pack(rows, other.packing.kept)  # the first run fills that bank
        else:
            other, self.batch = plain_batch(other_rows, self.device), plain_batch(self.rows, self.device)

        self.pair_of, self.places = self.batch.origins
        matches = list(map(Pair, other_rows, self.rows, strict=True))
        donors = [slots[match.donors] for match, slots in zip(matches, other.slots, strict=True)]
        donor_of = self.by_token(donors)
        self._is_matched = self.places + np.array([match.shift for match in matches])[self.pair_of] >= 0
        tapping = self.tapping()
        self.other = self._keeping(tapping, on_clean, lambda value: value[to_device(donor_of, value.device)])
        # A metric may compare a run with the clean one, so the corrupt run is scored after that.
        self._unscored = [(self._run(other_engine, other, tapping), other)]
        self._outcomes = [] if on_clean else [self.scorer.outcome(*self._unscored.pop())]  # clean, and then corrupt
        self._own_side = int(not on_clean)
        self._entering: dict[int, Tensor] = {}  # the unpatched stream at each block, before any hook

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def by_token(self, by_row: Sequence[np.ndarray]) -> np.ndarray:
        """For each token of the batch, its entry in the array of its row."""
        return np.concatenate(by_row)[np.cumsum([0, *map(len, by_row)])[self.pair_of] + self.places]

    def _sharing(self, rows: list[Row], engine: Engine) -> list[Row]:
        """Each row leaves out the beginning that it has in common with the one before it, as a chat's template is."""
        if not engine.demands.allows_shared_tokens:
            return sharing_repeats(rows, engine.wiring, self.scorer.reads)
        shared, slots, size = rows[:1], np.arange(len(rows[0].ids)), len(rows[0].ids)
        for before, row in itertools.pairwise(rows):
            count = min(common_prefix(before.ids[: before.prompt_length], row.ids), self.scorer.reads(row)[0])
            shared.append(replace(row, known=slots[:count]))
            slots = np.concatenate([slots[:count], size + np.arange(len(row.ids) - count)])
            size += len(row.ids) - count
        return shared

    def _shared(self, pair: Pair, clean_engine: Engine, corrupt_engine: Engine) -> int:
        """A token that the metric reads is never left out, since it may be asked for another answer in each run."""
        first_read = self.scorer.reads(pair.corrupt)[0]
        return min(first_difference(pair, clean_engine.wiring, corrupt_engine.wiring), first_read)

    def tapping(self) -> Tapping:
        return Tapping(self.engine.model, self.engine.anatomy)

    def matched(self, others: Tensor, own: Tensor) -> Tensor:
        """Values of the other side, in which a token without a counterpart keeps its `own`."""
        if self._is_matched.all():
            return others
        return others.where(to_device(self._is_matched, own.device).view(-1, *[1] * (own.ndim - 1)), own)

    def counterpart(self, stage: int, own: Tensor) -> Tensor:
        """What a stage's senders give in the other prompt's run."""
        return self.matched(self.other.sent[stage], own)

    def from_embedding(self, fraction: float) -> Tapping:
        """For a pass whose embedding is moved this fraction of the way to the other prompt's."""
        tapping = self.tapping()
        tapping.after(EMBEDDING, lambda x: x.lerp(self.counterpart(0, x), fraction))
        return tapping

    def unpatched(self, tapping: Tapping | None = None, streams: bool = False) -> tuple[Values, Tensor]:
        """Run the batch as it is, for its values and its scores. `streams` are for runs that feed receivers."""
        values = self._keeping(tapping := tapping or self.tapping(), streams, lambda value: value)
        outcome = self._outcome(tapping)
        logits = None if outcome.logits is None else outcome.logits.detach()
        self._outcomes.append(replace(outcome, scores=outcome.scores.detach(), values=[], logits=logits))
        if self._unscored:
            self._outcomes.append(self.scorer.outcome(*self._unscored.pop(), self._outcomes[0]))
        return values, outcome.scores

    def _keeping(self, tapping: Tapping, streams: bool, taken: Callable[[Tensor], Tensor]) -> Values:
        """The pass fills them in."""

        def keep(into: dict[int, Tensor], stage: int, value: Tensor) -> None:
            into[stage] = taken(value)

        values = Values()
        for at, stage in enumerate(self.graph.stages):
            if streams and stage.receivers is not None:
                stage.receivers.read(tapping, partial(keep, values.read, at))
            if stage.senders is not None:
                stage.senders.watch(tapping, partial(keep, values.sent, at))
        return values

    def keeping_entries(self) -> Tapping:
        """For an unpatched run after which others may start late."""
        tapping = self.tapping()
        for layer in self.engine.anatomy.layers(V.PRE_BLOCK) if self.engine.takes("late_start") else ():
            tapping.before(Point(V.PRE_BLOCK, layer), partial(self._keep_entry, layer))
        return tapping

    def _keep_entry(self, layer: int, x: Tensor) -> None:
        self._entering[layer] = x.clone()

    def scores(self, tapping: Tapping, start: int = 0) -> Tensor:
        """The metric of each pair, in a pass that is the unpatched run up to the layer `start`."""
        return self._outcome(tapping, start).scores

    def _outcome(self, tapping: Tapping, start: int = 0) -> Outcome:
        clean = self._outcomes[0] if self.scorer.needs_clean and self._outcomes else None
        return self.scorer.outcome(self._logits(tapping, start), self.batch, clean)

    def _logits(self, tapping: Tapping, start: int) -> Tensor:
        if start := start * (start in self._entering):
            tapping.before(Point(V.PRE_BLOCK, start), lambda _: self._entering[start].clone())
        return self._run(self.engine, self.batch, tapping, start)

    def _run(self, engine: Engine, batch: Batch, tapping: Tapping, start: int = 0) -> Tensor:
        first, last = tapping.wirings()
        return self.scorer.logits(engine, batch, first, last, wrappers=tapping.wrappers, start=start, **self._trimming)

    @property
    def unpatched_scores(self) -> Tensor:
        """(clean and corrupt, pair)."""
        return torch.stack([outcome.scores for outcome in self._outcomes])

    def confirm(self) -> bool:
        """Whether the shortcuts that were taken give what the plain way does, for one of the pairs."""
        engine, row, outcome = self.engine, self.rows[len(self.rows) // 2], self._outcomes[self._own_side]
        results = []
        if self.batch.packing is not None:
            plainly = self.scorer.logits(engine.plain(), plain_batch([row], self.device))
            results.append((outcome.logits_of(row.sample), plainly))
        if self._entering:
            results.append((self._logits(self.tapping(), max(self._entering)), self._logits(self.tapping(), 0)))
        return not results or self._confirm(results)
