"""Writing one piece of a store as one shard, and making its line of the index."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from .hdf5 import Column, text_column, write_columns
from .manifest import Entry, Manifest
from .precision import presented_dtype, round_to
from .schema import RAGGED_DIM, TEXT, Field, Schema

CHECKED_BYTES = 512  # of a shard's start, HDF5's own header, which an entry's checksum covers


Written = tuple[Entry, Schema]


def write_shard(file: Path, piece: xr.Dataset, manifest: Manifest, digest: str = "") -> Written:
    """Write `piece`, with its float variables rounded to the store's dtype."""
    schema, dtype = Schema.of(piece), manifest.dtype
    for name, field in schema.fields.items():
        if field.dtype.startswith("float") and not field.is_coord:
            schema.fields[name] = replace(field, dtype=presented_dtype(dtype))
    columns = {name: _encode(name, field, piece.variables[name].values, dtype) for name, field in schema.fields.items()}
    places = write_columns(file, columns, schema.fields, lambda _: {**manifest.attrs, **schema.attrs})
    with file.open("rb", buffering=0) as stream:
        checksum = zlib.crc32(stream.read(CHECKED_BYTES))
    rows, samples = piece.sizes[schema.row_dim], np.unique(piece.variables["sample"].values).size
    arrays = {name: places[name] for name in schema.row_fields}
    keys = schema.sizes.get(RAGGED_DIM, 0)
    return Entry(file.name, file.stat().st_size, checksum, rows, samples, digest, keys, arrays), schema


def _encode(name: str, field: Field, values: np.ndarray, dtype: str) -> Column:
    if field.dtype == TEXT:
        return text_column(values, field.escaped)
    kind = dtype if values.dtype.kind == "f" and not field.is_coord else field.dtype
    return Column(kind, round_to(values, kind, name).reshape(values.shape))
