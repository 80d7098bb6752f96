"""A checkpoint's file while a call of the model is under way, with the ways to get a tensor's bytes out of it."""

import errno
import mmap
import os
import sys
import weakref
from contextlib import suppress
from functools import cached_property

import numpy as np
from torch import Tensor

from .checkpoint import File, Stored, as_tensor

PAGE = 4096  # direct reads start and end on one
HUGE_PAGE = 2 << 20
# Linux's numbers for advice that Python has no names for.
_POPULATE_READ, _COLLAPSE = (22, 25) if sys.platform == "linux" else (None, None)


class OpenFile:
    """What comes out of it is good only if the file's `check` passes afterwards. It closes when it is dropped."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.descriptor = self._open(0)
        if hasattr(os, "posix_fadvise"):  # a read brings the bytes that it asks for, and none after them
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._reads_directly = hasattr(os, "O_DIRECT")

    def read(self, stored: Stored, pages: np.ndarray, around_cache: bool) -> None:
        """Fill a buffer that starts on a page with the pages of the file in which the tensor lies."""
        lead = stored.offset % PAGE
        where = pages, stored.offset - lead, lead + stored.meta.nbytes
        if around_cache and self._reads_directly:
            try:
                return self._file.read_into(self._direct, *where)
            except OSError as error:
                # The file system has no direct reads, or it needs larger blocks, or it ended one within a block.
                if error.errno != errno.EINVAL:
                    raise
                self._reads_directly = False
        return self._file.read_into(self.descriptor, *where)

    def view(self, stored: Stored) -> Tensor:
        """The tensor in the page cache's own memory. It counts as this process's from its first use until `unmap`."""
        return as_tensor(self._bytes(stored), stored.meta)

    def touch(self, stored: Stored) -> None:
        """Map its pages and wait for the disk, while other threads run."""
        self._file.check()  # a page beyond the end of the file would kill the process
        np.bitwise_or.reduce(self._bytes(stored)[:: 4 * PAGE])

    def map(self, stored: Stored) -> None:
        """Map its cached pages all at once, which is quicker than a fault for every few."""
        _advise(self._mapping, _POPULATE_READ, *_whole_units(stored, mmap.PAGESIZE))

    def unmap(self, stored: Stored) -> None:
        """A fault maps a page's neighbours too, but none outside its huge page."""
        self._mapping.madvise(mmap.MADV_DONTNEED, *_whole_units(stored, HUGE_PAGE))

    def gather(self, stored: Stored) -> None:
        """Have the system move its cached pages into huge ones, if it can. Those are almost free to map."""
        _advise(self._mapping, _COLLAPSE, *_whole_units(stored, HUGE_PAGE))

    @cached_property
    def _direct(self) -> int:
        return self._open(os.O_DIRECT)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        with self._file.opened() as descriptor:  # its own, which reads ahead
            mapping = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        prefer_huge_pages(mapping, 0, len(mapping))
        return mapping

    def _bytes(self, stored: Stored) -> np.ndarray:
        return np.frombuffer(self._mapping, np.uint8, stored.meta.nbytes, stored.offset)

    def _open(self, flags: int) -> int:
        descriptor = self._file.open(flags)
        weakref.finalize(self, os.close, descriptor)
        self._file.check(descriptor)
        return descriptor


def prefer_huge_pages(memory: mmap.mmap, start: int, length: int) -> None:
    _advise(memory, getattr(mmap, "MADV_HUGEPAGE", None), start, length)


def _advise(memory: mmap.mmap, advice: int | None, start: int, length: int) -> None:
    """Give advice that only saves time, and that the system may not know."""
    if advice is not None:
        with suppress(OSError):
            memory.madvise(advice, start, length)


def _whole_units(stored: Stored, unit: int) -> tuple[int, int]:
    """The start and length of the units of the file in which a tensor lies."""
    lead = stored.offset % unit
    return stored.offset - lead, -(-(lead + stored.meta.nbytes) // unit) * unit
