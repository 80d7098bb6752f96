"""What holds on this thread, for the call in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .tokens import History

if TYPE_CHECKING:
    from .scope import Scope


@dataclass(frozen=True)
class State:
    scopes: tuple["Scope", ...] = ()  # hooks passed to the call
    isolated: bool = False  # from attached hooks
    history: History | None = None  # of the generation


state: ContextVar[State] = ContextVar("state", default=State())  # noqa: B039 (it is frozen)


@contextmanager
def changed_state(**changes: Any) -> Iterator[None]:
    token = state.set(replace(state.get(), **changes))
    try:
        yield
    finally:
        state.reset(token)


@contextmanager
def isolated() -> Iterator[None]:
    """Inside, this thread runs models with only the hooks that it passes to them, whatever is attached."""
    with changed_state(scopes=(), isolated=True, history=None):
        yield
