"""Writing one piece of a store as one shard, and making its line of the index."""

import math
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from .columns import Column, text_column
from .hdf5 import write_columns
from .manifest import FORMAT_VERSION, Entry, Manifest
from .precision import presented_dtype, round_to
from .schema import RAGGED_DIM, TEXT, Field, Schema
from .sparse.captured import part_name, parts_of

CHECKED_BYTES = 512  # of a shard's start, HDF5's own header, which an entry's checksum covers
_LEAST_ROW_BLOCK = 256  # narrower rows share a checksum, which would otherwise add much to their size
_SHARED_BLOCK = 4096


Written = tuple[Entry, Schema]


def write_shard(file: Path, piece: xr.Dataset, manifest: Manifest, digest: str = "") -> Written:
    """Write `piece`, with its float variables rounded to the store's dtype."""
    schema, dtype = Schema.of(piece), manifest.dtype
    for name, field in schema.fields.items():
        if field.dtype.startswith("float") and not field.is_coord:
            schema.fields[name] = replace(field, dtype=presented_dtype(dtype))
    fields, values = _stored_arrays(piece, schema)
    columns = {name: _encode(name, field, values[name], dtype) for name, field in fields.items()}
    along_rows = [name for name, field in fields.items() if field.values is None]
    for name in along_rows:
        dims = fields[name].dims
        columns[name] = _in_blocks(columns[name], dims.index(schema.row_dim) if schema.row_dim in dims else 0)
    attrs = {**manifest.attrs, **schema.attrs, "format_version": FORMAT_VERSION}
    layout = write_columns(file, columns, fields, lambda _: attrs)
    with file.open("rb", buffering=0) as stream:
        checksum = zlib.crc32(stream.read(CHECKED_BYTES))
    rows, samples = piece.sizes[schema.row_dim], np.unique(piece.variables["sample"].values).size
    arrays, blocks = ({name: each[name] for name in along_rows} for each in (layout.places, layout.blocks))
    size, keys = file.stat().st_size, schema.sizes.get(RAGGED_DIM, 0)
    return Entry(file.name, size, checksum, rows, samples, digest, keys, arrays, blocks, layout.salt), schema


def _stored_arrays(piece: xr.Dataset, schema: Schema) -> tuple[dict[str, Field], dict[str, np.ndarray]]:
    """The piece's variables, with three arrays in the place of a sparse one."""
    fields, values = {}, {}
    for name, field in schema.fields.items():
        if field.widths is None:
            fields[name], values[name] = field, piece.variables[name].values
            continue
        array = piece.variables[name].data
        attrs = field.attrs | {"sparse_dims": field.dims, "sparse_shape": array.shape, "widths": field.widths}
        for part, (dim, elements) in parts_of(name, array, {*piece.variables, *piece.dims}).items():
            own = attrs if part == part_name(name, "data") else {}
            fields[part], values[part] = Field([dim], elements.dtype.name, False, own), elements
    return fields, values


def _in_blocks(column: Column, row_axis: int) -> Column:
    """Give each row a checksum of its own, so that a random row is verified without reading another."""
    row_bytes = math.prod(column.stored.shape[row_axis + 1 :]) * column.stored.itemsize
    return replace(column, block=row_bytes if row_bytes >= _LEAST_ROW_BLOCK else _SHARED_BLOCK)


def _encode(name: str, field: Field, values: np.ndarray, dtype: str) -> Column:
    if field.dtype == TEXT:
        return text_column(values, field.escaped)
    kind = dtype if values.dtype.kind == "f" and not field.is_coord else field.dtype
    return Column(kind, round_to(values, kind, name).reshape(values.shape))
