"""What runs and stores hold, as sources for a viewer: overlaid where several have it, and marked if damaged."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xarray as xr

import workbench as wb

from .catalogue import Item
from .slicing import own_part
from .viewer import Source

_MOST_OVERLAID = 1 << 24  # values, which are read to line them up
_JOINING: dict[str, Any] = {"join": "outer", "coords": "minimal", "compat": "override"}
_LOG = "log: "


@dataclass(frozen=True)
class Holding:
    source: Source
    owners: list[Item]


class _Edges(Source):
    """An edge's number means another edge in another graph, so those of several runs are not overlaid."""


def holdings_of(items: Sequence[Item], doubted: Collection[str] = ()) -> dict[str, Holding]:
    """By their names. What is damaged raises when it is chosen.

    The `doubted` names are read from each item at once, so that damage in one leaves the others to be overlaid.
    """
    found: dict[str, list[tuple[Item, Source]]] = {}
    for item in items:
        for name, source in _own_sources(item):
            if name in doubted and (error := _fault(source)):
                name, source = _damaged(name, error)
            is_one_of_several = (name.startswith("⚠") or isinstance(source, _Edges)) and len(items) > 1
            found.setdefault(f"{name} in {item.label}" if is_one_of_several else name, []).append((item, source))
    healthy_first = sorted(found.items(), key=lambda pair: pair[0].startswith("⚠") and len(items) > 1)
    return {
        name: Holding(own[0][1] if len(own) == 1 else _overlaid(name, own), [item for item, _ in own])
        for name, own in healthy_first
    }


def _own_sources(item: Item) -> Iterator[tuple[str, Source]]:
    if item.status == "deleted":
        return
    if item.kind == "store":
        yield from _opened("", partial(wb.open_store, item.path), f"wb.open_store({item.path!r})")
        return
    code = f"wb.open_run({item.path!r})"
    try:
        run = wb.open_run(item.path)
    except OSError as error:
        yield _damaged("the run", error)
        return
    try:
        for name, _ in sorted(run.series.items(), key=lambda pair: pair[1] != "number"):
            yield _LOG + name, _logged(run, code, name)
    except OSError as error:
        yield _damaged("the log", error)
    artifacts = run.intact_artifacts
    latest = dict(zip(artifacts["name"], artifacts["version"], strict=True))
    for name, version in sorted(zip(artifacts["name"], artifacts["version"], strict=True), key=lambda x: (x[0], -x[1])):
        label = name if version == latest[name] else f"{name} (version {version})"
        yield from _opened(label, partial(run.load, name, version), f"{code}.load({name!r}, {version})")


def _logged(run: Any, code: str, name: str) -> Source:
    """A series that is read alone has no gaps, so each NaN in it was logged."""
    series = f"{code}.history({name!r})[{name!r}]"
    return Source(lambda: wb.views.mark_present(_series(run, name)), f"wb.views.mark_present({series})")


def _series(run: Any, name: str) -> xr.DataArray:
    return run.history(name)[name]


def _opened(label: str, load: Callable[[], Any], code: str) -> Iterator[tuple[str, Source]]:
    try:
        value = load()
    except OSError as error:
        yield _damaged(label or "the store", error)
        return
    if not isinstance(value, xr.Dataset) or wb.views.visualizers(value):
        yield label, _source_of(value, code)
    for name in value.data_vars if isinstance(value, xr.Dataset) else ():
        yield f"{label}: {name}" if label else str(name), _source_of(value[name], f"{code}[{name!r}]")


def _source_of(value: Any, code: str) -> Source:
    if not isinstance(value, xr.DataArray):
        return Source(lambda: value, code)
    if indices := own_part(value):
        value, code = value.isel(indices), f"{code}.isel({indices})"
    return (_Edges if "edge" in value.dims else Source)(lambda: value, code)


def _fault(source: Source) -> OSError | None:
    try:
        if isinstance(value := source.load(), xr.DataArray) and value.size <= _MOST_OVERLAID:
            value.compute()
    except OSError as error:
        return error
    return None


def _damaged(label: str, error: OSError) -> tuple[str, Source]:
    def load() -> None:
        raise error

    return f"⚠ {label} (damaged)", Source(load, "")


def _overlaid(name: str, own: list[tuple[Item, Source]]) -> Source:
    paths, labels = [item.path for item, _ in own], [item.label for item, _ in own]
    series = name.removeprefix(_LOG)

    def histories() -> xr.DataArray:
        joined = wb.histories(paths, series)[series]
        # They are read again, as a live run has gone on.
        return wb.views.mark_present(joined, [_series(wb.open_run(path), series) for path in paths])

    def artifacts() -> xr.DataArray:
        arrays = [source.load() for _, source in own]
        _check_alike(name, arrays)
        joined = xr.concat(arrays, "run", **_JOINING).assign_coords(run=labels)
        return wb.views.mark_present(joined, arrays)

    if name.startswith(_LOG):
        own_series = f"[wb.open_run(path).history({series!r})[{series!r}] for path in paths]"
        joined = f"wb.histories(paths, {series!r})[{series!r}]"
        return Source(histories, f"wb.views.mark_present({joined}, {own_series})", set_up=f"paths = {paths!r}")
    joined = f"xr.concat(arrays, 'run', **{_JOINING}).assign_coords(run={labels!r})"
    listed = ", ".join(source.code for _, source in own)
    return Source(artifacts, f"wb.views.mark_present({joined}, arrays)", set_up=f"arrays = [{listed}]")


def _check_alike(name: str, arrays: Sequence[Any]) -> None:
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
