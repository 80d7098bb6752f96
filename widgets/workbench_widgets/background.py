"""Work off the kernel's main thread. There is a thread only while there is work."""

import ctypes
import sys
import threading
from collections.abc import Callable

from .parts import ErrorBox


class StoppedError(Exception):
    """Raised inside a job to end it. It is not shown."""


class Worker:
    """One job at a time. A new one replaces any that has not started, so a dragged slider builds no queue."""

    def __init__(self, errors: ErrorBox) -> None:
        self._errors, self._lock = errors, threading.Lock()
        self._next: Callable[[], object] | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self.stopping = threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None

    @property
    def is_current(self) -> bool:
        """Whether the caller is a job."""
        return self._thread is threading.current_thread()

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._next = None if self._is_closed else job
            if self._thread is None and self._next is not None:
                _release_compute_threads()
                thread = threading.Thread(target=self._work, name="workbench-panel", daemon=True)
                thread.start()
                self._thread = thread  # only now may another thread join it

    def stop(self) -> None:
        """Ask the job under way to end, and drop any that has not started."""
        with self._lock:
            self._next = None
            self.stopping.set()

    def check(self) -> None:
        if self.stopping.is_set():
            raise StoppedError

    def wait(self) -> None:
        while (thread := self._thread) is not None and not self.is_current:
            thread.join()

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._next = True, None
            self.stopping.set()
        self.wait()

    def _work(self) -> None:
        while True:
            with self._lock:
                job, self._next = self._next, None
                if job is None:
                    self._thread = None
                    return
                self.stopping.clear()
            with self._errors.catching():
                try:
                    job()
                except StoppedError:
                    continue


def _release_compute_threads() -> None:
    """End the idle OpenMP threads of the calling thread. Torch starts them again when it next needs them.

    A job gets threads of its own. Once there are more than cores, GNU's OpenMP lets them all sleep between two
    operations, and waking them nearly halves the rate of generation.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # omp_pause_soft, which keeps the settings
