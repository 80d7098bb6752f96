import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.views.patching import CHANGED_COLOUR

NAN = np.nan


def sweep(values, dims, clean, corrupt):
    effect = xr.DataArray(np.array(values, np.float32), dims=[*dims, "sample"], name="logit_diff")
    indices = {dim: np.arange(size) for dim, size in effect.sizes.items()}
    return effect.assign_coords(indices | {"clean": ("sample", clean), "corrupt": ("sample", corrupt)})


def with_tokens(effect, clean, corrupt):
    """One character is one token, and a space is past the pair's end."""
    for prefix, side in (("", clean), ("corrupt_", corrupt)):
        texts = np.array([list(text) for text in side]).T
        ids = np.where(texts == " ", -1, np.vectorize(ord)(texts))
        effect.coords[f"{prefix}token_id"] = ("position", "sample"), ids
        effect.coords[f"{prefix}token_text"] = ("position", "sample"), np.char.strip(texts)
    return effect


@pytest.fixture
def effect():
    values = [[[-1, -3], [0, 3], [1, -3], [NAN, 0]], [[-1, -3], [-1, -3], [-1, -3], [NAN, 3]]]
    return with_tokens(sweep(values, ["layer", "position"], [1, 3], [-1, -3]), ["$ax ", "$ayz"], ["$bx ", "$byz"])


def drawn(figure):
    return figure.axes[0].images[0].get_array().filled(NAN)


def labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_draws_the_mean_change_on_a_scale_centred_on_no_effect(effect):
    figure = wb.views.patching_effect(effect)
    np.testing.assert_array_equal(drawn(figure), [[0, 3.5, 1, 3], [0, 0, 0, 6]])
    assert figure.axes[0].images[0].get_clim() == (-6, 6)
    assert figure.axes[1].get_ylabel() == "change in logit_diff"
    np.testing.assert_array_equal(drawn(wb.views.patching_effect(effect.T)), drawn(figure).T)


def test_named_positions_are_labelled_with_their_names_and_a_window_is_in_the_title():
    effect = sweep([[[1, 3], [2, 2]], [[0, 0], [5, 3]]], ["layer", "position"], [5, 5], [0, 0]).assign_attrs(window=3)
    effect.coords.update({"position": ["subject", "$ last"], "token_text": (("position", "sample"), [["a", "b"]] * 2)})
    figure = wb.views.patching_effect(effect)
    np.testing.assert_array_equal(drawn(figure), [[2, 2], [0, 4]])
    assert labels(figure.axes[0].xaxis) == ["subject", "$ last"]
    assert "windows of 3 layers" in figure.axes[0].get_title("left")


def test_a_fraction_counts_only_the_pairs_that_reach_a_position(effect):
    figure = wb.views.patching_effect(effect, fraction=True)
    np.testing.assert_allclose(drawn(figure), [[0, 3.5 / 4, 1 / 4, 3 / 6], [0, 0, 0, 6 / 6]])


def test_labels_say_where_pairs_and_their_sides_differ(effect):
    axis = wb.views.patching_effect(effect).axes[0].xaxis
    assert labels(axis) == ["$  0", "a → b  1", "  2", "  3"]
    assert [label.get_color() == CHANGED_COLOUR for label in axis.get_ticklabels()] == [False, True, False, False]
    assert not any(label.get_parse_math() for label in axis.get_ticklabels())
    assert "only a number where the pairs' tokens differ" in axis.get_label_text()
    assert labels(wb.views.patching_effect(effect.T).axes[0].yaxis) == labels(axis)


def test_one_sample_has_its_own_tokens_and_is_empty_past_its_end(effect):
    figure = wb.views.patching_effect(effect.sel(sample=0))
    np.testing.assert_array_equal(drawn(figure), [[0, 1, 2, NAN], [0, 0, 0, NAN]])
    assert labels(figure.axes[0].xaxis) == ["$  0", "a → b  1", "x  2", "  3"]
    assert figure.axes[0].get_title("left") == "sample 0"


def test_one_swept_dim_makes_bars(effect):
    axes = wb.views.patching_effect(effect.sel(position=3)).axes[0]
    assert [bar.get_height() for bar in axes.patches] == [3, 6]
    assert sum(axes.get_ylim()) == 0
    assert axes.get_title("left") == "position 3 · mean of 2 samples"


