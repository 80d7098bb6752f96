"""A run for each combination of settings."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import itertools
import json
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .. import cluster
from ..progress import reporting
from . import sharing
from .config import as_dict, flattened, plain
from .credentials import Secrecy
from .hiding import HIDDEN, Hider, without
from .listing import list_runs
from .naming import Identity
from .record import standing
from .run import Run
from .saved import attempts_in
from .values import encoded

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class _Case:
    """One run to make."""

    config: dict[str, Any]
    repeat: int
    home: Path  # of the config's attempts
    resume: bool

    def latest(self, *statuses: str) -> Path | None:
        for path in reversed(attempts_in(self.home)):
            try:
                record = standing(path)
            except OSError:
                continue
            if record.repeat == self.repeat and record.status in statuses:
                return path
        return None


@dataclass(frozen=True)
class _Outcome:
    path: Path
    failure: str | None = None


def sweep(
    fn: Callable[[Run], Any],
    base_config: Any,
    grid: Mapping[str, Iterable[Any]],
    repeats: int = 1,
    *,
    root: str | os.PathLike[str] = "runs",
    resume: bool = False,
    client: Client | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Make a run for each combination of settings, and call a function with it. See docs/runs.md.

    A failure is recorded with a warning, and the sweep goes on. Started again, it skips finished and running runs.
    The ranks of a split model make each run together.

    Parameters
    ----------
    fn
        Called as `fn(run)`, it reads `run.config` and `run.repeat`. If it returns a dict, the numbers and texts in it
        join the table, and the arrays are saved.
    base_config
        The settings that all runs share, in any form that `Run` takes.
    grid
        The values to try for each key. A dotted key, such as "optimizer.lr", reaches into the config.
    repeats
        The number of runs for each combination.
    root
        The folder that holds the runs.
    resume
        Whether a run that did not finish is reopened. By default it gets a new attempt.
    client
        A Dask client. Each of its workers then makes one run at a time.
    progress
        Whether to show a bar.

    Returns
    -------
    pandas.DataFrame
        The rows of `list_runs` for these runs, in the order of the grid.

    Examples
    --------
    >>> def train(run):
    ...     return {"score": 2 * run.config["lr"]}
    >>> wb.sweep(train, {"model": "toy"}, {"lr": [0.1, 0.3]})["score"].tolist()
    [0.2, 0.6]
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}.")
    if client is not None:
        sharing.refuse_workers()
    configs = _combinations(base_config, grid)
    root, homes = Path(root).expanduser().resolve(), dict[Path, dict[str, Any]]()
    for config in configs:  # a bad value is refused before any work
        earlier = homes.setdefault(Identity.of(config).home(root), config)
        if earlier is not config and _credentials(earlier) != _credentials(config):
            raise ValueError(
                f"Something in the grid over {list(grid)} is taken for a credential, so its runs would share a name. "
                "If it is a setting, rename it."
            )
    cases = [_Case(config, repeat, home, resume) for home, config in homes.items() for repeat in range(repeats)]
    here = ((number, _attempt(fn, case)) for number, case in enumerate(cases))
    outcomes, paths = here if client is None else _on_workers(client, fn, cases, root), {}
    with closing(outcomes), reporting(progress, "sweep", len(cases), unit="run") as advance:
        for number, outcome in outcomes:
            paths[number] = outcome.path
            advance(1)
            if outcome.failure is not None:
                warnings.warn(outcome.failure, stacklevel=2)
    order = {str(paths[number]): number for number in range(len(cases))}
    table = sharing.seen_by_all(lambda: list_runs(pd.DataFrame({"path": list(order)})))
    return table.sort_values("path", key=lambda column: column.map(order), ignore_index=True)


def _credentials(config: dict[str, Any]) -> list[str]:
    """The texts in a config that are likely to be credentials."""
    hider = Hider(Secrecy.LIKELY)
    hider.value(plain(config))
    return hider.secrets


def _on_workers(
    client: Client, fn: Callable[[Run], Any], cases: list[_Case], root: Path
) -> Generator[tuple[int, _Outcome]]:
    """Each case's number and outcome, as it ends."""
    pickled = cluster.Pickled.of(fn, "the sweep's function", partial(_refuse_among, _ids_of_hooked_models()))
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=root, prefix=".sweep-") as file:
        marker = Path(file.name)

        def work(case: _Case, _: Any) -> _Outcome:
            with cluster.alone():  # runs would share the random state
                if not marker.exists():
                    raise OSError(
                        f"A worker on {socket.gethostname()} does not see the folder {root}. "
                        "Choose a root= that has this same path on the client and on all workers."
                    )
                return _attempt(pickled.load(), case)

        with cluster.Tasks(client, "sweep", work) as tasks:
            for number, outcome in tasks.one_a_worker(cases):
                if isinstance(outcome, cluster.WorkersDiedError):
                    if (path := cases[number].latest("killed")) is None:
                        raise outcome
                    outcome = _Outcome(path, f"The run {path} failed: each worker that tried it died.")
                yield number, outcome


