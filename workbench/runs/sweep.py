"""A run for each combination of settings."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from .config import as_dict, name_of, recorded
from .listing import list_runs
from .record import standing
from .run import Run
from .saved import attempts_in
from .values import encoded


def sweep(
    fn: Callable[[Run], Any],
    base_config: Any,
    grid: Mapping[str, Iterable[Any]],
    repeats: int = 1,
    *,
    root: str | os.PathLike[str] = "runs",
    resume: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Call `fn(run)` for each combination in `grid`, and return these runs as `list_runs` shows them.

        sweep(train, {"model": "gpt2"}, {"lr": [1e-3, 1e-4], "optimizer.beta": [0.9, 0.99]}, repeats=3)

    `fn` reads `run.config` and `run.repeat`. If it returns a dict, its numbers and texts join the table, and its
    arrays are saved. A failure is recorded, and the sweep goes on. Started again, it skips finished and running runs.
    The others get a new attempt or, with `resume=True`, are reopened.
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}.")
    configs = _combinations(base_config, grid)
    names = {name_of(recorded(config, [])): config for config in configs}  # a bad value is refused before any work
    paths = []
    for (name, config), repeat in tqdm(
        list(itertools.product(names.items(), range(repeats))), "sweep", unit="run", delay=1, disable=not progress
    ):
        done = _done(Path(root).expanduser().resolve() / name, repeat)
        paths.append(done or _attempt(fn, Run(config, root, resume, repeat=repeat)))
    return list_runs(pd.DataFrame({"path": paths}))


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


def _done(home: Path, repeat: int) -> Path | None:
    for path in reversed(attempts_in(home)):
        try:
            record = standing(path)
        except OSError:
            continue
        if record.repeat == repeat and record.status in ("finished", "running"):
            return path
    return None


def _attempt(fn: Callable[[Run], Any], run: Run) -> Path:
    try:
        with run:
            record, result = run.writer.record, fn(run)
            if isinstance(result, Mapping):
                entries = {str(name): encoded(str(name), value) for name, value in result.items()}
                for name in (name for name, entry in entries.items() if isinstance(entry, dict)):
                    run.save(name, result[name])
                record.result = {name: entry for name, entry in entries.items() if not isinstance(entry, dict)}
    except Exception:
        warnings.warn(f"The run {run.label} failed: {run.info['error']}", stacklevel=3)
    return run.path