def test_a_long_prompt_keeps_the_label_of_its_changed_token():
    long = with_tokens(sweep(np.zeros((100, 1)), ["position"], [1], [0]), ["a" * 100], ["a" * 50 + "b" + "a" * 49])
    shown = labels(wb.views.patching_effect(long).axes[0].xaxis)
    assert "a → b  50" in shown
    assert len(shown) <= 40


def test_the_strongest_of_many_neurons_are_numbered():
    values = np.zeros((2, 3000, 1))
    values[0, 1234], values[1, 77] = -2, 1
    neurons = sweep(values, ["layer", "neuron"], [1], [0])
    texts = wb.views.patching_effect(neurons).axes[0].texts
    assert [(text.get_text(), text.xy) for text in texts] == [("1234", (1234, 0)), ("77", (77, 1))]
    assert [text.xy for text in wb.views.patching_effect(neurons.sel(layer=0)).axes[0].texts] == [(1234, -2)]


def test_what_cannot_be_drawn_truthfully_is_refused(effect):
    with pytest.raises(ValueError, match="takes the raw metric"):
        wb.views.patching_effect(effect - effect.corrupt)
    with pytest.raises(ValueError, match="lacks clean, corrupt, sample"):
        wb.views.patching_effect(effect.mean("sample"))
    with pytest.raises(ValueError, match=r"has 3\. Pick first, as in effect.sel\(head=4\)"):
        wb.views.patching_effect(effect.expand_dims(head=[4, 5]))
    with pytest.raises(ValueError, match="nothing to recover"):
        wb.views.patching_effect(effect.assign_coords(clean=effect.corrupt), fraction=True)


def test_draws_what_patch_and_path_patch_return(llama):
    pairs, metric = ([[3, 4, 5], [6, 7]], [[3, 9, 5], [8, 7]]), wb.logit_diff(10, 11)
    for result in (
        wb.patch(llama, *pairs, "attn_weighted_values", ["head", "position"], metric=metric),
        wb.path_patch(llama, *pairs, metric=metric),
    ):
        assert wb.views.visualizers(result) == [wb.views.array_heatmap, wb.views.line_plot, wb.views.patching_effect]
        expected = np.nanmean(result.values - result.corrupt.values, -1)
        np.testing.assert_allclose(drawn(wb.views.patching_effect(result)), expected, atol=1e-7)


def of_features(method):
    values = np.ones((2, 16_384, 2), np.float32)
    values[0, 9000], values[1, 7], values[0, 12], values[1, 13] = (4, 6), -2, 1.5, 1.25
    effect = sweep(values, ["position", "feature"], [9, 9], [1, 1]).assign_attrs(method=method)
    return with_tokens(effect.assign_coords(error=(("position", "sample"), [[1, 3], [0, 0]])), ["ab"] * 2, ["cb"] * 2)


def test_of_many_features_the_strongest_are_drawn_with_the_others_and_the_error():
    figure = wb.views.patching_effect(of_features("attribution"), top=2)
    np.testing.assert_array_equal(drawn(figure), [[4, 0], [0, -3], [0.5, 0.25], [1, -1]])
    assert labels(figure.axes[0].yaxis) == ["9000", "7", "all others", "error"]
    assert labels(figure.axes[0].xaxis) == ["a → c  0", "b  1"]
    assert figure.axes[0].get_ylabel() == "feature (top 2 of 16,384)"
    assert wb.views.patching_effect.sketch(of_features("attribution")).array.shape == (6, 2)


def test_exact_effects_of_features_are_bars_that_are_not_summed():
    axes = wb.views.patching_effect(of_features("exact").sel(position=0), fraction=True).axes[0]
    assert labels(axes.yaxis) == ["9000", "12", "error"]
    assert [bar.get_width() for bar in axes.patches] == [4 / 8, 0.5 / 8, 1 / 8]


@pytest.mark.parametrize(("top", "picked"), [(0, {}), (2.5, {}), (3, {"feature": 7})])
def test_top_is_a_count_of_features(top, picked):
    with pytest.raises(ValueError, match="number of features"):
        wb.views.patching_effect(of_features("exact").sel(picked), top=top)
