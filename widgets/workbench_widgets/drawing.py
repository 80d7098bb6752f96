"""A visualizer's sketch as a tree for the browser, with hover and clicks. Only the numbers on show are sent."""

import codecs
import itertools
import re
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
_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_DASHES = ("", "6 3", "2 3", "8 3 2 3")
_MOST_POINTS, _MOST_IN_LEGEND, _MOST_TEXT_ROWS = 1200, 14, 40
_STRONG = 0.3  # the share of its attention from which a head is named for what it does


def drawn(sketch: "wb.views.Sketch", marked: Mapping[str, int], can_ablate: bool) -> list[Node]:
    """`marked` has the chosen index along some dims."""
    array = sketch.array
    if sketch.form == "lines":
        rows, along = scales.unpadded(array)
        return lines(line_styles(array), rows, str(array.dims[-1]), sketch.label, sketch.log, along)
    if sketch.form == "tokens":
        limit = wb.views.scale_limit(array.values, sketch.limit)
        coloured = strip(array, marked.get("token"), array.values, limit, sketch.signed, sketch.label)
        return [coloured, _scale(limit, sketch.signed, sketch.label)]
    if sketch.form == "ranking":
        return [_ranking(sketch)]
    return _tiles(array, can_ablate) if sketch.form == "tiles" else grid(sketch, marked)


def strip(
    tokens: xr.DataArray,
    chosen: int | None,
    values: np.ndarray | None = None,
    limit: float = 1,
    signed: bool = False,
    label: str = "",
) -> Node:
    """Running text in which each token can be clicked. Without values, generated tokens are tinted."""
    texts, positions = _texts(tokens), _along(tokens, "position", np.arange(tokens.sizes["token"]))
    generated, spans = _along(tokens, "generated", np.zeros(len(texts), bool)), []
    for at, (text, shown) in enumerate(zip(texts, _whole_characters(texts), strict=True)):
        tip, style = f"{visible(text)}  (position {positions[at]})", None
        if values is not None and not np.isnan(value := float(values[at])):
            tip += f"\n{label}: {value:.4g}"
            style = (
                f"background:rgba({_RED if signed and value > 0 else _BLUE},{0.75 * min(1, abs(value) / limit):.2f})"
            )
        kind = "span" + ".wb-generated" * bool(generated[at] and values is None) + ".wb-chosen" * (at == chosen)
        spans.append(node(kind, shown.replace("\n", "↵\n"), action=["token", at], tip=tip, style=style))
    return node("div.wb-output.wb-tokens.wb-scroll", *spans)


