"""From any index that NumPy takes to coordinates, and from coordinates to rows and columns of a sparse matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array


def coordinates(key: Any, shape: Sequence[int]) -> list[np.ndarray]:
    """For each axis of an array, where the values of `array[key]` come from.

    Each has the rank of the result, and size 1 along the axes of the result that do not move along its own.
    """
    parts = _one_for_each_axis(key, len(shape))
    advanced = [place for place, part in enumerate(parts) if isinstance(part, np.ndarray)]
    rank = max((parts[place].ndim for place in advanced), default=0)
    # NumPy puts the axes of advanced indices where these stand, or first if they do not stand together.
    start = advanced[0] if advanced and advanced[-1] - advanced[0] == len(advanced) - 1 else 0
    start -= sum(part is ... for part in parts[:start])
    ndim = rank + sum(part is None or isinstance(part, slice) for part in parts)
    free = iter([axis for axis in range(ndim) if not start <= axis < start + rank])
    sizes, found = iter(shape), []
    for part in parts:
        if part is None:
            next(free)
        elif isinstance(part, slice):
            found.append(np.arange(*part.indices(next(sizes))).reshape(-1, *[1] * (ndim - 1 - next(free))))
        elif part is not ...:
            pick = in_bounds(collapsed(part) if len(advanced) > 1 else part, next(sizes))
            found.append(pick.reshape((*pick.shape, *[1] * (ndim - start - rank))))
    found = [np.array(pick, copy=None, ndmin=ndim) for pick in found]
    # An axis along which every index repeats itself is still an axis of the result.
    wanted = np.broadcast_shapes(*(parts[place].shape for place in advanced))
    for axis, size in enumerate(wanted, start):
        if size != 1 and all(pick.shape[axis] == 1 for pick in found):
            found[0] = found[0].repeat(size, axis)
    return found


def _one_for_each_axis(key: Any, ndim: int) -> list[Any]:
    """Slices and arrays of integers, with the None that adds an axis and the Ellipsis, which then stands for none."""
    parts: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if part is None or part is ... or isinstance(part, slice):
            parts.append(part)
        elif (array := np.asarray(part)).dtype == bool and array.ndim:
            parts += array.nonzero()
        elif array.dtype.kind in "iu" or not array.size:
            parts.append(array.astype(np.intp, copy=False))
        else:
            raise IndexError(f"An index holds integers, slices or a mask, not {part!r}.")
    used = sum(part is not None and part is not ... for part in parts)
    if used > ndim:
        raise IndexError(f"The array has {ndim} axes, but {used} were indexed.")
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    return [*parts[:gap], *[slice(None)] * (ndim - used), *parts[gap:]]


def collapsed(pick: np.ndarray) -> np.ndarray:
    """With size 1 along each axis that it does not depend on, as before xarray broadcast it."""
    pick = pick[(*(slice(None) if stride else slice(1) for stride in pick.strides), ...)]
    for axis, size in enumerate(pick.shape):
        if size > 1 and pick.size > size and (pick == (first := pick.take([0], axis))).all():
            pick = first
    return pick


def in_bounds(pick: np.ndarray, size: int) -> np.ndarray:
    """With negative indices counted from the end."""
    if pick.size and not -size <= pick.min() <= pick.max() < size:
        raise IndexError(f"Index {pick[(pick < -size) | (pick >= size)][0]} is out of bounds for size {size}.")
    return np.where(pick < 0, pick + size, pick)


def row_numbers(places: Sequence[np.ndarray], shape: Sequence[int], columns: int) -> np.ndarray:
    """The rows at these coordinates, in the matrix of an array whose axis `columns` is the matrix's columns."""
    rows = np.zeros([1] * places[0].ndim, np.intp)
    for axis, (pick, size) in enumerate(zip(places, shape, strict=True)):
        rows = rows if axis == columns else rows * size + pick
    return rows


def gather(background: np.ndarray, places: Sequence[np.ndarray]) -> np.ndarray:
    """The background at these coordinates, still as small as it can be."""
    key = tuple(pick if size > 1 else 0 for pick, size in zip(places, background.shape, strict=True))
    return np.array(background[key], copy=None, ndmin=places[0].ndim)


def is_run(pick: np.ndarray) -> bool:
    return bool(len(pick)) and pick[-1] - pick[0] == len(pick) - 1 and bool((pick[1:] > pick[:-1]).all())


def take(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> csr_array:
    """These rows and columns, of which there is at least one. Whole rows in a run share the matrix's memory."""
    if not is_run(rows):
        matrix = matrix[rows]
    elif len(rows) < matrix.shape[0]:
        ends = matrix.indptr[rows[0] : rows[-1] + 2]
        held = slice(ends[0], ends[-1])
        matrix = compressed(matrix.data[held], matrix.indices[held], ends - ends[0], matrix.shape[1])
    if not is_run(columns):
        return matrix[:, columns].sorted_indices()
    return matrix if len(columns) == matrix.shape[1] else matrix[:, int(columns[0]) : int(columns[-1]) + 1]


def compressed(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
    """A matrix whose indices take four bytes if they can. `starts` has one more element than it has rows."""
    kind = np.int32 if max(len(values), len(starts), width) < 2**31 else np.int64
    parts = values, columns.astype(kind, copy=False), starts.astype(kind, copy=False)
    return csr_array(parts, (len(starts) - 1, width))


def starts_of(counts: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(counts.ravel(), dtype=np.int64, include_initial=True)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` consecutive numbers from each `starts[i]`, end to end."""
    before = starts_of(counts)
    shifts = starts - before[:-1]
    of_each = np.repeat(shifts, counts)
    return np.arange(len(of_each)) + of_each
