"""The attention pattern of one head, with tokens on both axes."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .heatmaps import heatmap, read_values
from .labels import label_axis
from .registry import visualizer
from .rows import positions_of
from .sketches import Sketch

_MASKED_BELOW = -1e4  # a masked score is the lowest number of its type, -65504 at the least


def one_sample(array: xr.DataArray) -> xr.DataArray:
    """Without the keys that are only room for longer samples."""
    if "sample" in array.coords and len(samples := np.unique(array["sample"])) > 1:
        raise ValueError(
            f"An attention pattern is drawn for one sample, but this array has {len(samples)}. "
            f"Pick one, as in array.wb.select(sample={samples[0]})."
        )
    array = array.assign_coords(key=array["key"].values)
    keys, positions = array["key"].values, positions_of(array)
    end = positions.max()
    if (keys > end).any():  # in a model that also looks ahead, the last captured token has later keys
        row = array.isel(dict.fromkeys(set(array.dims) - {"key"}, 0) | {"token": positions.argmax()}).values
        end = keys[(row != 0) & (row > _MASKED_BELOW)].max(initial=end)
    return array.isel(key=_as_slice(keys <= end))


def _as_slice(kept: np.ndarray) -> slice | np.ndarray:
    """A slice copies nothing."""
    return slice(int(kept.sum())) if kept[: kept.sum()].all() else kept


def _pattern(array: xr.DataArray) -> Sketch:
    array = one_sample(array)
    values, positions, keys = read_values(array), positions_of(array), array["key"].values
    values = np.where((values < _MASKED_BELOW) | ((values == 0) & (keys > positions[:, None])), np.nan, values)
    later = np.abs(values[:, keys > 0])
    limit = float(later.max(initial=0, where=np.isfinite(later))) or None
    return Sketch("grid", array.copy(data=values), "score" if (values < 0).any() else "attention", limit, square=True)


@visualizer(dims=["token", "key"], sketch=_pattern)
def attention_pattern(array: xr.DataArray, *, limit: float | None = None) -> Figure:
    """Draw what each token (a row) attends to (the columns). Masked pairs are grey.

    Parameters
    ----------
    array
        The probabilities or scores of one head and one sample, with the dims (token, key).
    limit
        Where the colour scale ends. By default it is the largest value outside the first column, to which most heads
        give nearly all of their attention.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "attn_probs", layers=[5])
    >>> figure = wb.views.attention_pattern(acts["attn_probs"].sel(layer=5, head=5))
    """
    sketch = _pattern(array)
    array, positions, keys = sketch.array, positions_of(sketch.array), sketch.array["key"].values
    figure = heatmap(array, limit=sketch.limit if limit is None else limit, label=sketch.label, square=True)
    axes = figure.axes[0]
    if np.isin(keys, positions).all():  # a capture of chosen tokens does not hold the text of the others
        row_at = {position: row for row, position in enumerate(positions)}
        label_axis(axes.xaxis, array.isel(token=[row_at[key] for key in keys]), "token")
    axes.set(ylabel="query (attends)", xlabel="key (attended to)")
    return figure