def _ids_of_hooked_models() -> set[int]:
    scope = sys.modules.get("workbench.hooks.scope")  # nothing is attached if that was never imported
    return {id(each.owner) for each in (scope.active_scopes() if scope else ()) if each.hooks}


def _refuse_among(hooked: set[int], value: Any) -> None:
    if id(value) in hooked:
        raise ValueError(
            "Hooks that are attached here do not hold on workers. Attach them inside the sweep's function."
        )


def _combinations(base_config: Any, grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    axes = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        axes[key] = list(values) if is_list else []
        if not axes[key]:
            raise ValueError(f"grid[{key!r}] must list the values to try, such as [1, 2]; got {values!r}.")
    configs = []
    for values in itertools.product(*axes.values()):
        configs.append(config := as_dict(base_config))
        for key, value in zip(axes, values, strict=True):
            _set(config, key, value)
    return configs


def _set(config: dict[str, Any], key: str, value: Any) -> None:
    outer, dot, rest = key.partition(".")
    if key in config or not dot:
        config[key] = as_dict({key: value})[key]
    elif isinstance(config.setdefault(outer, {}), dict):
        _set(config[outer], rest, value)
    else:
        raise ValueError(f"The grid sets {key!r}, but {outer!r} is {config[outer]!r} in the config, and has no keys.")


def _attempt(fn: Callable[[Run], Any], case: _Case) -> _Outcome:
    if done := sharing.seen_by_all(lambda: case.latest(*sharing.statuses_to_skip())):
        return _Outcome(done)
    run = Run(case.config, case.home.parent, case.resume, repeat=case.repeat)
    try:
        with run:
            record, result = run.writer.record, fn(run)
            if isinstance(result, Mapping) and result:
                if run.is_closed:
                    raise RuntimeError("fn closed its run, so its result cannot be kept. Leave the closing to sweep.")
                record.result = _kept(run, _without_credentials(flattened(dict(result)), case.config))
    except Exception as error:
        return _Outcome(run.path, f"The run {run.label} failed: {run.info['error'] or error}")
    return _Outcome(run.path)


def _without_credentials(result: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Settings that a result repeats become what is stored of them. Other texts lose only what is likely secret."""
    given, stored = flattened(config), flattened(Identity.of(config).stored)
    credentials, found = _credentials(config), dict(result)
    for name, value in result.items():
        key = name.removeprefix("config.")
        is_repeated = key in given and isinstance(value, str | list | tuple) and repr(value) == repr(given[key])
        if is_repeated and HIDDEN in str(kept := stored.get(key, HIDDEN)):
            found[name] = kept if isinstance(kept, str) else json.dumps(kept)
        elif isinstance(value, str):
            found[name] = Hider(Secrecy.LIKELY).text(without(value, credentials))
    return found


def _kept(run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """The numbers and texts. All else is saved."""
    singles = {}
    for name, value in result.items():
        if value is None or (isinstance(value, dict) and not value):
            continue
        is_single = isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0
        if is_single and not isinstance(entry := encoded(name, value), dict):
            singles[name] = entry
        else:
            run.save(name, value)
    return singles
