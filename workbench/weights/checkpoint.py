"""Tensors in safetensors files, read in place."""

import json
import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .finding import safetensors_of

PIECE = 4 << 20  # bytes of a weight that are read at once, where it is not needed whole
_ROWS_ASKED = 16  # how many of the wanted rows to ask the page cache about
_CLOSE = 8  # rows at most so far apart are gathered from a mapping, which saves a system call for each
_GONE = "is gone, and an offloaded model reads from it"
_CHANGED = "was changed or cut short after the model was loaded"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class File:
    """A file as it was when the model was loaded. Weights from any other version of it would be silently wrong."""

    def __init__(self, path: Path) -> None:
        if not hasattr(os, "preadv"):
            raise OSError("Offloading to disk needs Linux or macOS. On Windows, use WSL.")
        self.path = path.absolute()
        self.version, self._name = _version(self.path.stat()), str(self.path)

    def open(self, flags: int = 0) -> int:
        """A descriptor. What is read from it is good only if `check` passes afterwards."""
        try:
            return os.open(self.path, os.O_RDONLY | flags)
        except FileNotFoundError:
            raise self._error(_GONE) from None

    @contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = self.open()
        try:
            self.check(descriptor)
            yield descriptor
            self.check(descriptor)
        finally:
            os.close(descriptor)

    def check(self, descriptor: int | None = None) -> None:
        """Raise if the file that is open, or else the one at the path, is not that version."""
        try:
            status = os.stat(self._name if descriptor is None else descriptor)  # noqa: PTH116 (it may be a descriptor)
        except FileNotFoundError:
            raise self._error(_GONE) from None
        if _version(status) != self.version:
            raise self._error(_CHANGED)

    def read_into(self, descriptor: int, buffer: np.ndarray, offset: int, needed: int | None = None) -> None:
        """A read may give fewer bytes than were asked for. Only the first `needed` bytes must exist."""
        done, needed = 0, len(buffer) if needed is None else needed
        while done < needed:
            if not (count := os.preadv(descriptor, [buffer[done:].data], offset + done)):
                raise self._error(_CHANGED)
            done += count

    def _error(self, what: str) -> OSError:
        return OSError(f"The checkpoint {self.path} {what}. Load it again.")


@dataclass(frozen=True, eq=False)
class Stored:
    """One tensor of a file. `meta` has its shape and dtype."""

    file: File
    offset: int
    meta: Tensor

    def read(self) -> Tensor:
        raw = np.empty(self.meta.nbytes, np.uint8)
        with self.file.opened() as descriptor:
            self.file.read_into(descriptor, raw, self.offset)
        return as_tensor(raw, self.meta)

    def __getitem__(self, index: int) -> Stored:
        return Stored(self.file, self.offset + index * self.meta[0].nbytes, self.meta.new_empty(self.meta.shape[1:]))

    def part(self, start: int, stop: int) -> Stored:
        """A run of entries of the first axis."""
        return Stored(self.file, self.offset + start * self.meta[0].nbytes, self.meta[start:stop])

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the first axis, each with its values."""
        step = max(1, PIECE // self.meta[0].nbytes)
        for start in range(0, len(self.meta), step):
            yield slice(start, start + step), self.part(start, start + step).read()

    def rows(self, indices: np.ndarray) -> Tensor:
        """Just these entries of the first axis, which ascend."""
        size, result = self.meta[0].nbytes, self.meta.new_empty(len(indices), *self.meta.shape[1:], device="cpu")
        if not result.numel():
            return result
        raw, offsets = result.view(len(indices), -1).view(torch.uint8).numpy(), self.offset + indices * size
        with self.file.opened() as descriptor:
            if in_page_cache(descriptor, offsets[:: -(-len(offsets) // _ROWS_ASKED)].tolist()) is False:
                firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)  # of runs; the disk works on all at once
                for offset, count in zip(offsets[firsts].tolist(), np.diff([*firsts, len(raw)]).tolist(), strict=True):
                    os.posix_fadvise(descriptor, offset, count * size, os.POSIX_FADV_WILLNEED)
            if indices[-1] - indices[0] < _CLOSE * len(indices):
                pages, values = self.part(int(indices[0]), int(indices[-1]) + 1).mapped(descriptor)
                pages.madvise(mmap.MADV_RANDOM)
                np.take(values.reshape(-1, size), indices - indices[0], 0, raw, "clip")
            else:
                for row, offset in zip(raw, offsets.tolist(), strict=True):
                    self.file.read_into(descriptor, row, offset)
        return result

    def mapped(self, descriptor: int) -> tuple[mmap.mmap, np.ndarray]:
        """Its pages, and its bytes among them."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(descriptor, lead + self.meta.nbytes, prot=mmap.PROT_READ, offset=self.offset - lead)
        return pages, np.frombuffer(pages, np.uint8, offset=lead)


def in_page_cache(descriptor: int, offsets: Iterable[int]) -> bool | None:
    """Whether these bytes are, or None if there is no telling. From here on, the descriptor reads nothing ahead."""
    if not hasattr(os, "RWF_NOWAIT"):
        return None
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        return all(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) for offset in offsets)
    except BlockingIOError:
        return False
    except OSError:  # a file system that cannot tell, such as one in memory
        return None


def as_tensor(raw: np.ndarray, like: Tensor) -> Tensor:
    """The bytes as a tensor, without a copy, wherever they lie and even if they are read-only."""
    return (
        torch.from_dlpack(raw).view(like.dtype).view(like.shape) if len(raw) else torch.empty_like(like, device="cpu")
    )


def tensors_of(path: Path) -> dict[str, Stored]:
    file = File(path)
    try:
        safe_open(path, "numpy")  # checks the header against the file's length
    except SafetensorError as error:
        raise OSError(f"The checkpoint {path} is damaged or cut short ({error}). Download or save it again.") from None
    with path.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise ValueError(
            f"The checkpoint {path} holds quantised weights ({', '.join(unknown)}), which cannot be offloaded."
        )
    return {
        name: Stored(
            file,
            8 + length + entry["data_offsets"][0],
            torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta"),
        )
        for name, entry in header.items()
    }


def checkpoint_of(name: str, variant: str | None = None, **where: Any) -> dict[str, Stored]:
    """All tensors of a model in a folder or on the hub, in one file or several."""
    return {key: stored for file in safetensors_of(name, variant, **where) for key, stored in tensors_of(file).items()}


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
