"""The activation heatmap: every token against every feature."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .heatmaps import heatmap, read_values, robust_limit
from .registry import visualizer
from .rows import positions_of
from .sketches import Sketch


def _activations(array: xr.DataArray) -> Sketch:
    values = read_values(array)
    limit = robust_limit(values[positions_of(array) > 0], 0.99) or robust_limit(values, 0.99)
    return Sketch("grid", array.copy(data=values), "activation", limit)


@visualizer(dims=["token", "*"], sketch=_activations)
def activation_heatmap(array: xr.DataArray, *, limit: float | None = None) -> Figure:
    """Draw one layer's activations, a row for each token, with a line between samples.

    The colour scale ends at `limit`: by default the 99th percentile of the magnitudes after each sample's first
    token. That token and a few features are often a hundred times larger than the rest, and would leave all else white.
    """
    sketch = _activations(array)
    values = sketch.array.values
    figure = heatmap(sketch.array, limit=sketch.limit if limit is None else limit, label=sketch.label)

    if "sample" in array.coords and array["sample"].ndim == 1:
        samples = array["sample"].values
        ends = np.flatnonzero(samples[1:] != samples[:-1])
        if len(ends) < len(samples) / 3:  # with a token or two a sample, the lines would hide the rows
            figure.axes[0].hlines(ends + 0.5, -0.5, values.shape[1] - 0.5, color="#333333", linewidth=0.7)
    return figure
