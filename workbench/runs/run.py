"""A run that this process writes."""

import atexit
import itertools
import operator
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from .. import ranks
from . import memmap
from .config import as_dict
from .ending import ending_by, ending_of_script, script_frame
from .follower import Follower, Shared
from .log import LogReader
from .naming import Identity
from .record import Record
from .saved import SavedRun, attempts_in
from .writer import Writer

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from .watch import Watcher

T = TypeVar("T")

_writers: weakref.WeakValueDictionary[Path, Writer] = weakref.WeakValueDictionary()
_unshared: "weakref.WeakValueDictionary[Path, Run]" = weakref.WeakValueDictionary()


class Run(SavedRun):
    """A place for all that comes of one config, named by it.

        with Run({"model": "gpt2", "lr": 3e-4}) as run:
            run.log(step, loss=0.7)
            run.save("spectrum", array)

    `config` is a dict, a dataclass or a transformers config. The same config again starts a new attempt. `resume=True`
    reopens the latest, if there is one, and changes nothing in it until something is written. `repeat` tells apart
    runs of one config that are meant to be several. The ranks of a tensor-parallel model share each run that they
    make, and rank 0 writes it.
    """

    def __init__(
        self, config: Any, root: str | os.PathLike[str] = "runs", resume: bool = False, *, repeat: int = 0
    ) -> None:
        identity = Identity.of(own := as_dict(config))
        self._secrets, record = identity.secrets, Record(identity.stored, repeat)
        home = identity.home(Path(root).expanduser().resolve())
        self.watched_steps: int | None = None
        self._session: Writer | None = None
        self._mapped: set[str] = set()
        self._topic: str | None = None  # if ranks share the run

        if ranks.has_joined():
            self._open_on_all_ranks(home, record, resume)
        else:
            self._open(home, record, resume)
            _unshared[self.path] = self
        self.config = own

    def _open(self, home: Path, record: Record, resume: bool) -> None:
        attempts = reversed(attempts_in(home) if resume else ())
        earlier = next((path for path in attempts if Record.read(path).repeat == record.repeat), None)
        super().__init__(earlier or _new_attempt(home), record)
        self.is_resumed = earlier is not None
        if earlier is None:
            self._begin(record)

    def _open_on_all_ranks(self, home: Path, record: Record, resume: bool) -> None:
        def open_and_share() -> Shared:
            self._open(home, record, resume)
            return self._share()

        first = ranks.on_first("run", open_and_share)
        if ranks.is_follower():
            if (ours := (home.name, record.repeat)) != (theirs := (first.path.parent.name, first.record.repeat)):
                raise ValueError(
                    f"This rank makes the run and repeat {ours}, where rank 0 made {theirs}. The ranks of a split "
                    "model share their runs: make each on all ranks, with the same config."
                )
            self.repeat = record.repeat
            self._follow(first)

    def _share(self) -> Shared:
        self._topic = uuid.uuid4().hex
        return Shared(self.path, Record.read(self.path), self.is_resumed, self._topic)

    def _follow(self, first: Shared) -> None:
        """Go on with rank 0's attempt."""
        self._point_at(first.path)
        self.is_resumed, self._topic, self._session = first.is_resumed, first.topic, Follower(first.path, first.record)

    def _give_up_attempt(self, shared: Path) -> None:
        if self._session is None:
            return
        if not self.is_resumed and (self.series or self._artifacts.folder.exists()):
            raise ValueError(
                f"This rank has written to its own attempt {self.path}, but the ranks of a split model share one. "
                "Pass the model to wb.load before you write to the run."
            )
        self._session.close("interrupted")
        if not self.is_resumed and self.path != shared:
            shutil.rmtree(self.path)

    def _on_writer(self, what: str, work: Callable[[], T]) -> T:
        return work() if self._topic is None else ranks.on_first(f"{self._topic}/{what}", work)

    def _begin(self, new: Record | None) -> Writer:
        # A notebook's interrupted cell leaves its run open, and running the cell again resumes it.
        if (earlier := _writers.get(self.path)) is not None:
            with suppress(OSError):
                earlier.close("interrupted")
        self._session = _writers[self.path] = Writer(LogReader(self.reader.folder), new)
        # The finalizer's own turn at exit may come after h5py's, which leaves h5py unable to write text.
        atexit.register(weakref.finalize(self, _close_at_last, self._session, script_frame(), self._secrets))
        return self._session

    @property
    def writer(self) -> Writer:
        writer = self._session or self._begin(None)
        writer.check()
        return writer

    @property
    def is_closed(self) -> bool:
        return self._session is not None and self._session.is_closed

    def log(self, /, step: int, *named: Mapping[str, Any], **values: Any) -> None:
        """Keep a snapshot of numbers, texts and arrays: `run.log(step, {"train/loss": loss}, lr=lr)`."""
        if not all(isinstance(each, Mapping) for each in named):
            raise TypeError("Values need names: run.log(step, loss=0.7), or run.log(step, {'train/loss': 0.7}).")
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"The first argument of run.log is the step, an integer, not {step!r:.80}.") from None
        if abs(step) >= 2**62:
            raise ValueError(f"The step {step} is too large.")
        for each in named:
            values = {**each, **values}
        if values:
            self.writer.log(step, values)

    def save(self, name: str, value: Any) -> int:
        """Keep an array, a Dataset, a generation or a figure as a new version of `name`, and return its number."""
        return self._on_writer(f"save {name!a}", lambda: self._save(name, value))

    def _save(self, name: str, value: Any) -> int:
        with self.writer.mutex:
            return self._artifacts.save(name, value).version

    def store(self, name: str = "capture", resume: bool = False) -> Path:
        """The path for a new version of a store, or for the latest: `capture(..., to=run.store("acts"))`."""
        return self._on_writer(f"store {name!a}", lambda: self._store(name, resume))

    def _store(self, name: str, resume: bool) -> Path:
        with self.writer.mutex:
            stores = [each for each in self._artifacts.versions(name) if each.kind == "store"]
            if not (resume and stores):
                stores = [self._artifacts.planned(name, "store")]
                self._artifacts.commit(stores[-1])
            return self._artifacts.path(stores[-1])

    def memmap(
        self,
        name: str,
        shape: int | Sequence[int],
        dims: Sequence[str] | None = None,
        dtype: Any = "float32",
        coords: Mapping[str, Any] | None = None,
    ) -> memmap.Memmap:
        """An array on disk to fill bit by bit. `load` gives NaN for what was never written.

        In a resumed run, it starts with what the last one of this name and form holds.
        """
        form = memmap.blank(name, shape, dims, dtype, coords)
        file = self._on_writer(f"memmap {name!a}", lambda: self._memmap_file(name, form))
        return self.writer.closing.enter_context(memmap.Memmap(name, file, isinstance(self._session, Follower)))

    def _memmap_file(self, name: str, form: tuple[Any, Any]) -> Path:
        artifacts = self._artifacts
        with self.writer.mutex:
            earlier = [artifacts.path(each) for each in artifacts.versions(name)[-1:] if each.kind == "memmap"]
            file = next((file for file in earlier if name not in self._mapped and memmap.has_form(file, *form)), None)
            if file is None or memmap.is_sealed(file):
                artifact, start_from = artifacts.planned(name, "memmap"), file
                memmap.create(file := artifacts.path(artifact), *form, start_from)
                artifacts.commit(artifact)
            self._mapped.add(name)
            return file

    def watch(
        self,
        model: Any,
        optimizer: Any,
        pctx: Any = None,
        every: int = 10,
        *,
        stats: bool | str | Iterable[str] = (),
        histograms: bool = False,
        start: int | None = None,
    ) -> AbstractContextManager["Watcher"]:
        """Inside the `with` block, record every `every`-th step of the optimizer.

        That is what the hooks of `pctx`, which is attached, pass to `ctx.log`, and each layer's statistics for
        `stats`: "activations", "weights", "gradients", a variable's name, or True for the first three. All steps are
        checked for NaNs and infinities. `start` is the number of the first step, if the optimizer does not know it.
        """
        from .watch import Watcher

        return Watcher(self, pctx, every, stats, histograms).watching(model, optimizer, start)

    def callback(
        self, pctx: Any = None, every: int = 10, *, stats: bool | str | Iterable[str] = (), histograms: bool = False
    ) -> "TrainerCallback":
        """`watch` for transformers' `Trainer(callbacks=[...])`. It also keeps what the Trainer logs."""
        from .trainer import RunCallback
        from .watch import Watcher

        return RunCallback(Watcher(self, pctx, every, stats, histograms))

    def close(self) -> None:
        """Mark the run as finished, and seal its files. It can still be read."""
        self._close("finished")

    def _close(self, status: str, error: str | None = None) -> None:
        def close() -> None:
            if self._session is not None:
                self._session.close(status, error)

        if isinstance(self._session, Follower):
            close()
            if status != "finished":  # rank 0 may not have failed, and be waiting for this one
                return
        self._on_writer("close", close)

    def __enter__(self) -> Self:
        self.writer.check()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            self._close(*ending_by(error, self._secrets))
        except OSError as failure:
            if error is None:
                raise
            error.add_note(str(failure))


def _new_attempt(home: Path) -> Path:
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


def _share_open_runs() -> None:
    """For the runs that were made before the ranks were known to share a model: all go on with rank 0's attempts."""
    runs = {(run.name, run.repeat): run for run in list(_unshared.values()) if not run.is_closed}
    _unshared.clear()
    if ranks.is_follower() and not runs:
        return
    firsts = ranks.on_first("open runs", lambda: {key: run._share() for key, run in runs.items()})
    for key in runs.keys() & firsts.keys() if ranks.is_follower() else ():
        runs[key]._give_up_attempt(firsts[key].path)
        runs[key]._follow(firsts[key])


ranks.on_joining.append(_share_open_runs)
