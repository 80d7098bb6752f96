"""One session of writing a run: its lock, its journal, and the thread that syncs the journal to disk.

`log` writes its line itself, so a kill loses nothing. The thread syncs once a second and seals full journals.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import xarray as xr

from ..store.checksums import encode_line
from ..store.journal import Journal
from .artifacts import ARTIFACTS, Artifacts
from .history import last_values
from .log import JOURNAL, LogReader, seal, segment_file
from .record import Record, lock, now, unlock
from .values import encoded, kind_of

_JOURNAL_BYTES = 8 << 20
_SYNC_SECONDS = 1.0
_JOURNALS_HELD = 4  # `log` waits beyond that, so that a reader never has much to parse


class Writer:
    def __init__(self, log: LogReader, new: Record | None = None) -> None:
        """With a `new` record the run starts, and without one it is resumed."""
        self.folder, self._log, self._process = log.folder.parent, log, os.getpid()
        self.is_closed = False
        self.closing = ExitStack()  # what ends with the session
        self.mutex = threading.RLock()
        self._failure: Exception | None = None
        self._full: queue.Queue[Journal | None] = queue.Queue()
        self._room = threading.Semaphore(_JOURNALS_HELD)
        xr.Variable("x", [0])  # xarray imports more on first use, which is too late once the interpreter is exiting
        self._lock = lock(self.folder)
        try:
            self.record = new or Record.read(self.folder)
            log.folder.mkdir(exist_ok=True)
            for file in self.folder.glob("*/*.tmp"):
                file.unlink()
            for file in log.folder.glob(f"*{JOURNAL}"):
                seal(file)
            self._kinds = {chunk.name: (chunk.values.dtype == object, chunk.dims) for chunk in log.chunks()}
            self._segment = len(self.record.sessions), 0
            self.record.segments = log.sealed()
            self.record.begin()
            self.record.write(self.folder)
            self._journal = Journal(segment_file(log.folder, self._segment, JOURNAL))
        except BaseException:
            unlock(self._lock)
            raise
        self._thread = threading.Thread(target=self._sync_and_seal, name="workbench-run", daemon=True)
        self._thread.start()

    def _check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(f"The run {self.folder} is closed. Go on with wb.Run(config, resume=True).")

    def check(self) -> None:
        self._check_open()
        if os.getpid() != self._process:
            raise RuntimeError("A run is written only by the process that opened it. Give each process its own.")
        if self._failure is not None:
            raise self._explained(self._failure)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        entries, kinds = {}, {}
        for name, value in values.items():
            entries[name] = entry = encoded(name, value)
            if (kind := kind_of(entry)) != self._kinds.get(name):
                kinds[name] = kind
        with self.mutex:
            self.check()
            for name, kind in kinds.items():
                self._check_new(name, kind)
            try:
                self._journal.append(encode_line([step, time.time(), entries]))
            except OSError as error:
                raise self._explained(error) from error
            self._kinds |= kinds
            if self._journal.size > _JOURNAL_BYTES:
                self.next_journal()

    def next_journal(self) -> None:
        """Start a new journal, and hand the last one to the thread to be sealed."""
        self._room.acquire()
        full, self._segment = self._journal, (self._segment[0], self._segment[1] + 1)
        self._journal = Journal(segment_file(self._log.folder, self._segment, JOURNAL))
        self._full.put(full)

    def _check_new(self, name: Any, kind: tuple[bool, tuple[str, ...]]) -> None:
        if not isinstance(name, str) or name == "step":
            raise ValueError(f"Cannot log under the name {name!r}. A name is any text but 'step'.")
        if len(set(kind[1])) < len(kind[1]):
            raise ValueError(f"Cannot log {name!r}, which has one dim twice: {kind[1]}.")
        if (earlier := self._kinds.get(name, kind)) != kind:
            was, new = (
                ("text" if text else "numbers") + f" with dims {dims}" * bool(dims) for text, dims in (earlier, kind)
            )
            raise ValueError(f"Cannot log {name!r} as {new}: so far it was {was}. Use another name.")

    def close(self, status: str, error: str | None = None) -> None:
        if self.is_closed or os.getpid() != self._process:
            return
        if threading.current_thread() is self._thread:  # the garbage collector may run anywhere
            threading.Thread(target=self.close, args=(status, error)).start()
            return
        try:
            self.closing.close()
        finally:
            with self.mutex:
                was_closed, self.is_closed = self.is_closed, True
            if not was_closed:
                self._end(status, error)

    def _end(self, status: str, error: str | None) -> None:
        try:
            self._full.put(self._journal)
            self._full.put(None)
            self._thread.join()
            record = self.record
            record.status, record.error = ("failed", repr(self._failure)) if self._failure else (status, error)
            record.sessions[-1]["ended"] = now()
            record.step, record.last = last_values(self._log.chunks())
            record.segments = self._log.sealed()
            record.stores = [x.file for x in Artifacts(self.folder / ARTIFACTS).intact() if x.kind == "store"]
            self._attempt(record.write, self.folder)
        finally:
            unlock(self._lock)
        if self._failure is not None:
            raise self._explained(self._failure)

    def _sync_and_seal(self) -> None:
        synced = None
        while True:
            try:
                full = self._full.get(timeout=_SYNC_SECONDS)
            except queue.Empty:
                journal = self._journal  # only this thread closes journals, so it stays open
                if synced != (synced := (journal, journal.size)):
                    self._attempt(journal.sync)
                continue
            if full is None:
                return
            self._attempt(full.close)
            self._attempt(seal, full.file)
            self._room.release()

    def _attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self._failure = self._failure or error

    def _explained(self, error: Exception) -> OSError:
        explained = OSError(
            f"Writing the run {self.folder} failed: {error}. What was logged before is safe. "
            "Mend that, and go on with wb.Run(config, resume=True)."
        )
        explained.errno, explained.__cause__ = getattr(error, "errno", None), error
        return explained
