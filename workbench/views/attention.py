"""The attention pattern of one head, with tokens on both axes."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .heatmaps import heatmap, positions_of, read_values, robust_limit
from .labels import label_axis
from .registry import visualizer

_MASKED_BELOW = -1e4  # a masked score is the lowest number of its type, -65504 at the least


@visualizer(dims=["token", "key"])
def attention_pattern(array: xr.DataArray, *, limit: float | None = None) -> Figure:
    """Draw what each token (a row) attends to (the columns), for one head and one sample. Masked pairs are grey.

    The colour scale ends at `limit`: by default the largest value outside the first column, where most heads rest
    nearly all of their attention.
    """
    if "sample" in array.coords and len(samples := np.unique(array["sample"])) > 1:
        raise ValueError(
            f"attention_pattern draws one sample, but this array has {len(samples)}. "
            f"Pick one, as in array.wb.select(sample={samples[0]})."
        )
    positions = positions_of(array)
    array = array.assign_coords(key=array["key"].values)
    array = array.isel(key=array["key"].values <= positions.max())  # the rest is room for longer samples
    keys = array["key"].values

    values = read_values(array)
    masked = (values < _MASKED_BELOW) | ((values == 0) & (keys > positions[:, None]))
    values = np.where(masked, np.nan, values)
    if limit is None:
        limit = robust_limit(values[:, keys > 0], 1.0)

    figure = heatmap(
        array.copy(data=values), limit=limit, label="score" if (values < 0).any() else "attention", square=True
    )
    axes = figure.axes[0]
    if np.isin(keys, positions).all():  # a capture of chosen tokens does not hold the text of the others
        row_at = {position: row for row, position in enumerate(positions)}
        label_axis(axes.xaxis, array.isel(token=[row_at[key] for key in keys]), "token")
    axes.set(ylabel="query (attends)", xlabel="key (attended to)")
    return figure
