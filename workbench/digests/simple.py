"""Short digests of bytes, of a function's code and of labelled arrays."""

import hashlib
from collections.abc import Callable
from types import CodeType
from typing import Any

import xarray as xr
import xxhash

from ..store.lazy import is_in_memory, unwrapped
from ..store.sparse import SparseArray

_ROWS_HASHED = 256  # of a reference on disk


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def function_digest(fn: Callable[..., Any]) -> str:
    """Changes with a function's code. What it reads from elsewhere can only be told from its results."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    if code is None:
        return digest(type(fn).__qualname__.encode())
    return _code_digest(code)


def _code_digest(code: CodeType) -> str:
    """Python folds a subscript such as `[:, -1, 5]` into one constant."""
    constants = [_comparable(value) for value in code.co_consts if value is not None]
    return digest(code.co_code, ascii((code.co_names, constants)).encode())


def _comparable(constant: Any) -> Any:
    if isinstance(constant, frozenset):  # its order differs from one process to the next
        return sorted(map(ascii, constant))
    return _code_digest(constant) if isinstance(constant, CodeType) else constant


def digest_of_array(array: xr.DataArray) -> str:
    """Of its values and its coordinates. Of a capture on disk, only some rows are read."""
    rows = next((dim for dim in ("token", "sample") if dim in array.dims), None)
    is_sparse = isinstance(unwrapped(array.variable), SparseArray)
    if rows is not None and not (is_sparse or is_in_memory(array.variable)):
        array = array.isel({rows: slice(None, None, max(1, array.sizes[rows] // _ROWS_HASHED))})
    found = xxhash.xxh3_64(str(array.shape).encode())
    held = array.data.parts if is_sparse else [array.values]
    for values in (*held, *(array[name].values for name in sorted(array.coords, key=str))):
        found.update(ascii(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
    return found.hexdigest()
