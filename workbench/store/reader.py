"""Opening a store as one lazy Dataset: `open_store`, and the `workbench` engine of xarray.

Opening reads the manifest and the index, and asks for each shard's size. Coordinates are as lazy as activations.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendEntrypoint

from .errors import StoreError, damaged_shard
from .lazy import OuterArray, picks_all
from .lazy_sparse import LazySparseArray
from .manifest import Entry, Index, Manifest
from .schema import RAGGED_DIM, Schema
from .selection import LENGTH, SAMPLE_COUNT, TOKENS_HELD
from .shard_reader import ShardReader, size_fault
from .sparse.captured import ReadPart, part_name

_CHUNK_VALUES = 1 << 23
_STEP_BYTES = 8 << 20  # the most that is read at a time where only a part of each row is kept


def open_store(path: str | os.PathLike[str], *, chunks: Any = None, skip_damaged: bool = False) -> xr.Dataset:
    """Open the samples that a store holds now, without reading them. It may still be being written.

    Values are verified as they are read, and damage raises a `StoreError`. See docs/store.md.

    Parameters
    ----------
    path
        The store's folder, as given to `capture(to=...)`.
    chunks
        As in `xarray.open_dataset`. `{}` gives Dask arrays with one chunk for each shard, or with
        smaller ones if the store has a sparse variable.
    skip_damaged
        Read the whole store once, and leave out the samples of missing or damaged shards, with a warning.

    Returns
    -------
    xarray.Dataset
        A lazy Dataset, laid out like a capture in memory. Its attribute `complete` is 1 if the capture ran to its end.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> _ = wb.capture(model, ["Good morning", "Thank you"], "post_mlp", layers=[0], to="acts")
    >>> wb.open_store("acts")["post_mlp"].shape
    (1, 4, 768)
    """
    return xr.open_dataset(path, engine=WorkbenchBackend, chunks=chunks, skip_damaged=skip_damaged)


class WorkbenchBackend(BackendEntrypoint):
    description = "Open a store of activations written by precompute-workbench"
    open_dataset_parameters = ("filename_or_obj", "drop_variables", "skip_damaged")

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: str | Iterable[str] | None = None, skip_damaged: bool = False
    ) -> xr.Dataset:
        folder = Path(filename_or_obj).expanduser().absolute()
        acts = _of_current_generation(folder, lambda manifest: _open_generation(folder, manifest, skip_damaged))
        return acts.drop_vars(drop_variables or [], errors="ignore")

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        try:
            Manifest.read(Path(filename_or_obj).expanduser())
        except OSError, TypeError, ValueError:
            return False
        return True


def check_store(folder: Path) -> None:
    """Raise what opening it would: the index is damaged, or a shard is missing or cut short."""
    _of_current_generation(folder, lambda manifest: check_shards(folder, Index.read(folder, manifest).entries))


def _of_current_generation[T](folder: Path, read: Callable[[Manifest], T]) -> T:
    while True:
        manifest = Manifest.read(folder)
        try:
            return read(manifest)
        except StoreError:  # unless an overwrite finished meanwhile, and took this generation's files
            if Manifest.read(folder).generation == manifest.generation:
                raise


def _open_generation(folder: Path, manifest: Manifest, skip_damaged: bool) -> xr.Dataset:
    index = Index.read(folder, manifest)
    entries = _readable(folder, manifest, index.entries) if skip_damaged else index.entries
    check_shards(folder, entries)
    acts = xr.Dataset()
    if (schema := index.schema) is not None:
        shards = _Shards(folder, manifest.generation, entries)
        kinds = {name: _StoredArray if schema.fields[name].widths is None else _Sparse for name in schema.row_fields}
        acts = schema.dataset({name: kind(shards, schema, name).lazily() for name, kind in kinds.items()})
        preferred = {schema.row_dim: _chunks(schema, entries) or 1}
        for name in schema.row_fields:
            acts.variables[name].encoding["preferred_chunks"] = preferred
        if "position" in acts.coords and LENGTH not in acts.coords:
            acts.variables["position"].encoding[TOKENS_HELD] = manifest.origin.get("tokens", "all")
        if manifest.shards == len(entries):
            acts.variables["sample"].encoding[SAMPLE_COUNT] = sum(entry.samples for entry in entries)
    acts.attrs = {**manifest.attrs, **acts.attrs, "complete": int(manifest.shards == len(entries))}
    return acts


def _chunks(schema: Schema, entries: list[Entry]) -> tuple[int, ...]:
    """One for each shard. Dask's chunks are dense, so where a variable is sparse they are cut smaller."""
    sparse = [math.prod(schema.shape(name, 1)) for name, field in schema.fields.items() if field.widths is not None]
    if not sparse:
        return tuple(entry.rows for entry in entries)
    most = max(1, _CHUNK_VALUES // max(sparse))
    return tuple(min(most, entry.rows - start) for entry in entries for start in range(0, entry.rows, most))


def check_shards(folder: Path, entries: Iterable[Entry]) -> None:
    for entry in entries:
        if fault := size_fault(folder, entry):
            raise damaged_shard(folder / entry.file, fault)


def _readable(folder: Path, manifest: Manifest, entries: list[Entry]) -> list[Entry]:
    readable, skipped = [], []
    for entry in entries:
        try:
            with ShardReader(folder, manifest.generation, entry) as shard:
                shard.verify()
            readable.append(entry)
        except StoreError:
            skipped.append(entry)
    if skipped:
        if Manifest.read(folder).generation != manifest.generation:
            raise StoreError(f"The store {folder} was overwritten while it was being opened.")
        files = ", ".join(entry.file for entry in skipped)
        samples = sum(entry.samples for entry in skipped)
        warnings.warn(f"Left out {samples} samples of {folder}, in the damaged shards {files}.", stacklevel=5)
    return readable


class _Shards:
    """The shards that were committed when a Dataset was opened."""

    def __init__(self, folder: Path, generation: str, entries: list[Entry]) -> None:
        self.folder, self.generation, self.entries = folder, generation, entries
        self.starts = np.cumsum([0, *(entry.rows for entry in entries)])


class _Sparse(LazySparseArray):
    """One sparse variable, across all shards."""

    def __init__(self, shards: _Shards, schema: Schema, name: str) -> None:
        field = schema.fields[name]
        super().__init__(schema.shape(name, int(shards.starts[-1])), field.dtype, field.widths)
        self._shards, self._name = shards, name

    def files(self, slab: int, rows: np.ndarray) -> Iterator[tuple[ReadPart, np.ndarray]]:
        shards = self._shards
        cuts = np.searchsorted(rows, shards.starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            entry = shards.entries[number]
            own = rows[cuts[number] : cuts[number + 1]] - shards.starts[number] + slab * entry.rows
            with ShardReader(shards.folder, shards.generation, entry) as shard:
                yield partial(self._read_part, shard), own

    def _read_part(self, shard: ShardReader, part: str, index: slice | np.ndarray) -> np.ndarray:
        return shard.elements(part_name(self._name, part), index)


class _StoredArray(OuterArray):
    """One variable or coordinate, across all shards."""

    def __init__(self, shards: _Shards, schema: Schema, name: str) -> None:
        field = schema.fields[name]
        self.shape = schema.shape(name, int(shards.starts[-1]))
        self.dtype = np.dtype(field.dtype)
        self._shards, self._name, self._past_end = shards, name, field.past_end
        self._axis = field.dims.index(schema.row_dim)
        self._row_dims = field.dims[self._axis + 1 :]

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        axis, starts = self._axis, self._shards.starts
        rows, within = picks[axis], picks[axis + 1 :]
        slabs = np.ravel_multi_index(np.ix_(*picks[:axis]), self.shape[:axis]).ravel().tolist() if axis else [0]
        out = np.empty((len(slabs), len(rows), *map(len, within)), self.dtype)
        # Each shard is visited once, in the order of its bytes; `order` says where in `out` its rows belong.
        order = None if (rows[1:] >= rows[:-1]).all() else np.argsort(rows)
        ascending = rows if order is None else rows[order]
        cuts = np.searchsorted(ascending, starts)
        row_shape = self.shape[axis + 1 :]
        is_whole = all(map(picks_all, within, row_shape, strict=False))
        step = max(1, _STEP_BYTES // (len(slabs) * math.prod(row_shape) * self.dtype.itemsize))
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            entry = self._shards.entries[number]
            stored_shape = self._stored_shape(entry)
            as_stored = is_whole and stored_shape == row_shape
            first, last = cuts[number : number + 2].tolist()
            with ShardReader(self._shards.folder, self._shards.generation, entry) as shard:
                if as_stored and order is None:
                    local = ascending[first:last] - starts[number]
                    shard.read(self._name, slabs, local, out[:, first:last])
                    continue
                for start in range(first, last, step):
                    span = slice(start, min(start + step, last))
                    block = np.empty((len(slabs), span.stop - start, *stored_shape), self.dtype)
                    shard.read(self._name, slabs, ascending[span] - starts[number], block)
                    out[:, span if order is None else order[span]] = block if as_stored else self._cut(block, within)
        return out

    def _stored_shape(self, entry: Entry) -> tuple[int, ...]:
        sizes = zip(self._row_dims, self.shape[self._axis + 1 :], strict=True)
        return tuple(entry.keys if dim == RAGGED_DIM else size for dim, size in sizes)

    def _cut(self, block: np.ndarray, within: list[np.ndarray]) -> np.ndarray:
        """The picked part of each row, with `past_end` for keys beyond this shard's width."""
        for axis, pick in enumerate(within, start=2):
            width = block.shape[axis]
            if not picks_all(pick, width):
                block = block.take(pick, axis, mode="clip")
                if (beyond := pick >= width).any():
                    np.moveaxis(block, axis, 0)[beyond] = self._past_end
        return block
