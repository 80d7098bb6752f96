"""Reading rows from one shard at the offsets that the index gives, with no HDF5 call.

A shard is open only for the length of one read. So there is no limit on their number, no state to carry to another
process, no mapped memory that adds up, and a shard that was deleted or cut short is noticed at the next read.
Whatever is read is verified against its checksums, in shards that have them.
"""

import itertools
import mmap
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .blocks import Blocks
from .columns import decode, read_table, stored_dtype
from .errors import StoreError, damaged_shard
from .manifest import Entry, Manifest
from .shard import CHECKED_BYTES

_FEW_ROWS = 48  # up to here, a system call for each row is cheaper than mapping the file
_SPARSE = 32  # with fewer than one row in this many wanted, the kernel's read-ahead is wasted


def size_fault(folder: Path, entry: Entry) -> str | None:
    """What a look at the folder alone shows to be wrong with a shard."""
    try:
        size = os.stat(f"{folder}/{entry.file}").st_size  # noqa: PTH116  (a Path for each shard doubles the time)
    except FileNotFoundError:
        return "is missing"
    return None if size == entry.size else f"is damaged: it has {size:,} bytes where {entry.size:,} were written"


class ShardReader:
    """One open shard, as a context manager."""

    def __init__(self, folder: Path, generation: str, entry: Entry) -> None:
        self._folder, self._entry = folder, entry
        try:
            self._descriptor = os.open(f"{folder}/{entry.file}", os.O_RDONLY)
        except FileNotFoundError:
            if Manifest.read(folder).generation != generation:
                raise StoreError(
                    f"The store {folder} was overwritten after this Dataset was opened. Open it again."
                ) from None
            raise self._damaged() from None
        intact = os.lseek(self._descriptor, 0, os.SEEK_END) == entry.size
        if not intact or zlib.crc32(os.pread(self._descriptor, CHECKED_BYTES, 0)) != entry.checksum:
            os.close(self._descriptor)
            raise self._damaged()

    def __enter__(self) -> ShardReader:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, name: str, slabs: Sequence[int], rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, of shape (slabs, rows, *row_shape), from an array seen as (slab, row, *row_shape).

        A slab is all the rows of one layer. `rows` are sorted, and each `out[i]` is contiguous.
        """
        place = self._entry.arrays[name]
        raw, table = stored_dtype(place), self._table(name)
        for slab, target in zip(slabs, out, strict=True):
            if raw == out.dtype:
                self._gather(name, slab, rows, target)
            else:
                target[...] = decode(place[0], self._gather(name, slab, rows, np.empty(target.shape, raw)), table)

    def elements(self, name: str, index: slice | np.ndarray) -> np.ndarray:
        """Of an array with one axis, which need not be that of the rows. An array of indices is sorted."""
        place, blocks = self._entry.arrays[name], self._blocks(name)
        assert blocks is not None  # format 1 has no such arrays
        raw = stored_dtype(place)
        out = np.empty(index.stop - index.start if isinstance(index, slice) else len(index), raw)
        if out.size:
            if isinstance(index, slice):
                self._read_run(place[1] + index.start * raw.itemsize, out.view(np.uint8))
            else:
                self._read_scattered(place[1], index, out.view(np.uint8).reshape(len(out), -1))
            if not blocks.are_intact(self._descriptor, blocks.touched([blocks.size // raw.itemsize], index)):
                raise self._wrong_values(name)
        return decode(place[0], out, None)

    def verify(self) -> None:
        """Read every value, and raise if one is damaged."""
        for name in self._entry.arrays:
            if (blocks := self._blocks(name)) and not blocks.are_intact(self._descriptor):
                raise self._wrong_values(name)
            self._table(name)

    def _blocks(self, name: str) -> Blocks | None:
        entry = self._entry
        return Blocks.of(entry.arrays[name], entry.blocks[name], entry.salt) if entry.blocks else None

    def _table(self, name: str) -> np.ndarray | None:
        place, blocks = self._entry.arrays[name], self._entry.blocks
        if place[0] != "table":
            return None
        if (table := read_table(self._descriptor, place, blocks[name][-1] if blocks else None)) is None:
            raise self._wrong_values(name)
        return table

    def _gather(self, name: str, slab: int, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        if not out.size:
            return out
        flat = out.reshape(len(rows), -1).view(np.uint8)
        row_bytes, above = flat.shape[1], slab * self._entry.rows
        offset, first = self._entry.arrays[name][1] + above * row_bytes, int(rows[0])
        if is_run := rows[-1] - first + 1 == len(rows) and (rows[1:] > rows[:-1]).all():
            self._read_run(offset + first * row_bytes, flat.reshape(-1))
        else:
            self._read_scattered(offset, rows, flat)
        if (blocks := self._blocks(name)) is None:
            return out
        if blocks.block == row_bytes:
            intact = blocks.match(self._descriptor, above + rows, flat)
        else:
            index = slice(above + first, above + first + len(rows)) if is_run else above + rows
            intact = blocks.are_intact(self._descriptor, blocks.touched([blocks.size // row_bytes], index))
        if not intact:
            raise self._wrong_values(name)
        return out

    def _read_scattered(self, offset: int, rows: np.ndarray, flat: np.ndarray) -> None:
        row_bytes = flat.shape[1]
        if len(rows) <= _FEW_ROWS:
            offsets = (rows * row_bytes + offset).tolist()
            if sum(map(os.preadv, itertools.repeat(self._descriptor), zip(flat), offsets)) != flat.nbytes:  # type: ignore[arg-type]
                raise self._damaged()
        else:
            with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as mapped:
                if len(rows) * _SPARSE < rows[-1] - rows[0]:
                    mapped.madvise(mmap.MADV_RANDOM)
                # "clip" spares `take` a buffered copy; the rows are in range.
                np.ndarray((rows[-1] + 1, row_bytes), np.uint8, mapped, offset).take(rows, 0, flat, "clip")

    def _read_run(self, offset: int, out: np.ndarray) -> None:
        done = 0
        while done < out.size:  # one call reads 2 GB at most
            count = os.preadv(self._descriptor, [out[done:].data], offset + done)
            if not count:
                raise self._damaged()
            done += count

    def _wrong_values(self, name: str) -> StoreError:
        return self._damaged(f"is damaged: values of {name!r} do not match their checksum")

    def _damaged(self, fault: str = "is damaged: it does not begin as it was written") -> StoreError:
        return damaged_shard(self._folder / self._entry.file, size_fault(self._folder, self._entry) or fault)
