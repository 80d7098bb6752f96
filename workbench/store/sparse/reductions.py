"""Reductions of a sparse array, whose results are dense.

Sums, means, variances and extremes take one or two passes over the entries, and count the background's values without
visiting them. Sums are made in float64. Any other reduction gets the array as one dense block after another.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ...room import require_array
from .array import BLOCK, DENSE_REMEDY, SparseArray

_MOST_BACKGROUND_VALUES = 4  # each takes a pass over the entries


class _Groups:
    """The values that each element of a result is made of: entries, and so many times some values of the background."""

    def __init__(self, array: SparseArray, axes: tuple[int, ...]) -> None:
        self.array, self.axes = array, axes
        self.shape = tuple(1 if axis in axes else size for axis, size in enumerate(array.shape))
        self.size, self.members = math.prod(self.shape), math.prod(array.shape[axis] for axis in axes)

    def entries(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In blocks: their values, and the flat index of each in the result."""
        return ((self.array.matrix.data[block], targets) for block, targets in self.array.entries(self.shape))

    def background(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Flat arrays like the result: a value of the background, and how often it counts."""
        array, background = self.array, self.array.background
        is_even = self._has_even_background()
        for value in [background] if is_even else np.unique(background):
            is_value = (background == value) | ((background != background) & (value != value))
            places = is_value.sum(self.axes, keepdims=True)
            counts = self._flat(places * (self.members // (is_value.size // places.size))).copy()
            for _, targets, under in array.entries(self.shape, background.shape):
                np.subtract.at(counts, targets if is_even else targets[is_value.reshape(-1)[under]], 1)
            yield self._flat(value), counts

    @property
    def can_be_counted(self) -> bool:
        return self._has_even_background() or len(np.unique(self.array.background)) <= _MOST_BACKGROUND_VALUES

    def _has_even_background(self) -> bool:
        return all(self.array.background.shape[axis] == 1 for axis in self.axes)

    def _flat(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.shape).reshape(-1)

    def total(self, term: Callable[[np.ndarray, Any], np.ndarray], dtype: Any = np.float64) -> np.ndarray:
        """The sum of `term(values, their indices in the result)`."""
        total = np.zeros(self.size, dtype)
        for values, targets in self.entries():
            np.add.at(total, targets, term(values, targets).astype(dtype))
        for values, counts in self.background():
            total += np.where(counts, term(values, slice(None)), 0).astype(dtype) * counts.astype(dtype)
        return total

    def extreme(self, pick: np.ufunc) -> np.ndarray:
        best = np.empty(self.size, self.array.dtype)
        unseen = [(values, counts > 0) for values, counts in self.background()]
        for values, targets in self.entries():  # each starts as any one of its own values
            best[targets] = values
        for values, is_there in unseen:
            np.copyto(best, values, where=is_there)
        for values, is_there in unseen:
            pick(best, values, out=best, where=is_there)
        for values, targets in self.entries():
            pick.at(best, targets, values)
        return best


def _sum(groups: _Groups, skips: bool) -> np.ndarray:
    kind = groups.array.dtype.kind
    wide = np.float64 if kind == "f" else np.uint64 if kind == "u" else np.int64
    return groups.total(lambda x, _: np.where(x == x, x, 0) if skips else x, wide)


def _count(groups: _Groups, skips: bool) -> Any:
    has_gaps = skips and (np.isnan(groups.array.matrix.data).any() or np.isnan(groups.array.background).any())
    return groups.total(lambda x, _: x == x) if has_gaps else groups.members


def _mean(groups: _Groups, skips: bool) -> np.ndarray:
    return groups.total(lambda x, _: np.where(x == x, x, 0) if skips else x) / _count(groups, skips)


def _var(groups: _Groups, skips: bool, ddof: int = 0) -> np.ndarray:
    mean, free = _mean(groups, skips), _count(groups, skips) - ddof
    squares = groups.total(lambda x, at: np.where(skips and x != x, 0, np.square(x - mean[at])))
    return np.where(skips and free <= 0, np.nan, squares / np.maximum(free, 0))


def _first_extreme(groups: _Groups, pick: np.ufunc) -> np.ndarray:
    """Where the extreme first comes along the one axis that is reduced."""
    array, (axis,) = groups.array, groups.axes
    best = groups.extreme(pick)
    if pick in (np.fmax, np.fmin) and np.isnan(best).any():
        raise ValueError("All-NaN slice encountered")

    def is_best(values: np.ndarray, best: np.ndarray) -> np.ndarray:
        return (values == best) | ((values != values) & (best != best))

    first, line = np.full(groups.size, groups.members), [1] * array.ndim
    line[axis] = groups.members
    for block, targets, places in array.entries(groups.shape, line):
        hits = is_best(array.matrix.data[block], best[targets])
        np.minimum.at(first, targets[hits], places[hits])
    # Where the background may come sooner, its first places are read. Most often a few of them are enough.
    is_open = np.any([is_best(values, best) & (counts > 0) for values, counts in groups.background()], 0)
    step, start = max(1, BLOCK // groups.size), 0
    while (is_open & (first > start)).any():
        hits = is_best(
            np.asarray(array[(*[slice(None)] * axis, slice(start, start + step))]), best.reshape(groups.shape)
        )
        np.minimum(first, np.where(hits.any(axis), start + hits.argmax(axis), groups.members).ravel(), out=first)
        start += step
    return first


_BY_ENTRIES: dict[Any, Callable[..., np.ndarray]] = {
    np.sum: lambda groups: _sum(groups, False),
    np.nansum: lambda groups: _sum(groups, True),
    np.mean: lambda groups: _mean(groups, False),
    np.nanmean: lambda groups: _mean(groups, True),
    np.var: lambda groups, **ddof: _var(groups, False, **ddof),
    np.nanvar: lambda groups, **ddof: _var(groups, True, **ddof),
    np.std: lambda groups, **ddof: np.sqrt(_var(groups, False, **ddof)),
    np.nanstd: lambda groups, **ddof: np.sqrt(_var(groups, True, **ddof)),
    np.max: lambda groups: groups.extreme(np.maximum),
    np.nanmax: lambda groups: groups.extreme(np.fmax),
    np.min: lambda groups: groups.extreme(np.minimum),
    np.nanmin: lambda groups: groups.extreme(np.fmin),
    np.any: lambda groups: groups.total(lambda x, _: x != 0) > 0,
    np.all: lambda groups: groups.total(lambda x, _: x == 0) == 0,
    np.count_nonzero: lambda groups: groups.total(lambda x, _: x != 0),
}
_PLACES: dict[Any, Any] = {np.argmax: np.maximum, np.nanargmax: np.fmax, np.argmin: np.minimum, np.nanargmin: np.fmin}
_QUANTILES = (np.quantile, np.nanquantile)
REDUCTIONS = (*_BY_ENTRIES, *_PLACES, *_QUANTILES, np.median, np.nanmedian, np.prod, np.nanprod)


def reduce(function: Any, array: Any, *args: Any, keepdims: bool = False, **options: Any) -> Any:
    """One of `REDUCTIONS`, with NumPy's arguments. It gives NotImplemented for those that need the array dense."""
    names = ("q", "axis") if function in _QUANTILES else ("axis",)
    options = {name: x for name, x in (options | dict(zip(names, args, strict=False))).items() if x is not None}
    is_plain = options.keys() <= {"q", "axis", "dtype", "ddof", "method"} and len(args) <= len(names)
    if not (is_plain and isinstance(array, SparseArray) and array.size and array.dtype.kind in "biuf"):
        return NotImplemented
    axes = normalize_axis_tuple(options.pop("axis", range(array.ndim)), array.ndim)
    groups = _Groups(array, axes)
    require_array(groups.shape, 24, DENSE_REMEDY)
    is_cast_safe = np.can_cast(array.dtype, options.get("dtype", array.dtype), "same_kind")
    if groups.can_be_counted and function in _BY_ENTRIES and is_cast_safe:
        own_dtype = {"dtype": options.pop("dtype")} if "dtype" in options else {}
        dtype = np.asarray(function(np.zeros(1, array.dtype), **own_dtype)).dtype
        with np.errstate(invalid="ignore", divide="ignore"):
            result = _BY_ENTRIES[function](groups, **options).astype(dtype).reshape(groups.shape)
    elif groups.can_be_counted and function in _PLACES and len(axes) == 1:
        with np.errstate(invalid="ignore"):
            result = _first_extreme(groups, _PLACES[function]).reshape(groups.shape)
    elif groups.size > 1:
        result = _in_blocks(function, groups, options)
    else:
        return NotImplemented
    return result if keepdims else result.squeeze(tuple(axis - array.ndim for axis in axes))[()]


def _in_blocks(function: Any, groups: _Groups, options: dict[str, Any]) -> np.ndarray:
    array, axis = groups.array, int(np.argmax(groups.shape))
    step = max(1, 4 * BLOCK * array.shape[axis] // array.size)
    over = groups.axes[0] if len(groups.axes) == 1 else groups.axes
    blocks = (array[(*[slice(None)] * axis, slice(at, at + step))] for at in range(0, array.shape[axis], step))
    results = [function(np.asarray(block), axis=over, keepdims=True, **options) for block in blocks]
    return np.concatenate(results, axis - array.ndim)
