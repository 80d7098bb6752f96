"""Activations read in blocks of rows, in the order of their text, each with the context that its edges need."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ...store.accessor import WorkbenchAccessor
from ...store.samples import coordinate

_ENTRIES = 1 << 21  # a block holds about so many numbers
_MOST_ROWS = 1 << 16
_ODD = np.uint64(0x9E3779B97F4A7C15)


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each integer. It is the same in every process, and no two integers share one."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * _ODD
    mixed = (mixed ^ (mixed >> np.uint64(29))) * _ODD
    return mixed ^ (mixed >> np.uint64(32))


def in_text_order(array: xr.DataArray) -> xr.DataArray:
    """With its rows sorted by sample and position. Those of a whole capture already are, and then little is held."""
    columns = coordinate(array, "sample"), coordinate(array, "position")
    for start in range(0, array.sizes["token"], _ENTRIES):
        samples, positions = (np.diff(column[start : start + _ENTRIES + 1].values) for column in columns)
        if ((samples < 0) | ((samples == 0) & (positions <= 0))).any():
            break
    else:
        return array
    samples, positions = (column.values for column in columns)
    order = np.lexsort((positions, samples))
    if (twice := order[1:][(np.diff(samples[order]) == 0) & (np.diff(positions[order]) == 0)]).size:
        raise ValueError(
            f"These activations hold position {positions[twice[0]]} of sample {samples[twice[0]]} twice, so its "
            "context is not clear. Select each row once, or give the samples of joined captures numbers of their own."
        )
    return array.isel(token=order)


@dataclass(frozen=True)
class Entries:
    """Some values of a block, sorted by feature and then by row."""

    feature: np.ndarray
    row: np.ndarray
    value: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> Entries:
        return Entries(self.feature[chosen], self.row[chosen], self.value[chosen])


class Block:
    """The rows `own` of a (token, feature) array, with up to `context` rows on either side of them.

    The rows are laid out along a line, on which two tokens of a sample are as far apart as their positions, and two
    samples are farther apart than a context reaches. So the context of any row is one stretch of that line.
    """

    def __init__(self, array: xr.DataArray, own: slice, context: int) -> None:
        start = max(0, own.start - context)
        self.array = array = array.isel(token=slice(start, own.stop + context))
        self.own, self._context = slice(own.start - start, own.stop - start), context
        self.samples, self.positions, self.ids = (array[name].values for name in ("sample", "position", "token_id"))
        steps = np.where(np.diff(self.samples) == 0, np.diff(self.positions).clip(max=context + 1), context + 1)
        self._places = np.cumsum([context, *steps.tolist()])
        self._rows = np.full(self._places[-1] + context + 1, -1, np.int32)  # the row at each place of the line
        self._rows[self._places] = np.arange(len(self.ids))
        self._dense: np.ndarray | None = None
        self.entries = self._read()
        self._keys = self.entries.feature.astype(np.int64) * len(self._rows) + self._places[self.entries.row]

    def _read(self) -> Entries:
        """All that a sparse array holds, and the positive values of a dense one."""
        accessor = WorkbenchAccessor(self.array)  # `array.wb` makes a cycle, which would keep each block in memory
        if accessor.is_sparse and self.array.ndim > 1:
            held = accessor.to_csr().tocsc()
            self.size = held.nnz
            features = np.repeat(np.arange(held.shape[1]), np.diff(held.indptr))
            return Entries(features, held.indices, held.data.astype(np.float32, copy=False))
        self._dense = self.array.values.reshape(len(self.ids), -1).astype(np.float32, copy=False)
        self.size = self._dense.size
        features, rows = np.divmod(np.flatnonzero((self._dense > 0).T), len(self.ids))
        return Entries(features, rows, self._dense[rows, features])

    def active(self) -> np.ndarray:
        """The indices of the entries that are positive, and lie in the block's own rows."""
        rows = self.entries.row
        return np.flatnonzero((self.entries.value > 0) & (rows >= self.own.start) & (rows < self.own.stop))

    def passages(self) -> np.ndarray:
        """For each row, a hash of its token and of those that lead up to it in its context.

        A token that is held without the one before it counts as a passage of its own, since its text is not known.
        """
        line = np.where(self._rows < 0, -1, self.ids[self._rows])
        is_alone = (self.positions > 0) & (self._rows[self._places - 1] < 0)
        found = np.where(is_alone, scrambled(self.samples) + self.positions.astype(np.uint64), np.uint64(0))
        for back in range(self._context + 1):
            found = scrambled(found + line[self._places - back].astype(np.uint64))
        return found

    def peaks(self, chosen: np.ndarray) -> np.ndarray:
        """Those of these entries that are the largest in their context. Among equals, the first one is."""
        values, is_peak = self.entries.value, np.ones(len(chosen), bool)
        for side, beats in ((-1, np.greater_equal), (1, np.greater)):
            left = np.flatnonzero(is_peak)
            for step in range(1, self._context + 1):
                left, other = self._within_reach(chosen, left, side * step)
                entries = chosen[left]
                rivals, own = values[other], values[entries]
                is_beaten = beats(rivals, own)
                is_peak[left[is_beaten]] = False
                left = left[~is_beaten]
        return chosen[is_peak]

    def contexts(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The token ids and the feature's values around these entries, with -1 and NaN where there is no token."""
        entries, context = self.entries[chosen], self._context
        rows = np.lib.stride_tricks.sliding_window_view(self._rows, 2 * context + 1)[
            self._places[entries.row] - context
        ]
        if self._dense is not None:
            values = self._dense[rows, entries.feature[:, None]]
        else:
            values = np.zeros(rows.shape, np.float32)
            values[:, context] = entries.value
            for side in (-1, 1):
                left = np.arange(len(chosen))
                for step in range(1, context + 1):
                    left, other = self._within_reach(chosen, left, side * step)
                    values[left, context + self._keys[other] - self._keys[chosen[left]]] = self.entries.value[other]
        values[rows < 0] = np.nan
        return np.append(self.ids, -1).astype(np.int32)[rows], values

    def _within_reach(self, chosen: np.ndarray, left: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of `left` for which the entry `step` after `chosen[left]` lies in its context, and these entries."""
        other = (own := chosen[left]) + step
        distance = np.abs(self._keys.take(other, mode="clip") - self._keys[own])
        is_near = (distance <= self._context) & (other >= 0) & (other < len(self._keys))
        return left[is_near], other[is_near]


def blocks_of(array: xr.DataArray, context: int) -> Iterator[Block]:
    """Each block has as many rows as the one before shows to fit. The first has as many as would fit if dense."""
    total, start = array.sizes["token"], 0
    per_row = array.size / total
    while start < total:
        stop = min(total, start + int(np.clip(_ENTRIES / max(per_row, 1), context, _MOST_ROWS)))
        yield (block := Block(array, slice(start, stop), context))
        start, per_row = stop, block.size / len(block.ids)
