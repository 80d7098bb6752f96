"""Reading a run, from any process, while it is written or afterwards."""

import html
import os
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from .artifacts import ARTIFACTS, Artifact, Artifacts
from .config import flattened
from .damage import damage_of
from .history import by_name, current, every_record, last_values, over_steps
from .log import LogReader, stamp_of
from .record import RECORD, Record, standing
from .resumes import NON_FINITE


def open_run(path: str | os.PathLike[str]) -> SavedRun:
    """Open a run for reading, also while another process writes it. See docs/runs.md.

    Parameters
    ----------
    path
        A path that `list_runs` gives. The folder above it, which has the run's name, means its latest attempt.

    Returns
    -------
    SavedRun
        It has `config`, `status`, `info`, `series` and `artifacts`, and the methods `history`, `records` and `load`.

    Examples
    --------
    >>> wb.Run({"lr": 0.1}).close()
    >>> wb.open_run(wb.list_runs()["path"][0]).config
    {'lr': 0.1}
    """
    folder = Path(path).expanduser().absolute()
    return SavedRun([folder, *attempts_in(folder)][-1])


def attempts_in(folder: Path) -> list[Path]:
    found = (file.parent for file in folder.glob(f"[0-9]*/{RECORD}") if file.parent.name.isdigit())
    return sorted(found, key=lambda each: int(each.name))


