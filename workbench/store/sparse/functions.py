"""The functions of NumPy that xarray and Dask call, in versions that keep an array sparse.

A version gives NotImplemented where it cannot, and NumPy's own then gets dense arrays.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy.sparse import csr_array, hstack, vstack

from .array import SCIPYS_TYPES, SparseArray, broadcast_to, elementwise
from .indexing import starts_of, take
from .products import einsum
from .reductions import REDUCTIONS, reduce


def _concatenate(arrays: Sequence[Any], axis: int | None = 0, **options: Any) -> Any:
    arrays = [x if isinstance(x, SparseArray) else np.asarray(x) for x in arrays]
    along = {x.axis for x in arrays if isinstance(x, SparseArray)}
    if options or axis is None or len(along) != 1 or any(x.dtype.char not in SCIPYS_TYPES for x in arrays):
        return NotImplemented
    axis = normalize_axis_index(axis, arrays[0].ndim)
    if len({(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays}) > 1:
        return NotImplemented
    arrays = [x if isinstance(x, SparseArray) else _from_dense(x, *along) for x in arrays]
    first = arrays[0]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :])
    backgrounds = [x.background for x in arrays]
    background = first.background
    if background.shape[axis] > 1 or not all(np.array_equal(background, x, equal_nan=True) for x in backgrounds):
        common = np.broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in backgrounds))
        if math.prod(common) * shape[axis] >= math.prod(shape):
            return NotImplemented
        own_shapes = [(*common[:axis], x.shape[axis], *common[axis + 1 :]) for x in arrays]
        background = np.concatenate(list(map(np.broadcast_to, backgrounds, own_shapes, strict=True)), axis)
    if axis == first.axis:
        return SparseArray(hstack([x.matrix for x in arrays], "csr"), shape, background, axis)
    matrix = vstack([x.matrix for x in arrays], "csr")
    starts = starts_of(np.array([x.matrix.shape[0] for x in arrays]))
    rows = np.concatenate([np.arange(*starts[i : i + 2]).reshape(x.row_shape) for i, x in enumerate(arrays)], axis)
    return SparseArray(take(matrix, rows.ravel(), np.arange(matrix.shape[1])), shape, background, first.axis)


def _from_dense(values: np.ndarray, axis: int) -> SparseArray:
    rows = math.prod(values.shape[:axis]) * math.prod(values.shape[axis + 1 :])
    return SparseArray(
        csr_array(np.moveaxis(values, axis, -1).reshape(rows, values.shape[axis])), values.shape, 0, axis
    )


def _filled(like: SparseArray, shape: Sequence[int], value: Any) -> SparseArray:
    """An array of one value, with the dtype of `like` and its columns along the same axis."""
    rows = math.prod(size for axis, size in enumerate(shape) if axis != like.axis)
    return SparseArray(csr_array((rows, shape[like.axis]), dtype=like.dtype), shape, value, like.axis)


def _pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0, **options: Any) -> Any:
    """xarray shifts an array by padding it."""
    if options or mode != "constant" or np.ndim(constant_values) or np.shape(pad_width) != (array.ndim, 2):
        return NotImplemented
    padded = array
    for axis, widths in enumerate(pad_width):
        if any(widths):
            shapes = ((*padded.shape[:axis], width, *padded.shape[axis + 1 :]) for width in widths)
            before, after = ([_filled(array, shape, constant_values)] if shape[axis] else [] for shape in shapes)
            padded = np.concatenate([*before, padded, *after], axis)
    return padded


def _stack(arrays: Sequence[Any], axis: int = 0, **options: Any) -> Any:
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis, **options)


def _expand_dims(array: SparseArray, axis: Any) -> Any:
    added = normalize_axis_tuple(axis, ndim := array.ndim + np.size(axis))
    return array[tuple(None if each in added else slice(None) for each in range(ndim))]


def _moveaxis(array: SparseArray, source: Any, destination: Any) -> Any:
    return array.transpose(np.moveaxis(np.empty(range(array.ndim)), source, destination).shape)


def _take(array: Any, indices: Any, axis: int | None = None, **options: Any) -> Any:
    if options or axis is None or not isinstance(array, SparseArray):
        return NotImplemented
    return array[(*[slice(None)] * normalize_axis_index(axis, array.ndim), indices)]


def _full_like(array: SparseArray, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    if any(x is not None for x in options.values()) or np.ndim(fill_value):
        return NotImplemented
    return elementwise(lambda x: np.full_like(x, fill_value, dtype), _filled(array, array.shape, 0))


def _on_elements(function: Callable[..., Any], operands: int) -> Callable[..., Any]:
    """The function's first arguments broadcast together, and the others are settings."""

    def own(*args: Any, **options: Any) -> Any:
        if len(args) < operands or options.get("out") is not None or any(map(np.ndim, options.values())):
            return NotImplemented
        given = [place for place, x in enumerate(args[:operands]) if x is not None]

        def apply(*values: Any) -> Any:
            replaced = dict(zip(given, values, strict=True))
            return function(*(replaced.get(place, x) for place, x in enumerate(args)), **options)

        return elementwise(apply, *(args[place] for place in given))

    return own


def _of_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function looks only at shapes and dtypes."""

    def stand_in(x: Any) -> Any:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, SparseArray) else x

    return lambda *args, **options: function(*map(stand_in, args), **options)


_OPERANDS: dict[Any, int] = {
    np.where: 3,
    np.clip: 3,
    np.isclose: 2,
    np.round: 1,
    np.around: 1,
    np.nan_to_num: 1,
    np.real: 1,
}

SparseArray.functions |= {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.pad: _pad,
    np.einsum: einsum,
    np.expand_dims: _expand_dims,
    np.broadcast_to: broadcast_to,
    np.moveaxis: _moveaxis,
    np.transpose: lambda array, axes=None: array.transpose(axes),
    np.reshape: SparseArray.reshape,
    np.take: _take,
    np.full_like: _full_like,
    np.zeros_like: lambda array, dtype=None, **options: _full_like(array, 0, dtype, **options),
    np.ones_like: lambda array, dtype=None, **options: _full_like(array, 1, dtype, **options),
    **{function: _on_elements(function, operands) for function, operands in _OPERANDS.items()},
    **{function: _of_layout(function) for function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj)},
    **{function: partial(reduce, function) for function in REDUCTIONS},
}
