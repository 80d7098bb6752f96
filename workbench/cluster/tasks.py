"""Run one function over many items on a cluster, with few tasks under way and nothing kept on the scheduler.

A task carries only its item. A worker that lacks the function, or something large that the function needs, says so in
place of a result; the client hands that over and submits the task again. So a worker that joins late, or restarts, is
served like the first, and gets nothing that it has already.
"""

import ctypes
import itertools
import os
import pickle
import platform
import queue
import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, get_worker

from .pickling import Parcel

_WORK = "work"
_MESSAGE_BYTES = 64 << 20
_CALLS_KEPT = 8  # a client that was killed never says that its call is over
_DELIVERIES_LOST = 3
_LOOK_SECONDS = 1.0  # between looks for new workers
_FETCH_SECONDS = 60  # for the result of a task that only its own worker could make again
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

_calls: dict[str, "Call"] = {}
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
    work: Callable[[Any, "Call"], Any] | None = None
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
        self._work, self._supply = pickle.dumps(Parcel.of(work, f"the {name}")), supply
        self._done: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._running: dict[Future, _Task] = {}
        self._clock = itertools.count()
        self._supplied: dict[str, int] = {}  # by worker: when last
        self._lost = 0

    def __enter__(self) -> "Tasks":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Exception):  # the cluster may be gone, and that error is on its way already
            self._client.cancel(list(self._running))
            alive = [worker for worker in self._client.nthreads() if worker in self._supplied]
            self._client.run(_forget, self._id, workers=alive, on_error="ignore")

    def in_order(self, items: Iterable[Any]) -> Generator[Any, None, None]:
        """The results. An error, of a task or of `items`, comes after all the results before it."""
        ended: dict[int, tuple[Any, BaseException | None]] = {}
        pending, submitted, is_open = iter(items), 0, True
        for number in itertools.count():
            while number not in ended:
                threads = threads_of(self._client)
                # A second task a thread hides the way there and back. Finished ones may pile up behind a slow one.
                while is_open and len(self._running) < 2 * threads and submitted - number < 16 * threads:
                    try:
                        self._submit(self._task(submitted, next(pending)))
                    except Exception as fault:
                        ended[submitted], is_open = (None, fault), False
                    submitted += 1
                if number not in ended and (found := self._next_done()):
                    done, result, error = found
                    ended[done], is_open = (result, error), is_open and error is None
            result, error = ended.pop(number)
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield result

    def one_a_worker(self, items: Iterable[Any]) -> Generator[tuple[int, Any], None, None]:
        """Each item's number and its result or `WorkersDiedError`, as it ends. For work that may kill its process.

        Dask blames a death on every task that the worker had, and moves them on together. So each task is tied to a
        worker that has no other, and is tried again from here.
        """
        waiting, deaths = deque(self._task(*each) for each in enumerate(items)), Counter[int]()
        busy: dict[int, _Task] = {}
        while waiting or busy:
            if not (workers := self._client.nthreads()):
                self._client.submit(int, pure=False).result()  # an adaptive cluster starts a worker only for a task
            for task in [task for task in busy.values() if task.worker not in workers]:
                for future in [future for future, its in self._running.items() if its is task]:
                    del self._running[future]
                    future.cancel()
                deaths[task.number] += 1
                if deaths[task.number] > dask.config.get("distributed.scheduler.allowed-failures"):
                    yield (
                        busy.pop(task.number).number,
                        WorkersDiedError(f"Each worker that tried the {self._name} died."),
                    )
                else:
                    waiting.appendleft(busy.pop(task.number))
            for worker in list(workers.keys() - {task.worker for task in busy.values()})[: len(waiting)]:
                task = waiting.popleft()
                busy[task.number], task.worker = task, worker
                self._submit(task)
            if not busy or (found := self._next_done()) is None:
                continue
            number, result, error = found
            if error is None:
                yield busy.pop(number).number, result
            elif isinstance(error, KilledWorker):  # of workers that come back at the same address
                yield busy.pop(number).number, WorkersDiedError(error)
            elif busy[number].worker in self._client.nthreads():
                raise error

    def _next_done(self) -> tuple[int, Any, BaseException | None] | None:
        """A task that has ended: its number, and its result or its error. None if there was none for a moment."""
        while True:
            try:
                future = self._done.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                return None
            if (task := self._running.pop(future, None)) is None:
                continue
            try:
                result = future.result(None if task.worker is None else _FETCH_SECONDS)
            except Exception as error:
                return task.number, None, error
            if not isinstance(result, _Request):
                return task.number, result, None
            if task.submitted > self._supplied.get(result.worker, -1):  # else it may have been answered already
                self._deliver(result)
            self._submit(task)

    def _task(self, number: int, item: Any) -> "_Task":
        return _Task(self._id, number, Parcel.of(item, f"a part of the {self._name}"))

    def _submit(self, task: "_Task") -> None:
        task.submitted = next(self._clock)
        key = f"{self._name}-{secrets.token_hex(16)}"
        future = self._client.submit(_run, task, key=key, priority=-task.number, workers=task.worker)
        self._running[future] = task
        future.add_done_callback(self._done.put)

    def _deliver(self, request: "_Request") -> None:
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


class _Task:
    """No dataclass, which Dask would take apart, and show in its logs."""

    def __init__(self, call: str, number: int, item: Parcel) -> None:
        self.call, self.number, self.item, self.submitted = call, number, item, 0
        self.worker: str | None = None  # the only one that may run it


@dataclass(frozen=True)
class _Request:
    worker: str
    names: Sequence[str]


def _run(task: _Task) -> Any:
    call = _calls.get(task.call, Call())
    try:
        if call.work is None:
            with _lock:
                if call.work is None and _WORK not in call.supplies:
                    raise LackingError([_WORK])
                _keep_freed_memory()
                call.work = call.work or pickle.loads(call.supplies.pop(_WORK)).open()
        return call.work(task.item.open(), call)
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
