"""The dashboard's charts, from runs' histories: lines with smoothing, and heatmaps over steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import workbench as wb

from . import drawing
from .markup import Node, button, node

_HEIGHT = 170


@dataclass(frozen=True)
class Look:
    smoothing: float
    log: bool
    layer: int


class Followed:
    """One run, and what was last read of it. It is read again only when its log has changed."""

    def __init__(self, path: Path) -> None:
        self.path, self.label = path, f"{path.parent.name}/{path.name}"
        self.series: dict[str, str] = {}
        self.status, self.error = "", ""
        self.was_running = False
        self.non_finite: dict[str, Any] | None = None
        self._run: Any = None
        self._revision: Any = None
        self._arrays: dict[str, xr.DataArray] = {}

    @property
    def config(self) -> dict[str, Any]:
        return {} if self._run is None else self._run.config

    def look(self) -> bool:
        """Whether anything has changed."""
        before = self._revision, self.status
        try:
            self._run = self._run or wb.open_run(self.path)
            self.status, self._revision = self._run.status, self._run.revision
            if self._revision != before[0]:
                self.series, self._arrays, self.error = self._run.series, {}, ""
                self.non_finite = self._run.first_non_finite
            self.was_running |= self.status == "running"
        except OSError as error:
            self.status, self.error, self.series, self._revision = "damaged", str(error), {}, None
        return (self._revision, self.status) != before

    def arrays(self, names: Iterable[str]) -> dict[str, xr.DataArray]:
        wanted = [name for name in names if name in self.series]
        try:
            for name in wanted:
                if name not in self._arrays:
                    self._arrays[name] = self._run.history(name)[name].reset_coords(drop=True)
        except OSError as error:  # damaged, or deleted since the last look
            self.error, self.series = str(error), {}
            return {}
        return {name: self._arrays[name] for name in wanted}


def chart(name: str, arrays: Sequence[tuple[int, str, xr.DataArray]], look: Look) -> Node:
    """`arrays` has each run's number, label and history of this name."""
    filled = [(number, label, x.real if x.dtype.kind == "c" else x) for number, label, x in arrays if x.size]
    title, content = "", [node("div.wb-muted.wb-waiting", "Nothing is logged under this name yet.")]
    is_lines = False
    if filled:
        _, label, latest = filled[-1]
        is_lines = latest.dtype != object and set(latest.dims) <= {"step", "layer", "repeat"}
        if latest.dtype == object:
            title, content = (
                f"step {int(latest['step'][-1])}",
                [node("div.wb-output.wb-scroll", latest[-1].values.tolist())],
            )
        elif is_lines:
            title, content = _lines(
                [each for each in filled if each[2].dims == latest.dims and each[2].dtype != object], look
            )
        else:
            title, content = _grid(latest, look)
            title = ", ".join(filter(None, [title, label * (len(arrays) > 1)]))
        if any(array.dtype.kind == "c" for *_, array in arrays):
            title = ", ".join(filter(None, ["real part", title]))
    header = node(
        "div.wb-chart-title",
        node("span.wb-strong", name),
        node("span.wb-muted.wb-spacer", title),
        button("log", "log", name, aria_pressed=look.log, aria_label=f"Log scale for {name}") if is_lines else None,
        button("✕", "chart", name, aria_label=f"Remove the chart {name}"),
    )
    return node("div.wb-chart", header, *content, role="figure", aria_label=name)


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """An exponential moving average, without the pull toward zero at its start."""
    average = pd.Series(values).ewm(alpha=1 - weight, ignore_na=True).mean().to_numpy()
    return np.where(np.isfinite(values), average, values)


def _lines(arrays: Sequence[tuple[int, str, xr.DataArray]], look: Look) -> tuple[str, list[Node]]:
    styles, values, steps, note = list[Node](), list[np.ndarray](), [], ""
    by_layer = len(arrays) == 1 and "layer" in arrays[0][2].dims
    for number, label, array in arrays:
        if "layer" in array.dims and not by_layer:  # colour is for the runs, so they share one layer
            array = _of_layer(array, look.layer)
            note = f"layer {array['layer'].item()}"
        array = (array.mean("repeat") if "repeat" in array.dims else array).transpose(..., "step")
        own = drawing.line_styles(array) if by_layer else [drawing.line_style(label, number)]
        rows = np.atleast_2d(array.values)
        for plain, row in zip(own, rows, strict=True):
            row = row.astype(float)
            style = plain if np.isfinite(row[-1]) else plain | {"diverged": True}
            shown = [(style, smoothed(row, look.smoothing) if look.smoothing else row)]
            if look.smoothing and not by_layer:
                shown.insert(0, (style | {"faint": True}, row))
            styles, values = styles + [each for each, _ in shown], values + [line for _, line in shown]
            steps += [array["step"].values] * len(shown)
        if len(arrays) == 1 and not by_layer:
            note = f"{rows[0][-1]:.5g} at step {steps[-1][-1]}"
        elif not np.isfinite([row[-1] for row in rows]).any():
            finite = np.flatnonzero(np.isfinite(rows).any(0))
            note = f"not finite from step {steps[-1][finite.max(initial=-1) + 1]} in {label}"
    return note, drawing.lines(styles, values, "step", "", look.log, steps, _HEIGHT, with_legend=by_layer)


def _grid(array: xr.DataArray, look: Look) -> tuple[str, list[Node]]:
    array = _of_layer(array, look.layer) if "layer" in array.dims else array
    array = array.isel(step=np.unique(np.linspace(0, array.sizes["step"] - 1, 256).astype(int)))
    array = array.isel(dict.fromkeys(array.dims[1:-1], 0)) if array.ndim > 2 else array
    visualizer = wb.views.histogram_over_time if "bin" in array.dims else wb.views.array_heatmap
    sketch = visualizer.sketch(array)
    assert sketch is not None
    picked = ", ".join(f"{name} {coord.item()}" for name, coord in array.coords.items() if not coord.ndim)
    return picked, drawing.grid(sketch, {}, _HEIGHT)


def _of_layer(array: xr.DataArray, index: int) -> xr.DataArray:
    return array.assign_coords(layer=array["layer"]).isel(layer=min(index, array.sizes["layer"] - 1))
