"""Heatmaps of what is not a capture: histograms over a run's steps, and any array's last two dims."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .heatmaps import heatmap, read_values
from .registry import visualizer
from .sketches import Sketch

_MOST_STEPS = 256


def _shares(array: xr.DataArray) -> Sketch:
    present = np.flatnonzero(array[:, 0].notnull())
    steps = present[np.unique(np.linspace(0, len(present) - 1, _MOST_STEPS).astype(int))] if len(present) else [0]
    counts = np.nan_to_num(read_values(array[steps]))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1e-30)
    peaks, middles = shares.max(0), array["bin"].values
    used = np.flatnonzero(peaks >= 1e-3 * peaks.max())
    bins = np.arange(used[-1], used[0] - 1, -1)
    if middles.dtype.kind == "f" and used[0] < (zero := np.abs(middles).argmin()) < used[-1] and not middles[zero]:
        # Bins that halve toward zero are nearly all empty there, so they join zero's own.
        sizes = np.abs(middles)
        is_tiny = sizes < sizes[(peaks >= 0.02 * peaks.max()) & (sizes > 0)].min(initial=sizes[used].max())
        shares[:, zero] = shares[:, is_tiny].sum(1)
        bins = bins[~is_tiny[bins] | (bins == zero)]
    shown = array[steps, bins].copy(data=shares[:, bins])
    if shown["bin"].dtype.kind == "f":
        shown = shown.assign_coords(bin=[float(f"{middle:.2g}") for middle in shown["bin"].values])
    return Sketch("grid", shown.T, "share of the values")


@visualizer(dims=["step", "bin"], sketch=_shares)
def histogram_over_time(array: xr.DataArray) -> Figure:
    """Draw the share of values in each bin, at up to 256 evenly spread steps.

    Parameters
    ----------
    array
        Counts over (step, bin), as `run.watch(histograms=True)` logs them. Nearly empty bins at the ends are left
        out, and those around zero are joined.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> counts = xr.DataArray([[1, 8, 1], [3, 4, 3]], {"step": [0, 10], "bin": [-1.0, 0.0, 1.0]})
    >>> figure = wb.views.histogram_over_time(counts)
    """
    sketch = _shares(array)
    figure = heatmap(sketch.array, label=sketch.label)
    figure.set_figheight(4)
    return figure


def _as_grid(array: xr.DataArray) -> Sketch:
    array = array.copy(data=read_values(array))
    return Sketch("grid", array.transpose(..., "step", missing_dims="ignore"), "value")


@visualizer(dims=["*", "*"], sketch=_as_grid, is_general=True)
def array_heatmap(array: xr.DataArray, *, limit: float | None = None) -> Figure:
    """Draw any array's last two dims, with steps running to the right.

    Parameters
    ----------
    array
        A DataArray. Pick one index of any other dim first.
    limit
        Where the colour scale ends, by default at the largest magnitude.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> figure = wb.views.array_heatmap(xr.DataArray([[1, 2], [3, 4]], dims=["step", "layer"]))
    """
    return heatmap(_as_grid(array).array, limit=limit, label="value")
