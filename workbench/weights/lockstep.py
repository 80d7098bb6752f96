"""Run several forward passes weight by weight, so that each weight arrives once for all of them.

Each pass has a thread only to keep its place: one runs at a time, until it needs a weight that is not there. Weights
are then served in the model's order, each to all who wait for it.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..anatomy.widening import is_widening, widening

_turn: contextvars.ContextVar[_Task[Any] | None] = contextvars.ContextVar("turn", default=None)


class _CancelledError(BaseException):
    pass


class _Task[T]:
    def __init__(self, work: Callable[[], T], paused: threading.Semaphore) -> None:
        self.position, self.is_done, self.is_cancelled = -1.0, False, False
        self.result: T
        self.error: BaseException | None = None
        self.go, self.paused = threading.Semaphore(0), paused
        # torch keeps these for each thread.
        casts = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        modes = torch.is_grad_enabled(), casts, stream
        self._is_widening = is_widening()
        self.thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, work, *modes), name="workbench-pass"
        )

    def _run(self, work: Callable[[], T], grad: bool, casts: list[tuple[str, torch.dtype]], stream: Any) -> None:
        _turn.set(self)
        torch.set_grad_enabled(grad)
        for kind, dtype in casts:
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, True)
        try:
            self.wait()
            if stream is not None:
                torch.cuda.set_stream(stream)
            with widening(self._is_widening):
                self.result = work()
        except BaseException as error:
            self.error = error
        finally:
            self.is_done = True
            self.paused.release()

    def wait(self) -> None:
        if not self.is_cancelled:
            self.go.acquire()
        if self.is_cancelled:
            raise _CancelledError


def is_in_lockstep() -> bool:
    return _turn.get() is not None


def wait_for_turn(position: float) -> None:
    """Called before a pass has the weight at this place in the order brought."""
    if (task := _turn.get()) is not None:
        task.position = position
        task.paused.release()
        task.wait()


def in_lockstep[T](works: Sequence[Callable[[], T]]) -> list[T]:
    if len(works) == 1 or is_in_lockstep():
        return [work() for work in works]
    paused = threading.Semaphore(0)
    tasks, position = [_Task(work, paused) for work in works], -1.0
    try:
        for task in tasks:
            task.thread.start()
        while waiting := [task for task in tasks if not task.is_done]:
            task = min(waiting, key=lambda task: (0 <= task.position < position, task.position))
            position = task.position if task.position >= 0 else position
            task.go.release()
            paused.acquire()
            if task.error is not None:
                raise task.error
        return [task.result for task in tasks]
    finally:
        for task in tasks:
            task.is_cancelled = True
        for task in tasks:
            task.go.release()
            if task.thread.ident is not None:
                task.thread.join()
