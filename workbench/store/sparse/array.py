"""The sparse array: a matrix of compressed rows, laid over a background that is small enough to be dense.

The background of a capture is zero, and NaN where a layer lacks a feature. Since any background will do, `x > 0`,
`x - x.mean("token")` and `x.where(x.position > 0)` are as small as `x`. An operation whose result cannot be sparse
gives a NumPy array, and is refused if that would not fit in memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.sparse import csr_array

from ...room import require_array
from .indexing import collapsed, coordinates, gather, row_numbers, take

type Array = SparseArray | np.ndarray

BLOCK = 1 << 21  # values or entries that are worked on at a time
SCIPYS_TYPES = "?bBhHiIlLqQfdFD"
DENSE_REMEDY = (
    "Select a part of the features or tokens first, reduce over one of them, or use .wb.to_csr(). "
    "An array of a store stays sparse in xr.concat, expand_dims and broadcast only after .load()."
)


class SparseArray(NDArrayOperatorsMixin):
    """An array that cannot be changed.

    The columns of `matrix` lie along `axis`, and its rows are all other axes in C order. Each row's columns ascend.
    Where `matrix` has no entry, the value is that of `background`, which broadcasts to `shape`.
    """

    functions: ClassVar[dict[Any, Callable[..., Any]]] = {}  # our versions of NumPy's, which `functions.py` adds

    def __init__(self, matrix: csr_array, shape: Sequence[int], background: Any = 0, axis: int = -1) -> None:
        self.matrix, self.shape, self.axis = matrix, tuple(map(int, shape)), axis % len(shape)
        self.background = _smallest(np.array(background, matrix.dtype, copy=None, ndmin=len(shape)))

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return self.matrix.indptr, self.matrix.indices, self.matrix.data, self.background

    @property
    def nbytes(self) -> int:
        """What it holds, and not what it would take if it were dense."""
        return sum(x.nbytes for x in self.parts)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape, with 1 along `axis`."""
        return (*self.shape[: self.axis], 1, *self.shape[self.axis + 1 :])

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        title = f"<sparse {self.dtype} array of the shape {self.shape}, holding {self.matrix.nnz:,} values>"
        return f"{title}\n{np.asarray(self)}" if self.size <= np.get_printoptions()["threshold"] else title

    def _repr_inline_(self, max_width: int) -> str:
        return f"sparse, {self.matrix.nnz:,} values"[:max_width]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A sparse array cannot be seen as a dense one without a copy.")
        require_array(self.shape, self.dtype.itemsize, DENSE_REMEDY)
        dense = np.empty(self.shape, self.dtype)
        dense[...] = self.background
        for block, offsets in self.entries(dense.shape):
            dense.reshape(-1)[offsets] = self.matrix.data[block]
        return dense if dtype is None else dense.astype(dtype, copy=False)

    def entries(self, *shapes: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """For each block of entries: its slice of `matrix.data`, and its flat indices in arrays of these shapes.

        Each shape broadcasts to this array's.
        """
        indptr, indices = self.matrix.indptr, self.matrix.indices
        cuts = np.searchsorted(indptr, np.arange(0, self.matrix.nnz, BLOCK), "right") - 1
        for first, last in itertools.pairwise(np.union1d(cuts, [len(indptr) - 1]).tolist()):
            block, counts = slice(indptr[first], indptr[last]), np.diff(indptr[first : last + 1])
            rows, found = np.unravel_index(np.arange(first, last), self.row_shape), []
            for shape in shapes:
                offsets = np.repeat(np.ravel_multi_index(rows, tuple(shape), "clip"), counts)
                if shape[self.axis] > 1:
                    stride = math.prod(shape[self.axis + 1 :])
                    offsets += indices[block] if stride == 1 else indices[block] * np.int64(stride)
                found.append(offsets)
            yield block, *found

    def at_entries(self, dense: np.ndarray) -> np.ndarray:
        """The values of an array that broadcasts to this one, at the place of each entry."""
        dense = np.array(dense, copy=None, order="C", ndmin=self.ndim)
        if dense.size == 1:
            return np.broadcast_to(dense.reshape(()), self.matrix.nnz)
        found = np.empty(self.matrix.nnz, dense.dtype)
        for block, offsets in self.entries(dense.shape):
            found[block] = dense.reshape(-1)[offsets]
        return found

    def with_values(self, values: np.ndarray, background: Any) -> SparseArray:
        """Other values at the same places, whose indices are shared."""
        matrix = csr_array((values, self.matrix.indices, self.matrix.indptr), self.matrix.shape)
        return SparseArray(matrix, self.shape, background, self.axis)

    def __getitem__(self, key: Any) -> Array:
        return self.at(coordinates(key, self.shape))

    def at(self, places: Sequence[np.ndarray]) -> Array:
        """The values at these coordinates: an array for each axis, all of one rank, that broadcast together.

        The result is dense where it has no axis that follows the columns alone.
        """
        shape, columns = np.broadcast_shapes(*(x.shape for x in places)), places[self.axis]
        if not math.prod(shape):
            return np.empty(shape, self.dtype)
        rows, background = row_numbers(places, self.shape, self.axis), gather(self.background, places)
        along = [axis for axis, size in enumerate(columns.shape) if size > 1]
        if not along:
            column = take(self.matrix, rows.ravel(), columns.ravel())
            return np.asarray(SparseArray(column, (*shape, 1), background[..., None])).reshape(shape)
        if len(along) == 1 and rows.shape[along[0]] == 1:
            return SparseArray(take(self.matrix, rows.ravel(), columns.ravel()), shape, background, along[0])
        require_array(shape, 24, DENSE_REMEDY)
        rows, columns = (x.ravel() for x in np.broadcast_arrays(rows, columns))
        is_held = _marks(self)[rows, columns]
        return np.where(is_held.reshape(shape), self.matrix[rows, columns].reshape(shape), background)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("A sparse array cannot be changed in place. Use .where(), or change a copy of its .values.")

    def transpose(self, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        order = range(self.ndim)[::-1] if order is None else normalize_axis_tuple(order, self.ndim)
        return self.at([x.transpose(order) for x in coordinates(..., self.shape)])

    def reshape(self, *shape: Any, order: Any = "C") -> Array:
        """It stays sparse if the columns are the last axis, before and after."""
        new = np.broadcast_to(0, self.shape).reshape(*shape).shape
        if order != "C" or self.axis != self.ndim - 1 or new[-1:] != self.shape[-1:] or not self.size:
            return np.asarray(self).reshape(new, order=order)
        rows = np.arange(self.matrix.shape[0]).reshape(*new[:-1], 1)
        places = map(collapsed, np.unravel_index(rows, self.row_shape)[:-1])
        return self.at([*places, coordinates(..., new)[-1]])

    def astype(self, dtype: Any, **options: Any) -> Array:
        if np.dtype(dtype) == self.dtype:
            return self
        return elementwise(lambda x: x.astype(dtype, **options), self)

    def copy(self) -> SparseArray:
        return SparseArray(self.matrix.copy(), self.shape, self.background, self.axis)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "chunksize") for x in inputs):  # Dask leaves it to us, unless ours are its arrays too
            from dask.array import from_array  # here, since it is slow to import

            return getattr(ufunc, method)(*(from_array(x) if x is self else x for x in inputs), **options)
        if any(map(_is_foreign, inputs)) or any(isinstance(x, SparseArray) for x in options.get("out", ())):
            return NotImplemented
        if method == "__call__" and ufunc.signature is None and ufunc.nout == 1 and options.keys() <= {"dtype"}:
            return elementwise(lambda *operands: ufunc(*operands, **options), *inputs)
        return densely(getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not all(issubclass(each, SparseArray | np.ndarray) for each in types):
            return NotImplemented
        own = self.functions.get(function)
        result = NotImplemented if own is None else own(*args, **options)
        return densely(function, *args, **options) if result is NotImplemented else result

    def __getattr__(self, name: str) -> Any:
        """NumPy's other methods, as far as they leave the array as it is."""
        if name in ("real", "imag", "T"):
            return self.transpose() if name == "T" else getattr(np, name)(self)
        if name in _METHODS:
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        if name in ("item", "tolist", "flatten"):
            return lambda *args, **options: getattr(np.asarray(self), name)(*args, **options)
        raise AttributeError(f"A sparse array has no {name!r}. `numpy.asarray` makes a dense one of it.")

    def _as_new_array(self, _: Any) -> Any:
        return NotImplemented  # so Python computes `x += y` as `x = x + y`

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _as_new_array
    __ipow__ = __iand__ = __ior__ = __ixor__ = _as_new_array


_METHODS = (
    *("all", "any", "argmax", "argmin", "argsort", "clip", "conj", "conjugate", "cumprod", "cumsum", "max", "mean"),
    *("min", "nonzero", "prod", "ravel", "round", "squeeze", "std", "sum", "take", "var"),
)


def elementwise(function: Callable[..., Any], *operands: Any) -> Array:
    """Apply a function that treats each element alone: to the entries of any operand, and to the backgrounds."""
    operands = tuple(x if np.isscalar(x) or isinstance(x, SparseArray) else np.asarray(x) for x in operands)
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    operands = tuple(broadcast_to(x, shape) if isinstance(x, SparseArray) else x for x in operands)
    sparse = [x for x in operands if isinstance(x, SparseArray)]
    backgrounds = [x.background if isinstance(x, SparseArray) else x for x in operands]
    is_dense = math.prod(np.broadcast_shapes(*map(np.shape, backgrounds))) >= math.prod(shape)
    if is_dense or len({x.axis for x in sparse}) != 1:
        return densely(function, *operands)
    if (background := np.asarray(function(*backgrounds))).dtype.char not in SCIPYS_TYPES:
        return densely(function, *operands)
    union = functools.reduce(_union, sparse)
    return union.with_values(function(*(_values_at(union, x) for x in operands)), background)


def broadcast_to(array: SparseArray, shape: Sequence[int], subok: bool = False) -> Array:
    shape = np.broadcast_to(np.broadcast_to(0, array.shape), shape).shape
    if shape == array.shape:
        return array
    places = coordinates((None,) * (len(shape) - array.ndim), array.shape)
    spread = [
        1 if old == new else new
        for old, new in zip(np.broadcast_shapes(*(x.shape for x in places)), shape, strict=True)
    ]
    if array.ndim == 1:
        return np.broadcast_to(np.asarray(array), shape)
    other = (array.axis + 1) % array.ndim
    places[other] = places[other] + np.zeros(spread, np.intp)
    return array.at(places)


def _has_same_places(first: SparseArray, second: SparseArray) -> bool:
    pairs = (first.matrix.indptr, second.matrix.indptr), (first.matrix.indices, second.matrix.indices)
    return all(np.array_equal(*pair) for pair in pairs)


def _marks(array: SparseArray) -> csr_array:
    return array.with_values(np.ones(array.matrix.nnz, np.int8), 0).matrix


def _union(first: SparseArray, second: SparseArray) -> SparseArray:
    """An array with an entry wherever either has one."""
    if _has_same_places(first, second):
        return first
    return SparseArray(_marks(first) + _marks(second), first.shape, 0, first.axis)


def _values_at(union: SparseArray, operand: Any) -> Any:
    if not isinstance(operand, SparseArray):
        return operand if np.isscalar(operand) else union.at_entries(operand)
    if _has_same_places(union, operand):
        return operand.matrix.data
    values = np.array(union.at_entries(operand.background))
    values[(_marks(union) + _marks(operand)).data == 2] = operand.matrix.data
    return values


def densely(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a function with NumPy's arrays in the place of sparse ones."""

    def dense(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(dense, x))
        return np.asarray(x) if isinstance(x, SparseArray) else x

    return function(*dense(args), **{name: dense(value) for name, value in options.items()})


def _is_foreign(x: Any) -> bool:
    """Such as an array of xarray's or Dask's, which knows better what to do with ours."""
    return hasattr(x, "__array_ufunc__") and not isinstance(x, SparseArray | np.ndarray)


def _smallest(background: np.ndarray) -> np.ndarray:
    """With size 1 along each axis that it does not depend on."""
    for axis, size in enumerate(background.shape):
        if size > 1:
            first = background.take([0], axis)
            is_same = (background == first) | ((background != background) & (first != first))
            background = first if is_same.all() else background
    return background
