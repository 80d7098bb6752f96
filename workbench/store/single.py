"""Any one Dataset in one shard that describes itself, so that it comes back exactly, and lazily.

Every read is verified against checksums. The exception is an array that is being filled through a memory map, from
`Placed.mapped("r+")` until `seal_single`.
"""

import json
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from ..room import require_disk, require_memory
from . import trailer
from .blocks import Blocks
from .columns import Column, decode, read_table, stored_dtype, text_column
from .errors import StoreError
from .hdf5 import Layout, Places, write_columns
from .lazy import OuterArray, is_in_memory, is_sparse, outer_index
from .lazy_sparse import LazySparseArray
from .manifest import FORMAT_VERSION, check_version
from .precision import presented_dtype
from .schema import Field, plain_attrs
from .sparse.captured import PARTS, ReadPart, part_name, parts_of, widths_of
from .text import ESCAPED, needs_escapes

_CONTENTS = "workbench_contents"
_TIME_UNITS = {"D": "days", "s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def write_single(file: Path, dataset: xr.Dataset, columns: Mapping[str, Column] | None = None) -> None:
    """`columns` holds the stored form of variables that will be filled through `Placed.mapped`, and then sealed."""
    stored, fields, described = dict(columns or {}), {}, {}
    dataset, sparse = _taken_apart(dataset)
    _require_room(file, dataset, stored)
    for name, variable in dataset.variables.items():
        if not all(isinstance(each, str) for each in (name, *variable.dims)):
            raise TypeError(f"Names and dims must be text, but {name!r} has the dims {variable.dims}.")
        name, dims, attrs = str(name), list(map(str, variable.dims)), _checked(variable.attrs, name)
        if name in dataset.dims and dims != [name]:
            raise ValueError(f"{name!r} is both a dim and a variable with the dims {variable.dims}. Rename one.")
        dtype = variable.dtype
        if name not in stored:
            values = _as_numpy(name, variable)
            stored[name], dtype = _column(name, values), values.dtype
        described[name] = {"dims": dims, "shape": variable.shape, "dtype": dtype.str, "attrs": attrs}
        if dtype.kind in "mM" and (unit := _TIME_UNITS.get(np.datetime_data(dtype)[0])):  # for other readers
            attrs = attrs | {"units": unit + " since 1970-01-01" * (dtype.kind == "M")}
        fields[name] = Field(dims, dtype.name, name in dataset.coords, attrs)
    attrs = _checked(dataset.attrs, "the Dataset")

    def contents(places: Places) -> dict[str, Any]:
        variables = {name: described[name] | {"place": places[name]} for name in described}
        found = {"variables": variables, "coords": list(dataset.coords), "attrs": attrs}
        return found | ({"sparse": sparse} if sparse else {})

    def with_contents(places: Places) -> dict[str, Any]:
        return attrs | {"format_version": FORMAT_VERSION, _CONTENTS: json.dumps(contents(places))}

    def ending(layout: Layout) -> bytes:
        checks = {"blocks": layout.blocks, "salt": layout.salt, "fillable": list(columns or ())}
        return trailer.encode({"format_version": FORMAT_VERSION} | contents(layout.places) | checks, bool(columns))

    write_columns(file, stored, fields, with_contents, ending)


def _taken_apart(dataset: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """With three arrays in the place of each sparse variable, and for each of those what puts it together again."""
    sparse = {}
    for name, variable in dataset.data_vars.variables.items():
        if isinstance(name, str) and is_sparse(variable) and (widths := widths_of(array := variable.data)) is not None:
            attrs = _checked(variable.attrs, name)
            sparse[name] = {"dims": variable.dims, "shape": variable.shape, "attrs": attrs, "widths": widths}
            dataset = dataset.assign(parts_of(name, array, {*dataset.variables, *dataset.dims}))
    return dataset.drop_vars(sparse), sparse


def seal_single(file: Path) -> None:
    """Give checksums to the arrays that were filled through `Placed.mapped`, which must not change afterwards."""
    if fillable := _fillable(file):
        with _opened(file, os.O_RDWR) as descriptor:
            if trailer.is_open(descriptor):
                for blocks in fillable:
                    blocks.renew(descriptor)
                trailer.set_open(descriptor, False)


def _unseal(file: Path) -> None:
    """Damage is looked for first, because sealing the file again would make it pass for good values."""
    fillable = _fillable(file)
    with _opened(file, os.O_RDWR) as descriptor:
        if not trailer.is_open(descriptor):
            if not all(blocks.are_intact(descriptor) for blocks in fillable):
                raise _damaged(file)
            trailer.set_open(descriptor, True)


def _fillable(file: Path) -> list[Blocks]:
    return [placed.blocks for placed in Contents.read(file).arrays.values() if placed.blocks and placed.is_fillable]


def _require_room(file: Path, dataset: xr.Dataset, columns: Mapping[str, Column]) -> None:
    """Text is left out: its size is not known until it is encoded."""
    numbers = [x for name, x in dataset.variables.items() if name not in columns and x.dtype.kind in "biufcmM"]
    sizes = [x.size * x.dtype.itemsize for x in numbers]
    size = sum(sizes) + sum(column.stored.nbytes for column in columns.values())
    require_disk(size, file.parent, "This array", "Free some, or keep a part of it.")
    unread = sum(size for size, x in zip(sizes, numbers, strict=True) if not is_in_memory(x))
    require_memory(unread, "Reading this array, to save it,", "Use run.store or run.memmap for it.")


def _checked(attrs: Mapping[Any, Any], owner: Hashable) -> dict[str, Any]:
    plain = plain_attrs(attrs)
    for name, value in plain.items():
        try:
            json.dumps(value)
        except TypeError, ValueError:
            raise TypeError(f"The attribute {name!r} of {owner} is a {type(value).__name__}. Make it text.") from None
    return plain


def _as_numpy(name: str, variable: xr.Variable) -> np.ndarray:
    """With pandas' categories, nullable numbers and zoned times (as UTC) in NumPy's nearest type."""
    values = variable.values
    if values.dtype == object and pd.api.types.infer_dtype(values.ravel(), skipna=False) == "datetime":
        return pd.to_datetime(values.ravel(), utc=True).tz_convert(None).to_numpy().reshape(values.shape)
    if isinstance(variable.dtype, np.dtype):
        return values
    series = pd.Series(variable.data)
    if series.hasnans and pd.api.types.is_numeric_dtype(series):
        if series.dtype.kind in "iu" and (large := [x for x in series.dropna().tolist() if int(float(x)) != x]):
            raise ValueError(
                f"{name!r} has gaps, which only floats can mark, and holds {large[0]}, which a float would round. "
                "Fill the gaps, or make it text."
            )
        return series.to_numpy(float, na_value=math.nan)
    return series.astype(object).to_numpy(na_value=None) if series.hasnans else values


def _column(name: str, values: np.ndarray) -> Column:
    if values.dtype.kind in "biufc":
        return Column(values.dtype.name, values.astype(values.dtype.newbyteorder("<"), copy=False))
    if values.dtype.kind in "mM":
        return Column("int64", values.view("<i8"))
    texts = values.ravel().tolist()
    # Text may have gaps, as in a history. The table form keeps them.
    odd = [text for text in texts if not isinstance(text, str)]
    if wrong := [x for x in odd if not (x is None or (isinstance(x, float) and math.isnan(x)))]:
        remedy = " Reset the MultiIndex with reset_index." * isinstance(wrong[0], tuple)
        raise TypeError(f"{name!r} holds {wrong[0]!r}; only numbers, times and text can be kept.{remedy}")
    return text_column(values, bool(odd) or needs_escapes(texts))


@dataclass(frozen=True)
class Placed:
    """An array where it lies in a file. The file is open only while it is read."""

    file: Path
    dims: list[str]
    shape: tuple[int, ...]
    dtype: np.dtype
    attrs: dict[str, Any]
    place: list[Any]
    blocks: Blocks | None = None  # None in format 1
    table_checksum: str | None = None
    is_fillable: bool = False

    def mapped(self, mode: Any = "r") -> np.ndarray:
        """The stored form, all of which is verified first. With the mode "r+", call `seal_single` after the changes."""
        if self.is_fillable and mode == "r+":
            _unseal(self.file)
        else:
            self._verify(...)
        return self._map(mode)

    def _map(self, mode: Any) -> np.ndarray:
        raw, offset, shape = stored_dtype(self.place), self.place[1], self.shape
        if not math.prod(shape):
            return np.empty(shape, raw)
        try:
            # Given a Path, NumPy would resolve it, which takes longer than the mapping.
            return np.memmap(str(self.file), raw, mode, offset, (math.prod(shape),)).reshape(shape)
        except (ValueError, FileNotFoundError) as error:
            raise _damaged(self.file) from error

    def __getitem__(self, index: Any) -> np.ndarray:
        kind, stored, table = self.place[0], np.array(self._map("r")[index], stored_dtype(self.place)), None
        if stored.size:
            self._verify(index)
        if kind == "table":
            with _opened(self.file) as descriptor:
                if (table := read_table(descriptor, self.place, self.table_checksum)) is None:
                    raise _damaged(self.file)
        if self.dtype.kind in "mM":
            return stored.view(self.dtype)
        return decode(kind, stored, table).astype(self.dtype, copy=False)

    def _verify(self, index: Any) -> None:
        if self.blocks is None or not self.blocks.size:
            return
        with _opened(self.file) as descriptor:
            if self.is_fillable and trailer.is_open(descriptor):
                return
            is_intact = self.blocks.are_intact(descriptor, self.blocks.touched(self.shape, index))
            if not (is_intact or (self.is_fillable and trailer.is_open(descriptor))):  # it may have been unsealed since
                raise _damaged(self.file)


@dataclass(frozen=True)
class Contents:
    arrays: dict[str, Placed]
    coords: list[str]
    attrs: dict[str, Any]
    sparse: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> Contents:
        contents, arrays = _description(file), {}
        for name, v in contents["variables"].items():
            kind = v["place"][0]
            dtype = np.dtype(presented_dtype(kind) if "float" in kind else v["dtype"])
            arrays[name] = Placed(file, v["dims"], tuple(v["shape"]), dtype, v["attrs"], v["place"])
            if "blocks" in contents:
                listed = contents["blocks"][name]
                arrays[name] = replace(
                    arrays[name],
                    blocks=Blocks.of(v["place"], listed, contents["salt"]),
                    table_checksum=listed[-1] if kind == "table" else None,
                    is_fillable=name in contents["fillable"],
                )
        return cls(arrays, contents["coords"], contents["attrs"], contents.get("sparse", {}))

    def dataset(self) -> xr.Dataset:
        variables = {}
        for name, placed in self.arrays.items():
            is_index = placed.dims == [name] or not placed.shape
            data = placed[...] if is_index else _Lazy(placed).lazily()
            encoding = dict(ESCAPED) if placed.place[0] == "table" else None
            variables[name] = xr.Variable(placed.dims, data, placed.attrs, encoding, fastpath=True)
        for name, described in self.sparse.items():
            parts = {part: self.arrays[part_name(name, part)] for part in PARTS}
            for part in PARTS:
                del variables[part_name(name, part)]
            data = _LazySparse(parts, described["shape"], described["widths"]).lazily()
            variables[name] = xr.Variable(described["dims"], data, described["attrs"], fastpath=True)
        coords = {name: variables.pop(name) for name in self.coords}
        return xr.Dataset(variables, coords, self.attrs)


class _Lazy(OuterArray):
    def __init__(self, placed: Placed) -> None:
        self._placed, self.shape, self.dtype = placed, placed.shape, placed.dtype

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        return self._placed[outer_index(picks)]


class _LazySparse(LazySparseArray):
    def __init__(self, parts: dict[str, Placed], shape: list[int], widths: Any) -> None:
        super().__init__(shape, parts["data"].dtype, widths)
        self._parts = parts

    def files(self, slab: int, rows: np.ndarray) -> Iterator[tuple[ReadPart, np.ndarray]]:
        yield (lambda part, index: self._parts[part][index]), slab * self.shape[-2] + rows


def _description(file: Path) -> dict[str, Any]:
    """From the file's trailer, or in format 1, which has none, from its attribute."""
    try:
        with _opened(file) as descriptor:
            found = trailer.read(descriptor)
        if found is not None:
            version, is_whole = found["format_version"], True
        else:
            with h5py.File(file, locking=False) as h5:
                version = h5.attrs["format_version"]
                found, is_whole = json.loads(h5.attrs[_CONTENTS]), version == 1
    except (OSError, KeyError, ValueError) as error:
        raise _damaged(file) from error
    check_version(f"The file {file}", version)
    if not is_whole:
        raise _damaged(file)
    return found


@contextmanager
def _opened(file: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    try:
        descriptor = os.open(file, flags)
    except FileNotFoundError as error:
        raise _damaged(file) from error
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _damaged(file: Path) -> StoreError:
    return StoreError(f"The file {file} is {'damaged' if file.exists() else 'missing'}. Restore it from a copy.")
