"""Putting Ctrl-C off while a writer opens, takes a piece or closes, so that none of these is left half done.

The signal handler stays installed for as long as the writer is open, and looks at what was interrupted. One that was
installed only for the length of a method would miss a Ctrl-C that comes just as that method is called.
"""

import contextlib
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_put_off: set[Callable[[int, FrameType | None], Any]] = set()  # handlers that have yet to be called


class InterruptGuard:
    """A handler of Ctrl-C that passes it on, except inside the given functions. Those call `deliver` when they can."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        self._codes = {function.__code__ for function in functions}
        self._previous: Any = None
        self._is_installed = False

    def install(self) -> None:
        # Python runs handlers on the main thread only, and Ctrl-C raises nothing where it is ignored.
        if _on_main_thread() and callable(previous := signal.getsignal(signal.SIGINT)):
            self._previous, self._is_installed = previous, True
            signal.signal(signal.SIGINT, self)

    def remove(self) -> None:
        """Put the earlier handler back, and give it the Ctrl-C that was put off."""
        self._is_installed = False
        try:
            handler = current = signal.getsignal(signal.SIGINT)
            while isinstance(handler, InterruptGuard) and not handler._is_installed:  # writers may close in any order
                handler = handler._previous
            if handler is not current and _on_main_thread():
                signal.signal(signal.SIGINT, handler)
        finally:
            self.deliver()

    def deliver(self) -> None:
        """Handle a Ctrl-C that was put off, which usually raises `KeyboardInterrupt`."""
        if _put_off and _on_main_thread():
            handler = _put_off.pop()
            _put_off.clear()
            handler(signal.SIGINT, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_installed and self._must_wait(frame):
            _put_off.add(self._previous)
        else:
            _put_off.clear()
            self._previous(number, frame)

    def _must_wait(self, frame: FrameType | None) -> bool:
        # In contextlib's own code, an exception can keep an ExitStack or a generator from closing the writer.
        if frame is not None and frame.f_code.co_filename == contextlib.__file__:
            return True
        while frame is not None and frame.f_code not in self._codes:
            frame = frame.f_back
        return frame is not None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
