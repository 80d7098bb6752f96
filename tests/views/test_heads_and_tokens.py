import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.tiny import random_ids


def test_head_scores_find_gpt2s_known_heads(gpt2):
    """Wang et al. (arXiv 2211.00593) name these heads."""
    ids = (random_ids(1, 25)[0] * 97).tolist()
    pattern = wb.capture(gpt2, [50256, *ids, *ids], "attn_probs")["attn_probs"]
    scores = wb.views.head_scores(pattern)
    best = {kind: set(scores.sel(kind=kind).to_series().nlargest(5).index) for kind in scores["kind"].values}
    assert {(5, 5), (6, 9)} <= best["induction"]
    assert (4, 11) in best["previous token"]
    assert (3, 0) in best["duplicate token"]
    stripe = pattern.sel(layer=4, head=11).values.diagonal(-1)[1:].mean()
    np.testing.assert_allclose(scores.sel(kind="previous token", layer=4, head=11), stripe, 1e-5)


@given(st.lists(st.floats(-9, 9) | st.just(np.nan), max_size=300), st.integers(2, 40))
def test_thinning_keeps_the_extremes_and_the_ends(values, most):
    values = np.array(values)
    kept, present = wb.views.thinned(values, most), values[~np.isnan(values)]
    assert len(kept) <= most + 3
    assert (np.diff(kept) > 0).all()
    assert set(present[[0, -1, present.argmin(), present.argmax()]] if len(present) else ()) <= set(values[kept])
    assert not np.isnan(values[kept]).any()


def test_head_scores_of_several_samples_are_the_mean_over_their_tokens(llama):
    pattern = wb.capture(llama, [[1, 2, 3, 1, 2], [4, 5, 6]], "attn_probs")["attn_probs"]
    scores, values = wb.views.head_scores(pattern), pattern.values  # (layer, token, head, key)
    np.testing.assert_allclose(scores.sel(kind="induction"), (values[:, 3, :, 1] + values[:, 4, :, 2]) / 2, 1e-5)
    np.testing.assert_allclose(scores.sel(kind="first token"), values[..., 0][:, [1, 2, 3, 4, 6, 7]].mean(1), 1e-5)


def test_running_text_fits_its_tints_and_starts_a_paragraph_for_each_sample(along_tokens):
    for lengths, lines in (([3], [0, 0, 0]), ([2, 1], [0, 0, 2])):
        figure = wb.views.token_values(along_tokens([1, 2, 3], ["token"], lengths, ["Extraordinarily", " so", ".\n"]))
        figure.set_dpi(300)
        figure.draw_without_rendering()
        axes = figure.axes[0]
        assert [text.get_position()[1] for text in axes.texts] == lines
        for text, tint in zip(axes.texts, axes.patches, strict=True):
            assert text.get_window_extent().width == pytest.approx(tint.get_window_extent().width, rel=0.1)
        assert all(figure.bbox.contains(*corner) for x in figure.axes for corner in x.get_tightbbox().corners())
