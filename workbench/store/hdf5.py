"""Writing an HDF5 file that follows netCDF-4's conventions, with contiguous arrays: all shards go through here.

h5py lays the file out in memory and is never shown the rows. Those go to their offsets in plain writes, which free
the GIL, copy nothing, and fail with an ordinary OSError when the disk is full. The arrays' checksums follow the last
byte that HDF5 uses, where other readers do not look.
"""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import xxhash

from .blocks import SUM, hashes, split
from .checksums import checksum
from .columns import Column
from .manifest import write_atomically
from .schema import Field
from .text import needs_escapes

Places = dict[str, list[Any]]  # name -> [stored type, byte offset, ...]; see docs/store.md

_PAGE = 4096  # arrays start on a page, so that a row touches as few pages as it can
_BARE_DIM = "This is a netCDF dimension but not a netCDF variable."
_NOT_A_SCALE = "_nc4_non_coord_"
_FILL_BYTES = 1 << 22  # a whole number of blocks


@dataclass(frozen=True)
class Layout:
    """Where a file's arrays and their checksums lie."""

    places: Places
    blocks: dict[str, list[Any]]  # name -> [bytes, bytes a block, offset of the checksums, checksum of a text table]
    salt: int


def write_columns(
    file: Path,
    columns: Mapping[str, Column],
    fields: Mapping[str, Field],
    attrs: Callable[[Places], Mapping[str, Any]],
    trailer: Callable[[Layout], bytes] = lambda _: b"",
) -> Layout:
    """Write the file whole or not at all, and say where each array lies. Its attributes and trailer may say so too."""
    image = _FileImage()
    with h5py.File(image, "w", libver=("v108", "v108"), alignment_threshold=_PAGE, alignment_interval=_PAGE) as h5:
        places = _lay_out(h5, columns, fields)
        coords = [_hdf5_name(name) for name, field in fields.items() if field.is_coord and field.dims != [name]]
        _set_attrs(h5, {**attrs(places), "coordinates": " ".join(coords)})
    layout = _fill(image, columns, places)
    image.parts.append((image.end(), memoryview(trailer(layout))))
    write_atomically(file, image.parts)
    return layout


def _fill(image: _FileImage, columns: Mapping[str, Column], places: Places) -> Layout:
    """Give `image` the bytes of every array, and after its end their checksums."""
    found, blocks = [np.empty(0, SUM)], dict[str, list[Any]]()
    start = next_sum = image.end()
    for name, column in columns.items():
        _, offset, *extra = places[name]
        blocks[name] = [column.stored.nbytes, column.block, next_sum]
        for part in _parts(column.stored):
            image.parts.append((offset, part))
            found.append(hashes(split(part, column.block)))
            offset, next_sum = offset + len(part), next_sum + found[-1].nbytes
        if column.table is not None:
            image.parts.append((extra[0], column.table.data))
            blocks[name].append(checksum(column.table.data))
    sums = np.concatenate(found)
    salt = xxhash.xxh32_intdigest(sums.data)
    image.parts.append((start, (sums ^ np.uint64(salt)).view(np.uint8).data))
    return Layout(places, blocks, salt)


