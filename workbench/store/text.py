"""Text columns that hold any Python string: long, empty, with NUL, with lone surrogates.

HDF5's own strings end at a NUL and must be valid UTF-8, and pandas, through which xarray passes object arrays, refuses
lone surrogates. Everything that steps around those two limits is here.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

# With this encoding a plain `to_netcdf` writes the text escaped, and a plain `open_dataset` undoes the escapes.
ESCAPED = {"dtype": "S1", "_Encoding": "unicode_escape"}

_NOT_FOR_HDF5 = re.compile("[\0\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def needs_escapes(texts: Iterable[str]) -> bool:
    return _NOT_FOR_HDF5.search("".join(texts)) is not None


def label_variable(dim: str, values: np.ndarray) -> xr.Variable:
    """Make a coordinate for a piece. Unlike `(dim, values)`, it takes every string, and does not copy them.

    Parameters
    ----------
    dim
        The dim along which the labels lie.
    values
        A 1-D NumPy array, of dtype object for texts.

    Returns
    -------
    xarray.Variable
        To pass among the `coords` of a Dataset.

    Examples
    --------
    >>> import numpy as np
    >>> from workbench.store import label_variable
    >>> label_variable("token", np.array(["sea", "money"], object)).dims
    ('token',)
    """
    return xr.Variable((dim,), values, fastpath=True)


def factorize(values: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Each value's code, and the distinct values. (`pandas.factorize` takes texts that differ after a NUL as equal.)"""
    distinct = list(dict.fromkeys(values))
    code_of = dict(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(code_of.__getitem__, values), "<i4", len(values)), distinct


def to_json(value: Any) -> bytes:
    # Unescaped, because JSON would read two escaped surrogates in a row back as one character.
    return _encode(value).encode("utf-8", "surrogatepass")
