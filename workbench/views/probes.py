"""How well a probe reads its label at each layer or head, against guessing."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .figures import new_figure
from .heatmaps import heatmap
from .labels import picked, set_title
from .registry import result_visualizer
from .selections import with_dims
from .sketches import Sketch

_COLOUR = "#0b63b8"


def _above_baseline(probes: xr.Dataset) -> Sketch | None:
    """For probes of each head. Those of whole layers are drawn as a line."""
    if set(probes["score"].dims) <= {"layer", "fold"}:
        return None
    score, baseline = with_dims(probes["score"], "layer", "fold"), float(probes["baseline"])
    gain = (score.mean("fold") - baseline).transpose("layer", ...).reset_coords(drop=True)
    label = f"{score.attrs.get('measure', 'score')} - baseline ({baseline:.2f})"
    # R² has no lower bound, and one probe that fails badly would wash out the others.
    limit = float(gain.max()) if gain.max() > 0 else None
    return Sketch("grid", gain, label, limit, signed=True, title=_title(probes))


def _title(probes: xr.Dataset) -> str:
    parts = f"probe for {probes.attrs.get('label', 'a label')}", probes.attrs.get("variable", "")
    return " · ".join(filter(None, [*parts, *picked(probes, "head", "kv_head")]))


@result_visualizer("wb.probe", xr.Dataset, ["score", "baseline"], _above_baseline)
def probe_scores(probes: xr.Dataset) -> Figure:
    """Draw the mean held-out score of each layer, the range of its folds, and the baseline.

    Probes for each head are drawn as a heatmap of the mean score less the baseline.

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
    if (sketch := _above_baseline(probes)) is None:
        figure = _line_over_layers(probes)
    else:
        figure = heatmap(sketch.array, limit=sketch.limit, label=sketch.label, signed=True)
    set_title(figure.axes[0], _title(probes))
    if (rows := probes.attrs.get("rows")) != (total := probes.attrs.get("total_rows")):
        figure.supxlabel(f"on {rows:,} random rows of {total:,}", x=1, ha="right", fontsize=9, color="#666666")
    return figure


def _line_over_layers(probes: xr.Dataset) -> Figure:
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
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize=9, borderaxespad=0)
    axes.grid(axis="y", color="#e9e9e9")
    axes.set_axisbelow(True)
    axes.tick_params(length=2, color="#999999", labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
