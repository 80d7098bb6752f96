"""One number for each token: as the colour of running text, or as a ranking."""

import unicodedata

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from .characters import readable_tokens
from .figures import LINE_COLOURS, new_figure
from .heatmaps import read_values, robust_limit, scale_limit
from .labels import plain_text, running_text, set_title, slice_title
from .registry import visualizer
from .rows import GAP, jumps, positions_of, samples_of
from .sketches import Sketch

_LINE, _MOST_TOKENS, _TOP, _CONTEXT, _GAP_COLUMNS = 90, 2048, 12, 6, 3
_FONT_POINTS, _LINE_INCHES = 9.5, 0.22
_COLUMN_INCHES = 0.602 * _FONT_POINTS / 72  # a character of DejaVu Sans Mono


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
    return _running_text(_coloured(array), len(array))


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
    return _running_text(_by_norm(array), len(array))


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


def _places(array: xr.DataArray) -> list[tuple[str, int, int, int]]:
    """Each token's text, line, column and width. A sample starts a paragraph, and a jump within one leaves room."""
    samples, after_gap = samples_of(array), jumps(array)
    places, line, column = [], 0, 0
    for index, text in enumerate(running_text(text)[:_LINE] for text in readable_tokens(array, running=True)):
        width = max(1, len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text))
        room = _GAP_COLUMNS * int(after_gap[index])
        if index and samples[index] != samples[index - 1]:
            line, column = line + 2, 0
        elif column and column + room + width > _LINE:
            line, column = line + 1, 0
        column += room
        places.append((text, line, column, width))
        column = _LINE if "↵" in text else column + width
    return places


def _running_text(sketch: Sketch, total: int) -> Figure:
    values, places = sketch.array.values, _places(sketch.array)
    limit = scale_limit(values, sketch.limit)
    scale = ScalarMappable(
        Normalize(-limit * sketch.signed, limit), mpl.colormaps["RdBu_r" if sketch.signed else "Blues"]
    )
    colours, (_, lines, columns, widths) = scale.to_rgba(values), zip(*places, strict=True)
    # Laid out in inches, so that a column is as wide as a character, however few the lines.
    text_size = _LINE * _COLUMN_INCHES, (lines[-1] + 1) * _LINE_INCHES
    width, height = text_size[0] + 0.4, text_size[1] + 0.95
    figure, style = new_figure(width, height), plain_text()
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.2 / width, 0.6 / height, text_size[0] / width, text_size[1] / height))
    bar = figure.add_axes((0.2 / width, 0.32 / height, 0.3, 0.1 / height))
    style["fontfamily"] = ["DejaVu Sans Mono", *style["fontfamily"]]
    axes.barh(lines, widths, 0.9, columns, color=colours)
    for (text, y, x, _), colour in zip(places, colours, strict=True):
        ink = "white" if colour[3] and colour[:3] @ (0.3, 0.59, 0.11) < 0.5 else "#1a1a1a"
        axes.text(x, y, text, va="center", fontsize=_FONT_POINTS, color=ink, **style)
    for row in np.flatnonzero(jumps(sketch.array)):
        axes.text(columns[row] - _GAP_COLUMNS + 1, lines[row], GAP, va="center", fontsize=_FONT_POINTS, **style)
    axes.set(xlim=(0, _LINE), ylim=(lines[-1] + 0.5, -0.5))
    axes.set_axis_off()
    figure.colorbar(scale, cax=bar, orientation="horizontal").ax.tick_params(labelsize=9)
    cut = f"the first {len(values):,} of {total:,} tokens" * (total > len(values))
    set_title(axes, slice_title(sketch.array), sketch.label, cut)
    return figure
