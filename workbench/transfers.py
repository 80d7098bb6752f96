"""Move values between the host and a device with as few waits as may be.

The host queues a GPU's work ahead of it. An ordinary copy in either direction waits until that queue is empty, and the
GPU then idles until the host has caught up. So does indexing a GPU's tensor with a list or an array.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_MOST_PINNED = 256 << 20  # bytes of host memory that values wait in. torch keeps such memory for later.


class Constants:
    """What `to_device` has moved, by its values. A CUDA graph cannot copy from the host, and reads these instead."""

    def __init__(self) -> None:
        self._moved: dict[Hashable, Tensor] = {}

    @contextmanager
    def kept(self) -> Iterator[None]:
        token = _constants.set(self)
        try:
            yield
        finally:
            _constants.reset(token)

    def on(self, device: torch.device, tensor: Tensor) -> Tensor:
        key = device, tensor.dtype, tensor.shape, _bytes_of(tensor).numpy().tobytes()
        if key not in self._moved:
            self._moved[key] = tensor.to(device, non_blocking=True, copy=True)
        return self._moved[key]


_constants: ContextVar[Constants | None] = ContextVar("constants", default=None)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, an array or a list as a tensor on `device`. The host does not wait for its own values to arrive."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    tensor = tensor if dtype is None else tensor.to(dtype)  # before the move, since some devices have no float64
    if tensor.is_cpu and device.type != "cpu" and (constants := _constants.get()) is not None:
        return constants.on(device, tensor)
    # CUDA has taken the bytes when the call returns. MPS may read them later, when they are gone.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def wide(x: Tensor) -> Tensor:
    """In float32, or in its own type if that is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def to_host[K](tensors: Mapping[K, Tensor]) -> dict[K, Tensor]:
    """The same tensors on the host. Those of one device move together, so that the host waits for it once."""
    moved, by_device = dict(tensors), defaultdict(list)
    # With the widest types first, each part starts at a multiple of its own element size.
    for key in sorted(tensors, key=lambda key: -tensors[key].element_size()):
        if not tensors[key].is_cpu:
            by_device[tensors[key].device].append(key)
    for keys in by_device.values():
        raw = [_bytes_of(tensors[key]) for key in keys]
        for key, part in zip(keys, torch.cat(raw).cpu().split(list(map(len, raw))), strict=True):
            moved[key] = part.view(tensors[key].dtype).view(tensors[key].shape)
    return moved


class Arrivals:
    """Values on their way to the host, which deals with them while the GPU computes the next ones."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Tensor, torch.Event, Callable[[Tensor], object]]] = deque()

    def add(self, values: Tensor, use: Callable[[Tensor], object]) -> None:
        """`use` gets the values on the host, now or in a later call, in the order in which they were added."""
        if not values.is_cuda or values.nbytes > _MOST_PINNED:
            self.finish()
            use(values.cpu())
            return
        while self._waiting and (self._waiting[0][1].query() or self._bytes + values.nbytes > _MOST_PINNED):
            self._use_first()
        pinned = values.to("cpu", non_blocking=True)
        self._waiting.append((pinned, torch.accelerator.current_stream(values.device).record_event(), use))

    def finish(self) -> None:
        while self._waiting:
            self._use_first()

    @property
    def _bytes(self) -> int:
        return sum(values.nbytes for values, _, _ in self._waiting)

    def _use_first(self) -> None:
        values, arrived, use = self._waiting.popleft()
        arrived.synchronize()
        use(values)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
