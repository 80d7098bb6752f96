"""Joining and rounding pieces in memory, with the results that writing and reopening them would give.

A piece is a Dataset of consecutive whole samples, in the layout of docs/data-layout.md.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr

from ..room import require_memory
from .precision import check_dtype, round_to, widen
from .schema import RAGGED_DIM, Schema, row_dim
from .sparse import SparseArray


def concat(pieces: Sequence[xr.Dataset]) -> xr.Dataset:
    """Join pieces in memory, with the result that writing and reopening them would give.

    Parameters
    ----------
    pieces
        Datasets of consecutive whole samples, each laid out like a capture.

    Returns
    -------
    xarray.Dataset
        All their rows. A single piece shares its memory with the result.

    Examples
    --------
    >>> from workbench.store import concat
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["The cat sat", "A dog"], "post_mlp", layers=[0])
    >>> concat([acts.wb.select(sample=0), acts.wb.select(sample=1)]).sizes["token"]
    5
    """
    if not pieces:
        raise ValueError("There is nothing to join: no pieces were given.")
    pieces = [piece for piece in pieces if piece.sizes[row_dim(piece)]] or pieces[:1]  # a store skips them too
    schema = reduce(Schema.merged, map(Schema.of, pieces))
    if len(pieces) > 1:
        rows = sum(piece.sizes[schema.row_dim] for piece in pieces)
        sizes = (_joined_bytes(schema, name, pieces, rows) for name in schema.row_fields)
        require_memory(sum(sizes), f"Joining {rows:,} rows", "Capture fewer, or into a store with to=.")
    return schema.dataset({name: _join(schema, name, pieces) for name in schema.row_fields})


def narrow(piece: xr.Dataset, dtype: str) -> xr.Dataset:
    """Round a piece in memory, as a store of some dtype would.

    Parameters
    ----------
    piece
        A Dataset. Only its floating-point variables are rounded.
    dtype
        The storage dtype: "float32", "bfloat16", "float16" or "float64".

    Returns
    -------
    xarray.Dataset
        The rounded piece, with 16-bit types presented as float32.

    Examples
    --------
    >>> import xarray as xr
    >>> from workbench.store import narrow
    >>> narrow(xr.Dataset({"x": ("token", [1.001])}), "bfloat16")["x"].item()
    1.0
    """
    check_dtype(dtype)
    return piece.copy(deep=False, data={name: _rounded(x, dtype) for name, x in piece.data_vars.items()})


def _rounded(array: xr.DataArray, dtype: str) -> Any:
    def rounded(values: np.ndarray) -> np.ndarray:
        return widen(round_to(values, dtype, str(array.name)), dtype)

    if array.dtype.kind != "f":
        return array.data
    if isinstance(held := array.data, SparseArray):
        return held.with_values(rounded(held.matrix.data), rounded(held.background))
    return rounded(np.asarray(held))


def _joined_bytes(schema: Schema, name: str, pieces: Sequence[xr.Dataset], rows: int) -> int:
    if (field := schema.fields[name]).widths is not None:
        return sum(piece.variables[name].data.nbytes for piece in pieces)
    return math.prod(schema.shape(name, rows)) * np.dtype(field.dtype).itemsize


def _join(schema: Schema, name: str, pieces: Sequence[xr.Dataset]) -> Any:
    field = schema.fields[name]
    if field.widths is not None:
        held = [piece.variables[name].data.astype(field.dtype) for piece in pieces]
        return held[0] if len(held) == 1 else np.concatenate(held, -2)
    parts = [piece.variables[name].values for piece in pieces]
    if len(parts) == 1:
        return parts[0].astype(field.dtype, copy=False)
    axis = field.dims.index(schema.row_dim)
    if RAGGED_DIM not in field.dims:
        # The schema has chosen a type that holds every value, which NumPy cannot tell from the types alone.
        return np.concatenate(parts, axis, dtype=field.dtype, casting="unsafe")
    joined = np.full(schema.shape(name, sum(part.shape[axis] for part in parts)), field.past_end, field.dtype)
    start = 0
    for part in parts:
        corner = [slice(size) for size in part.shape]
        corner[axis] = slice(start, start := start + part.shape[axis])
        joined[tuple(corner)] = part
    return joined
