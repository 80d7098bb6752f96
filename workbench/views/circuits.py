"""A circuit as a graph laid out by layer, and how much of the task circuits of each size do."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch
from matplotlib.path import Path
from matplotlib.ticker import NullLocator

from ..graphs import summed, top_edges
from .figures import LINE_COLOURS, new_figure
from .graph_layout import Graph, laid_out
from .labels import plain_text, running_text
from .registry import result_visualizer
from .sketches import Sketch

_MOST_EDGES = 1000
_POSITIVE, _NEGATIVE, _GREY = "#de4c1c", "#1f77d4", "#777777"
_DEEPEST_TINT = 0.55  # as in the panels' graph.css
_PIXELS_AN_INCH, _POINTS_A_PIXEL = 100, 0.72
_TITLE, _LEGEND = 26, 30  # their heights in pixels
_LEGEND_LINE, _MOST_TICKS = 0.2, 9  # of a curve; the first is in inches


def _graph(edges: xr.DataArray, size: int | None = None) -> Sketch:
    edges = edges.expand_dims("edge") if "edge" not in edges.dims else edges
    notes = ["summed over positions"] * ("position" in edges.dims)
    label = f"effect on {edges.name}" if edges.name else "effect"
    edges = summed(edges.compute()).dropna("edge")
    given = edges.size
    if size is not None or given > _MOST_EDGES:
        edges = top_edges(edges, _MOST_EDGES if size is None else size)
    edges = edges[np.argsort(abs(edges.values), kind="stable")]  # the strongest are drawn last, on top
    count = f"{edges.size:,}" if edges.size == given else f"{edges.size:,} of {given:,}"
    title = f"{count} edge{'s' * (given != 1)}" if edges.size else "No path from the embedding to the logits"
    return Sketch("graph", edges, label, signed=True, title=" · ".join([title, *notes]), graph=laid_out(edges))


def _is_graph(array: xr.DataArray) -> bool:
    return set(array.dims) <= {"edge", "position", "size"}


@result_visualizer(
    "wb.edge_attribution", xr.DataArray, ["sender", "receiver"], _graph, one_of="size", offered=_is_graph
)
def circuit_graph(edges: xr.DataArray, *, size: int | None = None) -> Figure:
    """Draw edges between their nodes, layer above layer. Red edges raise the metric, and wider ones are stronger.

    An edge enters a head on the left for its query, in the middle for its key, and on the right for its value. A node
    is tinted by the sum of the edges that leave it.

    Parameters
    ----------
    edges
        The result of `wb.edge_attribution` or `wb.top_edges`, or a selection from it. Scores by position are summed.
    size
        Draw the circuit of this size, as `wb.top_edges` gives it. By default up to 1,000 edges are all drawn, and of
        more the circuit of 1,000.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> ends = {"sender": ["embed", "head 0.1", "embed"], "receiver": ["head 0.1 v", "logits", "logits"]}
    >>> edges = xr.DataArray([1.0, 2.0, -0.5], {name: ("edge", x) for name, x in ends.items()}, "edge")
    >>> figure = wb.views.circuit_graph(edges)
    """
    sketch = _graph(edges, size)
    graph = sketch.graph
    assert graph is not None
    figure = new_figure(graph.width / _PIXELS_AN_INCH, (graph.height + _TITLE + _LEGEND) / _PIXELS_AN_INCH)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, graph.width), ylim=(graph.height + _LEGEND, -_TITLE))
    axes.set_axis_off()
    axes.text(4, -_TITLE / 2, sketch.title, va="center", fontsize=10, **plain_text())
    _draw_lines(axes, graph, sketch.array.values)
    _draw_nodes(axes, graph)
    if sketch.array.size:
        strongest, width = abs(sketch.array.values[-1]), graph.line_widths.max() * _POINTS_A_PIXEL
        keys = [Line2D([], [], color=colour, linewidth=width) for colour in (_POSITIVE, _NEGATIVE)]
        names = f"{strongest:+.3g}", f"{-strongest:+.3g} {running_text(sketch.label)}"
        for text in axes.legend(keys, names, loc="lower left", ncols=2, frameon=False).get_texts():
            text.set(fontsize=8, **plain_text())
    return figure


def _draw_lines(axes: Axes, graph: Graph, scores: np.ndarray) -> None:
    links = [_GREY] * (len(graph.ends) - len(scores))
    if colours := [*(_POSITIVE if score > 0 else _NEGATIVE for score in scores), *links]:
        paths = [Path(curve, [Path.MOVETO, *[Path.CURVE4] * 3]) for curve in graph.curves]
        shades, widths = to_rgba_array(colours, graph.opacities), graph.line_widths * _POINTS_A_PIXEL
        lines = PathCollection(paths, facecolors="none", edgecolors=shades, linewidths=widths)
        axes.add_collection(lines, autolim=False)


def _draw_nodes(axes: Axes, graph: Graph) -> None:
    width, height = graph.node_size
    for node, (x, y), tint in zip(graph.nodes, graph.places.tolist(), graph.tints, strict=True):
        fill = 1 - _DEEPEST_TINT * abs(tint) * (1 - np.array(to_rgb(_POSITIVE if tint > 0 else _NEGATIVE)))
        corner, shape = (x - width / 2, y - height / 2), f"round,pad=0,rounding_size={node.rounding}"
        axes.add_artist(FancyBboxPatch(corner, width, height, shape, fc=fill, ec=_GREY, lw=0.6, zorder=2))
        axes.text(x, y + 0.5, node.label, ha="center", va="center", fontsize=7, **plain_text())
    for name, y in graph.rows:
        axes.text(4, y, running_text(name), va="center", fontsize=7, color=_GREY, **plain_text())


def _curve(curve: xr.DataArray) -> Sketch | None:
    """Sizes span orders of magnitude, so a panel spaces them evenly, as names. Lines of unlike sizes get the figure."""
    if curve.ndim > 1 and curve.isnull().any():
        return None
    curve = curve.sortby("size").transpose(..., "size")
    named = curve.assign_coords(size=[f"{size:,}" for size in curve["size"].values.tolist()])
    return Sketch("lines", named, "faithfulness")


def _is_curve(array: xr.DataArray) -> bool:
    return set(array.dims) - {"run"} == {"size"} and array.name == "faithfulness"


@result_visualizer("wb.faithfulness", xr.DataArray, ["size"], _curve, offered=_is_curve)
def faithfulness_curve(curve: xr.DataArray) -> Figure:
    """Draw how much of the clean run's effect the circuit of each size recovers, with the sizes on a log scale.

    Parameters
    ----------
    curve
        The result of `wb.faithfulness`. To compare several, join them along another dim, whose labels name the lines.
        A line goes on across the sizes that only others have.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> import xarray as xr
    >>> figure = wb.views.faithfulness_curve(xr.DataArray([0.1, 0.7, 1.0], {"size": [50, 500, 2000]}, "size"))
    """
    others = [str(dim) for dim in curve.dims if dim != "size"]
    if "size" not in curve.dims or len(others) > 1:
        raise ValueError(f"faithfulness_curve draws the dim size and at most one more, but got {curve.dims}.")
    figure, curve = new_figure(6, 3.4), curve.sortby("size").transpose(..., "size")
    axes, sizes = figure.subplots(), curve["size"].values
    for level, name in ((0, "corrupt"), (1, "clean")):
        axes.axhline(level, color=_GREY, linewidth=0.8, linestyle=":")
        axes.text(1.01, level, name, transform=axes.get_yaxis_transform(), va="center", fontsize=9, color=_GREY)
    axes.set_prop_cycle(color=LINE_COLOURS)
    rows = np.atleast_2d(curve.values)
    lines = [axes.plot(sizes[~np.isnan(row)], row[~np.isnan(row)], marker="o", markersize=4)[0] for row in rows]
    if others:
        names = [running_text(str(name)) for name in curve[others[0]].values]
        figure.set_figheight(figure.get_figheight() + _LEGEND_LINE * len(names))
        for text in figure.legend(lines, names, loc="outside lower left", frameon=False).get_texts():
            text.set(fontsize=9, **plain_text())
    axes.set_xscale("symlog", linthresh=sizes[sizes > 0].min(initial=sizes.max()) or 1, linscale=0.4)
    shown = sizes[_apart(axes.xaxis.get_transform().transform(sizes))]
    axes.set_xticks(shown, [f"{size:,}" for size in shown.tolist()], fontsize=9)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="size of the circuit, in edges", ylabel="faithfulness")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _apart(places: np.ndarray) -> list[int]:
    """The indices of those ascending places whose labels leave room for one another."""
    kept, least = [0], np.ptp(places) / _MOST_TICKS
    for at in range(1, len(places)):
        if places[at] - places[kept[-1]] >= least:
            kept.append(at)
    return kept
