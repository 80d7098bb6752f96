"""What is under a root, and what each run or store holds. Nothing here reads an array's values."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

import workbench as wb

from .viewer import Source

_MOST_OVERLAID = 1 << 24  # values, which are read to line them up


@dataclass(frozen=True)
class Item:
    kind: str  # run or store
    label: str
    path: str
    status: str
    error: str | None
    config: dict[str, Any]
    results: dict[str, Any]

    @property
    def values(self) -> dict[str, Any]:
        return {"name": self.label, "kind": self.kind, "status": self.status} | self.results | self.config


def items_under(root: str | os.PathLike[str]) -> list[Item]:
    """The newest runs first, then the stores."""
    runs, stores, found = wb.list_runs(root), wb.list_stores(root), []
    for row in runs[::-1].astype(object).to_dict("records"):
        config, last = (_present(row, keys) for keys in (runs.attrs["config"], ["step", *runs.attrs["last"]]))
        label = f"{row['name']}/{os.path.basename(row['path'])}"  # noqa: PTH119 (a Path for each doubles the time)
        found.append(Item("run", label, row["path"], row["status"], row["error"], config, last))
    for row in stores.to_dict("records"):
        config = _present(row, [key for key in row if key not in ("name", "status", "error", "path")])
        found.append(
            Item("store", row["name"], row["path"], row["status"], _present(row, ["error"]).get("error"), config, {})
        )
    return found


def _present(row: dict[Any, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: row[key] for key in keys if isinstance(row[key], list | dict) or not pd.isna(row[key])}


def sources_of(items: Sequence[Item]) -> dict[str, Source]:
    """By their names. What several runs have is overlaid. What is damaged is marked, and raises when it is chosen."""
    found: dict[str, list[tuple[Item, Source]]] = {}
    for item in items:
        for name, source in _own_sources(item):
            found.setdefault(name, []).append((item, source))
    return {name: own[0][1] if len(own) == 1 else _overlaid(name, own) for name, own in found.items()}


def _own_sources(item: Item) -> Iterator[tuple[str, Source]]:
    if item.kind == "store":
        yield from _opened("", partial(wb.open_store, item.path), f"wb.open_store({item.path!r})")
        return
    code = f"wb.open_run({item.path!r})"
    try:
        run = wb.open_run(item.path)
        artifacts = run.artifacts
    except OSError as error:
        yield _damaged("the run", error)
        return
    try:
        for name, _ in sorted(run.series.items(), key=lambda pair: pair[1] != "number"):
            yield f"log: {name}", Source(partial(_series, run, name), f"{code}.history({name!r})[{name!r}]")
    except OSError as error:
        yield _damaged("the log", error)
    latest = dict(zip(artifacts["name"], artifacts["version"], strict=True))
    for name, version in sorted(zip(artifacts["name"], artifacts["version"], strict=True), key=lambda x: (x[0], -x[1])):
        label = name if version == latest[name] else f"{name} (version {version})"
        yield from _opened(label, partial(run.load, name, version), f"{code}.load({name!r}, {version})")


def _series(run: Any, name: str) -> xr.DataArray:
    return run.history(name)[name]


def _opened(label: str, load: Callable[[], Any], code: str) -> Iterator[tuple[str, Source]]:
    try:
        value = load()
    except OSError as error:
        yield _damaged(label or "the store", error)
        return
    if not isinstance(value, xr.Dataset) or wb.views.visualizers(value):
        yield label, Source(lambda: value, code)
    for name in value.data_vars if isinstance(value, xr.Dataset) else ():
        yield f"{label}: {name}" if label else str(name), Source(partial(value.__getitem__, name), f"{code}[{name!r}]")


def _damaged(label: str, error: OSError) -> tuple[str, Source]:
    def load() -> None:
        raise error

    return f"⚠ {label} (damaged)", Source(load, "")


def _overlaid(name: str, own: list[tuple[Item, Source]]) -> Source:
    paths, labels = [item.path for item, _ in own], [item.label for item, _ in own]
    if name.startswith("log: "):
        series = name.removeprefix("log: ")
        return Source(lambda: wb.histories(paths, series)[series], f"wb.histories({paths!r}, {series!r})[{series!r}]")

    def load() -> Any:
        arrays = [source.load() for _, source in own]
        is_alike = all(isinstance(x, xr.DataArray) and x.dims == arrays[0].dims for x in arrays)
        if not is_alike or sum(x.size for x in arrays) > _MOST_OVERLAID or "token" in arrays[0].dims:
            raise ValueError(
                f"{name!r} cannot be overlaid: it is no small array with the same dims in each. Choose one run."
            )
        for dim in arrays[0].dims:
            if len({x.sizes[dim] for x in arrays}) > 1 and not all(dim in x.indexes for x in arrays):
                raise ValueError(
                    f"{name!r} cannot be overlaid: its length along {dim} differs, and there are no labels to line it "
                    "up by. Choose one run."
                )
        return xr.concat(arrays, "run", **_JOINING).assign_coords(run=labels)

    listed = ", ".join(source.code for _, source in own)
    return Source(load, f"xr.concat([{listed}], 'run', **{_JOINING}).assign_coords(run={labels!r})")


_JOINING: dict[str, Any] = {"join": "outer", "coords": "minimal", "compat": "override"}
