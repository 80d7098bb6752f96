"""What a click or a hover names is checked against the array itself."""

import numpy as np
import pytest
import xarray as xr

import workbench as wb
import workbench.store  # it gives arrays their .wb
from tests.widgets.trees import nodes, plots, text_of
from workbench_widgets import drawing
from workbench_widgets.markup import table
from workbench_widgets.viewer import Source, Viewer


@pytest.fixture
def show():
    viewer = Viewer("")

    def show(array, visualizer=None, **picks):
        viewer.show({"x": Source(lambda: array, "x")})
        viewer.choose("x", visualizer, **picks)
        return viewer

    yield show
    viewer.close()


def along(values, dims, places, texts=None):
    samples, positions = zip(*places, strict=True)
    coords = {"sample": samples, "position": positions, "token_text": texts or [f"{s}.{p}" for s, p in places]}
    return xr.DataArray(values, {name: ("token", list(x)) for name, x in coords.items()}, dims)


def chosen(viewer):
    viewer.wait()
    return [text_of([node]) for node in nodes(viewer.view) if "wb-chosen" in node["attributes"].get("class", "")]


@pytest.mark.parametrize("shape", [(3, 3072), (1500, 4), (1100, 2100)])
def test_each_cell_of_a_grouped_heatmap_knows_whose_value_it_shows(show, shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32) - 100  # below zero, as logits are
    array = along(values, ("token", "neuron"), [(0, at) for at in range(shape[0])])
    (plot,) = plots(show(array.assign_coords(neuron=np.arange(shape[1]) + 7), "activation_heatmap").view)
    shown = np.frombuffer(plot["values"], "<f4").reshape(np.minimum(shape, 1024))
    rows, columns = np.indices(shown.shape)
    if plot["down"]["places"]:
        rows = np.frombuffer(plot["down"]["places"], "<u4").reshape(shown.T.shape).T
    if plot["across"]["places"]:
        columns = np.frombuffer(plot["across"]["places"], "<u4").reshape(shown.shape)
    np.testing.assert_array_equal(values[rows, columns], shown)
    assert shown.min() == values.min()
    assert plot["across"]["names"][str(columns[-1, -1])] == str(columns[-1, -1] + 7)
    assert plot["down"]["names"][str(rows[-1, -1])] == f"0.{rows[-1, -1]}  (position {rows[-1, -1]})"


def test_a_cell_is_reported_with_the_labels_of_the_sliders(show):
    effect = xr.DataArray(np.ones((2, 3, 2)), {"layer": [4, 5], "head": [6, 7, 8], "sample": [0, 1]})
    viewer, heard = show(effect, "array_heatmap", layer=4), []
    viewer.on_cell = heard.append
    viewer.view.act("cell", 1, 1)
    assert heard == [{"layer": 4, "head": 7, "sample": 1}]


def test_a_top_token_opens_in_its_own_sample_and_stays_marked(show):
    places = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 3), (1, 4)]
    viewer = show(along([1.0, 2, 3, 4, 9, 5], "token", places), "top_tokens")
    viewer.view.act(*next(node["action"] for node in nodes(viewer.view) if "action" in node))
    assert chosen(viewer) == ["1.3"]
    assert viewer.visualizer.value == "token_values"
    viewer.choose(visualizer="top_tokens")
    assert chosen(viewer) == ["1.3"]


def test_a_position_map_over_pairs_says_that_it_is_a_mean_and_names_only_shared_tokens(show, llama):
    clean, corrupt = [[3, 4, 5], [3, 6, 5, 7]], [[3, 9, 5], [3, 8, 5, 7]]
    viewer = show(wb.patch(llama, clean, corrupt, "pre_block", metric=wb.logit_diff(10, 11)))
    assert plots(viewer.view)[0]["across"]["labels"] == ["3", "(1)", "5", "(3)"]
    assert "pre_block · mean of 2 samples" in text_of(viewer.toolbar)


def test_running_text_marks_gaps_and_samples():
    strip = drawing.strip(along(np.zeros(4), "token", [(0, 0), (0, 1), (0, 5), (1, 6)]), None)
    assert [text_of([each]) or each["tag"] for each in strip["children"]] == ["0.0", "0.1", "…", "0.5", "hr", "1.6"]


def test_a_pattern_that_is_square_by_chance_tints_no_token_by_anothers_key(show):
    pattern = along(np.full((2, 2), 0.5), ("token", "key"), [(0, 1), (0, 0)])
    viewer = show(pattern, "attention_pattern")
    assert plots(viewer.view)[0]["across"]["labels"] == ["0.0", "0.1"]
    assert not [node for node in nodes(viewer.view) if node.get("action", [""])[0] == "token"]


def test_split_characters_read_as_characters_in_every_view(show):
    texts = ["a", r"\xe6\x97", r"\xa5", "b"]
    array = along(np.arange(8.0).reshape(4, 2), ("token", "hidden"), [(0, at) for at in range(4)], texts)
    assert plots(show(array, "activation_heatmap").view)[0]["down"]["labels"] == ["a", "日(1/2)", "日(2/2)", "b"]
    assert text_of(show(array, "token_values").view).startswith("a日b")
    ranking = text_of(show(array, "top_tokens").view)
    assert "a日b" in ranking
    assert "\\x" not in ranking


def test_the_lens_of_a_partial_masked_capture_has_positions_and_no_token_where_it_has_no_value(show, llama):
    lens = wb.logit_lens(llama, [3, 4, 5, 6, 7], tokens=[0, 1, 4])
    viewer = show(lens.where(lens["position"] != 1))
    (plot,), layers = plots(viewer.view), lens.sizes["layer"]
    assert plot["down"]["labels"] == ["3 0", "4 1", "7 4"]
    expected = lens["top_text"].sel(rank=0).values.T.copy()
    expected[1] = ""
    assert plot["texts"] == expected.ravel().tolist()
    assert len(viewer.figure.axes[0].texts) == 2 * layers


def test_a_table_holds_all_that_it_cuts_or_folds():
    long = "word " * 200
    shown = table(["a", "b"], [[long, "x"]], folded=[1])
    assert text_of([shown]) == f"ab{long}x1 more column"
    assert [text_of([node]) for node in nodes([shown]) if node["attributes"].get("class") == "wb-extra"] == ["b", "x"]
