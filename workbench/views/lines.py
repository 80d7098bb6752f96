"""Lines: what a run logged over its steps, and any array along its last dim."""

import itertools
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .breaks import PRESENT, line_points, unpadded
from .figures import LINE_COLOURS, new_figure
from .heatmaps import read_values
from .labels import label_axis, plain_text, running_text, set_title, slice_title
from .registry import visualizer
from .selections import with_dims
from .sketches import Sketch

_MOST_IN_LEGEND = 16
_MOST_POINTS = 2000


def run_labels(array: xr.DataArray) -> list[str]:
    """By the config values in which the runs differ, where those tell them apart."""
    keys = [name for name, coord in array.coords.items() if coord.dims == ("run",) and name != "run"][:3]
    labels = [", ".join(f"{key}={array[key].values[i]}"[:40] for key in keys) for i in range(array.sizes["run"])]
    return labels if keys and len(set(labels)) == len(labels) else list(map(str, array["run"].values))


def _as_lines(array: xr.DataArray) -> Sketch:
    array = array.copy(data=read_values(array))
    return Sketch("lines", array.assign_coords(run=run_labels(array)) if "run" in array.dims else array, "")


@visualizer(dims=["step"], optional=["run", "layer"], sketch=_as_lines)
def history_lines(array: xr.DataArray, *, log: bool = False) -> Figure:
    """Draw a line for each run and layer, through the steps at which it has a value.

    A history has NaN at the steps where only other series or runs were logged, so a line goes on across NaN. To break
    it where a NaN was logged, pass the series through `mark_present`.

    Parameters
    ----------
    array
        A series of `run.history` or `wb.histories`, with the dim `step`, and perhaps `run` and `layer`.
    log
        Whether the y axis is logarithmic.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> with wb.Run({"lr": 0.1}) as run:
    ...     for step in range(10):
    ...         run.log(step, loss=1 / (step + 1))
    >>> figure = wb.views.history_lines(run.history()["loss"], log=True)
    """
    return _lines(array, log)


@visualizer(dims=["*"], optional=["run"], sketch=_as_lines, is_general=True)
def line_plot(array: xr.DataArray, *, log: bool = False) -> Figure:
    """Draw any array along its last dim, with a line for each run, which breaks at NaN.

    Along `step`, NaN is treated as in `history_lines`.

    Parameters
    ----------
    array
        A DataArray. Pick one index of any other dim but `run` first.
    log
        Whether the y axis is logarithmic.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> figure = wb.views.line_plot(xr.DataArray([0.5, 0.7, 0.9], dims="layer"))
    """
    return _lines(array, log)


def _lines(array: xr.DataArray, log: bool) -> Figure:
    figure, (*named, along), title = new_figure(), map(str, array.dims), slice_title(array)
    array = _as_lines(array).array
    if along == "step" and PRESENT not in array.coords:
        array = array.assign_coords({PRESENT: array.notnull().variable})
    array = with_dims(array.rename({along: "x"}), "run", "layer").transpose("run", "layer", "x")
    axes, runs, layers = figure.subplots(), array["run"].values, array["layer"].values
    is_numeric = array["x"].dtype.kind in "iuf"
    shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    places = itertools.product(range(len(runs)), range(len(layers)))
    for (run, layer), values, labels in zip(places, *unpadded(array), strict=True):
        turn = run if len(layers) > 1 else run // len(LINE_COLOURS)
        label = ", ".join(running_text(runs[run])[:60] if dim == "run" else f"layer {layers[layer]}" for dim in named)
        colour = shades[layer] if len(layers) > 1 else LINE_COLOURS[run % len(LINE_COLOURS)]
        x, y = line_points(labels if is_numeric else np.arange(len(labels)), values, log, _MOST_POINTS)
        is_break = np.pad(np.isnan(y), 1, constant_values=True)
        dotted = (is_break[:-2] & is_break[2:]) | (len(y) < 30)  # a point between two breaks has no line to show it
        style: dict[str, Any] = {"linestyle": ("-", "--", ":", "-.")[turn % 4], "marker": "." * bool(dotted.any())}
        axes.plot(x, y, color=colour, label=label, linewidth=1.4, markevery=dotted.tolist(), **style)
    if named:
        shown = axes.lines[:: -(-len(axes.lines) // _MOST_IN_LEGEND)]
        legend = figure.legend(
            shown, [str(line.get_label()) for line in shown], loc="outside right upper", frameon=False
        )
        for text in legend.get_texts():
            text.set(fontsize=9, **plain_text())
    if not is_numeric:
        label_axis(axes.xaxis, array, "x")
    set_title(axes, title)
    axes.set_xlabel(along, **plain_text())
    axes.set_yscale("log" if log else "linear")
    axes.grid(color="#e9e9e9")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
