"""A visualizer's sketch as a tree for the browser, with hover and clicks. Only the numbers on show are sent."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr

import workbench as wb

from . import scales
from .markup import Node, button, node, table
from .parts import sendable, visible

_BLUE, _RED = "31,119,212", "222,76,28"  # as in plots.js
_DASHES = ("", "6 3", "2 3", "8 3 2 3")
_MOST_POINTS, _MOST_IN_LEGEND, _MOST_TEXT_ROWS = 1200, 14, 40
_STRONG = 0.3  # the share of its attention from which a head is named for what it does


def drawn(sketch: wb.views.Sketch, marked: Mapping[str, int], can_ablate: bool) -> list[Node]:
    """`marked` has the chosen index along some dims."""
    array = sketch.array
    if sketch.form == "lines":
        rows, along = wb.views.unpadded(array)
        return lines(line_styles(array), rows, str(array.dims[-1]), sketch.label, sketch.log, along)
    if sketch.form == "tokens":
        limit = wb.views.scale_limit(array.values, sketch.limit)
        coloured = strip(array, marked.get("token"), array.values, limit, sketch.signed, sketch.label)
        return [coloured, _scale(limit, sketch.signed, sketch.label)]
    if sketch.form == "ranking":
        return [_ranking(sketch, marked.get("token"))]
    return _tiles(array, can_ablate) if sketch.form == "tiles" else grid(sketch, marked)


def strip(
    tokens: xr.DataArray,
    chosen: int | None,
    values: np.ndarray | None = None,
    limit: float = 1,
    signed: bool = False,
    label: str = "",
) -> Node:
    """Running text in which each token can be clicked. Without values, generated tokens are tinted.

    Each sample begins a paragraph, and a mark stands where tokens are left out.
    """
    names, texts = (wb.views.readable_tokens(tokens, running=running) for running in (False, True))
    positions, samples = _along(tokens, "position", np.arange(len(texts))), wb.views.samples_of(tokens)
    generated, jumps, spans = _along(tokens, "generated", np.zeros(len(texts), bool)), wb.views.jumps(tokens), []
    for at, (name, text) in enumerate(zip(names, texts, strict=True)):
        if at and samples[at] != samples[at - 1]:
            spans.append(node("hr"))
        elif jumps[at]:
            spans.append(node("small.wb-gap", "…", tip=f"From position {positions[at - 1]} to {positions[at]}"))
        tip, style = f"{visible(name)}  (position {positions[at]})", None
        if values is not None and not np.isnan(value := float(values[at])):
            tip += f"\n{label}: {value:.4g}"
            style = tint(value, limit, signed)
        kind = "span" + ".wb-generated" * bool(generated[at] and values is None) + ".wb-chosen" * (at == chosen)
        spans.append(node(kind, text.replace("\n", "↵\n"), action=["token", at], tip=tip, style=style))
    return node("div.wb-output.wb-tokens.wb-scroll", *spans)


def tint(value: float, limit: float, signed: bool) -> str:
    """The style of a token with this value."""
    return f"background:rgba({_RED if signed and value > 0 else _BLUE},{0.75 * min(1, abs(value) / limit):.2f})"


def grid(sketch: wb.views.Sketch, marked: Mapping[str, int], height: int = 420) -> list[Node]:
    """A click sends the row and the column, in the sketch's array, of the very value whose colour it met."""
    array, texts, window = sketch.array, sketch.texts, range(len(sketch.array))
    down, across = map(str, array.dims)
    if texts is not None and len(texts) > _MOST_TEXT_ROWS:  # a window around the chosen row
        first = int(np.clip(marked.get(down, len(texts)) - _MOST_TEXT_ROWS // 2, 0, len(texts) - _MOST_TEXT_ROWS))
        window = window[first : first + _MOST_TEXT_ROWS]
    rows, columns = wb.views.peak_places(array.values[window.start : window.stop])
    rows = rows + window.start
    values = array.values[rows, columns]
    limit, signed = wb.views.scale_limit(values, sketch.limit), sketch.signed or bool((values < 0).any())
    plot = {
        "kind": "grid",
        "values": np.ascontiguousarray(values, "<f4").tobytes(),
        "down": _axis(array, down, window, rows.T, marked.get(down)),
        "across": _axis(array, across, range(array.shape[1]), columns, marked.get(across)),
        "yTitle": "query" if across == "key" else sendable(down),
        "xTitle": sendable(across),
        "texts": None
        if texts is None
        else [visible(x) if isinstance(x, str) else "" for x in texts[rows, columns].flat],
        "height": height,
        "limit": limit,
        "signed": signed,
        "square": sketch.square,
        "label": sendable(sketch.label),
    }
    described = f"{sketch.label} by {down} and {across}"
    nodes = [node("div.wb-grid", plot=plot, action=["cell"], role="img", aria_label=described)]
    if len(window) < len(array):
        nodes.append(node("div.wb-muted", f"{len(window)} of {len(array)} rows. Click a token to move there."))
    return [*nodes, _scale(limit, signed, sketch.label)]


def line_styles(array: xr.DataArray) -> list[dict[str, Any]]:
    """The label and style of each line along the last dim."""
    named, styles = list(map(str, array.dims[:-1])), []
    layers = array.sizes["layer"] if "layer" in named else 1
    shades = mpl.colormaps["viridis"](np.linspace(0.2, 0.92, layers))  # its ends are lost on one theme or the other
    for case in itertools.product(*map(range, array.shape[:-1])):
        at = dict(zip(named, case, strict=True))
        label = ", ".join(f"{'' if dim == 'run' else dim + ' '}{array[dim].values[index]}" for dim, index in at.items())
        styles.append(line_style(label, at.get("run", 0), shades[at["layer"]] if layers > 1 else None))
    return styles


def line_style(label: str, run: int, shade: Any = None) -> dict[str, Any]:
    """Runs differ by colour, or by dashes where colour is taken."""
    turn, colour = divmod(run, len(wb.views.LINE_COLOURS))
    if shade is not None:
        return {"label": sendable(label), "colour": mpl.colors.to_hex(shade), "dashes": _DASHES[run % len(_DASHES)]}
    return {"label": sendable(label), "colour": wb.views.LINE_COLOURS[colour], "dashes": _DASHES[turn % len(_DASHES)]}


def lines(
    styles: Sequence[dict[str, Any]],
    values: Sequence[np.ndarray],
    x_title: str,
    y_title: str,
    log: bool,
    xs: Sequence[np.ndarray],
    height: int = 280,
    with_legend: bool = True,
) -> list[Node]:
    """`xs` has each line's own x."""
    words = None if not xs or xs[0].dtype.kind in "iuf" else [visible(str(x)) for x in xs[0]]
    found, most = [], max(200, _MOST_POINTS // max(1, len(values) // 4))
    for style, x, y in zip(styles, xs, values, strict=True):
        x, y = wb.views.line_points(np.arange(len(x)) if words else x, y, log, most)
        found.append(style | {"x": x.astype("<f8").tobytes(), "y": y.astype("<f8").tobytes()})
    plot: Node = {"kind": "lines", "lines": found, "xTitle": sendable(x_title), "yTitle": y_title, "xLabels": words}
    plot |= {"log": log, "height": height, "whole": all(x.dtype.kind != "f" for x in xs)}
    named = [style for style in styles if style["label"] and not style.get("faint") and with_legend]
    entries = (
        node("span", swatch(style), style["label"]) for style in named[:: -(-len(named) // _MOST_IN_LEGEND) or 1]
    )
    chart = node("div.wb-lines", plot=plot, role="img", aria_label=f"{y_title or 'values'} over {x_title}")
    notes = (node("span", note) for note in scales.left_out([style["label"] for style in styles], values, log))
    return [chart, node("div.wb-legend", *entries, *notes)]


def swatch(style: Mapping[str, Any]) -> Node:
    ends = list(itertools.accumulate(map(int, (style["dashes"] or "1").split())))
    stops = ",".join(f"{'transparent' if at % 2 else style['colour']} 0 {end}px" for at, end in enumerate(ends))
    return node("span.wb-swatch", style=f"width:22px;height:3px;background:repeating-linear-gradient(90deg,{stops})")


def _tiles(tiles: xr.DataArray, can_ablate: bool) -> list[Node]:
    layers, heads = tiles["layer"].values.tolist(), tiles["head"].values.tolist()
    scores = {str(kind): coord.values for kind, coord in tiles.coords.items() if coord.ndim == 2}
    pixels = (255 * np.sqrt(np.nan_to_num(tiles.values).clip(0, 1))).astype(np.uint8)

    def tile(row: int, column: int) -> Node:
        name = f"layer {layers[row]}, head {heads[column]}"
        found = (f"\n{kind}: {x[row, column]:.2f}" for kind, x in scores.items() if not np.isnan(x[row, column]))
        plot = {
            "kind": "tile",
            "values": pixels[row, column].tobytes(),
            "rows": pixels.shape[2],
            "columns": pixels.shape[3],
        }
        action = ["head", layers[row], heads[column]]
        return node("button.wb-tile", plot=plot, action=action, tip=name + "".join(found), aria_label=name)

    kinds = []
    for kind, found in scores.items():
        top = [
            np.unravel_index(at, found.shape) for at in np.argsort(-found, axis=None)[:6] if found.flat[at] > _STRONG
        ]
        pairs = [[layers[row], heads[column]] for row, column in top]
        chips = (
            button(f"{layer}.{head}", "head", layer, head, style="wb-chip", tip=f"{found[at]:.0%} of its attention")
            for (layer, head), at in zip(pairs, top, strict=True)
        )
        ablate = button(f"Ablate {kind} heads", "ablate", pairs) if can_ablate and pairs else None
        if kind != "first token":
            none = "None here." if not np.isnan(found).all() else "These show only on a text that repeats itself."
            content = [node("div.wb-wrap", *chips), ablate] if pairs else [node("div.wb-muted", none)]
            kinds.append(node("div", node("div.wb-strong", f"{kind.capitalize()} heads"), *content))
    rows = (
        [f"layer {layer}" if not row else layer, *(tile(row, column) for column in range(len(heads)))]
        for row, layer in enumerate(layers)
    )
    hint = node("div.wb-muted", "Click a head to open its pattern. Attention to the first token is left out here.")
    return [node("div.wb-beside", table(["head", *heads], rows, "wb-tiles"), node("div.wb-aside", *kinds, hint))]


def _ranking(sketch: wb.views.Sketch, chosen: int | None) -> Node:
    array, rows = sketch.array, []
    assert sketch.texts is not None
    columns = {name: _along(array, name, None) for name in ("sample", "position") if name in array.coords}
    limit, texts = wb.views.scale_limit(array.values, None), array["token_text"].values
    for at, (before, text, value) in enumerate(zip(sketch.texts, texts, array.values.tolist(), strict=True)):
        tint, row = (
            f"background:rgba({_RED if value > 0 else _BLUE},{0.7 * abs(value) / limit:.2f})",
            int(array["row"][at]),
        )
        token = node(
            "span" + ".wb-chosen" * (row == chosen), text.replace("\n", "↵"), style=tint, action=["token", row]
        )
        context = node("span.wb-context", before.replace("\n", "↵"), token)
        rows.append([f"{value:.4g}", *(values[at] for values in columns.values()), context])
    return table(["value", *columns, "token, after its context"], rows)


def _scale(limit: float, signed: bool, label: str) -> Node:
    stops = f"rgb({_BLUE}),rgba({_BLUE},0),rgba({_RED},0),rgb({_RED})" if signed else f"rgba({_BLUE},0),rgb({_BLUE})"
    stops = stops.replace(",0),", ",0) 50%,") if signed else stops
    bar = node("span.wb-bar", style=f"background:linear-gradient(to right,{stops})")
    return node(
        "div.wb-legend", node("span", label), node("span", f"{-limit:.3g}" if signed else 0, bar, f"{limit:.3g}")
    )


def _axis(array: xr.DataArray, dim: str, window: range, places: np.ndarray, marked: int | None) -> dict[str, Any]:
    """One axis of a grid. Each row of `places` runs along it, and holds the index of the value in each cell.

    `labels` are for the ticks, and `names` tell a hover what an index stands for, unless that is the index itself.
    """
    count = places.shape[1]
    starts, is_grouped = window.start + np.arange(count) * len(window) // count, count < len(window)
    labels, words = _labels(array, dim)

    def label(at: int) -> str:
        return f"{labels[at]:g}" if labels.dtype.kind == "f" else sendable(str(labels[at]))

    def name(at: int) -> str:
        return label(at) if words is None else f"{visible(words[at])}  (position {label(at)})"

    is_counted = words is None and np.array_equal(labels, np.arange(len(labels)))
    is_broken = words is not None and (np.diff(labels[window.start : window.stop]) != 1).any()
    return {
        "labels": [
            label(at) if words is None else visible(words[at]) + f" {label(at)}" * bool(is_broken) for at in starts
        ],
        "names": None if is_counted else {str(at): name(at) for at in (np.unique(places) if is_grouped else starts)},
        "first": window.start,
        "places": np.ascontiguousarray(places, "<u4").tobytes() if is_grouped else None,
        "marked": int(np.searchsorted(starts, marked, "right")) - 1
        if marked is not None and marked in window
        else None,
        "words": words is not None or labels.dtype.kind not in "iuf",
    }


def _labels(array: xr.DataArray, dim: str) -> tuple[np.ndarray, Sequence[str] | None]:
    """The labels along a dim. Where it lies along tokens, these are positions, and come with the tokens' texts."""
    labels, texts = array[dim].values, array.coords.get("token_text")
    if texts is not None and dim == "token":
        return _along(array, "position", np.arange(len(labels))), wb.views.readable_tokens(array)
    if texts is not None and texts.dims == (dim,):
        return labels, texts.values.tolist()
    if texts is not None and dim == "key" and {"token", "position"} <= {*array.dims, *array.coords}:
        by_position = dict(zip(_along(array, "position", None).tolist(), wb.views.readable_tokens(array), strict=True))
        return labels, [by_position.get(key, f"({key})") for key in labels.tolist()]
    return labels, None


def _along(array: xr.DataArray, name: str, default: Any) -> Any:
    return (
        np.broadcast_to(array[name].values, array[name].shape or array.sizes["token"])
        if name in array.coords
        else default
    )
