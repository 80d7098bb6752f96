"""The one place that uses xarray's lazy indexing, which its guide to backends documents but its API does not list."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ..room import require_array
from .sparse import SparseArray
from .sparse.indexing import collapsed, in_bounds


class OuterArray(BackendArray, ABC):
    """An array that is read only when its values are asked for, and then only the part asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_sparse = False  # then `read` may give a `SparseArray`, and checks by itself that there is room
    remedy = "Select a part first, or work on it in chunks, with .chunk() or wb.shuffled_batches."

    @abstractmethod
    def read(self, picks: list[np.ndarray]) -> Any:
        """The values at `np.ix_(*picks)`. No pick is empty or negative, but they may repeat and come in any order."""

    def lazily(self) -> indexing.LazilyIndexedArray:
        return indexing.LazilyIndexedArray(self)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        if isinstance(key, indexing.VectorizedIndexer) and self.is_sparse:
            return self._read_points(key.tuple)
        if isinstance(key, indexing.VectorizedIndexer):
            return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read_outer)
        # Not through the adapter: it would sort the picks, and copy the whole result to unsort it.
        return self._read_outer(key.tuple)

    def _read_outer(self, key: tuple[int | slice | np.ndarray, ...]) -> Any:
        parts = list(zip(key, self.shape, strict=True))
        kept = ((part, size) for part, size in parts if isinstance(part, slice) or np.ndim(part))
        shape = [len(range(size)[part]) if isinstance(part, slice) else np.size(part) for part, size in kept]
        if not self.is_sparse:
            require_array(shape, self.dtype.itemsize, self.remedy)
        if not all(shape):
            return np.empty(shape, self.dtype)
        values = self.read([_pick(part, size) for part, size in parts])
        if isinstance(values, SparseArray):
            return values[tuple(slice(None) if isinstance(part, slice) or np.ndim(part) else 0 for part in key)]
        return values.reshape(shape)

    def _read_points(self, key: tuple[Any, ...]) -> Any:
        """Even a transpose comes as an index for each element, which xarray's adapter would hold in memory."""
        places = [collapsed(np.asarray(part)) for part in key]
        picks, inverses = zip(*(np.unique(part, return_inverse=True) for part in places), strict=True)
        spread = (np.broadcast_to(inverse, np.shape(part)) for inverse, part in zip(inverses, key, strict=True))
        return self._read_outer(picks)[tuple(spread)]


def is_in_memory(variable: xr.Variable) -> bool:
    """Whether its `values` are there already, which those of a sparse variable never are."""
    return bool(variable._in_memory) and not is_sparse(variable)


def is_sparse(variable: xr.Variable) -> bool:
    """In memory or in files. Nothing is read."""
    held = unwrapped(variable)
    return isinstance(held, SparseArray) or (isinstance(held, OuterArray) and held.is_sparse)


def unwrapped(variable: xr.Variable) -> Any:
    """The array under xarray's layers of lazy indexing and caching."""
    held: Any = variable._data
    while isinstance(held, indexing.ExplicitlyIndexed) and hasattr(held, "array"):
        held = held.array
    return held


def picks_all(pick: np.ndarray, size: int) -> bool:
    return len(pick) == size and bool((pick == np.arange(size)).all())


def _pick(part: int | slice | np.ndarray, size: int) -> np.ndarray:
    if isinstance(part, slice):
        return np.arange(*part.indices(size))
    return in_bounds(np.atleast_1d(part), size)


def outer_index(picks: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """`np.ix_(*picks)`, but with slices for the trailing axes that are runs, which NumPy copies many times faster."""
    fancy, runs = list(picks), list[slice]()
    while fancy and len(fancy[-1]) and (np.diff(fancy[-1]) == 1).all():
        run = fancy.pop()
        runs.insert(0, slice(run[0], run[-1] + 1))
    return (*np.ix_(*fancy), *runs)
