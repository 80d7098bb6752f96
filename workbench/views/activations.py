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

    Parameters
    ----------
    array
        One layer of a captured variable, with `token` and one more dim.
    limit
        Where the colour scale ends. By default it is the 99th percentile of the magnitudes after each sample's first
        token, since that token and a few features are often a hundred times larger than the rest.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[6])
    >>> figure = wb.views.activation_heatmap(acts["post_mlp"].sel(layer=6))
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
