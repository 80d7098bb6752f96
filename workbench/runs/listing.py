"""Many runs side by side: a table of their configs and last values, and their histories in one Dataset."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..store.errors import unknown_name
from .config import flattened
from .history import Part, current, of_run, over_steps
from .record import RECORD
from .saved import SavedRun, open_run

type Runs = str | os.PathLike[str] | SavedRun | pd.DataFrame | Iterable[SavedRun | str | os.PathLike[str]]

_FIRST, _LAST = ["name", "attempt", "repeat", "status", "started", "step"], ["ended", "error", "path"]


def find_runs(runs: Runs = "runs") -> list[Path]:
    """Find the folders of runs, without reading their logs.

    Parameters
    ----------
    runs
        A folder of runs, rows of the table from `list_runs`, one run, or a list of runs or their paths.

    Returns
    -------
    list of pathlib.Path
        The folder of each attempt, which `open_run` opens.

    Examples
    --------
    >>> run = wb.Run({"lr": 0.1}, root="runs")
    >>> run.close()
    >>> wb.find_runs("runs") == [run.path]
    True
    """
    if isinstance(runs, pd.DataFrame):
        return list(map(Path, runs["path"]))
    if isinstance(runs, SavedRun):
        return [runs.path]
    if not isinstance(runs, str | os.PathLike):
        return [(run if isinstance(run, SavedRun) else open_run(run)).path for run in runs]
    root = Path(runs).expanduser().absolute()
    found = (file.parent for depth in ("", "[0-9]*/", "*/[0-9]*/") for file in root.glob(depth + RECORD))
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def list_runs(runs: Runs = "runs") -> pd.DataFrame:
    """List runs side by side, with their configs and last values.

    Parameters
    ----------
    runs
        A folder of runs, rows of such a table, one run, or a list of runs or their paths.

    Returns
    -------
    pandas.DataFrame
        A row for each run, oldest first: its status ("damaged" if it cannot be read), times, config with dotted keys,
        last values and `path`. A key that is already a column gets the prefix `config.` or `last.`.

    Examples
    --------
    >>> with wb.Run({"optimizer": {"lr": 0.1}}) as run:
    ...     run.log(0, loss=0.5)
    >>> wb.list_runs("runs")[["status", "optimizer.lr", "loss"]].values.tolist()
    [['finished', 0.1, 0.5]]
    """
    own, configs, lasts = [], [], []
    for path in find_runs(runs):
        row: dict[str, Any] = {"name": path.parent.name, "path": str(path)}
        try:
            run = SavedRun(path)
            row |= {"attempt": run.attempt, "repeat": run.repeat, "config": flattened(run.config)}
            row |= run.info
            if damage := run.damage:
                row |= {"status": "damaged", "error": "\n".join(damage)}
        except OSError as error:
            row |= {"status": "damaged", "error": str(error)}
        own.append(row)
        configs.append(row.get("config", {}))
        lasts.append(row.get("last", {}))
    columns = {key: [row.get(key) for row in own] for key in (*_FIRST, *_LAST)}
    groups = {}
    for group, rows in (("config", configs), ("last", lasts)):
        keys = dict.fromkeys(key for row in rows for key in row)
        groups[group] = [f"{group}.{key}" if key in columns else key for key in keys]
        columns |= {column: [row.get(key) for row in rows] for column, key in zip(groups[group], keys, strict=True)}
    table = pd.DataFrame({key: _series(columns[key]) for key in (*_FIRST, *groups["config"], *groups["last"], *_LAST)})
    table = table.astype(dict.fromkeys(("attempt", "repeat", "step"), "Int64"))
    table = table.assign(**{key: pd.to_datetime(table[key], utc=True) for key in ("started", "ended")})
    table = table.sort_values("started", kind="stable", ignore_index=True)
    table.attrs = groups
    return table


def _series(values: list[Any]) -> pd.Series:
    is_numeric = any(value is not None for value in values) and all(
        value is None or isinstance(value, int | float) for value in values
    )
    is_numeric &= not (
        None in values and any(type(x) is int and abs(x) > 2**53 for x in values)
    )  # floats would round it
    return pd.Series(values, dtype=None if is_numeric else object)  # pandas' own text type refuses some strings


def histories(runs: Runs = "runs", names: str | Iterable[str] | None = None) -> xr.Dataset:
    """Read the logs of several runs into one Dataset.

    Parameters
    ----------
    runs
        A folder of runs, rows of the table from `list_runs`, one run, or a list of runs or their paths.
    names
        The name of a series, or several. By default all are read.

    Returns
    -------
    xarray.Dataset
        A variable for each name, over (step, run). The config values that differ are coordinates along `run`.

    Examples
    --------
    >>> for lr in (0.1, 0.3):
    ...     with wb.Run({"lr": lr}) as run:
    ...         run.log(0, loss=1 - lr)
    >>> wb.histories("runs", "loss")["lr"].values.tolist()
    [0.1, 0.3]
    """
    wanted = [names] if isinstance(names, str) else None if names is None else list(names)
    series: dict[str, list[Part]] = defaultdict(list)
    configs, known = {}, set[str]()
    for path in dict.fromkeys(find_runs(runs)):
        run = SavedRun(path)
        chunks, label = run.reader.chunks(), str(path) if run.label in configs else run.label
        known |= (own := {chunk.name for chunk in chunks})
        configs[label] = run.settings
        for name, parts in of_run(current(chunks, wanted and [n for n in wanted if n in own]), label).items():
            series[name] += parts
    for name in wanted or ():
        if name not in known:
            raise unknown_name("series", name, sorted(known), "These runs have")
    if not any(series.values()):
        raise ValueError("None of these runs has logged anything." if configs else f"There are no runs in {runs!r}.")
    history = over_steps(series)
    dim = next(iter(history.data_vars.values())).dims[1]
    rows = [configs[label] for label in history[dim].values]
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(key) for row in rows]
        if any(value != values[0] for value in values):
            is_numeric = all(isinstance(value, int | float) for value in values)
            labels = np.array(values) if is_numeric else np.array(list(map(str, values)), object)
            is_taken = key in history.variables or key in history.dims
            history.coords[f"config.{key}" if is_taken else key] = xr.Variable([dim], labels, fastpath=True)
    return history
