"""A capture's rows along their principal components, and the similarity of two captures' layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .figures import LINE_COLOURS, new_figure
from .heatmaps import MISSING_COLOUR, heatmap
from .labels import picked, plain_text, running_text, set_title, token_label
from .registry import result_visualizer
from .selections import with_dims
from .sketches import Sketch

_MOST_PANELS, _MOST_COLUMNS, _MOST_POINTS = 12, 4, 20_000
_CLASS_COLOURS = (*LINE_COLOURS, "#000000", "#882255", "#999933", "#332288", "#8c564b", "#f0e442")


@dataclass(frozen=True)
class _Colouring:
    """A colour for each row, with the legend's entries for classes, or the scale for a quantity."""

    colours: np.ndarray
    legend: Sequence[tuple[str, str]] = ()
    scale: mpl.cm.ScalarMappable | None = None


@result_visualizer("wb.pca", xr.Dataset, ["scores", "explained", "component"])
def pca_scatter(result: xr.Dataset, *, label: str | None = None, components: Sequence[int] | None = None) -> Figure:
    """Draw the rows along two principal components, coloured by a label, with a panel for each layer.

    Parameters
    ----------
    result
        The result of `wb.pca`, or a selection from it.
    label
        Any coordinate along the rows, such as "position". By default it is the label that `wb.pca` was given.
    components
        The two components to draw, by default the first two.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> texts, is_glad = ["A lovely day", "We won", "A dreadful day", "We lost"], [True, True, False, False]
    >>> acts = wb.capture(model, texts, "post_mlp", layers=[4, 8], tokens="last", labels={"glad": is_glad})
    >>> figure = wb.views.pca_scatter(wb.pca(acts, "glad"))
    """
    label, held = label or result.attrs.get("label"), np.atleast_1d(result["component"].values).tolist()
    chosen = held[:2] if components is None else list(components)
    if len(chosen) != 2 or not set(chosen) <= set(held):
        raise ValueError(f"pca_scatter draws two of the result's components, which are {held}; got {chosen}.")
    if (rows := next((dim for dim in ("token", "sample") if dim in result.dims), None)) is None:
        raise ValueError("pca_scatter draws rows along `token` or `sample`. Select with a list, to keep that dim.")
    labels = [name for name, coord in result.coords.items() if coord.dims == (rows,)]
    if label is not None and label not in labels:
        raise ValueError(f"The result has no label {label!r}, only {labels}.")

    whole = with_dims(result[["scores", "explained"]].sel(component=chosen), "layer")
    count, layers = whole.sizes[rows], whole.sizes["layer"]
    # In a random order, no class hides another by being drawn last.
    order = np.random.default_rng(0).permutation(count)[:_MOST_POINTS]
    shown = whole.isel(
        {rows: order, "layer": np.linspace(0, layers - 1, min(layers, _MOST_PANELS)).round().astype(int)}
    )
    colouring = _Colouring(np.array(LINE_COLOURS[:1])) if label is None else _colouring(shown[label].values, label)

    panels = shown.sizes["layer"]
    down = math.ceil(panels / _MOST_COLUMNS)
    across = math.ceil(panels / down)
    side = 4.2 if panels == 1 else 2.9 if across < _MOST_COLUMNS else 2.3
    figure = new_figure(side * across + 1.3, 0.92 * side * down + 0.4)
    size = float(np.clip(1200 * side / len(order), 2, 22))
    for at in range(panels):
        layer, axes = shown.isel(layer=at), figure.add_subplot(down, across, at + 1)
        x, y = layer["scores"].transpose("component", rows).values
        axes.scatter(x, y, size, colouring.colours, alpha=0.8, linewidths=0, rasterized=len(order) > 2000)
        for axis, component, share in zip((axes.xaxis, axes.yaxis), chosen, layer["explained"].values, strict=True):
            axis.set_label_text(f"component {component}" + f" ({share:.0%})" * bool(np.isfinite(share)), fontsize=9)
        axes.set_title("".join(picked(layer, "layer")), loc="left", fontsize=10)
        axes.tick_params(length=2, color="#999999", labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    _add_key(figure, colouring, running_text(label or ""))
    title = [f"PCA of {result.attrs.get('variable', 'a capture')}", *picked(result, "head", "kv_head")]
    title += [f"{panels} of {layers} layers"] * (panels < layers)
    title += [f"{len(order):,} random rows of {count:,}"] * (len(order) < count)
    figure.suptitle(" · ".join(title), x=0.01, ha="left", fontsize=11, **plain_text())
    return figure


def _colouring(values: np.ndarray, label: str) -> _Colouring:
    is_missing = pd.isna(values) | (values == "")
    counts = pd.Series(values[~is_missing]).value_counts()
    is_few = len(counts) <= len(_CLASS_COLOURS)
    if values.dtype.kind in "iuf" and not (is_few and all(float(value).is_integer() for value in counts.index)):
        scale = mpl.cm.ScalarMappable(cmap=mpl.colormaps["viridis"].with_extremes(bad=MISSING_COLOUR))
        return _Colouring(scale.to_rgba(np.ma.masked_invalid(values.astype(float))), scale=scale)
    colours, legend = np.full(len(values), MISSING_COLOUR), []
    for value, colour in zip(sorted(counts.index[: len(_CLASS_COLOURS)]), _CLASS_COLOURS, strict=False):
        colours[values == value] = colour
        text = f"{value:.0f}" if isinstance(value, float) else str(value)
        legend.append((token_label(text) if label == "token_text" else running_text(text)[:30], colour))
    rest = ["other"] * (not is_few) + ["missing"] * bool(is_missing.any())
    return _Colouring(colours, legend + [(" or ".join(rest), MISSING_COLOUR)] * bool(rest))


def _add_key(figure: Figure, colouring: _Colouring, label: str) -> None:
    if colouring.scale is not None:
        bar = figure.colorbar(colouring.scale, ax=figure.axes, fraction=0.04, pad=0.02, aspect=30)
        bar.set_label(label, **plain_text())
        bar.ax.tick_params(labelsize=9, length=2, color="#999999")
        bar.ax.spines[:].set_visible(False)
    elif colouring.legend:
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for _, colour in colouring.legend]
        style: dict[str, Any] = {"loc": "outside right center", "frameon": False, "alignment": "left"}
        legend = figure.legend(dots, [text for text, _ in colouring.legend], title=label, **style)
        for text in (legend.get_title(), *legend.get_texts()):
            text.set(fontsize=9, **plain_text())


def _as_grid(alike: xr.DataArray) -> Sketch:
    grid = with_dims(alike, "layer", "other_layer").transpose("layer", "other_layer")
    names = dict.fromkeys(alike.attrs[key] for key in ("variable", "other_variable") if key in alike.attrs)
    title = " · ".join([" against ".join(names), f"{alike.attrs['rows']:,} rows"]) if "rows" in alike.attrs else ""
    return Sketch("grid", grid, str(alike.name or "similarity"), limit=1, square=True, title=title)


@result_visualizer("wb.similarity", xr.DataArray, ["other_layer"], _as_grid)
def layer_similarity(alike: xr.DataArray) -> Figure:
    """Draw the similarity of each layer of one capture, downwards, with each of the other, on a scale that ends at 1.

    Parameters
    ----------
    alike
        The result of `wb.similarity`, or a selection from it.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp").wb.select(position=slice(1, None))
    >>> figure = wb.views.layer_similarity(wb.similarity(acts))
    """
    sketch = _as_grid(alike)
    figure = heatmap(sketch.array, limit=sketch.limit, label=sketch.label, square=True)
    axes = figure.axes[0]
    axes.set_xlabel("other layer")
    set_title(axes, sketch.title)
    return figure
