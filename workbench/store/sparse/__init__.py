"""Arrays that hold only their active values, and that xarray indexes, computes with and reduces as if they were dense.

`array` is the array in memory, and `indexing`, `functions`, `products` and `reductions` are its operations. xarray and
Dask reach them through NumPy's protocols for other kinds of array. `captured` has the form that captures and files
give it.
"""

from . import functions
from .array import SparseArray

__all__ = ["SparseArray", "functions"]
