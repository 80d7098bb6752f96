"""The fixed buffers through which streamed weights pass, and how their stored bytes get into one."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .checkpoint import Stored, as_tensor
from .open_files import HUGE_PAGE, PAGE, prefer_huge_pages
from .page_cache import PageCache, Route
from .plan import ALIGNMENT, MOST_SLOTS
from .readers import Step

Source = Stored | Tensor  # on disk, or in host memory

# A direct read of so many bytes is enough requests to keep a disk busy. A second one would only share the disk, and
# delay the weight that is needed first. Between smaller reads the disk would pause, so two go at once.
_LARGE_READ = 8 << 20


@dataclass(frozen=True)
class Load:
    """How some sources become tensors. It can be carried out any number of times while its files are open."""

    tensors: list[Tensor]
    reading: list[Step] = field(default_factory=list)  # for a reader, ahead of their use
    before: list[Step] = field(default_factory=list)  # for the thread that computes, just before it uses them
    after: list[Step] = field(default_factory=list)  # and when it has
    readers: int = MOST_SLOTS  # how many such loads to read at once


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
    lead, size = (source.offset % PAGE, source.meta.nbytes) if isinstance(source, Stored) else (0, source.nbytes)
    return lead, -(-(lead + size) // PAGE) * PAGE


class HostSlot:
    """For computing on the CPU. Bytes in the page cache are mapped, not copied."""

    def __init__(self, size: int, cache: PageCache) -> None:
        # A disk fills huge pages faster than small ones. A last, partial one would exceed the budget.
        self._memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        reserved = np.frombuffer(self._memory, np.uint8)
        start = -reserved.ctypes.data % HUGE_PAGE
        prefer_huge_pages(self._memory, start, size - size % HUGE_PAGE)
        self._bytes, self._cache = reserved[start : start + size], cache
        self._is_touched = False
        self._loads: dict[tuple[object, ...], Load] = {}

    def load(self, sources: Sequence[Source], is_expert: bool = False) -> Load:
        """An expert is not mapped, since that would read its neighbours too; and they are too many to keep loads of."""
        routes = _routes(sources, self._cache)
        is_mapped = not (is_expert or Route.AROUND in routes or None in routes)
        if is_mapped and self._is_touched:  # the mapping takes this slot's share of the budget
            self._memory.madvise(mmap.MADV_DONTNEED)
        self._is_touched = not is_mapped
        if (load := self._loads.get(key := (*map(id, sources), *routes))) is None:
            load = self._mapped(sources, routes) if is_mapped else self._read(sources, routes, is_expert)
            if not is_expert:
                self._loads[key] = load
        return load

    def scratch(self) -> Tensor:
        self._is_touched = True
        return torch.from_numpy(self._bytes)

    def release(self) -> None:
        """Called after the computation has read what was loaded."""

    def forget(self) -> None:
        """Drop the loads that were kept for another time, which hold their files open."""
        self._loads.clear()

    def _read(self, sources: Sequence[Source], routes: Sequence[Route | None], is_expert: bool) -> Load:
        steps, places = _reads(sources, routes, self._bytes, self._cache)
        pairs = zip(sources, places, strict=True)
        tensors = [as_tensor(self._bytes[place], meta_of(source)) for source, place in pairs]
        if is_expert:
            return Load(tensors, steps)
        return Load(tensors, steps, readers=1 if len(self._bytes) >= _LARGE_READ else 2)

    def _mapped(self, sources: Sequence[Source], routes: Sequence[Route | None]) -> Load:
        load = Load([])
        for stored, route in zip(sources, routes, strict=True):
            assert isinstance(stored, Stored)
            file = self._cache.opened(stored.file)
            load.tensors.append(file.view(stored))
            if route is Route.CACHED:
                load.before.append(partial(self._cache.map, stored, file))
            else:
                load.reading.append(partial(file.touch, stored))
            load.after.append(partial(file.unmap, stored))
        return load


class CudaSlot:
    """Pinned staging and a buffer on the GPU. Events order the copy stream against the computation."""

    def __init__(self, size: int, cache: PageCache, stream: torch.cuda.Stream) -> None:
        self._staging = torch.empty(size, dtype=torch.uint8, pin_memory=True, device="cpu")
        self._buffer = torch.empty(size, dtype=torch.uint8, device=stream.device)
        self._cache, self._stream = cache, stream
        self._copied, self._used = torch.cuda.Event(), torch.cuda.Event()
        # The allocator knows only the compute stream. Kernels there may still use the buffer's memory, and a copy may
        # still be under way when it is freed.
        self.release()
        self._buffer.record_stream(stream)

    def load(self, sources: Sequence[Source], is_expert: bool = False) -> Load:
        reads, places = _reads(sources, _routes(sources, self._cache), self._staging.numpy(), self._cache)
        targets, tensors, start = [], [], 0
        for source in sources:
            meta = meta_of(source)
            targets.append(slice(start, start + meta.nbytes))
            tensors.append(self._buffer[targets[-1]].view(meta.dtype).view(meta.shape))
            start += _span(source)[1]
        # The staging buffer is free once its last copy has ended.
        return Load(tensors, [self._copied.synchronize, *reads, partial(self._send, places, targets)], [self._arrive])

    def scratch(self) -> Tensor:
        self._arrive()
        return self._buffer

    def release(self) -> None:
        self._used.record(torch.cuda.current_stream(self._stream.device))

    def forget(self) -> None:
        """It keeps no loads."""

    def _send(self, places: list[slice], targets: list[slice]) -> None:
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(self._used)
            for place, target in zip(places, targets, strict=True):
                self._buffer[target].copy_(self._staging[place], non_blocking=True)
            self._copied.record(self._stream)

    def _arrive(self) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(self._copied)


Slot = HostSlot | CudaSlot


def make_slots(count: int, size: int, device: torch.device, cache: PageCache) -> list[Slot]:
    if device.type == "cpu":
        return [HostSlot(size, cache) for _ in range(count)]
    stream = torch.cuda.Stream(device)
    return [CudaSlot(size, cache, stream) for _ in range(count)]


def _routes(sources: Sequence[Source], cache: PageCache) -> list[Route | None]:
    """A source in host memory has none."""
    return [cache.route(source) if type(source) is Stored else None for source in sources]


def _reads(
    sources: Sequence[Source], routes: Sequence[Route | None], buffer: np.ndarray, cache: PageCache
) -> tuple[list[Step], list[slice]]:
    """Steps that put the sources one after another into a buffer that starts on a page, and where each then lies."""
    steps: list[Step] = []
    places, start = [], 0
    for source, route in zip(sources, routes, strict=True):
        lead, span = _span(source)
        places.append(slice(start + lead, start + lead + meta_of(source).nbytes))
        if isinstance(source, Stored):
            file = cache.opened(source.file)
            steps.append(partial(file.read, source, buffer[start : start + span], route is Route.AROUND))
        else:
            steps.append(partial(_copy, source, buffer[places[-1]]))
        start += span
    return steps, places


def _copy(source: Tensor, target: np.ndarray) -> None:
    np.copyto(target, source.reshape(-1).view(torch.uint8).numpy())


def meta_of(source: Source) -> Tensor:
    return source.meta if isinstance(source, Stored) else source
