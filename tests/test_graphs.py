import numpy as np
import pytest
import xarray as xr
from scipy.sparse.csgraph import breadth_first_order

import workbench as wb
from tests.views.made_up_edges import made_up_edges, pairs_of


def by_search(edges, size, group):
    """Receivers are nodes of their own here, and a path is looked for from each end."""
    chosen = pairs_of(edges.isel(edge=np.argsort(-abs(edges.values), kind="stable")[:size]))
    links = list(chosen)
    for layer in range(3):
        for head in range(4):
            inputs = f"{head} q", f"{head // group} k", f"{head // group} v"
            links += [(f"head {layer}.{each}", f"head {layer}.{head}") for each in inputs]
    names = sorted({"embed", "logits", *(name for link in links for name in link)})
    linked = np.zeros((len(names),) * 2)
    for link in links:
        linked[tuple(map(names.index, link))] = 1
    after, before = (
        {names[at] for at in breadth_first_order(each, names.index(start), return_predecessors=False)}
        for each, start in ((linked, "embed"), (linked.T, "logits"))
    )
    return [(sender, receiver) for sender, receiver in chosen if sender in after and receiver in before]


@pytest.mark.parametrize("group", [1, 2, 4])
def test_the_circuit_is_what_a_search_from_both_ends_finds(group):
    counts = set()
    for seed in range(8):
        edges = made_up_edges(3, 4, group, seed=seed)
        for size in (0, 5, 20, 60, 10_000):
            circuit = wb.top_edges(edges, size)
            assert pairs_of(circuit) == by_search(edges, size, group)
            assert wb.top_edges(circuit, size).identical(circuit)
            counts.add(circuit.size)
    assert len(counts) > 10


def test_several_sizes_give_each_circuit():
    edges = made_up_edges(3, 4, 2)
    circuits = wb.top_edges(edges, [60, 0, 30])
    for size in (60, 0, 30):
        assert circuits.sel(size=size, drop=True).dropna("edge").identical(wb.top_edges(edges, size))
    with pytest.raises(ValueError, match="Pick one first"):
        wb.top_edges(circuits, 5)


def test_positions_are_summed_and_nan_is_left_out():
    edges = made_up_edges(2, 2)
    split = xr.concat([edges + 5, 0 * edges - 5], "position")
    assert pairs_of(wb.top_edges(split, 30)) == pairs_of(wb.top_edges(edges, 30))
    assert wb.top_edges(edges.where(edges > 0), 1000).min() > 0


def test_what_is_no_size_or_no_edges_is_refused():
    with pytest.raises(ValueError, match="cannot be -1"):
        wb.top_edges(made_up_edges(1, 1), -1)
    with pytest.raises(TypeError, match="edge_attribution"):
        wb.top_edges(xr.DataArray([1.0], dims="edge"), 1)
