"""An HDF5 array that is filled bit by bit through a memory map: the one kind of file in a run that changes.

It is written out in full first, so the disk cannot run out under the map. Floats start as NaN. Other types have no
such value, and get a second array that says what was written. The values get their checksums when the file is sealed.
"""

import math
import operator
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..store.columns import Column
from ..store.lazy import OuterArray, outer_index
from ..store.precision import STORAGE_DTYPES, round_to
from ..store.single import Contents, Placed, seal_single, write_single
from .values import as_numpy

_VALUES, _WRITTEN = "memmap_values", "memmap_written"


def blank(
    name: str, shape: int | Sequence[int], dims: Sequence[str] | None, dtype: Any, coords: Mapping[str, Any] | None
) -> tuple[xr.Dataset, dict[str, Column]]:
    """What a new file holds. It takes no memory."""
    shape = tuple(map(operator.index, np.atleast_1d(shape)))
    dims = [f"{name}_dim{i}" for i in range(len(shape))] if dims is None else [dims] if isinstance(dims, str) else dims
    if min(shape, default=0) < 1 or len(dims) != len(shape) or len(set(dims)) != len(dims):
        raise ValueError(f"{name!r} needs positive sizes and a distinct dim for each, but got {shape} and {dims}.")
    kind = str(dtype).removeprefix("torch.")
    kind = kind if kind == "bfloat16" else np.dtype(kind if str(dtype).startswith("torch.") else dtype).name
    if kind not in STORAGE_DTYPES and np.dtype(kind).kind not in "biu":
        raise TypeError(f"{name!r} can hold floats, integers or bools, not {kind}.")
    fill = round_to(np.array([np.nan], np.float32), kind, name) if kind in STORAGE_DTYPES else np.zeros(1, kind)
    columns = {_VALUES: Column(kind, np.broadcast_to(fill[0], shape))}
    if kind not in STORAGE_DTYPES:
        columns[_WRITTEN] = Column("bool", np.broadcast_to(False, shape))
    return xr.Dataset({key: (dims, column.stored) for key, column in columns.items()}, coords), columns


def create(file: Path, dataset: xr.Dataset, columns: dict[str, Column], start_from: Path | None) -> None:
    """Write a new file, with the values of the file `start_from` if there is one."""
    if start_from is not None:
        earlier = Contents.read(start_from).arrays
        columns = {key: Column(column.kind, earlier[key].mapped()) for key, column in columns.items()}
    write_single(file, dataset, columns)


def has_form(file: Path, dataset: xr.Dataset, columns: dict[str, Column]) -> bool:
    contents, wanted = Contents.read(file), dataset[_VALUES]
    found = contents.arrays[_VALUES]
    same = (found.place[0], tuple(found.dims), found.shape) == (columns[_VALUES].kind, wanted.dims, wanted.shape)
    return same and contents.dataset().coords.to_dataset().equals(dataset.coords.to_dataset())


def is_sealed(file: Path) -> bool:
    return not file.stat().st_mode & stat.S_IWUSR


class Memmap:
    """Assign NumPy arrays or torch tensors to any part of it. Indexing gives a read-only copy."""

    _WRITES: tuple[str, ...] = (_VALUES, _WRITTEN)

    def __init__(self, name: str, file: Path) -> None:
        arrays = Contents.read(file).arrays
        self.name, self.path, self._placed = name, file, arrays[_VALUES]
        self.shape, self.dims, self.dtype = self._placed.shape, tuple(self._placed.dims), self._placed.dtype
        self._maps: dict[str, Any] = {key: arrays[key].mapped("r+") for key in self._WRITES if key in arrays}

    def __setitem__(self, index: Any, values: Any) -> None:
        maps, kind, index, given = self._maps, self._placed.place[0], _plain(index), as_numpy(values)
        if not maps:
            raise RuntimeError(f"{self.name!r} is closed, and can no longer change. Call run.memmap for a new version.")
        if given.dtype.kind not in "biuf":
            raise TypeError(f"{self.name!r} holds {kind}, so it cannot take values of type {given.dtype}.")
        with np.errstate(invalid="ignore"):
            stored = round_to(given, kind, self.name) if kind in STORAGE_DTYPES else given.astype(kind)
        if kind not in STORAGE_DTYPES and not np.array_equal(stored, given):
            raise ValueError(f"{self.name!r} holds {kind}, which cannot represent {given[stored != given].flat[0]}.")
        maps[_VALUES][index] = stored.reshape(given.shape)
        if _WRITTEN in maps:
            maps[_WRITTEN][index] = True

    def __getitem__(self, index: Any) -> np.ndarray:
        values = np.asarray(self._placed[_plain(index)])
        values.flags.writeable = False  # else `array[i][j] = x` would be lost in silence
        return values

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._placed[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def flush(self) -> None:
        """Make what was assigned survive a power cut. It survives a kill without this."""
        for mapped in self._maps.values():
            mapped.flush()

    def close(self) -> None:
        """Seal it. Closing the run does so too."""
        if self._maps:
            self.flush()
            self._maps = {}
            seal_single(self.path)
            self.path.chmod(self.path.stat().st_mode & ~0o222)

    def __enter__(self) -> Memmap:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {size}" for dim, size in zip(self.dims, self.shape, strict=True))
        return f"<memmap {self.name!r} ({sizes}), {self._placed.place[0]}, {'open' if self._maps else 'sealed'}>"


def _plain(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_plain, index))
    return as_numpy(index) if hasattr(index, "detach") else index


def open_memmap(file: Path) -> xr.DataArray:
    contents = Contents.read(file)
    array = contents.dataset()[_VALUES]
    written = contents.arrays.get(_WRITTEN)
    if written is None or written.mapped().all():
        return array
    masked = _Masked(contents.arrays[_VALUES], written).lazily()
    return xr.DataArray(xr.Variable(array.dims, masked, fastpath=True), array.coords)


class _Masked(OuterArray):
    def __init__(self, values: Placed, written: Placed) -> None:
        self._values, self._written, self.shape, self.dtype = values, written, values.shape, np.dtype(float)

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        index = outer_index(picks)
        values = self._values[index]
        if values.dtype.kind in "iu" and ((values > 2**53) | (values < -(2**53))).any():
            raise ValueError(
                "This array has gaps, so it is read as floats, which would round its integers beyond 2^53. Resume the "
                "run, and read or fill it through run.memmap."
            )
        return np.where(self._written[index], values, math.nan).astype(float)
