"""Which rows belong to which sample: the bookkeeping under the `wb` accessor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr


@dataclass(frozen=True)
class Samples:
    """Rows grouped by sample. Samples keep the order in which they first appear, and rows their order in a sample."""

    ids: np.ndarray
    counts: np.ndarray
    starts: np.ndarray  # each sample's place in the grouped rows
    order: np.ndarray | None  # the grouped rows; None when the rows are grouped as they lie

    @classmethod
    def of(cls, sample: np.ndarray) -> Samples:
        starts = np.flatnonzero(np.concatenate([[len(sample) > 0], sample[1:] != sample[:-1]]))
        ids = sample[starts]
        if (ids[1:] > ids[:-1]).all() or len(np.unique(ids)) == len(ids):
            return cls(ids, np.diff(starts, append=len(sample)), starts, None)
        _, first, inverse = np.unique(sample, return_index=True, return_inverse=True)
        order = np.argsort(first[inverse], kind="stable")
        grouped = cls.of(sample[order])
        return cls(grouped.ids, grouped.counts, grouped.starts, order)

    def take(self, groups: np.ndarray) -> Samples:
        counts = self.counts[groups]
        starts = np.cumsum(counts) - counts
        places = np.arange(counts.sum()) + np.repeat(self.starts[groups] - starts, counts)
        return Samples(self.ids[groups], counts, starts, places if self.order is None else self.order[places])

    def rows(self) -> np.ndarray:
        return np.arange(self.counts.sum()) if self.order is None else self.order

    def groups(self) -> np.ndarray:
        """For each of `rows()`, the place of its sample in `ids`."""
        return np.repeat(np.arange(len(self.ids)), self.counts)

    def constant(self, values: np.ndarray) -> np.ndarray | None:
        """Each sample's one value of a coordinate, or None if the value changes inside a sample."""
        values = values if self.order is None else values[self.order]
        first = values[self.starts]
        spread = np.repeat(first, self.counts)
        return first if np.array_equal(values, spread, equal_nan=values.dtype.kind in "fmM") else None


def coordinate(acts: xr.Dataset | xr.DataArray, name: str, dim: str = "token") -> xr.Variable:
    if name not in acts.coords or acts.coords.variables[name].dims != (dim,):
        raise ValueError(
            f"This needs the coordinate {name!r} along {dim!r}, as capture gives it, but these activations have the "
            f"dims {tuple(acts.dims)} and the coordinates {tuple(acts.coords)}."
        )
    return acts.coords.variables[name]


def integers(name: str, wanted: Any) -> np.ndarray:
    array = np.atleast_1d(np.asarray(wanted))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name}= takes an integer, a list of integers or a slice, not {wanted!r}.")
    return array.astype(np.int64)


def find(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place in `held` of each wanted value, or -1."""
    if not held.size:
        return np.full(wanted.shape, -1)
    order = np.argsort(held, kind="stable")
    places = order[np.minimum(np.searchsorted(held, wanted, sorter=order), len(held) - 1)]
    return np.where(held[places] == wanted, places, -1)
