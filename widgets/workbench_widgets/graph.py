"""A circuit's sketch as a tree for the browser, where `static/graph.js` draws it. A click sends a node's name."""

from typing import Any

import numpy as np

import workbench as wb

from .markup import Node, node
from .parts import sendable


def drawn(sketch: wb.views.Sketch, chosen: str | None) -> list[Node]:
    """`chosen` is the name of the node to outline."""
    graph = sketch.graph
    assert graph is not None
    scores = sketch.array.values
    floats = {"curves": graph.curves, "scores": scores, "widths": graph.line_widths, "opacities": graph.opacities}
    plot: dict[str, Any] = {name: np.ascontiguousarray(values, "<f4").tobytes() for name, values in floats.items()}
    plot |= {
        "kind": "graph",
        "ends": np.ascontiguousarray(graph.ends, "<u4").tobytes(),
        "receivers": list(map(sendable, sketch.array["receiver"].values.tolist())),
        "nodes": [
            {"name": sendable(each.name), "label": each.label, "rx": each.rounding, "x": x, "y": y, "tint": tint}
            for each, (x, y), tint in zip(graph.nodes, graph.places.tolist(), graph.tints.tolist(), strict=True)
        ],
        "rows": [[sendable(name), y] for name, y in graph.rows],
        "nodeSize": list(graph.node_size),
        "width": graph.width,
        "height": graph.height,
        "chosen": chosen,
        "label": sendable(sketch.label),
    }
    picture = node("div.wb-graph", plot=plot, action=["node"], role="img", aria_label=f"A circuit of {sketch.title}")
    if not scores.size:
        return [picture]
    keys = (
        node("span", node(f"span.wb-swatch.wb-{sign}"), f"{value:+.3g}")
        for sign, value in (("positive", abs(scores[-1])), ("negative", -abs(scores[-1])))
    )
    ports = node("span", "An edge enters a head at its query (left), key or value (right).")
    return [picture, node("div.wb-legend", node("span", sketch.label), *keys, ports)]
