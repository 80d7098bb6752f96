"""Read variables for many rows of tokens, computing each distinct prefix once.

Rows are sorted like words in a dictionary. Then whatever a row shares with any earlier one, it shares with the one just
before it, so only that row's keys, values and readings are carried from one batch to the next.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..anatomy.sites import Site
from ..hooks.context import HookContext
from ..hooks.passes import differentiable
from ..inputs.rows import NO_SLOTS, Row, common_prefix
from ..variables.names import Point
from .batches import Bank, Batch, plain_batch
from .engine import Engine
from .forward import own_wiring
from .scoring import Scorer, gradients_of
from .token_rows import to_rows


@dataclass(frozen=True)
class Reading:
    """`values[point][slots[i]]` is (position, ...) for `rows[i]`. `gradients` is laid out alike."""

    rows: Sequence[Row]
    slots: list[np.ndarray]
    values: dict[Point, Tensor]
    gradients: dict[Point, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class _Prefix:
    ids: np.ndarray = field(default_factory=lambda: NO_SLOTS)
    bank: Bank = field(default_factory=Bank)
    values: dict[Point, Tensor] = field(default_factory=dict)


class Reader:
    """Reads `sites`, and with an `objective` its gradients there. A shared prefix is remembered between calls."""

    def __init__(self, engine: Engine, sites: dict[Point, Site], objective: Scorer | None = None) -> None:
        self.engine, self.sites, self.objective = engine, sites, objective
        self._prefix = _Prefix()

    def read(self, rows: Sequence[Row]) -> Iterator[Reading]:
        """Every row, in any order. If the shortcuts fail their check, rows come again, with the right values."""
        engine = self.engine
        packs = engine.packs(rows) if self.objective is None else [False] * len(rows)
        if not engine.is_confirmed and sum(packs) < 3:  # with its check, packing would be the slower way
            packs = [False] * len(rows)
        packed = sorted(itertools.compress(rows, packs), key=lambda row: row.ids.tobytes())
        if packed:
            yield from self._read_packed(packed) if engine.is_confirmed else self._read_and_confirm(packed)
        plain = [row for row, is_packed in zip(rows, packs, strict=True) if engine.is_plain or not is_packed]
        yield from engine.in_plain_batches(sorted(plain, key=lambda row: row.form), lambda batch, _: self._read(batch))

    def _read_packed(self, rows: Sequence[Row]) -> Iterator[Reading]:
        return self.engine.in_batches(rows, lambda start: self._next_packed(rows, start))

    def _read_and_confirm(self, rows: Sequence[Row]) -> Iterator[Reading]:
        """The plain pass is one of the batches, so that an offloaded model brings no weight again for it."""
        first = self._rows_of_batch(rows, 0)[0]
        # What goes wrong at either end of a packed batch, or leaks along it, shows in a row between two others, and
        # best in one that shares little with them.
        inside = first[1:-1] or [rows[2 - len(first)]]
        witness = replace(min(inside, key=lambda row: (len(row.known), len(row.ids))), known=NO_SLOTS)

        def step(start: int) -> tuple[int, Callable[[], Reading]]:
            if not start:
                return 1, lambda: self._read(plain_batch([witness], self.engine.device))
            stop, run = self._next_packed(rows, start - 1)
            return stop + 1, run

        readings = self.engine.in_batches([witness, *rows], step)
        expected = next(readings).values
        for reading in readings:
            for row, slots in zip(reading.rows, reading.slots, strict=True):
                if row.sample == witness.sample:
                    results = ((reading.values[point][slots], values) for point, values in expected.items())
                    if not self.engine.confirm(results):
                        return
            yield reading

    def _rows_of_batch(self, rows: Sequence[Row], start: int) -> tuple[list[Row], np.ndarray]:
        """The rows from `start` that fill a batch, each with its known tokens, and the slots of the last."""
        chosen: list[Row] = []
        previous, slots, end = self._prefix.ids, np.arange(self._prefix.bank.size), self._prefix.bank.size
        room = end + self.engine.packed_tokens
        for index in range(start, len(rows)):
            row = rows[index]
            known = slots[: self._shared(previous, row.ids[:-1])]  # a row has at least one token of its own
            own = len(row.ids) - len(known)
            if chosen and end + own > room:
                break
            chosen.append(replace(row, known=known))
            previous, slots, end = row.ids, np.concatenate([known, np.arange(end, end + own)]), end + own
        return chosen, slots

    def _next_packed(self, rows: Sequence[Row], start: int) -> tuple[int, Callable[[], Reading]]:
        chosen, slots = self._rows_of_batch(rows, start)
        stop, last = start + len(chosen), chosen[-1].ids
        # After the last row, keep what all had in common: the next call's rows will likely begin so too.
        # Batches that are under way together cannot hand anything on.
        carried = self._shared(last, rows[stop % len(rows)].ids) if self.engine.streamer is None else 0

        def run() -> Reading:
            batch = self.engine.pack(chosen, self._prefix.bank)
            assert batch.packing is not None
            keep = batch.packing.keep = slots[:carried]
            values = self._read(batch).values
            if self._prefix.bank.size:
                values = {point: torch.cat([self._prefix.values[point], x]) for point, x in values.items()}
            self._prefix = _Prefix(last[:carried], batch.packing.kept, {point: x[keep] for point, x in values.items()})
            return Reading(chosen, batch.slots, values)

        return stop, run

    def _shared(self, first: np.ndarray, second: np.ndarray) -> int:
        return 0 if self.engine.edits_per_sample else common_prefix(first, second)

    def _read(self, batch: Batch) -> Reading:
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

        def by_token(tensors: dict[Point, Tensor]) -> dict[Point, Tensor]:
            return {
                p: to_rows(self.engine.anatomy, p.variable, x.detach(), batch.tokens.shape) for p, x in tensors.items()
            }

        with torch.inference_mode(False), torch.set_grad_enabled(self.objective is not None):
            wiring = own_wiring(self.sites, keep)
            if self.objective is None:
                self.engine.run(batch, last=wiring, stop_early=True)
            else:
                scores = self.objective.of(self.objective.logits(self.engine, batch, last=wiring), batch)
            if missed := self.sites.keys() - seen.keys():
                raise ValueError(f"{missed.pop()} cannot be captured: the model ran without computing it.")
            gradients = {}
            if self.objective is not None:
                gradients = dict(zip(seen, gradients_of(scores, list(seen.values())), strict=True))
        return Reading(batch.rows, batch.slots, by_token(seen), by_token(gradients))
