"""The fixed buffers through which streamed weights pass, and how their stored bytes get into one."""

import errno
import mmap
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..room import free_memory
from .checkpoint import Stored, as_tensor, in_page_cache, read_into
from .plan import ALIGNMENT

Source = Stored | Tensor  # on disk, or in host memory

_PAGE = 4096  # direct reads start and end on one
_EIGHTHS = (1, 3, 5, 7)  # the places in a tensor at which to ask whether it is cached
_RETRY_SECONDS = 60  # before an evicted tensor is let in again, if all fit


def placed(buffer: Tensor, meta: Tensor, alignment: int) -> Tensor:
    """The start of a buffer of bytes, laid out as a weight would be if it were resident."""
    start = (alignment - buffer.data_ptr()) % ALIGNMENT if buffer.is_cpu else 0
    raw = buffer[start : start + meta.nbytes]
    flat = (torch.from_numpy(raw.numpy()) if buffer.is_cpu else raw).view(meta.dtype)
    return flat.as_strided(meta.shape, (meta if meta.is_contiguous() else torch.empty_like(meta)).stride())


def size_in_slot(sources: Sequence[Source]) -> int:
    return sum(_span(source)[1] for source in sources)


def _span(source: Source) -> tuple[int, int]:
    """How far into its first page a source starts, and the bytes of its pages."""
    lead, size = (source.offset % _PAGE, source.meta.nbytes) if isinstance(source, Stored) else (0, source.nbytes)
    return lead, -(-(lead + size) // _PAGE) * _PAGE


class PageCache:
    """Decides how to read from disk.

    Left alone, the kernel meets a cyclic scan larger than RAM by evicting each page just before it is needed again. So
    a tensor is let into its cache only while there is room; one that was evicted is then read around the cache, which
    leaves the others in it.
    """

    def __init__(self) -> None:
        self._admitted: dict[Stored, float] = {}  # when
        self._room = free_memory() * 0.8

    def serves(self, stored: Stored) -> bool:
        """Whether to read this tensor through the cache."""
        with stored.file.opened() as descriptor:
            places = (stored.offset + stored.meta.nbytes * eighth // 8 for eighth in _EIGHTHS)
            return in_page_cache(descriptor, places) or self._admits(stored)

    def _admits(self, stored: Stored) -> bool:
        now, since = time.monotonic(), self._admitted.get(stored)
        if since is None:
            if self._room < stored.meta.nbytes:
                return False
            self._room -= stored.meta.nbytes
        elif now - since < _RETRY_SECONDS or self._room < stored.meta.nbytes:
            return False
        self._admitted[stored] = now
        return True


class HostSlot:
    """For computing on the CPU. Bytes in the page cache are mapped, not copied."""

    def __init__(self, size: int, cache: PageCache) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _prefer_huge_pages(self._memory)
        self._bytes, self._cache = np.frombuffer(self._memory, np.uint8), cache
        self._is_touched = False

    def load(self, sources: Sequence[Source], is_expert: bool = False) -> list[Tensor]:
        """Called on a worker thread. An expert is not mapped, since that would read its neighbours too."""
        stored = [source for source in sources if isinstance(source, Stored)]
        if not is_expert and len(stored) == len(sources) and all(map(self._cache.serves, stored)):
            if self._is_touched:  # the mapping takes this slot's share of the budget
                self._memory.madvise(mmap.MADV_DONTNEED)
                self._is_touched = False
            return list(map(_mapped, stored))
        self._is_touched = True
        places = read_all(sources, self._bytes, lambda stored: is_expert and self._cache.serves(stored))
        return [as_tensor(self._bytes[place], meta_of(source)) for source, place in zip(sources, places, strict=True)]

    def scratch(self) -> Tensor:
        self._is_touched = True
        return torch.from_numpy(self._bytes)

    def arrive(self) -> None:
        """Called before the computation reads what was loaded."""

    def release(self) -> None:
        """Called after it has."""


class CudaSlot:
    """Pinned staging and a buffer on the GPU. Events order the copy stream against the computation."""

    def __init__(self, size: int, cache: PageCache, stream: "torch.cuda.Stream") -> None:
        self._staging = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self._buffer = torch.empty(size, dtype=torch.uint8, device=stream.device)
        self._cache, self._stream = cache, stream
        self._copied, self._used = torch.cuda.Event(), torch.cuda.Event()
        # The allocator knows only the compute stream. Kernels there may still use the buffer's memory, and a copy may
        # still be under way when it is freed.
        self.release()
        self._buffer.record_stream(stream)

    def load(self, sources: Sequence[Source], is_expert: bool = False) -> list[Tensor]:
        self._copied.synchronize()  # the staging buffer's last copy
        places, tensors, start = read_all(sources, self._staging.numpy(), self._cache.serves), [], 0
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(self._used)
            for source, place in zip(sources, places, strict=True):
                target = self._buffer[start : start + place.stop - place.start]
                target.copy_(self._staging[place], non_blocking=True)
                tensors.append(target.view(meta_of(source).dtype).view(meta_of(source).shape))
                start += _span(source)[1]
            self._copied.record(self._stream)
        return tensors

    def scratch(self) -> Tensor:
        self.arrive()
        return self._buffer

    def arrive(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(self._copied)

    def release(self) -> None:
        self._used.record(torch.cuda.current_stream(self._stream.device))


Slot = HostSlot | CudaSlot


def make_slots(count: int, size: int, device: torch.device) -> list[Slot]:
    cache = PageCache()
    if device.type == "cpu":
        return [HostSlot(size, cache) for _ in range(count)]
    stream = torch.cuda.Stream(device)
    return [CudaSlot(size, cache, stream) for _ in range(count)]


def read_all(sources: Sequence[Source], buffer: np.ndarray, through_cache: Callable[[Stored], bool]) -> list[slice]:
    """Put the sources' bytes one after another into a buffer that starts on a page, and say where each lies."""
    places, start = [], 0
    for source in sources:
        lead, span = _span(source)
        places.append(slice(start + lead, start + lead + meta_of(source).nbytes))
        if isinstance(source, Stored):
            _read_pages(source, buffer[start : start + span], lead, through_cache(source))
        else:
            np.copyto(buffer[places[-1]], source.reshape(-1).view(torch.uint8).numpy())
        start += span
    return places


def _read_pages(stored: Stored, pages: np.ndarray, lead: int, through_cache: bool) -> None:
    def read(flags: int) -> None:
        with stored.file.opened(flags) as descriptor:
            if hasattr(os, "posix_fadvise"):  # these bytes, and none after them
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            read_into(descriptor, pages, stored.offset - lead, lead + stored.meta.nbytes)

    try:
        read(0 if through_cache else getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system has no direct reads
            raise
        read(0)


def _mapped(stored: Stored) -> Tensor:
    with stored.file.opened() as descriptor:
        pages, raw = stored.mapped(descriptor)
        _prefer_huge_pages(pages)
        np.bitwise_or.reduce(raw[:: _PAGE * 4])  # take the page faults here, and not in the computation
    return as_tensor(raw, stored.meta)


def _prefer_huge_pages(memory: mmap.mmap) -> None:
    """A file that enters the page cache in 2 MB pieces is almost free to map again."""
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def meta_of(source: Source) -> Tensor:
    return source.meta if isinstance(source, Stored) else source
