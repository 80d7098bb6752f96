"""Random numbers that belong to one call.

All threads share torch's global generators, so seeding those, or putting their state back, changes what other threads
draw. Under `seeded`, this thread draws from generators of its own, and the global ones stay as they are.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .operations import name_of, tensors_in

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random", "uniform"),
    *("normal", "log_normal", "bernoulli", "binomial", "multinomial", "exponential", "poisson", "cauchy", "geometric"),
    *("standard_gamma", "sample_dirichlet"),
}

_lock = threading.RLock()
_current: ContextVar["_OwnGenerators | None"] = ContextVar("own_generators", default=None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, this thread draws the numbers that it would after `torch.manual_seed(seed)`."""
    with _OwnGenerators(seed) as generators:
        token = _current.set(generators)
        try:
            yield
        finally:
            _current.reset(token)


def copy_of_generator(device: torch.device) -> torch.Generator:
    """A generator that gives the numbers which this thread is about to draw on a device."""
    own = _current.get()
    return torch.Generator(device).set_state(_global_state(device) if own is None else own.on(device).get_state())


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
        kwargs, name = kwargs or {}, _name(func)
        is_dropout = kwargs.get("training") and kwargs.get("p")
        if not (name in _TAKE_A_GENERATOR or name == "gumbel_softmax" or is_dropout) or kwargs.get("generator"):
            return func(*args, **kwargs)
        like = next(tensors_in((args, tuple(kwargs.values()))), None)
        device = torch.device(kwargs.get("device") or (torch.get_default_device() if like is None else like.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        if name in _TAKE_A_GENERATOR:
            return func(*args, **kwargs | {"generator": self.on(device)})
        return _with_global_state(self.on(device), lambda: func(*args, **kwargs))


_name = functools.lru_cache(4096)(name_of)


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


def forked_random_state(model: nn.Module) -> Any:
    return torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}, device_type="cuda")
