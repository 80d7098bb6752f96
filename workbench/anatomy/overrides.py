"""Wrap one method of one object for a while. Classes are never patched, and wrappers may come off in any order."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Wrapper = Callable[..., Any]  # wrapper(call, *args, **kwargs)

_lock = threading.RLock()


class Override:
    """The instance attribute that stands in for a method. It shows the method's signature, and copies and pickles."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name
        self.shadowed = vars(owner).get(name)
        self.wrappers: tuple[Wrapper, ...] = ()

    @property
    def __wrapped__(self) -> Any:
        return self.shadowed or getattr(type(self.owner), self.name).__get__(self.owner)

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(attribute)
        return getattr(self.__wrapped__, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, wrappers = self.__wrapped__, self.wrappers
        if len(wrappers) == 1:
            return wrappers[0](call, *args, **kwargs)
        for wrapper in wrappers:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)


def own_method(owner: Any, name: str) -> Any:
    """What others have set on this object in place of its class's method, if anything."""
    found = vars(owner).get(name)
    return found.shadowed if isinstance(found, Override) else found


def _wrap(owner: Any, name: str, wrapper: Wrapper, *, outermost: bool = False) -> Override:
    with _lock:
        override = vars(owner).get(name)
        if not isinstance(override, Override):
            override = vars(owner)[name] = Override(owner, name)
        override.wrappers = (*override.wrappers, wrapper) if outermost else (wrapper, *override.wrappers)
        return override


def keep_wrapped(owner: Any, name: str, wrapper: functools.partial[Any]) -> None:
    """Wrap `owner.name` for good, if it has that method and the wrapper's function is not on it yet."""
    present = getattr(vars(owner).get(name), "wrappers", ())
    if hasattr(owner, name) and not any(getattr(other, "func", None) is wrapper.func for other in present):
        _wrap(owner, name, wrapper, outermost=True)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper, *, outermost: bool = False) -> Iterator[None]:
    """Wrap `owner.name` inside a `with` block, by default under the wrappers that it has already."""
    override = _wrap(owner, name, wrapper, outermost=outermost)
    try:
        yield
    finally:
        with _lock:
            wrappers = list(override.wrappers)
            wrappers.remove(wrapper)
            override.wrappers = tuple(wrappers)
            if not wrappers and vars(owner).get(name) is override:
                del vars(owner)[name]
                if override.shadowed is not None:
                    vars(owner)[name] = override.shadowed
