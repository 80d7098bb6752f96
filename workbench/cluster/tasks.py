"""Run one function over many items on a cluster, with few tasks under way and nothing kept on the scheduler.

A task carries only its item. A worker that lacks the function, or something large that the function needs, says so in
place of a result; the client sends that in parts and submits the task again. So a worker that joins late, or restarts,
is served like the first, and gets nothing that it has already. A worker plugin would go to every worker, in one message
of at most 4 GB, and would stay on the scheduler if the client were killed.
"""

import ctypes
import itertools
import os
import pickle
import platform
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, as_completed, get_worker

from .pickling import Pickled

_WORK = "work"
_MESSAGE_BYTES = 64 << 20
_CALLS_KEPT = 8  # a client that was killed never says that its call is over
_DELIVERIES_LOST = 3
_POLL_SECONDS = 0.1
_FETCH_SECONDS = 60  # for the result of a task that only its own worker could make again
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

_calls: dict[str, Call] = {}
_lock = threading.RLock()


class LackingError(Exception):
    """Raised on a worker, to ask the client for the supplies with these names."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.names = names


class WorkersDiedError(RuntimeError):
    """Every worker that tried a task died."""


@dataclass
class Call:
    """What a worker holds for one call on the client."""

    supplies: dict[str, bytearray] = field(default_factory=dict)
    arriving: dict[str, bytearray] = field(default_factory=dict)
    work: Callable[[Any, Call], Any] | None = None
    is_over: bool = False

    def check(self, *_: Any) -> None:
        """Ends a task that nobody waits for any more."""
        if self.is_over:
            raise InterruptedError("The call that this task belongs to has ended.")


@contextmanager
def alone() -> Iterator[None]:
    """No other thread of this worker is inside meanwhile, for code that may use what a process has only once."""
    # Tasks that such code submitted would wait for a thread that is waiting here.
    with _lock, dask.config.set(scheduler="synchronous"):
        yield


def threads_of(client: Any) -> int:
    """Of all workers that there are now. A cluster that has none yet counts as one thread."""
    if not isinstance(client, Client) or client.asynchronous:
        raise TypeError(f"`client` is a dask.distributed Client that is not asynchronous, not {client!r}.")
    return sum(client.nthreads().values()) or 1


class Tasks:
    """`work(item, call)` on workers. `supply(name)` gives the bytes that it asks for with a `LackingError`."""

    def __init__(
        self,
        client: Client,
        name: str,
        work: Callable[[Any, Call], Any],
        supply: Callable[[str], memoryview] | None = None,
    ) -> None:
        threads_of(client)  # refuses what is no client
        self._client, self._name, self._id = client, name, secrets.token_hex(8)
        self._work, self._supply = pickle.dumps(Pickled.of(work, f"the {name}")), supply
        self._completed = as_completed(loop=client.loop)
        self._running: dict[Future, _Task] = {}
        self._clock = itertools.count()
        self._supplied: dict[str, int] = {}  # by worker: when last
        self._lost = 0

    def __enter__(self) -> Tasks:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Exception):  # the cluster may be gone, and that error is on its way already
            self._client.cancel(list(self._running))
            alive = [worker for worker in self._client.nthreads() if worker in self._supplied]
            self._client.run(_forget, self._id, workers=alive, on_error="ignore")

    def in_order(self, items: Iterable[Any]) -> Generator[Any]:
        """The results. An error, of a task or of `items`, comes after all the results before it."""
        pending, ahead = itertools.starmap(self._task, enumerate(items)), deque[_Task]()
        end: Exception | None = None  # of the items
        while ahead or end is None:
            threads = threads_of(self._client)
            try:  # A second task a thread hides the way there and back. Finished ones may pile up behind a slow one.
                while end is None and len(self._running) < 2 * threads and len(ahead) < 16 * threads:
                    ahead.append(self._submit(next(pending)))
            except Exception as error:
                end = error
            if ahead and not ahead[0].has_ended:
                self._settle(next(self._completed))
            elif ahead:
                yield ahead.popleft().result()
        if not isinstance(end, StopIteration):
            raise end

    def one_a_worker(self, items: Iterable[Any]) -> Generator[tuple[int, Any]]:
        """Each item's number and its result or `WorkersDiedError`, as it ends. For work that may kill its process.

        Dask blames a death on every task that the worker had, and moves them on together. So each task is tied to a
        worker that has no other, and is tried again from here.
        """
        waiting, busy = deque(itertools.starmap(self._task, enumerate(items))), dict[str, _Task]()
        most_deaths = dask.config.get("distributed.scheduler.allowed-failures")
        while waiting or busy:
            if not (workers := self._client.nthreads()):
                self._client.submit(int, pure=False).result()  # an adaptive cluster starts a worker only for a task
            for worker in list(workers.keys() - busy.keys())[: len(waiting)]:
                waiting[0].worker = worker
                busy[worker] = self._submit(waiting.popleft())
            time.sleep(_POLL_SECONDS)  # a task whose worker has died never ends, so it cannot be waited for
            for future in self._completed.next_batch(block=False):
                self._settle(future)
            workers = self._client.nthreads()
            for worker, task in list(busy.items()):
                if task.has_ended and (task.error is None or worker in workers):
                    # Dask itself gives up on a worker that keeps coming back at the same address.
                    has_died = isinstance(task.error, KilledWorker)
                    yield busy.pop(worker).number, WorkersDiedError(task.error) if has_died else task.result()
                elif worker not in workers:
                    for future in [future for future, its in self._running.items() if its is task]:
                        del self._running[future]
                        future.cancel()
                    del busy[worker]
                    task.deaths += 1
                    if task.deaths > most_deaths:
                        yield task.number, WorkersDiedError(f"Each worker that tried the {self._name} died.")
                    else:
                        waiting.appendleft(task)

    def _settle(self, future: Future) -> None:
        """Note how a task has ended, or else send its worker what that asks for, and submit it again."""
        if (task := self._running.pop(future, None)) is None:
            return
        try:
            task.value, task.error = future.result(None if task.worker is None else _FETCH_SECONDS), None
        except Exception as error:
            task.value, task.error = None, error
        task.has_ended = not isinstance(task.value, _Request)
        if not task.has_ended:
            if task.submitted > self._supplied.get(task.value.worker, -1):  # else it may have been answered already
                self._deliver(task.value)
            self._submit(task)

    def _task(self, number: int, item: Any) -> _Task:
        return _Task(number, pickle.dumps(Pickled.of(item, f"a part of the {self._name}")))

    def _submit(self, task: _Task) -> _Task:
        task.submitted, task.has_ended = next(self._clock), False
        options = {"key": f"{self._name}-{secrets.token_hex(16)}", "priority": -task.number, "workers": task.worker}
        future = self._client.submit(_run, self._id, task.item, **options)
        self._running[future] = task
        self._completed.add(future)
        return task

    def _deliver(self, request: _Request) -> None:
        try:
            for name in request.names:
                data = memoryview(self._work) if name == _WORK or self._supply is None else self._supply(name)
                for start in range(0, len(data), _MESSAGE_BYTES):
                    part = bytes(data[start : start + _MESSAGE_BYTES])
                    self._client.run(_receive, self._id, name, len(data), start, part, workers=[request.worker])
        except OSError as error:  # the worker has died, and another will ask
            self._lost += 1
            if self._lost > _DELIVERIES_LOST:
                error.add_note(
                    f"Workers keep dying while they receive the {self._name}. Is their memory limit too low?"
                )
                raise
        self._supplied[request.worker] = next(self._clock)


@dataclass
class _Task:
    """What the client knows of one item."""

    number: int
    item: bytes
    worker: str | None = None  # the only one that may run it
    submitted: int = 0  # when last, by the clock of `Tasks`
    deaths: int = 0
    has_ended: bool = False
    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


@dataclass(frozen=True)
class _Request:
    worker: str
    names: Sequence[str]


def _run(call_id: str, item: bytes) -> Any:
    call = _calls.get(call_id, Call())
    try:
        if call.work is None:
            with _lock:
                if call.work is None and _WORK not in call.supplies:
                    raise LackingError([_WORK])
                _keep_freed_memory()
                call.work = call.work or pickle.loads(call.supplies.pop(_WORK)).load()
        return call.work(pickle.loads(item).load(), call)
    except LackingError as lack:
        return _Request(get_worker().address, lack.names)
    except StopIteration as error:  # the client would take it for the end of its items
        raise RuntimeError("A function raised StopIteration on a worker.") from error


def _keep_freed_memory() -> None:
    """Dask tells glibc to give every freed block of over 128 kB back at once, so each tensor would fault its pages in.

    These are the two limits at which glibc settles by itself. A user's own setting is left as it is.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _receive(call_id: str, name: str, size: int, start: int, part: bytes) -> None:
    call = _calls.setdefault(call_id, Call())
    for old in list(_calls)[:-_CALLS_KEPT]:
        del _calls[old]
    if not start:
        call.arriving[name] = bytearray(size)
    if name in call.arriving:
        call.arriving[name][start : start + len(part)] = part
        if start + len(part) == size:
            call.supplies[name] = call.arriving.pop(name)


def _forget(call_id: str) -> None:
    _calls.pop(call_id, Call()).is_over = True
