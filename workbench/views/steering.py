"""The texts of a steering sweep, one under another, marked from where each leaves the unsteered one."""

import os
import textwrap
import unicodedata
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .figures import new_figure
from .labels import plain_text, running_text, set_title
from .registry import result_visualizer
from .selections import with_dims

SHARED_COLOUR = "#6e6e6e"

_COLUMNS = 96
_MOST_LINES = 300
_LINE_INCHES = 0.21
_GAP = 0.45  # between texts, in lines


@dataclass(frozen=True)
class _Passage:
    strength: float
    lines: list[str]
    shared: int  # how many characters it has in common with the unsteered text


@result_visualizer("wb.steering_sweep", xr.Dataset, holds=["text", "token_id", "token_text", "strength", "prompt"])
def steering_texts(sweep: xr.Dataset) -> Figure:
    """Draw each prompt's text at each strength: grey while it equals the text at strength 0, and tinted from there on.

    The tint is red for a positive strength and blue for a negative one. Without a strength of 0, all is tinted.

    Parameters
    ----------
    sweep
        The result of `wb.steering_sweep`. Its coordinate `prompt`, which may be set to texts, gives the titles.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import torch
    >>> model = wb.load("openai-community/gpt2")
    >>> sweep = wb.steering_sweep(model, "I think", "post_mlp", torch.randn(768), [0, 2], layers=6, max_new_tokens=3)
    >>> figure = wb.views.steering_texts(sweep)
    """
    sweep = with_dims(sweep, "prompt", "strength")
    prompts = [_passages(sweep.isel(prompt=index)) for index in range(sweep.sizes["prompt"])]
    heights = [sum(len(passage.lines) + _GAP for passage in passages) for passages in prompts]
    if sum(heights) > _MOST_LINES:
        raise ValueError(
            f"These texts take {sum(heights):.0f} lines, too many to draw. Pick some, as in sweep.isel(prompt=0)."
        )
    strengths = sweep["strength"].values
    key = "grey: as at strength 0" if 0 in strengths else "no strength 0 to compare with"

    figure = new_figure(8.7, 0.1 + _LINE_INCHES * sum(heights) + 0.35 * len(prompts))
    panels = figure.subplots(len(prompts), squeeze=False, height_ratios=heights)[:, 0]
    for axes, prompt, passages in zip(panels, sweep["prompt"].values, prompts, strict=True):
        _draw(axes, passages, np.abs(strengths).max() or 1.0)
        name = textwrap.shorten(running_text(prompt), 60, placeholder="…") if isinstance(prompt, str) else None
        set_title(axes, name or f"prompt {prompt}", key)
    return figure


def _passages(sweep: xr.Dataset) -> list[_Passage]:
    strengths, texts, ids = sweep["strength"].values.tolist(), sweep["text"].values, sweep["token_id"].values
    passages = []
    for index, (strength, text) in enumerate(zip(strengths, texts, strict=True)):
        shared = ""
        if 0 in strengths:
            plain = strengths.index(0)
            shared = os.path.commonprefix([text, texts[plain]])  # noqa: RUF071
            # Two different tokens may begin alike, so go back to the last that they share. Tokens that are parts of a
            # character, or special, do not spell the text; then the characters decide.
            same_tokens = np.logical_and.accumulate(ids[index] == ids[plain])
            if shared.startswith(spelled := "".join(sweep["token_text"].values[index, same_tokens])):
                shared = spelled
        passages.append(_Passage(strength, _wrap(running_text(text) or "∅"), len(running_text(shared))))
    return passages


def _wrap(text: str) -> list[str]:
    """Lines that join to `text`, broken after a space where there is one. CJK characters take two columns."""
    lines = []
    while text:
        widths = np.cumsum([1 + (unicodedata.east_asian_width(character) in "WF") for character in text[:_COLUMNS]])
        end = int((widths <= _COLUMNS).sum())
        if end < len(text):
            end = text.rfind(" ", 1, end) + 1 or end
        lines.append(text[:end])
        text = text[end:]
    return lines


def _draw(axes: Axes, passages: list[_Passage], strongest: float) -> None:
    style: dict[str, Any] = plain_text() | {"fontsize": 9, "va": "baseline", "in_layout": False}
    style["fontfamily"].insert(0, "DejaVu Sans Mono")  # so that a count of columns is a width
    ticks, y = [], 0.0
    for passage in passages:
        ticks.append(y)
        tint = mpl.colormaps["RdBu_r"](
            0.5 + np.sign(passage.strength) * (0.05 + 0.1 * abs(passage.strength) / strongest)
        )
        shared = passage.shared
        for line in passage.lines:
            same, new = line[:shared], line[shared:]
            shared -= len(same)
            before = axes.text(0.005, y + 0.2, same, color=SHARED_COLOUR, zorder=4, **style)
            if new:
                start, coordinates = (1, (before, "data")) if same else (0.005, "data")
                box = {"facecolor": tint, "linewidth": 0, "boxstyle": "square,pad=0.08"}
                axes.annotate(new, (start, y + 0.2), xycoords=coordinates, color="#1a1a1a", bbox=box, **style)
            y += 1
        y += _GAP
    axes.set(xlim=(0, 1), ylim=(y - 0.7, -0.7), xticks=[], ylabel="strength")
    axes.set_yticks(ticks, [f"{passage.strength:+g}" if passage.strength else "0" for passage in passages], fontsize=9)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
