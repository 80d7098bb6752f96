"""Direct logit attribution: the heads as a grid, beside the other parts, all on one scale."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .figures import new_figure
from .heatmaps import add_colour_bar, draw_cells, scale_limit, write_in_cells
from .labels import SLANTED, label_axis, samples_title, set_title
from .registry import result_visualizer
from .selections import with_dims

_PARTS = ("heads", "mlps", "other_mixers", "embedding", "biases")
_WORTH_A_NUMBER = 0.1  # of the scale's end
_MOST_NUMBERED_HEADS = 16  # beyond that a cell is narrower than a number


@result_visualizer("wb.attribute_logits", xr.Dataset, holds=[*_PARTS, "total", "sample"])
def logit_attribution(parts: xr.Dataset, *, limit: float | None = None) -> Figure:
    """Draw the mean over samples of what each part adds to the metric, with the larger values written in.

    Parameters
    ----------
    parts
        The result of `wb.attribute_logits`, or a selection from it.
    limit
        Where the colour scale ends. By default it is the largest magnitude among the layers' parts. The biases do not
        set it, as they can be most of a single logit.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> parts = wb.attribute_logits(model, "The Eiffel Tower is in", wb.logit_diff(" Paris", " Rome"))
    >>> figure = wb.views.logit_attribution(parts)
    """
    mean = parts.reset_coords("total")[[*_PARTS, "total"]].map(lambda part: with_dims(part, "sample").mean("sample"))
    heads = with_dims(mean["heads"], "layer", "head").transpose("layer", "head")
    beside = {"MLP": mean["mlps"]} | ({"other mixer": mean["other_mixers"]} if mean["other_mixers"].any() else {})
    by_layer = np.column_stack(list(beside.values()))
    outside = np.array([[mean["embedding"], mean["biases"]]])
    in_layers = np.hstack([heads.values, by_layer])
    limit = scale_limit(in_layers, limit)
    layers, head_count = heads.shape

    figure = new_figure(8.5, 1.5 + min(0.27 * max(layers, 6), 7))
    cell = max(1, head_count / 12)  # the named columns stay wide enough for a number
    head_axes, layer_axes, outside_axes = figure.subplots(
        1, 3, width_ratios=[head_count or 0.01, cell * len(beside), 2 * cell], gridspec_kw={"wspace": 0.03}
    )
    for axes, values in ((head_axes, heads.values), (layer_axes, by_layer), (outside_axes, outside)):
        if not values.size:  # a state-space model has no heads
            continue
        image = draw_cells(axes, values, limit, signed=True)
        if values.shape[1] <= _MOST_NUMBERED_HEADS:
            worthy = (np.abs(values) >= _WORTH_A_NUMBER * limit) | (axes is outside_axes)
            write_in_cells(image, np.where(worthy, np.vectorize(_number)(values), ""))
    for axes, names in ((layer_axes, list(beside)), (outside_axes, ["embedding", "biases"])):
        axes.set_xticks(range(len(names)), names, fontsize=9, **SLANTED)
        axes.set_yticks([])
    label_axis((head_axes if head_count else layer_axes).yaxis, heads, "layer")
    if head_count:
        label_axis(head_axes.xaxis, heads, "head")
    else:
        head_axes.set_axis_off()
    outside_axes.set_ylim(0.5, 0.5 - layers)  # one cell high, next to its labels

    metric = parts.attrs.get("metric", "metric")
    title = f"{metric} {float(mean['total']):.2f}, by part"
    set_title(head_axes, title, samples_title(parts))
    add_colour_bar(figure, image, np.append(in_layers, outside), f"direct contribution to {metric}")
    return figure


def _number(value: float) -> str:
    return f"{value:z.{2 if abs(value) < 10 else 0}f}"