def _parts(stored: np.ndarray) -> list[memoryview]:
    """The array's bytes, in consecutive parts."""
    if stored.size > 1 and not any(stored.strides):  # one value throughout, which need not be in memory whole
        fill = np.full(_FILL_BYTES // stored.itemsize, stored.flat[0], stored.dtype).view(np.uint8).data
        return [fill[: stored.nbytes - at] for at in range(0, stored.nbytes, len(fill))]
    return [np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data]


def _lay_out(h5: h5py.File, columns: Mapping[str, Column], fields: Mapping[str, Field]) -> Places:
    """Declare every array."""
    arrays: Places = {}
    scales: dict[str, h5py.Dataset] = {}

    def scale(dim: str, size: int) -> h5py.Dataset:
        if dim not in scales:
            scales[dim] = h5.create_dataset(dim, (size,), "f4")
            scales[dim].make_scale(f"{_BARE_DIM}{size:10d}")
        return scales[dim]

    # Index coordinates first: they are the scales that the others refer to.
    for name in sorted(columns, key=lambda name: fields[name].dims != [name]):
        column, field = columns[name], fields[name]
        safe_name, dims = _hdf5_name(name), [_hdf5_name(dim) for dim in field.dims]
        # Characters add a dim, so text that labels its own dim cannot be that dim's scale.
        own_name = _NOT_A_SCALE * (column.kind == "chars" and dims == [safe_name]) + safe_name
        dataset, offset = _place(h5, own_name, column.stored, column.kind)
        place, attrs = [column.kind, offset], dict(field.attrs)
        if column.table is not None:
            _, table_offset = _place(h5.require_group(".tables"), safe_name, column.table, "uint8")
            place += [table_offset, column.table.size]
            attrs["text_table"] = f".tables/{safe_name}"
        elif column.kind == "chars":
            place.append(column.stored.shape[-1])
            dims = [*dims, f".chars{column.stored.shape[-1]}"]
            attrs["_Encoding"] = "utf-8"
        elif column.kind == "bool":
            attrs["dtype"] = "bool"  # xarray's convention: netCDF has no bool
        _set_attrs(dataset, attrs)
        if dims == [safe_name]:
            dataset.make_scale(safe_name)
            scales[safe_name] = dataset
        else:
            for axis, (dim, size) in enumerate(zip(dims, column.stored.shape, strict=True)):
                h5py.h5ds.attach_scale(dataset.id, scale(dim, size).id, axis)
        arrays[name] = place
    return arrays


def _place(group: h5py.Group, name: str, stored: np.ndarray, kind: str) -> tuple[h5py.Dataset, int]:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    space = h5py.h5s.create_simple(stored.shape)
    dataset = h5py.h5d.create(group.id, name.encode(), _hdf5_type(kind, stored.dtype), space, properties)
    return h5py.Dataset(dataset), dataset.get_offset() or 0


def _hdf5_type(kind: str, raw: np.dtype) -> h5py.h5t.TypeID:
    if kind != "bfloat16":
        return h5py.h5t.py_create(np.dtype("i1") if kind == "bool" else raw)
    # Declared field by field, bfloat16 is a float that every HDF5 reader widens by itself.
    bfloat16 = h5py.h5t.IEEE_F32LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_precision(16)
    bfloat16.set_size(2)
    return bfloat16


def _hdf5_name(name: str) -> str:
    """Percent-encode what HDF5 or netCDF would misread, such as `/` and spaces. The index keeps the true name.

    No result starts with a dot, which leaves such names for the format's own use.
    """
    quoted = quote(name, safe="", errors="surrogatepass")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted or "%"


def _set_attrs(target: h5py.HLObject, attrs: Mapping[str, Any]) -> None:
    for name, value in attrs.items():
        numbers = value if isinstance(value, list | tuple) else [value]
        is_numeric = all(type(number) in (int, float) for number in numbers) and np.asarray(value).dtype.kind in "iuf"
        is_plain = not needs_escapes([value]) if isinstance(value, str) else is_numeric
        value = str.__str__(value) if isinstance(value, str) else value  # h5py refuses a subclass, such as a variable
        target.attrs[_hdf5_name(name)] = value if is_plain else json.dumps(value)


class _FileImage(io.RawIOBase):
    """A file that exists only as the list of what was written where, so that its gaps cost no memory."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, memoryview]] = []
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self.end() if whence == io.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        part = memoryview(bytes(data))
        self.parts.append((self._position, part))
        self._position += len(part)
        return len(part)

    def readinto(self, buffer: Any) -> int:
        start, out = self._position, memoryview(buffer).cast("B")
        out[:] = bytes(len(out))
        for offset, part in self.parts:
            low, high = max(start, offset), min(start + len(out), offset + len(part))
            if low < high:
                out[low - start : high - start] = part[low - offset : high - offset]
        self._position += len(out)
        return len(out)

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        if size > self.end():
            self.parts.append((size - 1, memoryview(b"\0")))
        return size

    def end(self) -> int:
        return max((offset + len(part) for offset, part in self.parts), default=0)
