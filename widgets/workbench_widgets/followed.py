"""The runs that a dashboard follows, and what was last read of each. A log is read again only when it has changed."""

from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import xarray as xr

import workbench as wb

from .settings import run_names


class Followed:
    """One run. Whatever goes wrong in reading it is kept in `error`, and touches no other run."""

    def __init__(self, path: Path) -> None:
        self.path, self.label = path, f"{path.parent.name}/{path.name}"
        self.name, self.number = self.label, 0  # these two tell it from the other runs
        self.status = self.error = self.started = ""
        self.settings: dict[str, Any] = {}
        self.was_running = False
        self._stamps: deque[Any] = deque(maxlen=3)
        self._run: Any = None
        self._revision: Any = None
        self._read: dict[Any, Any] = {}

    def is_at_rest(self) -> bool:
        """Whether its folder shows that it was neither started nor resumed lately. That costs far less than `look`.

        Two changes within one tick of the clock leave one time, so it must be the same for several looks.
        """
        try:
            self._stamps.append(self.path.stat().st_mtime_ns)
        except OSError:
            return False
        return self.status != "running" and self._stamps.count(self._stamps[-1]) == self._stamps.maxlen

    def look(self) -> bool:
        """Whether anything has changed."""
        before = self._revision, self.status
        try:
            run = self._run = self._run or wb.open_run(self.path)
            self.status = run.status
            self._revision = self.status, run.started, run.revision
            if self._revision != before[0]:
                self.started, self.settings, self._read = run.started, run.settings, {}
                self.error = "" if self.status == "running" else "\n".join(run.damage)
            self.was_running |= self.status == "running"
        except OSError as error:
            self.status = "damaged" if self.path.exists() else "deleted"
            self.error, self._run, self._revision, self._read = str(error), None, None, {}
        return (self._revision, self.status) != before

    @property
    def series(self) -> dict[str, str]:
        return self._cached("series", lambda: self._run.series) or {}

    @property
    def non_finite(self) -> dict[str, Any] | None:
        return self._cached("non_finite", lambda: self._run.first_non_finite)

    def history(self, name: str) -> xr.DataArray | None:
        """An array's values are lazy. Read them with `loaded`."""
        if name not in self.series:
            return None
        return self._cached(("history", name), lambda: self._run.history(name)[name].reset_coords(drop=True))

    def loaded(self, array: xr.DataArray) -> xr.DataArray | None:
        return self._tried(array.compute)

    def _cached(self, key: Any, read: Callable[[], Any]) -> Any:
        if key not in (cache := self._read):
            cache[key] = None if self._run is None else self._tried(read)
        return cache[key]

    def _tried(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except (OSError, KeyError) as error:  # damaged, or deleted since the last look
            self.error = self.error or str(error)
            return None


class Following:
    """The runs under a root, oldest first, or those of a list. Names and colours follow from their files alone."""

    def __init__(self, source: Path | list[Path]) -> None:
        self.source = source
        self.runs: list[Followed] = []
        self._named: list[tuple[Path, str]] = []

    def look(self, closely: Collection[Followed]) -> bool:
        """Whether anything has changed. Other runs than those in `closely` are read only when they start or end."""
        paths = wb.find_runs(self.source) if isinstance(self.source, Path) else dict.fromkeys(self.source)
        known = {run.path: run for run in self.runs}
        runs = [known.get(path) or Followed(path) for path in paths]
        changes = [run.look() for run in runs if not run.is_at_rest() or run in closely]
        if isinstance(self.source, Path):
            runs.sort(key=lambda run: run.started)
        if (named := [(run.path, run.started) for run in runs]) == self._named:
            return any(changes)
        names = run_names([run.settings for run in runs], [run.label for run in runs])
        for number, run in enumerate(runs):
            run.name, run.number = names[number], number
        self.runs, self._named = runs, named
        return True
