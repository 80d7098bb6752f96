"""A sparse array as a capture makes it and a file keeps it.

Its columns are the last axis, and its rows the one before. Each slab of rows, such as a layer, has a *width*: the
background is zero in so many columns, and NaN in the others.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from .array import BLOCK, SparseArray, elementwise
from .indexing import compressed, is_run, ranges, starts_of

PARTS = ("indptr", "indices", "data")  # SciPy's names for the three arrays of compressed rows

type ReadPart = Callable[[str, slice | np.ndarray], np.ndarray]  # some elements of one of `PARTS`, in ascending order


def background_of(widths: Any, columns: int) -> np.ndarray:
    is_held = np.arange(columns) < np.asarray(widths)[..., None, None]
    return np.zeros([1] * is_held.ndim, np.float32) if is_held.all() else np.where(is_held, 0, np.float32("nan"))


def widths_of(array: Any) -> Any:
    """As nested lists, with the shape of the slabs. It is None for any other kind of array."""
    if not isinstance(array, SparseArray) or not 0 < array.axis == array.ndim - 1 or array.background.shape[-2] > 1:
        return None
    background = np.broadcast_to(array.background, (*array.shape[:-2], 1, array.shape[-1]))
    widths = (background == 0).sum((-2, -1))
    expected = np.broadcast_to(background_of(widths, array.shape[-1]), background.shape)
    if not np.array_equal(background, expected, equal_nan=True):
        return None
    return None if background.any() and array.at_entries(array.background != 0).any() else widths.tolist()


def narrow_indices(matrix: csr_array) -> np.ndarray:
    return matrix.indices.astype(np.uint16) if matrix.shape[1] <= 1 << 16 else matrix.indices


def part_name(name: str, part: str) -> str:
    return f"{name}.{part}"


def parts_of(name: str, array: SparseArray, taken: Any) -> dict[str, tuple[str, np.ndarray]]:
    """The dim and the elements of each array that a file holds for this variable, beside the names `taken`."""
    matrix, entry = array.matrix, part_name(name, "entry")
    parts = (part_name(name, "row"), matrix.indptr), (entry, narrow_indices(matrix)), (entry, matrix.data)
    found = {part_name(name, part): stored for part, stored in zip(PARTS, parts, strict=True)}
    if clash := next((each for each in (*found, parts[0][0], entry) if each in taken), None):
        raise ValueError(f"The name {clash!r} is needed to store the sparse variable {name!r}. Rename one of them.")
    return found


def read_rows(read: ReadPart, rows: np.ndarray, columns: int) -> csr_array:
    """Some rows of a matrix in a file. They ascend, and may repeat."""
    if is_run(rows):
        starts = read("indptr", slice(int(rows[0]), int(rows[-1]) + 2))
        held: slice | np.ndarray = slice(int(starts[0]), int(starts[-1]))
        return compressed(read("data", held), read("indices", held), starts - starts[0], columns)
    distinct, repeats = np.unique(rows, return_inverse=True)
    starts, ends = read("indptr", (distinct[:, None] + [0, 1]).ravel()).reshape(-1, 2).T
    held = ranges(starts, ends - starts)
    matrix = compressed(read("data", held), read("indices", held), starts_of(ends - starts), columns)
    return matrix if len(distinct) == len(rows) else matrix[repeats]


def sums(matrix: csr_array, counts: np.ndarray) -> csr_array:
    """The sum of each run of so many rows, in float64."""
    rows = matrix.shape[0]
    return (compressed(np.ones(rows), np.arange(rows), starts_of(counts), rows) @ matrix).sorted_indices()


def means(array: SparseArray, counts: np.ndarray, dtype: np.dtype) -> SparseArray:
    """The mean of each run of so many rows in each slab, skipping NaN."""
    shape, values = (*array.shape[:-2], len(counts), array.shape[-1]), array.matrix.data
    runs = np.broadcast_to(counts, shape[:-1])
    terms = np.where(values == values, values, 0), values != values
    total, gaps = (SparseArray(sums(array.with_values(x, 0).matrix, runs), shape) for x in terms)
    with np.errstate(invalid="ignore"):
        mean = elementwise(lambda total, gaps, n: (total / (n - gaps)).astype(dtype), total, gaps, counts[:, None])
    return SparseArray(as_matrix(mean), shape, array.background)


def as_matrix(array: Any) -> csr_array:
    """The values that are not zero, with the last axis as the columns and all others as the rows."""
    count, width = math.prod(array.shape[:-1]), array.shape[-1]
    if not isinstance(array, SparseArray) or array.axis != array.ndim - 1:
        return csr_array(np.asarray(array).reshape(count, width))
    if not array.background.any():
        return array.matrix
    # Only the rows that lie on something else than zeros are made dense, a few at a time.
    filled = np.flatnonzero(np.broadcast_to(array.background.any(-1), array.shape[:-1]))
    flat, step = array.reshape(count, width), max(1, BLOCK // width)
    blocks = [csr_array(np.asarray(flat[filled[at : at + step]])) for at in range(0, len(filled), step)]
    rows = np.arange(count)
    rows[filled] = count + np.arange(len(filled))
    return vstack([array.matrix, *blocks], "csr")[rows]
