"""The folder of a run that this process writes: finding or making it, and starting its writer."""

import atexit
import itertools
import operator
import shutil
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from .ending import ending_of_script, script_frame
from .log import LogReader
from .record import Record
from .saved import SavedRun, attempts_in
from .writer import Writer

_writers: weakref.WeakValueDictionary[Path, Writer] = weakref.WeakValueDictionary()


class Attempt(SavedRun):
    """The base of `Run`. It has no folder until `_open` or `_continue_in` gives it one."""

    def __init__(self, repeat: int, secrets: list[str]) -> None:
        self.repeat, self.is_resumed, self._secrets = repeat, False, secrets
        self.watched_steps: int | None = None
        self._writer: Writer | None = None

    def _open(self, home: Path, record: Record, resume: bool) -> None:
        attempts = reversed(attempts_in(home) if resume else ())
        earlier = next((path for path in attempts if Record.read(path).repeat == record.repeat), None)
        self._continue_in(earlier or _new_folder(home), earlier is not None, None)
        if earlier is None:  # a resumed run stays as it is until something is written
            self._begin(record)

    def _continue_in(self, path: Path, is_resumed: bool, writer: Writer | None) -> None:
        self._point_at(path)
        self.is_resumed, self._writer = is_resumed, writer

    def _give_up_for(self, path: Path) -> bool:
        """Close this attempt in favour of the one at `path`, and delete it if it is new. False if it holds anything."""
        if self._writer is not None:
            if not self.is_resumed and (self.series or self._artifacts.folder.exists()):
                return False
            self._writer.close("interrupted")
            if not self.is_resumed and self.path != path:
                shutil.rmtree(self.path)
        return True

    def _begin(self, new: Record | None) -> Writer:
        # A notebook's interrupted cell leaves its run open, and running the cell again resumes it.
        if (earlier := _writers.get(self.path)) is not None:
            with suppress(OSError):
                earlier.close("interrupted")
        self._writer = _writers[self.path] = Writer(LogReader(self.reader.folder), new)
        # The finalizer's own turn at exit may come after h5py's, which leaves h5py unable to write text.
        atexit.register(weakref.finalize(self, _close_at_last, self._writer, script_frame(), self._secrets))
        return self._writer

    @property
    def writer(self) -> Writer:
        writer = self._writer or self._begin(None)
        writer.check()
        return writer

    @property
    def is_closed(self) -> bool:
        """Whether the run has been closed, so that it can only be read."""
        return self._writer is not None and self._writer.is_closed

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"The first argument of run.log is the step, an integer, not {step!r:.80}.") from None
        if abs(step) >= 2**62:
            raise ValueError(f"The step {step} is too large.")
        if values:
            self.writer.log(step, values)

    def _end(self, status: str, error: str | None) -> None:
        if self._writer is not None:
            self._writer.close(status, error)


def _new_folder(home: Path) -> Path:
    """Making a folder is atomic, so two processes never get the same."""
    home.mkdir(parents=True, exist_ok=True)
    first = 1 + max((int(each.name) for each in home.iterdir() if each.name.isdigit()), default=-1)
    for number in itertools.count(first):
        with suppress(FileExistsError):
            (home / str(number)).mkdir()
            break
    return home / str(number)


def _close_at_last(writer: Writer, script: FrameType | None, secrets: list[str]) -> None:
    writer.close(*ending_of_script(script, secrets))
