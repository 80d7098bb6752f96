"""A run for each combination of settings."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from .config import as_dict, flattened, name_of, recorded
from .credentials import HIDDEN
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
    names: dict[str, dict[str, Any]] = {}
    for config in configs:  # a bad value is refused before any work
        earlier = names.setdefault(name_of(kept := recorded(config, [])), config)
        if earlier is not config and HIDDEN in repr(kept) and repr(earlier) != repr(config):
            raise ValueError(
                f"Something in the grid over {list(grid)} is taken for a credential, so its runs would share a name. "
                "If it is a setting, rename it."
            )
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
            if isinstance(result, Mapping) and result:
                if run.is_closed:
                    raise RuntimeError("fn closed its run, so its result cannot be kept. Leave the closing to sweep.")
                record.result = _kept(run, result)
    except Exception as error:
        warnings.warn(f"The run {run.label} failed: {run.info['error'] or error}", stacklevel=3)
    return run.path


def _kept(run: Run, result: Mapping[Any, Any]) -> dict[str, Any]:
    """The numbers and texts. All else is saved."""
    plain = {}
    for name, value in flattened(dict(result)).items():
        if value is None or (isinstance(value, dict) and not value):
            continue
        is_single = isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0
        if is_single and not isinstance(entry := encoded(name, value), dict):
            plain[name] = entry
        else:
            run.save(name, value)
    return plain
