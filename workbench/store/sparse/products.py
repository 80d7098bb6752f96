"""`einsum` of two arrays, which xarray calls for `dot`, `@` and `weighted`, as one product of sparse matrices."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from ...room import require_array
from .array import DENSE_REMEDY, SparseArray

_SUBSCRIPTS = re.compile(r"\.{3}([a-z]*),\.{3}([a-z]*)->\.{3}([a-z]*)")  # as xarray writes them


@dataclass(frozen=True)
class _Factor:
    array: Any
    names: list[Any]  # of its axes

    @property
    def sizes(self) -> dict[Any, int]:
        return dict(zip(self.names, self.array.shape, strict=True))

    def matrix(self, rows: list[Any], columns: list[Any]) -> Any:
        """With these axes flattened into rows and columns, and summed over the others. An axis may be in both.

        A sparse array gives how far it lies above its background.
        """
        array, names, sizes = self.array, self.names, self.sizes
        shape = math.prod(sizes[name] for name in rows), math.prod(sizes[name] for name in columns)
        if not isinstance(array, SparseArray):
            return np.einsum(array, range(array.ndim), [names.index(name) for name in rows + columns]).reshape(shape)
        lines = [[sizes[name] if name == own else 1 for name in names] for own in names]
        flat = np.zeros((2, array.matrix.nnz), np.int32 if max(shape) < 2**31 else np.int64)
        for block, *places in array.entries(*lines):
            for indices, own in zip(flat[:, block], (rows, columns), strict=True):
                for name in own:
                    indices[...] = indices * sizes[name] + places[names.index(name)]
        return csr_array((array.matrix.data - array.at_entries(array.background), tuple(flat)), shape)


def einsum(subscripts: Any, *operands: Any, **options: Any) -> Any:
    """It gives NotImplemented for other subscripts, and for values that are not finite, since 0 times those is NaN."""
    found = _SUBSCRIPTS.fullmatch(subscripts) if isinstance(subscripts, str) else None
    if options or not found or len(operands) != 2 or not all(map(_is_finite, operands)):
        return NotImplemented
    dtype, given = np.result_type(*operands), list(zip(operands, found.groups(), strict=False))
    # The axes that the dots stand for get negative numbers in the place of letters.
    factors = [_Factor(x.astype(dtype, copy=False), [*range(len(own) - x.ndim, 0), *own]) for x, own in given]
    result = [*range(min(len(own) - x.ndim for x, own in given), 0), *found[3]]
    first, second = factors if isinstance(factors[0].array, SparseArray) else factors[::-1]
    sizes = first.sizes | second.sizes
    is_repeated = any(len(set(names)) < len(names) for names in (first.names, second.names, result))
    is_aligned = first.sizes.items() <= sizes.items() and set(result) <= set(sizes)
    is_raised = [x.background.any() for x in operands if isinstance(x, SparseArray)]
    if is_repeated or not is_aligned or dtype.kind == "b" or (len(is_raised) == 2 and any(is_raised)):
        return NotImplemented
    require_array([sizes[name] for name in result], 3 * dtype.itemsize, DENSE_REMEDY)
    values = _of_entries(first, second, result)
    return (values + _of_background(first, second, result) if any(is_raised) else values)[()]


def _is_finite(array: Any) -> bool:
    if isinstance(array, SparseArray):
        return _is_finite(array.background) and _is_finite(array.matrix.data)
    return isinstance(array, np.ndarray) and array.dtype.char in "?bBhHiIlLqQfd" and bool(np.isfinite(array).all())


def _of_entries(sparse: _Factor, other: _Factor, result: list[Any]) -> np.ndarray:
    shared, sizes = [name for name in sparse.names if name in other.names], sparse.sizes | other.sizes
    rows = [name for name in result if name in sparse.names]
    columns = [name for name in result if name not in rows]
    product, axes = sparse.matrix(rows, shared) @ other.matrix(shared, columns), rows + columns
    values = (product.toarray() if issparse(product) else product).reshape([sizes[name] for name in axes])
    return values.transpose([axes.index(name) for name in result])


def _of_background(sparse: _Factor, dense: _Factor, result: list[Any]) -> np.ndarray:
    """It broadcasts to the result. The background is spread out only along the axes that it alone is summed over."""
    background, names = sparse.array.background, list(sparse.sizes | dense.sizes)
    alone = [name not in dense.names and name not in result for name in sparse.names]
    spread = np.broadcast_to(background, np.where(alone, sparse.array.shape, background.shape))
    own, others, kept = (list(map(names.index, each)) for each in (sparse.names, dense.names, result))
    return np.einsum(spread, own, dense.array, others, kept, optimize=True)
