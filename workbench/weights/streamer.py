"""Brings each streamed weight whole into a slot by the time the model needs it, from disk or from host memory.

It reads ahead in the order in which the last whole pass used the weights (before that, the order of their definition).
Its threads live only while a call of the model is under way.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.trials import is_trial
from .checkpoint import Stored
from .drafts import LowBit
from .lockstep import wait_for_turn
from .noise import Noise
from .page_cache import PageCache
from .plan import ALIGNMENT, Plan
from .readers import Job, Readers
from .recipes import Recipe
from .row_cache import RowCache, share_out
from .slots import Load, Slot, Source, make_slots, meta_of, placed

# Only weights whose names start with one of these will be needed.
only_needed: ContextVar[tuple[str, ...]] = ContextVar("only_needed", default=("",))
_used: ContextVar[dict[Weight, None] | None] = ContextVar("used", default=None)


@dataclass(eq=False)
class Weight:
    name: str
    recipe: Recipe  # over Stored tensors, or tensors in host memory
    alignment: int  # of its first byte when resident, which can decide how a product is rounded
    is_lookup: bool  # a table that is read by the row
    draft: tuple[tuple[int, ...], LowBit] | None = None  # the strides of a view, and that view's low-bit copy
    is_routed: bool = False  # a stack of experts, which are brought one by one
    is_expert: bool = False  # one of those
    experts: Sequence[Weight] = ()  # of a stack that is streamed
    by_neuron: Weight | None = None  # its copy with a row for each neuron, if only the active ones are brought
    project: Callable[..., Tensor] | None = None  # what then computes its layer's output
    cache: RowCache = field(init=False)  # of its experts or neurons, if it has either
    sources: list[Source] = field(init=False)
    streamer: Streamer = field(init=False)

    def __post_init__(self) -> None:
        self.sources = self.recipe.sources()

    @property
    def is_read_in_part(self) -> bool:
        """Whether a token needs only some of it, which cannot be known ahead."""
        return self.is_routed or self.by_neuron is not None

    def split(self) -> list[Weight]:
        """A weight for each expert, or none if they cannot be read apart."""
        meta = self.recipe.meta
        recipes = [self.recipe.select(index) for index in range(len(meta))]
        if not meta.is_contiguous() or meta[0].nbytes % ALIGNMENT or None in recipes:
            return []
        return [Weight(self.name, each, self.alignment, False, is_expert=True) for each in recipes if each is not None]

    def is_used_as_stored(self, device: torch.device) -> bool:
        source = self.recipe.cast_source()
        if source is None or meta_of(source).dtype != self.recipe.meta.dtype or not self.recipe.meta.is_contiguous():
            return False
        return device.type != "cpu" or self.alignment == getattr(source, "offset", 0) % ALIGNMENT

    @property
    def stored_bytes(self) -> int:
        return sum(meta_of(source).nbytes for source in self.sources)


@dataclass
class _Transfer:
    weight: Weight
    slot: Slot
    load: Load
    job: Job | None  # the load's reading, if it has any
    tensor: Tensor | None = None


class Streamer:
    def __init__(self, weights: Sequence[Weight], plan: Plan, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.bytes_moved, self.seconds_waiting = 0, 0.0
        for weight in weights:
            weight.streamer, weight.experts = self, weight.split() if weight.is_routed else ()
        partly_read = [weight for weight in weights if weight.is_read_in_part]
        tables = [(table.recipe.meta, table.alignment) for table in (each.by_neuron or each for each in partly_read)]
        for weight, cache in zip(partly_read, share_out(plan.cache_size, tables, device), strict=True):
            weight.cache = cache
        self.plan, self.draft_bits = plan, plan.draft_bits
        self._page_cache = PageCache()
        self._slots = make_slots(plan.slots, plan.slot_size, device, self._page_cache) if weights else []
        self._work = torch.empty(plan.work_size, dtype=torch.uint8, device=device)
        self._targets: dict[Weight, Tensor | None] = {}
        self._transfers: deque[_Transfer] = deque()  # the first is the weight in use
        self._learn([weight for weight in weights if not weight.is_lookup])
        self._last, self._seen_most = -1, 0
        self.lock, self._noise = threading.RLock(), Noise()
        self._calls = self._loops = 0
        self._readers: dict[int, Readers] = {}  # by how many threads they have

    def __deepcopy__(self, _: Any) -> Streamer:
        return self  # copies of a model share its files

    def __reduce__(self) -> tuple[Any, ...]:
        if self.weights:
            raise TypeError("An offloaded model cannot be pickled. Save its state_dict(), or load it again by name.")
        return Streamer, ([], self.plan, self.device)

    @contextmanager
    def running(self, loops: bool = False) -> Iterator[None]:
        """Read ahead while inside. If the model `loops`, as in decoding, its first weight follows its last."""
        with self.lock:
            self._calls, self._loops = self._calls + 1, self._loops + loops
        try:
            yield
        finally:
            with self.lock:
                self._calls, self._loops = self._calls - 1, self._loops - loops
                if not self._calls:
                    self._stop()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Read ahead while inside, and learn the order in which this forward pass uses the weights."""
        used: dict[Weight, None] = {}
        token = _used.set(used)
        try:
            with self.running():
                yield
        finally:
            _used.reset(token)
        with self.lock:
            # A pass that started late uses fewer weights than a whole one, and says nothing about the order.
            if len(used) > self._seen_most:
                self._seen_most = len(used)
                self._learn(list(used))

    @contextmanager
    def holding(self, weight: Weight) -> Iterator[Tensor]:
        """The weight's values, which are good until the block ends."""
        with self.in_turn(weight, weight):
            if weight.is_lookup or weight.is_routed:  # no slot is large enough for all of it
                self.bytes_moved += 0 if is_trial.get() else weight.stored_bytes
                yield whole(weight, self.device)
            else:
                with self.in_a_slot(weight, partial(self._after, weight)) as values:
                    yield values

    @contextmanager
    def in_turn(self, weight: Weight, to_bring: Weight | None, offset: float = 0) -> Iterator[None]:
        """Hold the lock, after other passes in lockstep have caught up if `to_bring`, a part of it, must be read."""
        if (used := _used.get()) is not None and not weight.is_lookup:
            used[weight] = None
        with self.lock:
            is_here = to_bring is None or (bool(self._transfers) and self._transfers[0].weight is to_bring)
        if not is_trial.get() and not is_here:
            wait_for_turn(self._position.get(weight, 0) + offset)
        with self.lock:
            try:
                yield
            finally:
                if not self._calls:
                    self._stop()

    @contextmanager
    def in_a_slot(self, weight: Weight, upcoming: Callable[[], list[Weight]]) -> Iterator[Tensor]:
        """The weight's values, while the `upcoming` ones are read. A trial gets noise in their place."""
        if not is_trial.get():
            yield self._bring(weight, upcoming)
            return
        try:
            self.start_with([])
            buffer = self._slots[0].scratch() if weight.is_used_as_stored(self.device) else self._work
            yield self._noise.like(weight.recipe.meta, buffer)
        finally:
            self._slots[0].release()  # or a GPU could write the noise over the next weight

    def start_with(self, weights: list[Weight]) -> None:
        """Drop what was read ahead of the first of these, and start to read those that are not under way."""
        while self._transfers and self._transfers[0].weight not in weights[:1]:
            self._drop_first()
        for weight in weights[len(self._transfers) :]:
            self._start(weight)

    def next_in_pass(self, weight: Weight) -> list[Weight]:
        """The weight after this one, if any. Only a forward pass of the whole model is sure to go on to it."""
        return [] if _used.get() is None else self._order[self._position.get(weight, len(self._order)) + 1 :][:1]

    def read_rows(self, weight: Weight, rows: np.ndarray) -> Tensor:
        """These rows, which ascend, without the rest of the weight and without a slot."""
        source, started = weight.recipe.cast_source(), time.perf_counter()
        found = source.rows(rows) if isinstance(source, Stored) else source[rows]
        if not is_trial.get():
            self.bytes_moved += found.nbytes
            self.seconds_waiting += time.perf_counter() - started
        return found.to(self.device).to(weight.recipe.meta.dtype)

    def empty_caches(self) -> None:
        with self.lock:
            for weight in (weight for weight in self.weights if weight.is_read_in_part):
                weight.cache = RowCache(len(weight.cache.places), weight.cache.pool)

    def _learn(self, order: list[Weight]) -> None:
        self._order, self._position = order, {weight: index for index, weight in enumerate(order)}

    def _bring(self, weight: Weight, after: Callable[[], list[Weight]]) -> Tensor:
        started = time.perf_counter()
        self.start_with([weight])
        transfer = self._transfers[0]
        if transfer.tensor is None:
            for upcoming in after()[len(self._transfers) - 1 :]:
                self._start(upcoming)
            try:
                self._await(transfer)
            except Exception:
                self._drop_first()
                raise
            self.seconds_waiting += time.perf_counter() - started
            if (target := self._target(weight)) is None:
                transfer.tensor = transfer.load.tensors[0]
            else:
                weight.recipe.fill(target, dict(zip(weight.sources, transfer.load.tensors, strict=True)).__getitem__)
                transfer.tensor = target
        return transfer.tensor

    def _await(self, transfer: _Transfer) -> None:
        if transfer.job is not None:
            transfer.job.wait()
        for source in transfer.weight.sources:
            if type(source) is Stored:
                source.file.check()
        if transfer.job is not None and transfer.job.error is not None:
            raise transfer.job.error
        for step in transfer.load.before:
            step()

    def _target(self, weight: Weight) -> Tensor | None:
        """Where the weight is put together, unless it is used as stored."""
        if weight not in self._targets:
            is_stored = weight.is_used_as_stored(self.device)
            with torch.inference_mode(False):  # it is written to in any mode
                self._targets[weight] = None if is_stored else placed(self._work, weight.recipe.meta, weight.alignment)
        return self._targets[weight]

    def _after(self, weight: Weight) -> list[Weight]:
        """The weights to read ahead while this one is in use."""
        position, count = self._position.get(weight), len(self._order)
        if position is None or not self._calls:  # unforeseen, or used outside any call of the model
            return []
        step = -1 if position == self._last - 1 and count > 2 else 1  # a backward pass
        self._last = position
        ahead = (position + step * distance for distance in range(1, min(self.plan.slots, count)))
        upcoming = [self._order[index % count] for index in ahead if self._loops or 0 <= index < count]
        foreseen = itertools.takewhile(lambda other: not other.is_read_in_part, upcoming)
        return [other for other in foreseen if other.name.startswith(only_needed.get())]

    def _start(self, weight: Weight) -> None:
        self._noise.forget()
        # Worked out each time: an interrupt could leave a list of free slots with one too few, or with one twice.
        taken = [transfer.slot for transfer in self._transfers]
        slot = next(slot for slot in self._slots if slot not in taken)
        if self._page_cache.has_many_open:
            self._close_files()
        load = slot.load(weight.sources, weight.is_expert)
        if load.reading and load.readers not in self._readers:
            self._readers[load.readers] = Readers(load.readers)
        try:
            job = self._readers[load.readers].submit(load.reading) if load.reading else None
            self._transfers.append(_Transfer(weight, slot, load, job))
        except BaseException:  # a reader may be writing to a slot that counts as free
            self._stop_readers()
            raise
        self.bytes_moved += weight.stored_bytes

    def _drop_first(self) -> None:
        transfer = self._transfers[0]
        if transfer.job is not None:
            transfer.job.wait()
        for step in transfer.load.after:
            step()
        transfer.slot.release()
        self._transfers.popleft()

    def _stop(self) -> None:
        self._last = -1
        try:
            self.start_with([])
        finally:
            self._stop_readers()
            self._close_files()

    def _stop_readers(self) -> None:
        while self._readers:
            self._readers.popitem()[1].stop()

    def _close_files(self) -> None:
        """Those that a transfer uses stay open until it is dropped."""
        self._page_cache.close()
        for slot in self._slots:
            slot.forget()


def whole(weight: Weight, device: torch.device) -> Tensor:
    """A weight in memory of its own."""
    meta, source = weight.recipe.meta, weight.recipe.cast_source()
    target = placed(torch.empty(meta.nbytes + ALIGNMENT, dtype=torch.uint8, device=device), meta, weight.alignment)
    if isinstance(source, Stored):  # in pieces, so that the stored form never takes as much memory again
        for rows, values in source.pieces():
            target[rows].copy_(values)
    else:
        weight.recipe.fill(target, lambda part: part.read() if isinstance(part, Stored) else part)
    return target
