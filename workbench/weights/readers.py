"""The threads that wait for the disk.

They compete with the computation for Python's lock and for a core, and each turn that one takes holds both up. So they
get nothing but the calls that block, and are handed those with less ado than `concurrent.futures` makes.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

Step = Callable[[], object]


class Job:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.error: BaseException | None = None
        self._steps, self._unfinished = steps, threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            for step in self._steps:
                step()
        except BaseException as error:
            self.error = error
        finally:
            self._unfinished.release()

    def wait(self) -> None:
        """It can be interrupted, and called again."""
        with self._unfinished:
            pass


class Readers:
    """Up to `count` threads, which run jobs in the order given. They start when needed, and last until `stop`."""

    def __init__(self, count: int) -> None:
        self._count, self._threads = count, list[threading.Thread]()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()

    def submit(self, steps: Sequence[Step]) -> Job:
        if len(self._threads) < self._count:
            self._threads.append(threading.Thread(target=self._serve, name="workbench-weights", daemon=True))
            self._threads[-1].start()
        self._jobs.put(job := Job(steps))
        return job

    def stop(self) -> None:
        """Return when all jobs are done and the threads have ended."""
        self._jobs.put(None)
        for thread in self._threads:
            if thread.ident is not None:
                thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.run()
        self._jobs.put(None)  # for the next thread
