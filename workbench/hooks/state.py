"""What holds on this thread, for the call in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from .tokens import History


@dataclass(frozen=True)
class State:
    scopes: tuple[Any, ...] = ()  # of the hooks that were passed to the call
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
    """Make this thread run models with only the hooks that it passes to them, whatever is attached.

    Returns
    -------
    context manager
        Attached hooks are ignored inside its `with` block.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> with wb.PrecomputeContext(hooks=wb.ablate("logits")).attach(model), wb.isolated():
    ...     bool(wb.score(model, "Hello", wb.logit(0)).item())
    True
    """
    with changed_state(scopes=(), isolated=True, history=None):
        yield
