"""What a run logged, over its steps."""

import itertools

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .figures import LINE_COLOURS, new_figure
from .heatmaps import heatmap, read_values
from .labels import plain_text, set_title, slice_title, token_label
from .registry import visualizer
from .selections import with_dims

_MOST_IN_LEGEND = 16


@visualizer(dims=["step"], optional=["run", "layer"])
def history_lines(array: xr.DataArray, *, log: bool = False) -> Figure:
    """Draw a line for each run and layer, through the steps at which it has a value."""
    figure, named = new_figure(), [dim for dim in ("run", "layer") if dim in array.dims]
    axes, title, array = figure.subplots(), slice_title(array), with_dims(array, "run", "layer")
    runs, layers = run_labels(array), array["layer"].values
    values = read_values(array.transpose("run", "layer", "step"))
    shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(layers)))
    for run, layer in itertools.product(range(len(runs)), range(len(layers))):
        line, turn = values[run, layer], run if len(layers) > 1 else run // len(LINE_COLOURS)
        label = ", ".join(runs[run] if dim == "run" else f"layer {layers[layer]}" for dim in named)
        colour = shades[layer] if len(layers) > 1 else LINE_COLOURS[run % len(LINE_COLOURS)]
        style = {"linestyle": ("-", "--", ":", "-.")[turn % 4], "marker": "." if (~np.isnan(line)).sum() < 30 else ""}
        axes.plot(array["step"][~np.isnan(line)], line[~np.isnan(line)], color=colour, label=label, lw=1.4, **style)
    if named:
        shown = axes.lines[:: -(-len(axes.lines) // _MOST_IN_LEGEND)]
        legend = figure.legend(shown, [line.get_label() for line in shown], loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set(fontsize=9, **plain_text())
    set_title(axes, title)
    axes.set(xlabel="step", yscale="log" if log else "linear")
    axes.grid(color="#e9e9e9")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def run_labels(array: xr.DataArray) -> list[str]:
    """By the config values in which the runs differ, where those tell them apart."""
    keys = [name for name, coord in array.coords.items() if coord.dims == ("run",) and name != "run"][:3]
    labels = [
        ", ".join(token_label(f"{key}={array[key].values[index]}", 28) for key in keys)
        for index in range(array.sizes["run"])
    ]
    return labels if keys and len(set(labels)) == len(labels) else [token_label(str(x), 60) for x in array["run"].values]


@visualizer(dims=["step", "bin"])
def histogram_over_time(array: xr.DataArray) -> Figure:
    """Draw the share of values in each bin at each step, over the bins that are ever used."""
    counts = array.dropna("step", how="all").fillna(0)
    used = np.flatnonzero(counts.sum("step").values > 1e-4 * counts.sum().item())
    shares = (counts / counts.sum("bin")).isel(bin=np.arange(*(used[[-1, 0]] - (0, 1)), -1) if len(used) else slice(None))
    rounded = shares.assign_coords(bin=[float(f"{middle:.2g}") for middle in shares["bin"].values])
    return heatmap(rounded.rename(array.name).T, label="share of the values")
