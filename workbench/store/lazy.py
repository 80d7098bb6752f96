"""The one place that uses xarray's lazy indexing, which its guide to backends documents but its API does not list."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ..room import require_memory

_UNCHECKED_BYTES = 16 << 20  # asking what is free would slow small reads down


class OuterArray(BackendArray, ABC):
    """An array that is read only when its values are asked for, and then only the part asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        """The values at `np.ix_(*picks)`. No pick is empty or negative, but they may repeat and come in any order."""

    def lazily(self) -> indexing.LazilyIndexedArray:
        return indexing.LazilyIndexedArray(self)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        if isinstance(key, indexing.VectorizedIndexer):
            return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer)
        # Not through the adapter: it would sort the picks, and copy the whole result to unsort it.
        return self._read_outer(key.tuple)

    def _read_outer(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        parts = list(zip(key, self.shape, strict=True))
        kept = ((part, size) for part, size in parts if isinstance(part, slice) or np.ndim(part))
        shape = [len(range(size)[part]) if isinstance(part, slice) else np.size(part) for part, size in kept]
        if (needed := math.prod(shape) * self.dtype.itemsize) > _UNCHECKED_BYTES:
            remedy = "Select a part first, or work on it in chunks, with .chunk() or wb.shuffled_batches."
            require_memory(needed, f"An array of the shape {tuple(shape)}", remedy)
        picks = [_pick(part, size) for part, size in parts]
        return self.read(picks).reshape(shape) if all(shape) else np.empty(shape, self.dtype)


def is_in_memory(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)


def picks_all(pick: np.ndarray, size: int) -> bool:
    return len(pick) == size and bool((pick == np.arange(size)).all())


def _pick(part: int | slice | np.ndarray, size: int) -> np.ndarray:
    if isinstance(part, slice):
        return np.arange(*part.indices(size))
    pick = np.atleast_1d(part)
    if pick.size and not -size <= pick.min() <= pick.max() < size:
        raise IndexError(f"Index {pick[(pick < -size) | (pick >= size)][0]} is out of bounds for size {size}.")
    return np.where(pick < 0, pick + size, pick)


def outer_index(picks: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """`np.ix_(*picks)`, but with slices for the trailing axes that are runs, which NumPy copies many times faster."""
    fancy, runs = list(picks), list[slice]()
    while fancy and len(fancy[-1]) and (np.diff(fancy[-1]) == 1).all():
        run = fancy.pop()
        runs.insert(0, slice(run[0], run[-1] + 1))
    return (*np.ix_(*fancy), *runs)
