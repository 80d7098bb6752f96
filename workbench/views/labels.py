"""Tokens and coordinates as figure text: visible, literal, and never too many to read."""

import functools
import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from .breaks import PRESENT
from .characters import readable_tokens
from .rows import jumps

MOST_LABELS = 40
GENERATED_COLOUR = "#0b63b8"
SLANTED: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}

_LONGEST_LABEL = 18
_WHITESPACE = {" ": "␣", "\n": "↵", "\t": "⇥"}
_CJK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Hiragino Sans", "Arial Unicode MS", "Microsoft YaHei")


def token_label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Make a token readable in a figure, with visible whitespace, and escapes for what no installed font can draw.

    Parameters
    ----------
    text
        The token's text.
    longest
        The most characters to keep. A longer label ends in an ellipsis.

    Returns
    -------
    str
        The label, which is never empty.

    Examples
    --------
    >>> wb.views.token_label(" cat")
    '␣cat'
    """
    label = "".join(_WHITESPACE.get(character) or _drawable(character) for character in text) or "∅"
    return label if len(label) <= longest else label[: longest - 1] + "…"


def running_text(text: str) -> str:
    """`text` to be read as prose: like a token's label, but whole, and with its spaces left as they are."""
    return "".join(character if character == " " else token_label(character) for character in text)


def plain_text() -> dict[str, Any]:
    """Keywords that make matplotlib draw a string as it is: `$` opens no formula, and CJK finds a font."""
    return {"parse_math": False, "usetex": False, "fontfamily": list(_font_families())}


def label_axis(axis: Axis, array: xr.DataArray, dim: str) -> None:
    """Label an axis with an array's tokens, or with the coordinate of one of its dims.

    Of a long text every few tokens are labelled, with their positions. So are tokens that do not follow one another.
    Generated tokens are blue.

    Parameters
    ----------
    axis
        `axes.xaxis` or `axes.yaxis`, on which index i of `dim` was drawn at i.
    array
        The array that was drawn.
    dim
        The dim along that axis. Tokens are used if `token_text` lies along it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat", "post_mlp", layers=[0])
    >>> axes = wb.views.new_figure().subplots()
    >>> wb.views.label_axis(axes.xaxis, acts["post_mlp"], "token")
    >>> [label.get_text() for label in axes.get_xticklabels()]
    ['The', '␣cat']
    """
    along = array[dim]
    axis.set_label_text(dim, **plain_text())
    if _lies_along(along, "token_text"):
        step = math.ceil(along.size / MOST_LABELS)
        shown = along[::step]
        ticks = np.arange(0, along.size, step)
        texts = readable_tokens(along)[::step] if dim == "token" else shown["token_text"].values
        labels = [token_label(str(text)) for text in texts]
        if step > 1 or (dim == "token" and jumps(along).any()):
            positions = shown["position"].values if _lies_along(along, "position") else ticks
            labels = [f"{label}  {position}" for label, position in zip(labels, positions, strict=True)]
        _set_words(axis, ticks, labels)
        if _lies_along(along, "generated"):
            for text, generated in zip(axis.get_ticklabels(), shown["generated"].values, strict=True):
                if generated:
                    text.set_color(GENERATED_COLOUR)
    elif along.dtype.kind in "iuf":
        round_numbers = MaxNLocator(16, integer=True, steps=[1, 2, 5, 10])
        ticks = np.array(round_numbers.tick_values(0, max(along.size - 1, 1)), dtype=int)
        ticks = ticks[(ticks >= 0) & (ticks < along.size)]
        axis.set_ticks(ticks, [f"{value:g}" for value in along.values[ticks]], fontsize=9)
    else:
        ticks = np.arange(0, along.size, math.ceil(along.size / MOST_LABELS))
        _set_words(axis, ticks, [token_label(str(value)) for value in along.values[ticks]])


def set_title(axes: Axes, *parts: str) -> None:
    """Title `axes` with those of `parts` that are not empty."""
    axes.set_title(" · ".join(filter(None, parts)), loc="left", fontsize=11, **plain_text())


def picked(result: xr.DataArray | xr.Dataset, *dims: str) -> list[str]:
    """Those of `dims` that were narrowed to one index, as in ["layer 5"]."""
    return [f"{dim} {result[dim].item()}" for dim in dims if dim in result.coords and result[dim].ndim == 0]


def samples_title(result: xr.DataArray | xr.Dataset) -> str:
    """Which samples a mean is over."""
    samples = result["sample"]
    return f"sample {samples.item()}" if samples.size == 1 else f"mean of {samples.size} samples"


def slice_title(array: xr.DataArray) -> str:
    """What `array` is a slice of, such as "attn_probs · layer 5 · head 1"."""
    scalars = [f"{name} {coord.values}" for name, coord in array.coords.items() if coord.ndim == 0 and name != PRESENT]
    return " · ".join(scalars if array.name is None else [str(array.name), *scalars])


def _lies_along(along: xr.DataArray, name: str) -> bool:
    return name in along.coords and along[name].ndim == 1


def _set_words(axis: Axis, ticks: np.ndarray, labels: list[str]) -> None:
    rotation = 90 if axis.axes.xaxis is axis else 0
    axis.set_ticks(ticks, labels, fontsize=9, rotation=rotation, **plain_text())


@functools.cache
def _font_families() -> tuple[str, ...]:
    installed = set(font_manager.get_font_names())
    return ("DejaVu Sans", *(family for family in _CJK_FONTS if family in installed))  # matplotlib ships DejaVu


@functools.cache
def _drawable(character: str) -> str:
    if character == "␀":  # how `token_text` holds NUL; few fonts have it
        return r"\x00"
    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in _font_families())
    if character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts):
        return character
    return character.encode("unicode_escape").decode()
