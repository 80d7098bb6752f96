import io
import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.views.made_up_edges import made_up_edges, pairs_of
from workbench.views import circuit_graph, faithfulness_curve

ODD_NAME = "<b>$x^$ --> & 7"
SHAPES = {
    "plain": (3, 4),
    "many heads in groups": (2, 32, 8),
    "dictionaries": (3, 4, 2, {0: (ODD_NAME, range(30)), 1: ("second", [5, 12000])}),
}


def edges_of(*ends):
    coords = {name: ("edge", list(x)) for name, x in zip(("sender", "receiver"), zip(*ends, strict=True), strict=True)}
    return xr.DataArray(np.arange(1.0, len(ends) + 1), coords, "edge")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [1, 40, 1000])
def test_every_edge_rises_between_its_own_nodes_and_no_nodes_touch(shape, count):
    for seed in range(3):
        edges = made_up_edges(*SHAPES[shape], seed=seed)
        edges = edges[np.random.default_rng(seed).permutation(edges.size)[:count]]
        sketch = circuit_graph.sketch(edges)
        graph, names = sketch.graph, [node.name for node in sketch.graph.nodes]
        assert sorted(pairs_of(sketch.array)) == sorted(pairs_of(edges))
        for (sender, receiver), (start, stop) in zip(pairs_of(sketch.array), graph.ends, strict=False):
            is_shared = edges.group_size > 1 and receiver[-2:] in (" k", " v")
            node = receiver[:-2].replace("head", "kv" if is_shared else "head") if "head" in receiver else receiver
            assert (names[start], names[stop]) == (sender, node)
        assert (graph.curves[:, 0, 1] > graph.curves[:, 3, 1]).all()
        assert (abs(graph.curves[:, [0, 3]] - graph.places[graph.ends]) <= np.divide(graph.node_size, 2) + 1e-9).all()
        assert all((abs(a - b) > graph.node_size).any() for a, b in itertools.combinations(graph.places, 2))
        assert ((graph.places > 0) & (graph.places < (graph.width, graph.height))).all()
        assert (np.diff(graph.line_widths[: edges.size]) >= 0).all()


def test_a_kv_head_is_linked_to_the_heads_of_its_group():
    edges = edges_of(("embed", "head 0.1 v"), *((f"head 0.{head}", "logits") for head in (1, 2, 3)))
    graph = circuit_graph.sketch(edges.assign_attrs(group_size=[2])).graph
    links = [[graph.nodes[at].name for at in link] for link in graph.ends[4:]]
    assert links == [["kv 0.1", "head 0.2"], ["kv 0.1", "head 0.3"]]


def test_attention_that_reads_as_one_is_linked_to_its_heads():
    graph = circuit_graph.sketch(edges_of(("embed", "mixer 0"), ("head 0.1", "logits")).assign_attrs(heads=[2])).graph
    assert [graph.nodes[at].name for at in graph.ends[2]] == ["mixer 0", "head 0.1"]
    assert (graph.curves[:, 0, 1] > graph.curves[:, 3, 1]).all()


def test_mixers_and_edits_of_the_stream_lie_in_order():
    path = ["embed", "mixer 0", "edit post_attn 0", "mlp 0", "edit post_mlp 0", "edit pre_block 1", "mixer 1", "logits"]
    graph = circuit_graph.sketch(edges_of(*itertools.pairwise(path))).graph
    assert [graph.nodes[at].name for at in np.argsort(-graph.places[:, 1])] == path
    with pytest.raises(ValueError, match="'attn 3' is no node"):
        circuit_graph(edges_of(("attn 3", "logits")))


def test_the_figure_colours_the_circuit_of_a_size_by_sign():
    edges = made_up_edges(5, 6)
    circuit = wb.top_edges(edges, 200)[::-1]
    by_position = xr.concat([edges * 2, -edges], "position")
    for figure in (circuit_graph(by_position, size=200), circuit_graph(wb.top_edges(edges, [50, 200]).sel(size=200))):
        red, _, blue, _ = figure.axes[0].collections[0].get_edgecolor().T
        assert (red > blue).tolist() == (circuit > 0).values.tolist()
    assert pairs_of(circuit_graph.sketch(edges).array) == pairs_of(wb.top_edges(edges, 1000)[::-1])
    assert "No path" in circuit_graph(edges, size=0).axes[0].texts[0].get_text()
    with pytest.raises(ValueError, match=r"one size at a time.*sel\(size=50\)"):
        circuit_graph(wb.top_edges(edges, [50, 200]))
    of_runs = xr.concat([edges, edges], "run")
    assert not circuit_graph.fits(of_runs)
    with pytest.raises(ValueError, match=r"sel\(run="):
        circuit_graph(of_runs)


def test_names_stay_text_in_an_svg():
    edges = edges_of(("embed", f"error {ODD_NAME}"), (f"error {ODD_NAME}", "logits")).rename(ODD_NAME)
    figure = circuit_graph(edges)
    figure.savefig(svg := io.BytesIO(), format="svg")
    assert not [each for each in ElementTree.fromstring(svg.getvalue()).iter() if each.tag.endswith("}b")]
    assert ODD_NAME in [text.get_text() for text in figure.axes[0].texts]


def test_curves_are_drawn_in_order_and_offered_only_for_faithfulness():
    curve = xr.DataArray([0.9, 0.0, 0.4], {"size": [500, 0, 20]}, "size", "faithfulness")
    both = xr.concat([curve, curve / 2], xr.Variable("task", ["one", "$two"]))
    figure = faithfulness_curve(both)
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines[2:]] == [
        [[0, 0], [20, 0.4], [500, 0.9]],
        [[0, 0], [20, 0.2], [500, 0.45]],
    ]
    assert wb.views.to_png(figure)
    assert faithfulness_curve.fits(curve)
    assert not faithfulness_curve.fits(curve.rename("loss"))
    assert not faithfulness_curve.fits(wb.top_edges(made_up_edges(1, 1), [5]))
