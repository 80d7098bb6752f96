"""The scheduler: has each streamed weight in a slot by the time the model needs it, from disk or from host memory.

It reads ahead in the order in which the last whole pass used the weights (before that, the order of their definition).
Its threads live only while a call of the model is under way.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.trials import is_trial
from .checkpoint import PIECE, Stored
from .drafts import LowBit
from .lockstep import is_in_lockstep, wait_for_turn
from .plan import ALIGNMENT, Plan
from .recipes import Recipe
from .row_cache import RowCache
from .slots import Slot, Source, make_slots

# Only weights whose names start with one of these will be needed.
only_needed: ContextVar[tuple[str, ...]] = ContextVar("only_needed", default=("",))
_used: ContextVar[dict["Weight", None] | None] = ContextVar("used", default=None)


@dataclass(eq=False)
class Weight:
    name: str
    recipe: Recipe  # over Stored tensors, or tensors in host memory
    alignment: int
    is_lookup: bool
    draft: tuple[tuple[int, ...], LowBit] | None = None  # with the strides of the view that it stands for
    is_routed: bool = False  # a stack of experts, which are brought one by one
    is_expert: bool = False  # one of those
    by_neuron: "Weight | None" = None  # its copy with a row for each neuron, if only the active ones are brought
    project: Callable[..., Tensor] | None = None  # and what then stands in for its layer
    sources: list[Source] = field(init=False)
    streamer: "Streamer" = field(init=False)

    def __post_init__(self) -> None:
        self.sources = self.recipe.sources()

    @property
    def is_chosen_from(self) -> bool:
        """Whether a token needs only some of it, which cannot be known ahead."""
        return self.is_routed or self.by_neuron is not None

    def split(self) -> list["Weight"] | None:
        """A weight for each expert, if they can be read apart."""
        meta = self.recipe.meta
        recipes = [self.recipe.select(index) for index in range(len(meta))]
        if not meta.is_contiguous() or meta[0].nbytes % ALIGNMENT or None in recipes:
            return None
        return [
            Weight(self.name, recipe, self.alignment, False, is_expert=True) for recipe in recipes if recipe is not None
        ]

    def is_used_as_stored(self, device: torch.device) -> bool:
        source = self.recipe.cast_source()
        stored = source.meta if isinstance(source, Stored) else source
        if stored is None or stored.dtype != self.recipe.meta.dtype or not self.recipe.meta.is_contiguous():
            return False
        return device.type != "cpu" or self.alignment == getattr(source, "offset", 0) % ALIGNMENT

    @property
    def stored_bytes(self) -> int:
        return sum((source.meta if isinstance(source, Stored) else source).nbytes for source in self.sources)


@dataclass
class _Transfer:
    weight: Weight
    slot: Slot
    future: "Future[list[Tensor]]"
    tensor: Tensor | None = None


class Streamer:
    def __init__(self, weights: Sequence[Weight], plan: Plan, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.bytes_moved, self.seconds_waiting = 0, 0.0
        for weight in weights:
            weight.streamer = self
        self._experts = {weight: weight.split() or [] for weight in weights if weight.is_routed}
        self._caches = _caches_for([weight for weight in weights if weight.is_chosen_from], plan.cache_size, device)
        self._plan, self.draft_bits = plan, plan.draft_bits
        self._slots = make_slots(plan.slots, plan.slot_size, device) if weights else []
        self._work = torch.empty(plan.work_size, dtype=torch.uint8, device=device)
        self._transfers: deque[_Transfer] = deque()  # the first is the weight in use
        self._learn([weight for weight in weights if not weight.is_lookup])
        self._last, self._seen_most = -1, 0
        self._lock = threading.RLock()
        self._calls = self._loops = 0
        self._pool: ThreadPoolExecutor | None = None
        self._noise: set[tuple[bool, torch.dtype]] = set()

    def __deepcopy__(self, _: Any) -> "Streamer":
        return self  # copies of a model share its files

    def __reduce__(self) -> tuple[Any, ...]:
        if self.weights:
            raise TypeError("An offloaded model cannot be pickled. Save its state_dict(), or load it again by name.")
        return Streamer, ([], self._plan, self.device)

    @contextmanager
    def running(self, loops: bool = False) -> Iterator[None]:
        """Read ahead while inside. If the model `loops`, that goes on from its last weight to its first."""
        with self._lock:
            self._calls, self._loops = self._calls + 1, self._loops + loops
        try:
            yield
        finally:
            with self._lock:
                self._calls, self._loops = self._calls - 1, self._loops - loops
                if not self._calls:
                    self._rest()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        used: dict[Weight, None] = {}
        token = _used.set(used)
        try:
            with self.running():
                yield
        finally:
            _used.reset(token)
        with self._lock:
            # A pass that started late uses fewer weights than a whole one, and says nothing about the order.
            if len(used) > self._seen_most:
                self._seen_most = len(used)
                self._learn(list(used))

    @contextmanager
    def holding(self, weight: Weight) -> Iterator[Tensor]:
        """The weight's values, which are good until the block ends."""
        if (used := _used.get()) is not None and not weight.is_lookup:
            used[weight] = None
        with self._lock:
            is_here = bool(self._transfers) and self._transfers[0].weight is weight
        if not is_trial.get() and not is_here:
            wait_for_turn(self._position.get(weight, 0))
        with self._lock, self.running():
            if weight.is_lookup or weight.is_routed:  # no slot is meant for all of it
                self.bytes_moved += 0 if is_trial.get() else weight.stored_bytes
                yield whole(weight, self.device)
            else:
                with self._in_a_slot(weight, partial(self._after, weight)) as values:
                    yield values

    def soonest_first(self, stack: Weight, routed: Sequence[int]) -> list[int]:
        """Cached experts go first, and the reading of the others starts now."""
        if is_in_lockstep() or is_trial.get():
            return list(routed)
        with self._lock:
            order = sorted(routed, key=lambda index: index not in self._caches[stack])
            missing = self._missing(stack, order, order)[: self._plan.slots]
            while self._transfers and self._transfers[0].weight not in missing[:1]:
                self._drop_first()
            self._noise.clear()
            for expert in missing[len(self._transfers) :]:
                self._start(expert)
        return order

    @contextmanager
    def holding_expert(self, stack: Weight, index: int, routed: Sequence[int] = ()) -> Iterator[Tensor]:
        """One expert's values. `routed` are all that are wanted just now, in order, and so worth reading ahead."""
        expert, cache = self._experts[stack][index], self._caches[stack]
        if (used := _used.get()) is not None:
            used[stack] = None
        with self._lock:
            is_here = index in cache or (bool(self._transfers) and self._transfers[0].weight is expert)
        if not is_trial.get() and not is_here:
            wait_for_turn(self._position.get(stack, 0) + index / len(self._experts[stack]))
        with self._lock, self.running():
            if not is_trial.get():
                cache.count(np.array([index]))
                if index in cache:
                    yield cache.pool[cache.places[index]]
                    return
            with self._in_a_slot(expert, partial(self._experts_after, stack, index, routed)) as values:
                if not is_trial.get():
                    cache.offer(np.array([index]), values[None])
                yield values

    def neuron_rows(self, weight: Weight, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The numbers and rows of the neurons in a mask, piece by piece. Only those not in the cache are read."""
        assert weight.by_neuron is not None
        table, cache, numbers = weight.by_neuron, self._caches[weight], np.flatnonzero(wanted.cpu().numpy())
        with self._lock:
            cache.count(numbers)
        step = max(1, PIECE // table.recipe.meta[0].nbytes)
        for piece in (numbers[start : start + step] for start in range(0, len(numbers), step)):
            with self._lock:
                places = cache.places[piece]
                missing = np.flatnonzero(places < 0)
                rows = fetched = self._read_rows(table, piece[missing])
                if len(held := np.flatnonzero(places >= 0)):
                    both = torch.cat([fetched, cache.pool.index_select(0, self._indices(places[held]))])
                    rows = both.index_select(0, self._indices(np.argsort(np.concatenate([missing, held]))))
                cache.offer(piece[missing], fetched)
            yield self._indices(piece), rows

    def _indices(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(self.device)

    @contextmanager
    def _in_a_slot(self, weight: Weight, upcoming: Callable[[], list[Weight]]) -> Iterator[Tensor]:
        if not is_trial.get():
            yield self._bring(weight, upcoming)
            return
        try:
            yield self._stand_in(weight)
        finally:
            self._slots[0].release()  # or a GPU could write the noise over the next weight

    def rows(self, weight: Weight, indices: Tensor) -> Tensor | None:
        """`weight[indices]` without the rest of it, if the way in which it is stored allows."""
        source, meta = weight.recipe.cast_source(), weight.recipe.meta
        if source is None or (is_trial.get() and not weight.is_lookup):
            return None
        distinct, inverse = np.unique(indices.cpu().numpy(), return_inverse=True)
        if not len(distinct) or distinct[0] < 0 or distinct[-1] >= len(meta):
            return None
        return self._read_rows(weight, distinct.astype(np.int64))[torch.from_numpy(inverse.reshape(indices.shape))]

    def _read_rows(self, weight: Weight, rows: np.ndarray) -> Tensor:
        source, started = weight.recipe.cast_source(), time.perf_counter()
        found = source.rows(rows) if isinstance(source, Stored) else source[rows]
        if not is_trial.get():
            self.bytes_moved += found.nbytes
            self.seconds_waiting += time.perf_counter() - started
        return found.to(self.device).to(weight.recipe.meta.dtype)

    def empty_caches(self) -> None:
        with self._lock:
            self._caches = {weight: RowCache(len(cache.places), cache.pool) for weight, cache in self._caches.items()}

    def _learn(self, order: list[Weight]) -> None:
        self._order, self._position = order, {weight: index for index, weight in enumerate(order)}

    def _bring(self, weight: Weight, after: Callable[[], list[Weight]]) -> Tensor:
        started = time.perf_counter()
        self._noise.clear()
        while self._transfers and self._transfers[0].weight is not weight:
            self._drop_first()
        if not self._transfers:
            self._start(weight)
        transfer = self._transfers[0]
        if transfer.tensor is None:
            for upcoming in after()[len(self._transfers) - 1 :]:
                self._start(upcoming)
            try:
                parts = dict(zip(weight.sources, transfer.future.result(), strict=True))
            except Exception:
                self._drop_first()
                raise
            transfer.slot.arrive()
            self.seconds_waiting += time.perf_counter() - started
            if weight.is_used_as_stored(self.device):
                transfer.tensor = parts[weight.sources[0]]
            else:
                target = placed(self._work, weight)
                weight.recipe.fill(target, parts.__getitem__)
                transfer.tensor = target
        return transfer.tensor

    def _after(self, weight: Weight) -> list[Weight]:
        """The weights to have under way besides this one."""
        position, count = self._position.get(weight), len(self._order)
        if position is None or self._calls == 1:  # unforeseen, or used outside any call of the model
            return []
        step = -1 if position == self._last - 1 and count > 2 else 1  # a backward pass
        self._last = position
        ahead = (position + step * distance for distance in range(1, min(self._plan.slots, count)))
        upcoming = [self._order[index % count] for index in ahead if self._loops or 0 <= index < count]
        foreseen = itertools.takewhile(lambda other: not other.is_chosen_from, upcoming)
        return [other for other in foreseen if other.name.startswith(only_needed.get())]

    def _experts_after(self, stack: Weight, index: int, routed: Sequence[int]) -> list[Weight]:
        if is_in_lockstep():  # another pass may want any expert that this one skips, and it would come first
            rest, routed = list(itertools.takewhile(routed.__contains__, itertools.count(index + 1))), ()
        else:
            rest = list(routed[routed.index(index) + 1 :]) if routed else []
        return self._missing(stack, rest, routed)[: self._plan.slots - 1]

    def _missing(self, stack: Weight, rest: Sequence[int], routed: Sequence[int]) -> list[Weight]:
        """Those that no cache has, of the `rest` of this stack and then of the `routed` of its module's next stack."""
        following = self._order[self._position.get(stack, len(self._order)) + 1 :][:1]
        following = [] if _used.get() is None else following  # only a forward pass of the model is sure to go on
        module = stack.name.rpartition(".")[0]
        siblings = [other for other in following if other.is_routed and other.name.rpartition(".")[0] == module]
        wanted = [(stack, i) for i in rest] + [(other, i) for other in siblings for i in sorted(routed)]
        return [self._experts[each][i] for each, i in wanted if i not in self._caches[each]]

    def _start(self, weight: Weight) -> None:
        self._pool = self._pool or ThreadPoolExecutor(self._plan.slots, "workbench-weights")
        # Worked out each time: an interrupt could leave a list of free slots with one too few, or with one twice.
        slot = next(slot for slot in self._slots if all(slot is not other.slot for other in self._transfers))
        self._transfers.append(_Transfer(weight, slot, self._pool.submit(slot.load, weight.sources, weight.is_expert)))
        self.bytes_moved += weight.stored_bytes

    def _drop_first(self) -> None:
        transfer = self._transfers[0]
        wait([transfer.future])
        transfer.slot.release()
        self._transfers.popleft()

    def _rest(self) -> None:
        pool, self._pool, self._last = self._pool, None, -1
        try:
            while self._transfers:
                self._drop_first()
        finally:
            if pool is not None:
                pool.shutdown()

    def _stand_in(self, weight: Weight) -> Tensor:
        """Fixed noise in the weight's shape. Probes check a model's code, which takes no dozen readings of it all."""
        while self._transfers:
            self._drop_first()
        as_stored, meta = weight.is_used_as_stored(self.device), weight.recipe.meta
        buffer = self._slots[0].scratch() if as_stored else self._work
        values = buffer[: len(buffer) // 8 * 8].view(meta.dtype)
        if (as_stored, meta.dtype) not in self._noise:
            noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0)).mul_(0.02).to(values)
            for piece in values.split(len(noise)):
                piece.copy_(noise[: len(piece)])
            self._noise = {entry for entry in self._noise if entry[0] != as_stored} | {(as_stored, meta.dtype)}
        return values[: math.prod(meta.shape)].view(meta.shape)