def grid(sketch: "wb.views.Sketch", marked: Mapping[str, int], height: int = 420) -> list[Node]:
    array, texts, first = sketch.array, sketch.texts, 0
    down, across = map(str, array.dims)
    if texts is not None and len(texts) > _MOST_TEXT_ROWS:  # a window around the chosen row
        first = int(np.clip(marked.get(down, len(texts)) - _MOST_TEXT_ROWS // 2, 0, len(texts) - _MOST_TEXT_ROWS))
        array, texts = array[first : first + _MOST_TEXT_ROWS], texts[first : first + _MOST_TEXT_ROWS]
    values = wb.views.keep_peaks(wb.views.keep_peaks(array.values).T).T
    limit, signed = wb.views.scale_limit(values, sketch.limit), sketch.signed or bool((values < 0).any())
    (rows, row_notes, _), (columns, column_notes, words) = (
        _axis(array, dim, size) for dim, size in zip((down, across), values.shape, strict=True)
    )
    marks = [
        (marked[dim] - offset) * size // array.sizes[dim]
        if 0 <= marked.get(dim, -1) - offset < array.sizes[dim]
        else None
        for dim, size, offset in zip((down, across), values.shape, (first, 0), strict=True)
    ]
    plot = {
        "kind": "grid",
        "values": np.ascontiguousarray(values, "<f4").tobytes(),
        "rowLabels": rows,
        "rowNotes": row_notes,
        "columnLabels": columns,
        "columnNotes": column_notes,
        "words": words,
        "yTitle": "query" if across == "key" else sendable(down),
        "xTitle": sendable(across),
        "texts": None if texts is None else list(map(visible, texts.ravel())),
        "marked": marks,
        "height": height,
        "limit": limit,
        "signed": signed,
        "square": sketch.square,
        "label": sendable(sketch.label),
    }
    action = ["cell", first, *(size / shown for size, shown in zip(array.shape, values.shape, strict=True))]
    described = f"{sketch.label} by {down} and {across}"
    nodes = [node("div.wb-grid", plot=plot, action=action, role="img", aria_label=described)]
    if len(array) < len(sketch.array):
        nodes.append(node("div.wb-muted", f"{len(array)} of {len(sketch.array)} rows. Click a token to move there."))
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
    along: np.ndarray | Sequence[np.ndarray],
    height: int = 280,
    with_legend: bool = True,
) -> list[Node]:
    """`along` is the x of all lines, or a list with each line's own."""
    xs = [along] * len(values) if isinstance(along, np.ndarray) else along
    words = None if not xs or xs[0].dtype.kind in "iuf" else [visible(str(x)) for x in xs[0]]
    found, most = [], max(200, _MOST_POINTS // max(1, len(values) // 4))
    for style, x, y in zip(styles, xs, values, strict=True):
        x, y = scales.points(np.arange(len(x)) if words else x, y, log, most)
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


def _ranking(sketch: "wb.views.Sketch") -> Node:
    array, rows = sketch.array, []
    assert sketch.texts is not None
    columns = {name: _along(array, name, None) for name in ("sample", "position") if name in array.coords}
    limit = wb.views.scale_limit(array.values, None)
    for at, (before, text, value) in enumerate(zip(sketch.texts, _texts(array), array.values.tolist(), strict=True)):
        tint = f"background:rgba({_RED if value > 0 else _BLUE},{0.7 * abs(value) / limit:.2f})"
        token = node("span", text.replace("\n", "↵"), style=tint, action=["token", int(array["row"][at])])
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


def _axis(array: xr.DataArray, dim: str, shown: int) -> tuple[list[str], list[str] | None, bool]:
    """Labels, what hovering adds to each, and whether they are words."""
    labels, texts = array[dim].values, array.coords.get("token_text")
    starts = np.arange(shown) * len(labels) // shown
    words = None
    if texts is not None and texts.dims == (dim,):
        words, labels = texts.values, _along(array, "position", labels)
    elif dim == "key" and texts is not None and "position" in array.coords:
        by_position = dict(zip(array["position"].values.tolist(), texts.values, strict=True))
        words = np.array([by_position.get(key, str(key)) for key in labels.tolist()], object)
    if words is not None:
        return [visible(word) for word in words[starts]], [f"  (position {x})" for x in labels[starts]], True
    notes = ["  (the largest from here to the next)"] * shown if shown < len(labels) else None
    texts_shown = [f"{x:g}" if isinstance(x, float) else sendable(str(x)) for x in labels[starts].tolist()]
    return texts_shown, notes, labels.dtype.kind not in "iuf"


def _whole_characters(texts: Sequence[str]) -> list[str]:
    """A character that spans several tokens, each a few `\\xNN` bytes, shows in the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pieces = (_BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), sendable(text).encode()) for text in texts)
    return [decoder.decode(piece, at == len(texts) - 1) for at, piece in enumerate(pieces)]


def _texts(array: xr.DataArray) -> list[str]:
    return list(map(str, _along(array, "token_text", array["token"].values)))


def _along(array: xr.DataArray, name: str, default: Any) -> Any:
    return (
        np.broadcast_to(array[name].values, array[name].shape or array.sizes["token"])
        if name in array.coords
        else default
    )
