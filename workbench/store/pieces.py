"""Joining and rounding pieces in memory, with the results that writing and reopening them would give.

A piece is a Dataset of consecutive whole samples, in the layout of docs/data-layout.md.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import xarray as xr

from ..room import require_memory
from .precision import check_dtype, round_to, widen
from .schema import RAGGED_DIM, Schema


def concat(pieces: Sequence[xr.Dataset]) -> xr.Dataset:
    """The pieces' rows in one Dataset. A single piece shares its memory with the result."""
    if not pieces:
        raise ValueError("There is nothing to join: no pieces were given.")
    schema = reduce(Schema.merged, map(Schema.of, pieces))
    if len(pieces) > 1:
        rows = sum(piece.sizes[schema.row_dim] for piece in pieces)
        sizes = (
            math.prod(schema.shape(n, rows)) * np.dtype(schema.fields[n].dtype).itemsize for n in schema.row_fields
        )
        require_memory(sum(sizes), f"Joining {rows:,} rows", "Capture fewer, or into a store with to=.")
    return schema.dataset({name: _join(schema, name, pieces) for name in schema.row_fields})


def narrow(piece: xr.Dataset, dtype: str) -> xr.Dataset:
    """The piece as a store of this dtype would give it back: rounded, with 16-bit types presented as float32."""
    check_dtype(dtype)
    return piece.copy(
        deep=False,
        data={
            name: widen(round_to(array.values, dtype, str(name)), dtype) if array.dtype.kind == "f" else array.data
            for name, array in piece.data_vars.items()
        },
    )


def _join(schema: Schema, name: str, pieces: Sequence[xr.Dataset]) -> np.ndarray:
    field = schema.fields[name]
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
