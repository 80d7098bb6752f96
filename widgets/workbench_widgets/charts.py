"""The dashboard's charts, from runs' histories: lines with smoothing, heatmaps over steps, and the latest texts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import workbench as wb

from . import drawing
from .followed import Followed
from .markup import Node, button, node

_HEIGHT, _MOST_COLUMNS, _MOST_NAMED = 170, 256, 3
Histories = Mapping[Followed, xr.DataArray]
Styles = Mapping[Followed, dict[str, Any]]


@dataclass(frozen=True)
class Look:
    smoothing: float
    log: bool
    layer: Any


def styles_of(runs: Sequence[Followed]) -> dict[Followed, dict[str, Any]]:
    """A run keeps its colour whatever else is on show. Of those on show with one colour, the older get dashes."""
    styles, taken, colours = {}, Counter[int](), len(wb.views.LINE_COLOURS)
    for run in reversed(runs):
        colour = run.number % colours
        styles[run] = drawing.line_style(run.name, colour + colours * taken[colour])
        taken[colour] += 1
    return {run: styles[run] for run in runs}


def histories_of(name: str, runs: Iterable[Followed]) -> dict[Followed, xr.DataArray]:
    return {run: array for run in runs if (array := run.history(name)) is not None and array.size}


def layers_of(arrays: Iterable[xr.DataArray]) -> list[Any]:
    layers = dict.fromkeys(x for array in arrays if "layer" in array.dims for x in array["layer"].values.tolist())
    return sorted(layers) if all(isinstance(layer, int) for layer in layers) else list(layers)


def has_one_layer_on_show(histories: Histories) -> bool:
    """Colour is for the runs if there are several, and for the values in a heatmap. Else each layer gets a line."""
    return len(histories) > 1 or not all(map(_is_lines, histories.values()))


def chart(name: str, histories: Histories, styles: Styles, look: Look) -> Node:
    """The chart of one series. Its title says what is drawn, and a note names the runs that had to be left out."""
    titles, content, is_lines = (
        list[str](),
        [node("div.wb-muted.wb-waiting", "Nothing to draw under this name.")],
        False,
    )
    notes: list[Node | None] = []
    if histories:
        latest = [*histories.values()][-1]
        alike = {run: x for run, x in histories.items() if _form(x) == _form(latest)}
        notes.append(_left_out(histories, alike, "another kind of values"))
        if has_one_layer_on_show(histories) and (layers := layers_of(alike.values())):
            layer = look.layer if look.layer in layers else layers[0]
            having = {run: x.sel(layer=layer, drop=True) for run, x in alike.items() if layer in layers_of([x])}
            notes.append(_left_out(alike, having, f"no layer {layer}"))
            titles, alike = [f"layer {layer}"], having
        if any(array.dtype.kind == "c" for array in alike.values()):
            titles.append("real part")
        is_lines = _is_lines(latest)
        more, drawn = _lines(alike, styles, look) if is_lines else _texts(alike) if _is_text(latest) else _grid(alike)
        titles, content = titles + more, drawn or content
    header = node(
        "div.wb-chart-title",
        node("span.wb-strong", name),
        node("span.wb-muted.wb-spacer", ", ".join(titles)),
        button("log", "log", name, aria_pressed=look.log, aria_label=f"Log scale for {name}") if is_lines else None,
        button("✕", "remove", name, aria_label=f"Remove the chart {name}"),
    )
    return node("div.wb-chart", header, *content, *notes, role="figure", aria_label=name)


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """An exponential moving average, without the pull toward zero at its start."""
    average = pd.Series(values).ewm(alpha=1 - weight, ignore_na=True).mean().to_numpy()
    return np.where(np.isfinite(values), average, values)


def _is_text(array: xr.DataArray) -> bool:
    return array.dtype == object


def _is_lines(array: xr.DataArray) -> bool:
    return not _is_text(array) and set(array.dims) <= {"step", "layer", "repeat"}


def _form(array: xr.DataArray) -> tuple[bool, set[Any]]:
    return _is_text(array), set(array.dims) - {"repeat"}


def _left_out(runs: Histories, kept: Histories, cause: str) -> Node | None:
    names = [run.name for run in runs if run not in kept]
    listed = "; ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return node("div.wb-legend", f"Not drawn, with {cause}: {listed}.") if names else None


def _loaded(histories: Histories) -> dict[Followed, xr.DataArray]:
    return {run: values.real for run, array in histories.items() if (values := run.loaded(array)) is not None}


def _lines(histories: Histories, of_runs: Styles, look: Look) -> tuple[list[str], list[Node]]:
    styles, values, steps = list[Node](), list[np.ndarray](), []
    titles, endings, by_layer = list[str](), list[str](), False
    for run, array in (histories := _loaded(histories)).items():
        if "repeat" in array.dims:
            array, titles = array.mean("repeat"), ["mean over repeats"]
        array, by_layer = array.transpose(..., "step"), "layer" in array.dims
        rows, own_steps = np.atleast_2d(array.values).astype(float), array["step"].values
        for plain, row in zip(drawing.line_styles(array) if by_layer else [of_runs[run]], rows, strict=True):
            style = plain if np.isfinite(row[-1]) else plain | {"diverged": True}
            shown = [(style, smoothed(row, look.smoothing) if look.smoothing else row)]
            if look.smoothing and not by_layer:
                shown.insert(0, (style | {"faint": True}, row))
            styles, values = styles + [each for each, _ in shown], values + [line for _, line in shown]
            steps += [own_steps] * len(shown)
        if not np.isfinite(rows[:, -1]).any():
            finite = np.flatnonzero(np.isfinite(rows).any(0))
            endings = [f"not finite from step {own_steps[finite.max(initial=-1) + 1]} in {run.name}"]
        elif len(histories) == 1:
            endings = [run.name] if by_layer else [f"{rows[0, -1]:.5g} at step {own_steps[-1]} in {run.name}"]
    lines = drawing.lines(styles, values, "step", "", look.log, steps, _HEIGHT, with_legend=by_layer)
    return titles + endings, lines if styles else []


def _texts(histories: Histories) -> tuple[list[str], list[Node]]:
    boxes = []
    for run, last in _loaded({run: array.isel(step=-1) for run, array in reversed([*histories.items()])}).items():
        boxes.append(node("div.wb-label", f"{run.name}, step {int(last['step'])}"))
        boxes.append(node("div.wb-output.wb-scroll", last.values.tolist()))
    return [], [node("div.wb-texts.wb-scroll", *boxes)] if boxes else []


def _grid(histories: Histories) -> tuple[list[str], list[Node]]:
    """That of the newest run that can be read."""
    for run, array in reversed([*histories.items()]):
        array = array.isel(step=np.unique(np.linspace(0, array.sizes["step"] - 1, _MOST_COLUMNS).astype(int)))
        picked = [f"{dim} {array[dim].values[0]}" for dim in array.dims[1:-1]]
        if (values := run.loaded(array.isel(dict.fromkeys(array.dims[1:-1], 0)))) is not None:
            visualizer = wb.views.histogram_over_time if "bin" in array.dims else wb.views.array_heatmap
            sketch = visualizer.sketch(values.real)
            assert sketch is not None
            return [*picked, run.name], drawing.grid(sketch, {}, _HEIGHT)
    return [], []
