"""How well a probe reads its label at each layer, against guessing."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .figures import new_figure
from .labels import set_title
from .registry import result_visualizer
from .selections import with_dims

_COLOUR = "#0b63b8"


@result_visualizer("wb.probe", xr.Dataset, holds=["score", "baseline"])
def probe_scores(probes: xr.Dataset) -> Figure:
    """Draw the mean held-out score of each layer, the range of its folds, and the baseline.

    Parameters
    ----------
    probes
        The result of `wb.probe`, or a selection from it.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> texts, is_glad = ["A lovely day", "We won", "A dreadful day", "We lost"], [True, True, False, False]
    >>> acts = wb.capture(model, texts, "post_mlp", layers=[0, 4], tokens="last", labels={"glad": is_glad})
    >>> figure = wb.views.probe_scores(wb.probe(acts, "glad", folds=2))
    """
    score = with_dims(probes["score"], "layer", "fold").transpose("layer", "fold")
    score = score.isel(layer=np.argsort(score["layer"].values))
    layers, folds = score["layer"].values, score.values
    figure = new_figure(7.5, 3.4)
    axes = figure.subplots()
    axes.plot(layers, folds.mean(1), color=_COLOUR, marker="o", markersize=4, label="mean")
    spread = f"range of {folds.shape[1]} folds"
    # A band over one layer would have no width.
    draw_spread = axes.fill_between if len(layers) > 1 else axes.vlines
    draw_spread(
        layers, folds.min(1), folds.max(1), color=_COLOUR, alpha=0.15, lw=0 if len(layers) > 1 else 12, label=spread
    )
    axes.axhline(float(probes["baseline"]), color="#666666", linestyle="--", linewidth=1, label="baseline")

    if "layer" in probes.coords:
        axes.set_xlabel("layer")
        axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    else:
        axes.set_xticks([])
    axes.set_ylabel(f"held-out {score.attrs.get('measure', 'score')}")
    set_title(axes, f"probe for {probes.attrs.get('label', 'a label')}", probes.attrs.get("variable", ""))
    if (rows := probes.attrs.get("rows")) != (total := probes.attrs.get("total_rows")):
        figure.supxlabel(f"on {rows:,} random rows of {total:,}", x=1, ha="right", fontsize=9, color="#666666")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    axes.grid(axis="y", color="#e9e9e9")
    axes.set_axisbelow(True)
    axes.tick_params(length=2, color="#999999", labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
