"""The logit lens as a table: a row for each token, a column for each layer, and the predicted token in each cell."""

from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .characters import readable_tokens
from .figures import new_figure
from .heatmaps import add_colour_bar, draw_cells, read_values, write_in_cells
from .labels import plain_text, set_title, token_label
from .registry import result_visualizer
from .rows import positions_of, samples_of
from .selections import with_dims
from .sketches import Sketch

_MOST_TOKENS = 100
_MOST_LAYERS = 12  # more columns would be wider than a notebook, which shrinks the text
_TALL = 30  # rows, from which the foot of the table is out of sight
_LONGEST_CELL = 9
_LAST_RANK = 10_000  # where the scale of ranks fades to white
_LABELS = {
    "top_prob": "probability of the token shown",
    "target_prob": "probability of the target",
    "target_rank": "rank of the target (0 is the top)",
}


def _top(lens: xr.Dataset) -> xr.Dataset:
    """A cell that was masked, in the lens or in the capture that it read, has no probability and gets no token."""
    top = with_dims(lens.isel(rank=0, missing_dims="ignore"), "token", "layer").transpose("token", "layer")
    return top.assign(top_text=top["top_text"].where(top["top_prob"].notnull()))


def _table(lens: xr.Dataset) -> Sketch:
    top = _top(lens)
    return Sketch("grid", top["top_prob"], "probability", 1, texts=top["top_text"].values)


@result_visualizer("wb.logit_lens", xr.Dataset, ["top_text", "top_prob", "token_text", "position", "sample"], _table)
def logit_lens(lens: xr.Dataset, *, color: Literal["top_prob", "target_prob", "target_rank"] = "top_prob") -> Figure:
    """Draw the token that each layer (a column) predicts after each token (a row).

    Beyond 100 tokens the last are drawn, and beyond 12 layers an even spread of them; the title then says so.

    Parameters
    ----------
    lens
        The result of `wb.logit_lens`, or a selection from it.
    color
        What colours the cells: "top_prob" or, if the lens was given a target, "target_prob" or "target_rank".

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> figure = wb.views.logit_lens(wb.logit_lens(model, "Paris is in", " France"), color="target_rank")
    """
    if color not in _LABELS:
        raise ValueError(f"`color` is one of {', '.join(_LABELS)}, not {color!r}.")
    if color not in lens:
        raise ValueError(f"This lens has no {color}. Give it a target, as in wb.logit_lens(model, text, ' Paris').")
    whole = _top(lens)
    tokens, layers = whole.sizes["token"], whole.sizes["layer"]
    spread = np.linspace(0, layers - 1, min(layers, _MOST_LAYERS)).round().astype(int)
    lens = whole.isel(token=slice(-_MOST_TOKENS, None), layer=spread)
    values = read_values(lens[color].where(lens["top_prob"].notnull()))
    rows, columns = values.shape

    figure = new_figure(max(2.2 + 0.66 * columns, 5), 1.0 + 0.23 * max(rows, 7))
    axes = figure.subplots()
    if color == "target_rank":
        values = np.log10(values + 1)
        image = draw_cells(axes, values, np.log10(_LAST_RANK + 1), signed=False)
        image.set_cmap(image.get_cmap().reversed())
        ranks = np.array([0, 10, 100, 1000, _LAST_RANK])
        add_colour_bar(figure, image, values, _LABELS[color]).set_ticks(
            np.log10(ranks + 1).tolist(), labels=[f"{rank:,}" for rank in ranks]
        )
        figure.axes[-1].invert_yaxis()
    else:
        image = draw_cells(axes, values, 1.0, signed=False)
        add_colour_bar(figure, image, values, _LABELS[color])
    if rows > _TALL:  # a bar as tall as the table would be as wide as a column
        figure.axes[-1].set_box_aspect(30)
    cells = [token_label(text, _LONGEST_CELL) if isinstance(text, str) else "" for text in lens["top_text"].values.flat]
    write_in_cells(image, np.array(cells, object).reshape(values.shape))

    read = lens["top_prob"]
    labels = [f"{token_label(text)}  {at}" for text, at in zip(readable_tokens(read), positions_of(read), strict=True)]
    axes.set_yticks(range(rows), labels, fontsize=9, **plain_text())
    axes.set_xticks(range(columns), lens["layer"].values.tolist())
    axes.tick_params(axis="x", labelsize=9, labeltop=rows > _TALL)
    axes.set(xlabel="layer", ylabel="token read")
    axes.hlines(np.flatnonzero(np.diff(samples_of(read))) + 0.5, -0.5, columns - 0.5, color="#333333", linewidth=0.7)
    rank = int(lens["rank"])
    set_title(
        axes,
        f"next token of rank {rank}" if rank else "likeliest next token",
        f"last {rows} of {tokens:,} tokens" if rows < tokens else "",
        f"{columns} of {layers} layers" if columns < layers else "",
    )
    return figure
