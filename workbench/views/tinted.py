"""Running text as a figure, in which each token is tinted by its value."""

import unicodedata

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from .characters import readable_tokens
from .figures import new_figure
from .heatmaps import scale_limit
from .labels import plain_text, running_text, set_title, slice_title
from .rows import GAP, jumps, samples_of
from .sketches import Sketch

_LINE, _GAP_COLUMNS = 90, 3
_FONT_POINTS, _LINE_INCHES = 9.5, 0.22
_COLUMN_INCHES = 0.602 * _FONT_POINTS / 72  # a character of DejaVu Sans Mono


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


def tinted_text(sketch: Sketch, total: int, room: float = 0) -> Figure:
    """The figure of a sketch of tokens, which are the first of `total`, with `room` inches left free below them."""
    values, places = sketch.array.values, _places(sketch.array)
    limit = scale_limit(values, sketch.limit)
    scale = ScalarMappable(
        Normalize(-limit * sketch.signed, limit), mpl.colormaps["RdBu_r" if sketch.signed else "Blues"]
    )
    colours, (_, lines, columns, widths) = scale.to_rgba(values), zip(*places, strict=True)
    # Laid out in inches, so that a column is as wide as a character, however few the lines.
    text_size = _LINE * _COLUMN_INCHES, (lines[-1] + 1) * _LINE_INCHES
    width, height = text_size[0] + 0.4, text_size[1] + 0.95 + room
    figure, style = new_figure(width, height), plain_text()
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.2 / width, (0.6 + room) / height, text_size[0] / width, text_size[1] / height))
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
