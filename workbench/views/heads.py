"""All heads at a glance, and how much each of them does one of the well-known things."""

import functools
import operator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from .attention import one_sample
from .figures import new_figure
from .heatmaps import draw_cells
from .labels import set_title, slice_title
from .registry import visualizer
from .rows import positions_of, sample_rows
from .sketches import Sketch

_SIDE = 32


def head_scores(array: xr.DataArray) -> xr.DataArray:
    """Measure the mean attention that each head pays to four kinds of key.

    "induction" is the keys that follow an earlier copy of the token, and "duplicate token" those copies. Both are NaN
    if no token comes twice in a text. Neither counts the "previous token", which is a kind of its own, like the "first
    token". In a partial capture, a token counts only if the array holds all those keys and, for the first two kinds,
    the earlier tokens among which to look for copies.

    Parameters
    ----------
    array
        A capture of `attn_probs`.

    Returns
    -------
    xarray.DataArray
        Over (kind, layer, head): the mean over all tokens, of all samples, that have such a key.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "attn_probs", layers=[4])
    >>> scores = wb.views.head_scores(acts["attn_probs"])
    >>> int(scores.sel(kind="previous token", layer=4).idxmax("head"))
    11
    """
    array = array.transpose(..., "token", "key")
    samples = (one_sample(array.isel(token=_as_run(rows))) for rows in sample_rows(array))
    totals = functools.reduce(operator.add, map(_attention_by_kind, samples))
    return totals["attention"] / totals["tokens"]


def _as_run(rows: np.ndarray) -> slice | np.ndarray:
    """A slice copies nothing."""
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _attention_by_kind(array: xr.DataArray) -> xr.Dataset:
    """Of one sample: the `attention` to each kind of key in all, and how many `tokens` have such a key."""
    positions, held = array["position"].values[:, None], array["key"].values
    keys = np.arange(max(positions.max(), held.max(initial=0)) + 1)
    ids = np.full(len(keys), -1)
    ids[positions[:, 0]] = array["token_id"].values
    earlier = keys < positions - 1
    copies = (ids[positions] == ids) & earlier & ~(earlier & (ids < 0)).any(1, keepdims=True)
    kinds = {
        "induction": np.pad(copies, ((0, 0), (1, 0)))[:, :-1] & earlier,
        "duplicate token": copies,
        "previous token": (keys == positions - 1) & (keys > 0),
        "first token": (keys == 0) & (positions > 0),
    }
    absent = ~np.isin(keys, held)
    kinds = {kind: chosen[:, held] & ~chosen[:, absent].any(1, keepdims=True) for kind, chosen in kinds.items()}
    values = array.values
    others = array.isel(token=0, key=0, drop=True)
    attention = ("kind", *others.dims), [values[..., chosen].sum(-1) for chosen in kinds.values()]
    tokens = "kind", [chosen.any(1).sum() for chosen in kinds.values()]
    return xr.Dataset({"attention": attention, "tokens": tokens}, {"kind": list(kinds), **others.coords})


def _thumbnails(array: xr.DataArray) -> Sketch:
    array = one_sample(array)
    array = array.isel(token=_as_run(np.argsort(positions_of(array), kind="stable")))
    (layers, _, rows, keys), tiles = array.shape, []
    for layer in range(layers):  # one at a time, so that a store streams
        values = array[layer].values
        # Each pixel is the largest of its block, so a thin stripe stays visible.
        values = np.stack([part.max(1) for part in np.array_split(values, min(rows, _SIDE), 1)], 1)
        values[..., array["key"].values == 0] *= keys == 1  # where most heads rest their attention
        tiles.append(np.maximum.reduceat(values, np.arange(min(keys, _SIDE)) * keys // min(keys, _SIDE), 2))
    scores = head_scores(array) if {"position", "token_id"} <= set(array.coords) else xr.DataArray([], {"kind": []})
    coords: dict[str, Any] = {dim: array[dim].values for dim in ("layer", "head")}
    coords |= {kind: (("layer", "head"), scores.sel(kind=kind).values) for kind in scores["kind"].values.tolist()}
    return Sketch("tiles", xr.DataArray(np.stack(tiles), coords, ["layer", "head", "row", "column"]), "attention", 1)


@visualizer(dims=["layer", "head", "token", "key"], sketch=_thumbnails)
def head_overview(array: xr.DataArray) -> Figure:
    """Draw every head's pattern small, a row for each layer, without the attention to the first token.

    Parameters
    ----------
    array
        One sample of `attn_probs`, with the dims (layer, head, token, key).

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "attn_probs", layers=[4, 5])
    >>> figure = wb.views.head_overview(acts["attn_probs"])
    """
    tiles = _thumbnails(array).array
    layers, heads, rows, columns = tiles.shape
    spaced = np.pad(tiles.values, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=np.nan).transpose(0, 2, 1, 3)
    figure = new_figure(1 + min(0.55 * heads, 9), 1 + min(0.55 * layers, 14))
    axes = figure.subplots()
    image = draw_cells(axes, spaced.reshape(layers * (rows + 2), heads * (columns + 2)), 1, signed=False)
    image.set_extent((-0.5, heads - 0.5, layers - 0.5, -0.5))
    axes.set_xticks(range(heads), tiles["head"].values.tolist(), fontsize=9)
    axes.set_yticks(range(layers), tiles["layer"].values.tolist(), fontsize=9)
    axes.set(xlabel="head", ylabel="layer")
    set_title(axes, slice_title(array))
    return figure