def _caches_for(weights: Sequence[Weight], size: int, device: torch.device) -> dict[Weight, RowCache]:
    """The same share of each weight. What rounding leaves over goes to the next."""
    tables = {weight: weight.by_neuron or weight for weight in weights}
    size -= ALIGNMENT * len(weights)
    left, caches = sum(table.recipe.meta.nbytes for table in tables.values()), {}
    for weight, table in tables.items():
        meta = table.recipe.meta
        held = meta[: max(0, size * len(meta) // left)]
        size, left = size - held.nbytes, left - meta.nbytes
        with torch.inference_mode(False):  # it is written to in any mode
            buffer = torch.empty(held.nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
            pool = placed(buffer, Weight(weight.name, Recipe(held), table.alignment, False)) if len(held) else held
        caches[weight] = RowCache(len(meta), pool)
    return caches


def placed(buffer: Tensor, weight: Weight) -> Tensor:
    """The start of a buffer of bytes, laid out as the weight would be if it were resident."""
    meta = weight.recipe.meta
    start = (weight.alignment - buffer.data_ptr()) % ALIGNMENT if buffer.is_cpu else 0
    raw = buffer[start : start + meta.nbytes]
    flat = (torch.from_numpy(raw.numpy()) if buffer.is_cpu else raw).view(meta.dtype)
    return flat.as_strided(meta.shape, (meta if meta.is_contiguous() else torch.empty_like(meta)).stride())


def whole(weight: Weight, device: torch.device) -> Tensor:
    """A weight in memory of its own."""
    target = placed(torch.empty(weight.recipe.meta.nbytes + ALIGNMENT, dtype=torch.uint8, device=device), weight)
    source = weight.recipe.cast_source()
    if isinstance(source, Stored):  # in pieces, so that the stored form never takes as much memory again
        for rows, values in source.pieces():
            target[rows].copy_(values)
    else:
        weight.recipe.fill(target, lambda part: part.read() if isinstance(part, Stored) else part)
    return target
