import dask.array
import numpy as np
import pytest
import xarray as xr

import workbench as wb


def image(figure):
    return figure.axes[0].images[0]


def labels(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


@pytest.mark.parametrize(
    ("text", "label"),
    [(" the", "␣the"), ("\n\t", "↵⇥"), ("", "∅"), ("\u200b", r"\u200b"), ("␀", r"\x00"), ("=" * 80, "=" * 17 + "…")],
)
def test_token_labels_show_what_is_invisible(text, label):
    assert wb.views.token_label(text) == label


@pytest.mark.filterwarnings("error")  # matplotlib warns of a glyph that it cannot draw
def test_tokens_are_drawn_as_plain_text(along_tokens):
    texts = [r"$\frac$", "$$", "<b>", "a_b^c", "日本語", "🦜", r"\xe6"]
    figure = wb.views.attention_pattern(along_tokens(np.eye(7), ["token", "key"], texts=texts).rename(r"$\bad$"))
    assert wb.views.to_png(figure).startswith(b"\x89PNG")
    assert labels(figure.axes[0].yaxis)[:4] == labels(figure.axes[0].xaxis)[:4] == texts[:4]


def test_labels_of_a_long_text_do_not_overlap(along_tokens):
    figure = wb.views.attention_pattern(along_tokens(np.eye(1024), ["token", "key"]))
    figure.draw_without_rendering()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        boxes = [text.get_window_extent() for text in axis.get_ticklabels()]
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
        assert labels(axis) == [f"t{tick}  {tick}" for tick in axis.get_ticklocs()]


def test_generated_tokens_stand_out(along_tokens):
    array = along_tokens(np.eye(3)).assign_coords(generated=("token", [False, False, True]))
    colours = [text.get_color() for text in wb.views.activation_heatmap(array).axes[0].get_yticklabels()]
    assert colours[0] == colours[1] != colours[2]


def test_first_token_outliers_do_not_set_the_scale(along_tokens):
    values = np.random.default_rng(0).normal(size=(8, 64))
    values[[0, 4]] *= 3000
    drawn = image(wb.views.activation_heatmap(along_tokens(values, lengths=[4, 4])))
    assert 2 < drawn.norm.vmax == -drawn.norm.vmin < 4
    assert drawn.colorbar.extend == "both"
    np.testing.assert_allclose(drawn.get_array(), values, rtol=1e-6)


def test_a_lone_peak_survives_in_a_wide_array(along_tokens):
    values = np.zeros((2, 50_257))
    values[1, 31_337] = -9
    drawn = image(wb.views.activation_heatmap(along_tokens(values))).get_array()
    assert drawn.shape[1] < 2000
    assert drawn.min() == -9
    assert drawn[1].argmin() / drawn.shape[1] == pytest.approx(31_337 / 50_257, abs=0.002)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [0, np.nan, np.inf])
def test_an_array_with_no_range_still_draws(along_tokens, fill):
    figure = wb.views.activation_heatmap(along_tokens(np.full((1, 1), fill)))
    assert wb.views.to_png(figure).startswith(b"\x89PNG")


def test_a_huge_lazy_array_is_refused_unread():
    with pytest.raises(ValueError, match="too many to draw"):
        wb.views.activation_heatmap(xr.DataArray(dask.array.zeros((10**6, 10**5)), dims=["token", "hidden"]))


def test_heatmap_labels_by_coordinate():
    effect = xr.DataArray(np.eye(2), coords={"layer": [4, 9], "kind": ["a b", "$"], "head": 3}, dims=["layer", "kind"])
    axes = wb.views.heatmap(effect.rename("effect")).axes[0]
    assert (labels(axes.yaxis), labels(axes.xaxis)) == (["4", "9"], ["a␣b", "$"])
    assert axes.get_title("left") == "effect · head 3"


def test_a_pattern_drops_the_room_for_longer_samples_and_greys_the_future(along_tokens):
    pattern = [[1, 0, 0, 0], [0.9, 0.1, 0, 0], [0.7, 0, 0.3, 0]]
    drawn = image(wb.views.attention_pattern(along_tokens(pattern, ["token", "key"])))
    np.testing.assert_array_equal(drawn.get_array().mask, np.triu(np.ones((3, 3)), 1))
    assert drawn.norm.vmax == pytest.approx(0.3)


def test_masked_scores_do_not_set_the_scale(along_tokens):
    scores = [[1, np.finfo(np.float32).min], [-1, 2]]
    assert image(wb.views.attention_pattern(along_tokens(scores, ["token", "key"]))).get_clim() == (-2, 2)


def test_keys_whose_tokens_were_not_captured_are_numbered(along_tokens):
    last = along_tokens(np.tri(3), ["token", "key"]).isel(token=[2])
    assert labels(wb.views.attention_pattern(last).axes[0].xaxis) == ["0", "1", "2"]


def test_a_pattern_of_several_samples_is_refused(along_tokens):
    with pytest.raises(ValueError, match=r"wb.select\(sample=0\)"):
        wb.views.attention_pattern(along_tokens(np.ones((4, 2)), ["token", "key"], lengths=[2, 2]))
