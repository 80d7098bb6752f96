"""Compute something for many rows of tokens, with no padding, and each distinct prefix once.

Rows are sorted like words in a dictionary. Then whatever a row shares with any earlier one, it shares with the one just
before it, so only that row's keys, values and readings are carried from one batch to the next.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.context import HookContext
from ..hooks.passes import differentiable
from ..hooks.wiring import internal_wiring
from ..inputs.rows import NO_SLOTS, Row, common_prefix
from ..transfers import to_device
from ..variables.variable import Point
from .batches import Batch, plain_batch
from .engine import Engine
from .packing import Bank, Keeping
from .scoring import Scorer, gradients_of


@dataclass(frozen=True)
class Reading:
    """What was read from one batch.

    `values[point][slots[i]]` is (position, ...) for `rows[i]`, and `gradients` is laid out alike. `logits`, if they
    were kept, and each of `results` have an entry for each row.
    """

    rows: Sequence[Row]
    slots: list[np.ndarray]
    values: dict[Point, Tensor] = field(default_factory=dict)
    gradients: dict[Point, Tensor] = field(default_factory=dict)
    logits: Sequence[Tensor] = ()
    results: dict[Any, Tensor] = field(default_factory=dict)

    def without(self, index: int) -> Reading:
        kept = [other for other in range(len(self.rows)) if other != index]
        results = {key: values[kept] for key, values in self.results.items()}
        rows, slots = [self.rows[i] for i in kept], [self.slots[i] for i in kept]
        return replace(self, rows=rows, slots=slots, logits=(), results=results)


@dataclass(frozen=True)
class _Prefix:
    ids: np.ndarray = field(default_factory=lambda: NO_SLOTS)
    bank: Bank = field(default_factory=Bank)
    values: dict[Point, Tensor] = field(default_factory=dict)


class Reader:
    """A job says in `measure` what it wants of one batch. A shared prefix is remembered from one `read` to the next."""

    points: Collection[Point] = ()  # that it reads
    may_pack = True
    may_share = True  # whether one pass over a token serves every row that has it
    may_carry = True  # whether that holds from one batch to the next

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._prefix, self._rows_met = _Prefix(), 0

    def measure(self, engine: Engine, batch: Batch) -> Reading:
        raise NotImplementedError

    def first_own(self, row: Row, shared: int) -> int:
        """The first token that a row must compute itself, if it has so many in common with another."""
        return min(shared, len(row.ids) - 1)

    def read(self, rows: Sequence[Row]) -> Iterator[Reading]:
        """Every row once, in any order."""
        engine = self.engine
        packs = engine.packs(rows, self.points) if self.may_pack else [False] * len(rows)
        self._rows_met += sum(packs)
        if not engine.is_confirmed and self._rows_met < 3:  # with its check, packing would be the slower way
            packs = [False] * len(rows)
        packed = sorted(
            itertools.compress(rows, packs), key=lambda row: row.ids.tobytes() if self._shares else row.form
        )
        if engine.is_confirmed:
            yield from engine.in_batches(packed, partial(self._next_packed, packed))
        elif packed:
            yield from self._read_and_confirm(packed)
        plain = [row for row, is_packed in zip(rows, packs, strict=True) if engine.is_plain or not is_packed]
        plain.sort(key=lambda row: row.form)
        yield from engine.in_plain_batches(plain, lambda batch, _: self.measure(engine, batch))

    @cached_property
    def _shares(self) -> bool:
        return self.may_share and self.engine.demands.allows_shared_tokens

    def _shared(self, ids: np.ndarray, row: Row) -> int:
        return self.first_own(row, common_prefix(ids, row.ids)) if self._shares else 0

    def _carried(self, ids: np.ndarray, row: Row) -> int:
        """Batches that are under way together cannot hand anything on."""
        return self._shared(ids, row) if self.may_carry and self.engine.streamer is None else 0

    def _read_and_confirm(self, rows: list[Row]) -> Iterator[Reading]:
        """Run the shortest row plainly, and again in the first packed batch. If the two differ, nothing is given.

        The plain pass gives the prefix that all rows share, so only the rest of that row costs time. It is one of the
        batches, so an offloaded model brings no weight again for it.
        """
        engine, shortest = self.engine, min(rows, key=lambda row: len(row.ids))
        # Without the user's functions, the check cannot stand in for the row itself.
        check, is_extra = replace(shortest, is_check=True), bool(engine.demands.function_points) or len(rows) == 1
        others = rows if is_extra else [row for row in rows if row is not shortest]
        carried = min(self._carried(check.ids, others[0]), self._carried(others[0].ids, check))
        # What goes wrong at either end of a packed batch, or leaks along it, shows in a row that starts elsewhere
        # than it would alone, and is not the last.
        has_room = sum(len(row.ids) for row in (check, *others[:2])) <= engine.packed_tokens
        place = int(has_room and not carried)
        packed = [*others[:place], check, *others[place:]]

        def plainly() -> Reading:
            batch, keeping = plain_batch([check], engine.device), Keeping(carried)
            reading = self.measure(engine.plain(False), replace(batch, attention=keeping if carried else None))
            self._keep_prefix(check.ids, keeping.kept, np.arange(carried), reading)
            return reading

        def step(start: int) -> tuple[int, Callable[[], Reading]]:
            stop, run = self._next_packed(packed, start - 1) if start else (0, plainly)
            return stop + 1, run

        readings, held = engine.in_batches([check, *packed], step), []
        plain = next(readings)
        for reading in readings:
            if (index := next((i for i, row in enumerate(reading.rows) if row.is_check), None)) is not None:
                if not engine.confirm(_side_by_side(reading, index, plain)):
                    return
                reading = reading.without(index)
                held += [] if is_extra else [plain]
            held += [reading] * bool(reading.rows)
            while engine.is_confirmed and held:
                yield held.pop(0)

    def _next_packed(self, rows: Sequence[Row], start: int) -> tuple[int, Callable[[], Reading]]:
        chosen: list[Row] = []
        previous, slots, end = self._prefix.ids, np.arange(self._prefix.bank.size), self._prefix.bank.size
        room = end + self.engine.packed_tokens
        for index in range(start, len(rows)):
            row = rows[index]
            known = slots[: self._shared(previous, row) if not (row.is_check and chosen) else 0]
            own = len(row.ids) - len(known)
            if chosen and end + own > room:
                break
            chosen.append(replace(row, known=known))
            if not row.is_check:
                previous, slots = row.ids[: row.prompt_length], np.concatenate([known, np.arange(end, end + own)])
            end += own
        stop = start + len(chosen)
        # After the last row, keep what all had in common: the next call's rows will likely begin so too.
        keep = slots[: self._carried(previous, rows[stop % len(rows)])]

        def run() -> Reading:
            batch = self.engine.pack(chosen, self._prefix.bank)
            assert batch.packing is not None
            batch.packing.keep = keep
            reading = self.measure(self.engine, batch)
            if self._prefix.bank.size:
                values = {point: torch.cat([self._prefix.values[point], x]) for point, x in reading.values.items()}
                reading = replace(reading, values=values)
            self._keep_prefix(previous, batch.packing.kept, keep, reading)
            return reading

        return stop, run

    def _keep_prefix(self, ids: np.ndarray, bank: Bank, slots: np.ndarray, reading: Reading) -> None:
        values = {point: x[to_device(slots, x.device)] for point, x in reading.values.items()}
        self._prefix = _Prefix(ids[: len(slots)], bank, values)


def _side_by_side(packed: Reading, index: int, plain: Reading) -> Iterator[tuple[Tensor, Tensor]]:
    for point, values in plain.values.items():
        own = packed.values[point][packed.slots[index]]
        yield (own[..., : len(values)] if point.variable.has_keys else own), values
    if packed.logits and plain.logits:
        yield packed.logits[index], plain.logits[0]


class VariableReader(Reader):
    """Reads `sites`, and with an `objective` its gradients there."""

    def __init__(self, engine: Engine, sites: Sites, objective: Scorer | None = None) -> None:
        super().__init__(engine)
        self.points = self.sites = sites
        self.objective = objective
        self.may_pack = objective is None or not objective.reads_all_positions
        # A token's gradient is that of one sample's metric, and its scores cover one sample's keys.
        self.may_share = objective is None and not any(point.variable.has_keys for point in sites)
        self._looks_ahead = max(point.variable.looks_ahead for point in sites)

    def read(self, rows: Sequence[Row]) -> Iterator[Reading]:
        """The tokens of a long answer are run too, and are no part of what is given."""
        if self.objective is None:
            yield from super().read(rows)
            return
        prompts = {row.sample: row for row in rows}
        for reading in super().read(list(map(self.objective.prepared, rows))):
            slots = [own[: row.prompt_length] for row, own in zip(reading.rows, reading.slots, strict=True)]
            yield replace(reading, rows=[prompts[row.sample] for row in reading.rows], slots=slots)

    def first_own(self, row: Row, shared: int) -> int:
        return super().first_own(row, max(0, shared - self._looks_ahead))

    def measure(self, engine: Engine, batch: Batch) -> Reading:
        seen: dict[Point, Tensor] = {}

        def keep(x: Tensor, ctx: HookContext) -> Tensor | None:
            point = Point(ctx.variable, ctx.layer)
            if point in seen:
                raise ValueError(
                    f"{point} runs more than once in a pass, so a token has no one value there. Use a Hook."
                )
            if self.objective is None:
                seen[point] = x.clone()  # the model may go on to write over it
                return None
            seen[point] = differentiable(x)
            return seen[point].clone()

        def by_token(tensors: Iterable[Tensor], merged: Callable[[Tensor], Tensor]) -> dict[Point, Tensor]:
            layout, found = (batch.tokens.shape, engine.anatomy.token_axes), zip(seen, tensors, strict=False)
            return {point: merged(point.variable.to_rows(x.detach(), *layout)) for point, x in found}

        wiring, gradients = internal_wiring(self.sites, keep), tuple[Tensor, ...]()
        with torch.set_grad_enabled(self.objective is not None):
            if self.objective is None:
                engine.run(batch, last=wiring, stop_early=True)
            else:
                scores = self.objective.outcome(self.objective.logits(engine, batch, last=wiring), batch).scores
            if missed := self.sites.keys() - seen.keys():
                raise ValueError(f"{missed.pop()} cannot be captured: the model ran without computing it.")
            if self.objective is not None:
                gradients = gradients_of(scores, list(seen.values()))
        values = by_token(seen.values(), batch.once_each)
        return Reading(batch.rows, batch.merged_slots, values, by_token(gradients, batch.summed))


class ScoreReader(Reader):
    """Gives the "score" of rows that the scorer has prepared. A metric that compares runs also runs `unhooked`."""

    def __init__(self, engine: Engine, scorer: Scorer, unhooked: Engine | None = None) -> None:
        super().__init__(engine)
        self.scorer, self._unhooked = scorer, unhooked
        self.may_pack, self.may_carry = not scorer.reads_all_positions, unhooked is None

    def first_own(self, row: Row, shared: int) -> int:
        return min(shared, int(self.scorer.reads(row)[0]))

    def measure(self, engine: Engine, batch: Batch) -> Reading:
        scorer, unhooked = self.scorer, self._unhooked
        clean = None if unhooked is None else scorer.outcome(scorer.logits(unhooked, batch), batch)
        outcome = scorer.outcome(scorer.logits(engine, batch, last_mlp=batch.packing is not None), batch, clean)
        # Those of all tokens are large, so they are kept only while the shortcuts wait to be confirmed.
        logits = outcome.logits_by_row if any(row.is_check for row in batch.rows) else ()
        return Reading(batch.rows, batch.slots, logits=logits, results={"score": outcome.scores})
