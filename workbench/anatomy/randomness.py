"""Random numbers that belong to one call.

All threads share torch's global generators, so seeding those, or putting their state back, changes what other threads
draw. Under `seeded`, this thread draws from generators of its own, and the global ones stay as they are.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .internals import argument_names
from .models import accelerators_of
from .operations import tensors_in

_lock = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, this thread draws the numbers that it would after `torch.manual_seed(seed)`."""
    with _OwnGenerators(seed):
        yield


class _OwnGenerators(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[tuple[str, int], torch.Generator] = {}

    def on(self, device: torch.device) -> torch.Generator:
        key = device.type, device.index or 0
        if key not in self._generators:
            self._generators[key] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[key]

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws, takes_generator = _what_torch_knows(func)
        takes_generator = takes_generator or "generator" in kwargs
        if not (draws or takes_generator) or kwargs.get("generator") or _has_no_dropout(func, args, kwargs):
            return func(*args, **kwargs)
        like = next(tensors_in((args, tuple(kwargs.values()))), None)
        device = torch.device(kwargs.get("device") or (torch.get_default_device() if like is None else like.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        if takes_generator:
            return func(*args, **kwargs | {"generator": self.on(device)})
        return _with_global_state(self.on(device), lambda: func(*args, **kwargs))


@functools.lru_cache(4096)
def _what_torch_knows(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether a function may draw random numbers, and whether it takes a generator to draw them from."""
    name = getattr(function, "__name__", "")
    packet: Any = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []
    draws = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    if isinstance(function, FunctionType):  # written in Python, over operations that this mode does not see
        return draws or name.startswith(("dropout", "gumbel", "multi_head")), False
    return draws, draws and any("generator" in argument_names(overload) for overload in overloads)


def _has_no_dropout(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Every pass makes such calls, and they must leave the global generator to the other threads."""
    if function is F.scaled_dot_product_attention:
        return not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return kwargs.get("training") is False or kwargs.get("p") == 0


def _with_global_state(generator: torch.Generator, draw: Callable[[], Any]) -> Any:
    """Lend a generator's state to the global one, for a function that takes no generator."""
    device = generator.device
    with _lock:
        before = _global_state(device)
        _set_global_state(device, generator.get_state())
        try:
            return draw()
        finally:
            generator.set_state(_global_state(device))
            _set_global_state(device, before)


def _global_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_global_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def reseeded(model: nn.Module, seed: int) -> Iterator[None]:
    """Seed the global generators of the CPU and of the model's devices for a while, and no others."""
    before = {device: _global_state(device) for device in (torch.device("cpu"), *accelerators_of(model))}
    try:
        for device in before:
            _set_global_state(device, torch.Generator(device).manual_seed(seed).get_state())
        yield
    finally:
        for device, state in before.items():
            _set_global_state(device, state)
