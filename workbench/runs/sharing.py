"""All that runs know of ranks. The ranks of a split model share each run, and rank 0 writes it for them."""

import os
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import ranks
from .attempt import Attempt
from .memmap import Memmap
from .record import Record
from .writer import Writer

# The runs that were opened while no ranks were known to share a model.
_unshared: weakref.WeakKeyDictionary[Attempt, Sharing] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Shared:
    """What rank 0 tells the others of a run."""

    path: Path
    record: Record
    is_resumed: bool
    topic: str  # under which it posts the results of its writing


class Sharing:
    """Opens a run, and decides whether this process does its writing or waits for another to do it."""

    def __init__(self, run: Attempt, home: Path, record: Record, resume: bool) -> None:
        self._topic: str | None = None  # None while this process has the run to itself
        self._follows = False
        if not ranks.has_joined():
            run._open(home, record, resume)
            _unshared[run] = self
            return

        def open_and_share() -> _Shared:
            run._open(home, record, resume)
            return self._share(run)

        first = ranks.on_first("run", open_and_share)
        if ranks.is_follower():
            if (ours := (home.name, record.repeat)) != (theirs := (first.path.parent.name, first.record.repeat)):
                raise ValueError(
                    f"This rank makes the run and repeat {ours}, where rank 0 made {theirs}. The ranks of a split "
                    "model share their runs: make each on all ranks, with the same config."
                )
            self._follow(run, first)

    def once[T](self, what: str, write: Callable[[], T]) -> T:
        """One process calls `write`, and all that share the run get its result or its error."""
        return write() if self._topic is None else ranks.on_first(f"{self._topic}/{what}", write)

    def memmap(self, name: str, file: Path) -> Memmap:
        return (_UnwrittenMemmap if self._follows else Memmap)(name, file)

    def close(self, run: Attempt, status: str, error: str | None) -> None:
        if self._follows:
            run._end(status, error)
            if status != "finished":  # rank 0 may not have failed, and be waiting for this one
                return
        self.once("close", lambda: run._end(status, error))

    def _share(self, run: Attempt) -> _Shared:
        self._topic = uuid.uuid4().hex
        return _Shared(run.path, Record.read(run.path), run.is_resumed, self._topic)

    def _follow(self, run: Attempt, first: _Shared) -> None:
        self._topic, self._follows = first.topic, True
        run._continue_in(first.path, first.is_resumed, _IdleWriter(first.path, first.record))


class _IdleWriter(Writer):
    """The writer on a rank other than 0. It takes no lock, starts no thread, and drops what is logged."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record, self.is_closed = folder, record, False
        self.closing = ExitStack()

    def check(self) -> None:
        self._check_open()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self.check()

    def close(self, status: str, error: str | None = None) -> None:
        self.closing.close()
        self.is_closed = True


class _UnwrittenMemmap(Memmap):
    """A memmap on a rank other than 0. It drops assignments, since rank 0 makes the same."""

    _WRITES = ()

    def __setitem__(self, index: Any, values: Any) -> None:
        pass


def refuse_workers() -> None:
    if ranks.has_joined():
        raise ValueError("Each rank of a split model would give the whole sweep to the workers. Leave client= out.")


def seen_by_all[T](look: Callable[[], T]) -> T:
    """Ranks that looked at the disk by themselves would do so at different times, and go different ways."""
    return ranks.on_first("sweep", look) if ranks.has_joined() else look()


def statuses_to_skip() -> list[str]:
    """Before the split model is loaded, a run under way may be that of another rank, which waits for this one."""
    may_join = not ranks.has_joined() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return ["finished"] if may_join else ["finished", "running"]


def _share_open_runs() -> None:
    """Once the ranks are known to share a model, all go on with rank 0's attempts at the runs that they have open."""
    runs = {(run.name, run.repeat): (run, sharing) for run, sharing in list(_unshared.items()) if not run.is_closed}
    _unshared.clear()
    if ranks.is_follower() and not runs:
        return
    firsts = ranks.on_first("open runs", lambda: {key: sharing._share(run) for key, (run, sharing) in runs.items()})
    for key in runs.keys() & firsts.keys() if ranks.is_follower() else ():
        run, sharing = runs[key]
        if not run._give_up_for(firsts[key].path):
            raise ValueError(
                f"This rank has written to its own attempt {run.path}, but the ranks of a split model share one. "
                "Pass the model to wb.load before you write to the run."
            )
        sharing._follow(run, firsts[key])


ranks.on_joining.append(_share_open_runs)
