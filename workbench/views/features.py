"""One feature's examples as tinted text, with the histogram of its values."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .figures import LINE_COLOURS
from .labels import set_title, slice_title
from .registry import result_visualizer
from .sketches import Sketch
from .tinted import tinted_text

_HISTOGRAM_INCHES = 0.7


def example_tokens(examples: xr.Dataset) -> xr.DataArray:
    """Lay one feature's examples out along `token`, so that every view of tokens can show them.

    Parameters
    ----------
    examples
        The result of `wb.top_examples`, with one feature and one layer selected.

    Returns
    -------
    xarray.DataArray
        The feature's value at each token, with `position`, `offset`, `token_id` and `token_text`. Each example counts
        as a `sample` of its own, under its number along `example`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> examples = wb.top_examples(wb.capture(model, "A dog ran.", "post_act", layers=[0]))
    >>> wb.views.example_tokens(examples.sel(layer=0, neuron=80))["token_text"].values.tolist()
    ['A', ' dog', ' ran', '.']
    """
    if examples["context_id"].dims != ("example", "offset"):
        raise ValueError(
            f"Select one feature first, and keep its examples. These have the dims {examples['value'].dims}."
        )
    ids = examples["context_id"].values
    rows, columns = np.nonzero(ids >= 0)
    offsets, ids = examples["offset"].values[columns], ids[rows, columns]
    along = {
        "sample": examples["example"].values[rows],
        "position": examples["position"].values[rows] + offsets,
        "offset": offsets,
        "token_id": ids,
        "token_text": examples["vocab_text"].variable[np.searchsorted(examples["vocab"].values, ids)].values,
    }
    coords = {name: xr.Variable("token", values, fastpath=True) for name, values in along.items()}
    values, name = examples["context_value"].values[rows, columns], examples.attrs.get("examples_of")
    return xr.DataArray(values, {**examples["density"].coords, **coords}, "token", name)


@result_visualizer("wb.top_examples", xr.Dataset, holds=["context_id", "context_value", "density"], one_of="density")
def feature_examples(examples: xr.Dataset) -> Figure:
    """Draw a feature's examples, the strongest first and each token tinted by its value, above its histogram.

    Parameters
    ----------
    examples
        The result of `wb.top_examples`, with one feature and one layer selected.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> examples = wb.top_examples(wb.capture(model, "A dog ran.", "post_act", layers=[0]))
    >>> figure = wb.views.feature_examples(examples.sel(neuron=80))
    """
    tokens, maximum = example_tokens(examples), float(examples["maximum"])
    title = slice_title(tokens), f"active on {100 * float(examples['density']):.3g}% of tokens"
    if not tokens.size:
        tokens = xr.DataArray([np.nan], {"token_text": ("token", ["It has no examples."])}, "token")
    sketch = Sketch("tokens", tokens, "value", maximum or 1, signed=bool((tokens < 0).any()))
    figure = tinted_text(sketch, tokens.size, _HISTOGRAM_INCHES)
    set_title(figure.axes[0], *title)
    if maximum:
        height, counts = figure.get_figheight(), np.trim_zeros(examples["histogram"].values, "b")
        axes = figure.add_axes((0.55, 0.32 / height, 0.4, (_HISTOGRAM_INCHES + 0.1) / height), yscale="log")
        axes.stairs(counts, np.arange(len(counts) + 1) * float(examples["bin_width"]), fill=True, color=LINE_COLOURS[0])
        axes.set_ylabel("tokens", fontsize=9)
        axes.set_ylim(0.5, max(10, 1.5 * counts.max()))
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