class SavedRun:
    """One attempt at one config. Each call shows it as it stands now."""

    def __init__(self, path: Path) -> None:
        record = Record.read(path)
        self.repeat = record.repeat
        self.config: dict[str, Any] = record.config
        self._point_at(path)

    def _point_at(self, path: Path) -> None:
        self.path, self.name, self.attempt = path, path.parent.name, int(path.name) if path.name.isdigit() else 0
        self.reader, self._artifacts = LogReader(path / "log"), Artifacts(path / ARTIFACTS)

    @property
    def label(self) -> str:
        """The run's name and attempt, as "name/attempt"."""
        return f"{self.name}/{self.attempt}"

    @property
    def status(self) -> str:
        """One of running, finished, failed, interrupted and killed."""
        return standing(self.path).status

    @property
    def started(self) -> str:
        """When it was first started, such as "2027-01-04T09:30:00.000+00:00". These texts sort by time."""
        return Record.read(self.path).sessions[0]["started"]

    @property
    def settings(self) -> dict[str, Any]:
        """The config as it is stored, with nested keys joined by dots, such as `{"optimizer.lr": 0.01}`."""
        return flattened(Record.read(self.path).config)

    @property
    def damage(self) -> list[str]:
        """A message for each file of the log and the artifacts that is missing or cut short; `[]` if all is well.

        It is quick, as it reads no values. Damage among those is found when they are read.
        """
        return damage_of(self.reader, self._artifacts)

    @property
    def info(self) -> dict[str, Any]:
        """Status, times, library versions, last step and last values."""
        record = standing(self.path)
        step, last = last_values(self.reader.chunks()) if record.last is None else (record.step, record.last)
        return {
            "status": record.status,
            "error": record.error,
            "started": record.sessions[0]["started"],
            "ended": record.sessions[-1]["ended"],
            "versions": record.sessions[-1]["versions"],
            "step": step,
            "last": last | record.result,
        }

    @property
    def revision(self) -> tuple[Any, ...]:
        """Changes whenever the log does, and costs only a look at its folder."""
        with suppress(FileNotFoundError):  # not begun, or being sealed
            return tuple(sorted((file.name, *stamp_of(file.stat())) for file in os.scandir(self.reader.folder)))
        return ()

    @property
    def series(self) -> dict[str, str]:
        """The names in the log, each with what it holds: "number", "text" or "array"."""
        firsts = {name: chunks[0] for name, chunks in by_name(self.reader.chunks()).items()}
        return {k: "array" if c.dims else "text" if c.values.dtype == object else "number" for k, c in firsts.items()}

    def history(self, names: str | Iterable[str] | None = None) -> xr.Dataset:
        """Read what was logged. Steps that a resumed run abandoned are left out.

        Parameters
        ----------
        names
            The name of a series, or several. By default all are read.

        Returns
        -------
        xarray.Dataset
            A variable for each name, over the steps at which any of them was logged, with NaN in the gaps.

        Examples
        --------
        >>> with wb.Run({"lr": 0.1}) as run:
        ...     run.log(0, loss=0.75, accuracy=0.5)
        ...     run.log(1, loss=0.5)
        >>> run.history()["accuracy"].values.tolist()
        [0.5, nan]
        """
        return over_steps(current(self.reader.chunks(), names))

    def records(self, name: str) -> xr.DataArray:
        """Read every value that was ever logged under a name, in order, with those that were replaced or abandoned.

        Parameters
        ----------
        name
            The name of a series.

        Returns
        -------
        xarray.DataArray
            It has the coordinates `step`, `time` and `hidden`, which marks the values that `history` leaves out.

        Examples
        --------
        >>> with wb.Run({"lr": 0.1}) as run:
        ...     run.log(0, loss=0.75)
        ...     run.log(0, loss=0.5)
        >>> run.records("loss")["hidden"].values.tolist()
        [True, False]
        """
        return every_record(self.reader.chunks(), name)

    @property
    def first_non_finite(self) -> dict[str, Any] | None:
        """Where `watch` first met a NaN or an infinity: its `step`, `layer`, and the kind of values (`where`)."""
        names = [f"{NON_FINITE}/layer", f"{NON_FINITE}/where"]
        if names[0] not in self.series or not (marks := self.history(names)).sizes["step"]:
            return None
        layer, where = (marks[name].values[0] for name in names)
        return {"step": int(marks["step"][0]), "layer": None if pd.isna(layer) else int(layer), "where": where}

    @property
    def artifacts(self) -> pd.DataFrame:
        """A row for each version of each artifact."""
        return _table(self._artifacts.all())

    @property
    def intact_artifacts(self) -> pd.DataFrame:
        """The rows of `artifacts` that can be read when a damaged index makes that raise.

        `run.load(name, version)` opens each. One that is listed last may not be the latest version.
        """
        return _table(self._artifacts.intact())

    def load(self, name: str, version: int | None = None) -> Any:
        """Open an artifact. `run.artifacts` lists them.

        Parameters
        ----------
        name
            The artifact's name.
        version
            The number of a version. By default it is the latest.

        Returns
        -------
        xarray.DataArray, xarray.Dataset or SavedFigure
            Arrays, tables and stores come back as lazy xarray objects. A figure has `.png` and `.svg`.

        Examples
        --------
        >>> import torch
        >>> with wb.Run({"lr": 0.1}) as run:
        ...     version = run.save("direction", torch.ones(3))
        >>> run.load("direction").values.tolist()
        [1.0, 1.0, 1.0]
        """
        return self._artifacts.load(name, version)

    def __repr__(self) -> str:
        return f"<run {self.label}, {self.status}>"

    def _repr_html_(self) -> str:
        info = self.info
        rows = [("status", info["status"]), ("step", info["step"]), *self.settings.items()]
        artifacts = self.artifacts["name"].unique()
        held = {"error": info["error"], "series": ", ".join(self.series), "artifacts": ", ".join(artifacts)}
        rows += [(key, textwrap.shorten(text, 300, placeholder=" …")) for key, text in held.items() if text]
        cells = (f"<tr><th>{html.escape(key)}</th><td>{html.escape(str(value))}</td></tr>" for key, value in rows)
        caption = f"<caption>{html.escape(self.label)}</caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{"".join(cells)}</table>'


def _table(artifacts: list[Artifact]) -> pd.DataFrame:
    return pd.DataFrame(map(asdict, artifacts), columns=["name", "version", "kind", "file", "time"], dtype=object)
