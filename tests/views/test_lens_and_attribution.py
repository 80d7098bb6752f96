import numpy as np
import pytest

import workbench as wb
from tests.tiny import tiny_model


def drawn(axes):
    return axes.images[0].get_array().data


def written(axes):
    return {text.get_position()[::-1]: text.get_text() for text in axes.texts}


@pytest.fixture
def lens(llama):
    return wb.logit_lens(llama, [[3, 4, 5], [6, 7]], target=9)


def test_each_cell_of_the_lens_has_its_top_token_and_probability(lens):
    axes = wb.views.logit_lens(lens).axes[0]
    top = lens.sel(rank=0)
    np.testing.assert_array_equal(drawn(axes), top.top_prob.T)
    assert written(axes) == dict(np.ndenumerate(top.top_text.T))
    assert [label.get_text() for label in axes.get_yticklabels()] == ["3  0", "4  1", "5  2", "6  0", "7  1"]
    assert [line[0, 1] for line in axes.collections[0].get_segments()] == [2.5]


def test_the_lens_is_coloured_by_its_target(lens):
    np.testing.assert_array_equal(drawn(wb.views.logit_lens(lens, color="target_prob").axes[0]), lens.target_prob.T)
    axes = wb.views.logit_lens(lens, color="target_rank").axes[0]
    np.testing.assert_allclose(10 ** drawn(axes) - 1, lens.target_rank.T, atol=1e-3)
    with pytest.raises(ValueError, match="Give it a target"):
        wb.views.logit_lens(lens.drop_vars("target_rank"), color="target_rank")


def test_one_cell_of_the_lens_is_drawn_literally(lens):
    lens.top_text[2, 4, 1] = " $\\x$\n"
    figure = wb.views.logit_lens(lens.isel(layer=2, token=4, rank=1))
    assert written(figure.axes[0]) == {(0, 0): "␣$\\x$↵"}
    assert figure.axes[0].get_title("left") == "next token of rank 1"
    assert wb.views.to_png(figure).startswith(b"\x89PNG")  # as a formula, it would not parse


def test_a_large_lens_says_what_it_leaves_out(lens):
    large = lens.isel(layer=np.arange(30) % 4, token=np.arange(120) % 5).assign_coords(layer=np.arange(30))
    axes = wb.views.logit_lens(large).axes[0]
    layers = sorted({int(label.get_text()) for label in axes.get_xticklabels()})
    assert (layers[0], layers[-1]) == (0, 29)
    np.testing.assert_array_equal(drawn(axes), large.top_prob.sel(rank=0, layer=layers).T[20:])
    assert axes.get_title("left").endswith("last 100 of 120 tokens · 12 of 30 layers")


@pytest.mark.parametrize("kind", ["llama", "jamba", "mamba"])
def test_the_drawn_parts_sum_to_the_metric_on_one_centred_scale(kind):
    parts = wb.attribute_logits(wb.load(tiny_model(kind)), [[3, 4, 5], [6, 7]], wb.logit_diff(10, 11))
    for chosen in (parts, parts.sel(sample=1)):
        panels = [axes for axes in wb.views.logit_attribution(chosen).axes if axes.images]
        assert sum(drawn(axes).sum() for axes in panels) == pytest.approx(chosen.total.mean().item(), abs=1e-5)
        ((low, high),) = {axes.images[0].get_clim() for axes in panels}
        assert low == -high


def test_each_part_is_in_its_place(llama):
    parts = wb.attribute_logits(llama, [[3, 4, 5], [6, 7]], wb.logit(10))
    parts.heads[2, 1], parts.embedding[:], parts.biases[:] = [-4, -6], [1, 2], 80
    heads, mlps, outside, _ = wb.views.logit_attribution(parts).axes
    np.testing.assert_allclose(drawn(heads), parts.heads.mean("sample"))
    np.testing.assert_allclose(drawn(mlps)[:, 0], parts.mlps.mean("sample"))
    assert written(heads) == {(2, 1): "-5.00"}
    assert written(outside) == {(0, 0): "1.50", (0, 1): "80"}
    assert heads.images[0].get_clim() == (-5, 5)


def test_a_result_and_an_activation_are_offered_only_their_own_views(llama, lens):
    acts = wb.capture(llama, [3, 4, 5], "post_mlp")
    assert wb.views.visualizers(lens) == [wb.views.logit_lens]
    assert wb.views.visualizers(acts) == []
    assert all("token" in each.dims for each in wb.views.visualizers(acts.post_mlp))
    with pytest.raises(TypeError, match=r"the Dataset that wb\.logit_lens returns, not a DataArray"):
        wb.views.logit_lens(lens.top_prob)
    with pytest.raises(ValueError, match="lacks top_text, top_prob"):
        wb.views.logit_lens(acts)
