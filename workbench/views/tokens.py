"""One number for each token: as the colour of running text, or as a ranking."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .characters import readable_tokens
from .figures import LINE_COLOURS, new_figure
from .heatmaps import read_values, robust_limit
from .labels import plain_text, running_text, set_title, slice_title
from .registry import visualizer
from .rows import GAP, positions_of, samples_of
from .sketches import Sketch
from .tinted import tinted_text

_MOST_TOKENS, _TOP, _CONTEXT = 2048, 12, 6


def _coloured(array: xr.DataArray, label: str = "value") -> Sketch:
    array = array[:_MOST_TOKENS]
    values = read_values(array)
    limit = robust_limit(values[positions_of(array) > 0], 1.0)
    return Sketch("tokens", array.copy(data=values), label, limit, signed=bool((values < 0).any()))


def _by_norm(array: xr.DataArray) -> Sketch:
    array = array[:_MOST_TOKENS]
    norms = np.sqrt(np.nansum(np.square(read_values(array)), 1))
    return _coloured(array.isel({array.dims[1]: 0}, drop=True).copy(data=norms), "norm")


def _ranked(array: xr.DataArray) -> Sketch:
    values, positions, samples = read_values(array), positions_of(array), samples_of(array)
    top = np.argsort(-np.nan_to_num(values, nan=-np.inf), kind="stable")[:_TOP]
    texts, names = (np.array(readable_tokens(array, running=running), object) for running in (True, False))
    before = [_context(texts, positions, samples == samples[at], int(positions[at])) for at in top]
    ranking = array[top].copy(data=values[top]).assign_coords(row=("token", top), token_text=("token", names[top]))
    return Sketch("ranking", ranking, "value", signed=True, texts=np.array(before, object))


def _context(texts: np.ndarray, positions: np.ndarray, in_sample: np.ndarray, position: int) -> str:
    """The tokens just before this position of the sample, with a mark for each stretch that the array does not hold."""
    start = max(0, position - _CONTEXT)
    rows = np.flatnonzero(in_sample & (positions >= start) & (positions < position))
    held = dict(zip(positions[rows].tolist(), texts[rows], strict=True))
    return "".join(held.get(at, GAP * (at == start or at - 1 in held)) for at in range(start, position))


@visualizer(dims=["token"], sketch=_coloured)
def token_values(array: xr.DataArray) -> Figure:
    """Draw the text with each token tinted by its value. First tokens do not set the scale.

    Parameters
    ----------
    array
        One value for each token, such as the activation of one neuron. At most 2,048 are drawn.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_act", layers=[0])
    >>> figure = wb.views.token_values(acts["post_act"].sel(layer=0).isel(neuron=7))
    """
    return tinted_text(_coloured(array), len(array))


@visualizer(dims=["token", "*"], sketch=_by_norm)
def token_norms(array: xr.DataArray) -> Figure:
    """Draw the text with each token tinted by the length of its vector. First tokens do not set the scale.

    Parameters
    ----------
    array
        One layer of a captured variable, with `token` and one more dim. At most 2,048 tokens are drawn.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[6])
    >>> figure = wb.views.token_norms(acts["post_mlp"].sel(layer=6))
    """
    return tinted_text(_by_norm(array), len(array))


@visualizer(dims=["token"], sketch=_ranked)
def top_tokens(array: xr.DataArray) -> Figure:
    """Draw the twelve tokens with the largest values, each after the text that leads up to it in its own sample.

    Where the array does not hold those tokens, "…" stands for them.

    Parameters
    ----------
    array
        One value for each token, such as the activation of one neuron.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_act", layers=[0])
    >>> figure = wb.views.top_tokens(acts["post_act"].sel(layer=0).isel(neuron=7))
    """
    sketch, figure = _ranked(array), new_figure()
    assert sketch.texts is not None
    pairs = zip(sketch.texts, sketch.array["token_text"].values, strict=True)
    labels = [f"{running_text(before)[-40:]}[{running_text(token)[:20]}]" for before, token in pairs]
    axes = figure.subplots()
    axes.barh(range(len(labels)), sketch.array.values, color=LINE_COLOURS[0])
    axes.set_yticks(range(len(labels)), labels, fontsize=9, **plain_text())
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    set_title(axes, slice_title(array))
    return figure
