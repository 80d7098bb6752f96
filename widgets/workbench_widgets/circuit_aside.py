"""What stands beside a circuit's graph: the faithfulness curve, and the strongest edges of the graph or of one node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

import workbench as wb

from . import drawing
from .markup import Node, button, node, table

_MOST_LISTED = 10


def curve_nodes(curve: xr.DataArray, size: int | None, tested_on: str) -> list[Node]:
    """The curve between its levels of 0 and 1, with a dot at the size on show."""
    sizes, values = curve["size"].values.tolist(), curve.values
    is_shown = np.equal(sizes, size)
    level = drawing.line_style("", 0) | {"colour": "#888888", "dashes": "2 3", "faint": True}
    styles = [drawing.line_style("", 0), drawing.line_style("", 1), level, level]
    lines = [values, np.where(is_shown, values, np.nan), np.zeros(len(sizes)), np.ones(len(sizes))]
    names = np.array([f"{each:,}" for each in sizes])
    chart, _ = drawing.lines(styles, lines, "size", "faithfulness", False, [names] * len(lines), 150)
    heading = f"Faithfulness {values[is_shown][0]:.2f} at size {size:,}" if is_shown.any() else "Faithfulness"
    scale = f"On {tested_on}. 0 is the corrupt run, and 1 the clean one."
    return [node("div.wb-strong", heading), chart, node("div.wb-legend", scale)]


def edge_nodes(
    sketch: wb.views.Sketch, chosen: Any, ablation: Callable[[Any], object], label: Callable[[Any], str]
) -> list[Node]:
    """`chosen` is a node of a graph, or None. It gets a button if `ablation` gives anything for it.

    `label` gives what the user calls a node, which may be nothing.
    """
    graph = sketch.graph
    assert graph is not None
    receivers, scores = sketch.array["receiver"].values, sketch.array.values
    edges = [(at, graph.nodes[start], graph.nodes[stop]) for at, (start, stop) in enumerate(graph.ends[: len(scores)])]

    def name(of: Any, otherwise: str) -> str:
        """A dictionary's name is long, and stands in the graph."""
        own = otherwise if of.group is None else f"feature {of.index}" if of.kind == "feature" else of.kind
        return f"{own} ({label(of)})" if label(of) else own

    def link(to: Any, text: str) -> Node:
        return button(name(to, text), "node", to.name, tip=text)

    if chosen in graph.nodes:
        edges = [edge for edge in edges if chosen in edge[1:]]
        ablate = (
            button("Ablate", "ablate", chosen.name, aria_label=f"Ablate {chosen.name}") if ablation(chosen) else None
        )
        heading = [
            node("span.wb-strong", name(chosen, chosen.name)),
            ablate,
            node("span.wb-spacer"),
            button("All", "node", None),
        ]
    else:
        heading = [node("span.wb-strong", "Strongest edges")]
    rows = [
        [link(sender, sender.name), link(receiver, receivers[at]), f"{scores[at]:+.3g}"]
        for at, sender, receiver in edges[::-1][:_MOST_LISTED]
    ]
    return [node("div.wb-wrap", *heading), table(["from", "to", "effect"], rows)] if rows else []
