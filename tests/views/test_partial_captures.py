"""Rows that were selected, shuffled or joined. Each token's text names its sample and position, which is the oracle."""

import re

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.tiny import tiny_model

PLACES = [(sample, position) for sample in "ab" for position in range(9)]


def tokens_at(places):
    samples, positions = zip(*places, strict=True)
    coords = {"sample": list(map(ord, samples)), "position": positions, "token_text": [f"{s}{p}" for s, p in places]}
    return xr.DataArray(
        np.arange(len(places), 0.0, -1), {name: ("token", list(x)) for name, x in coords.items()}, "token"
    )


def contexts(array):
    return [label.get_text() for label in wb.views.top_tokens(array).axes[0].get_yticklabels()]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(PLACES), min_size=1, unique=True))
def test_context_is_what_precedes_the_token_in_its_sample(places):
    for label, (sample, position) in zip(contexts(tokens_at(places)), places[:12], strict=True):
        before = (f"{sample}{at}" if (sample, at) in places else "…" for at in range(position)[-6:])
        assert label == re.sub("…+", "…", "".join(before)) + f"[{sample}{position}]"


def test_joined_captures_that_share_a_sample_number_stay_apart():
    joined = tokens_at([("a", 0), ("a", 1), ("b", 0), ("b", 1), ("b", 2)]).assign_coords(sample=0)
    assert contexts(joined) == ["[a0]", "a0[a1]", "[b0]", "b0[b1]", "b0b1[b2]"]


def test_running_text_and_axes_show_where_tokens_are_left_out():
    array = tokens_at([("a", 0), ("a", 1), ("a", 5)])
    texts = sorted(wb.views.token_values(array).axes[0].texts, key=lambda text: text.get_position())
    assert [text.get_text() for text in texts] == ["a0", "a1", "…", "a5"]
    axes = wb.views.activation_heatmap(array.expand_dims(hidden=2)).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a0  0", "a1  1", "a5  5"]


def test_the_order_of_rows_changes_no_spectrum_score_or_overview(llama):
    acts = wb.capture(llama, [[1, 2, 3, 1, 2, 3, 4], [4, 5, 6, 5, 6]], ["post_mlp", "attn_probs"])
    shuffled = acts.isel(token=np.random.default_rng(0).permutation(12))
    xr.testing.assert_allclose(*(wb.views.power_along_positions(x.post_mlp) for x in (acts, shuffled)))
    xr.testing.assert_allclose(*(wb.views.head_scores(x.attn_probs) for x in (acts, shuffled)))
    figures = (wb.views.head_overview(x.attn_probs.isel(token=x["sample"].values == 0)) for x in (acts, shuffled))
    np.testing.assert_array_equal(*(figure.axes[0].images[0].get_array() for figure in figures))


def test_head_scores_count_only_tokens_whose_keys_are_all_known(llama):
    pattern = wb.capture(llama, [7, 8, 7, 9, 5, 7], "attn_probs")["attn_probs"]
    values = pattern.values  # (layer, token, head, key)
    scores = wb.views.head_scores(pattern.isel(token=[2, 5]))  # the copy at position 0 cannot be seen
    assert scores.sel(kind=["induction", "duplicate token"]).isnull().all()
    np.testing.assert_allclose(scores.sel(kind="previous token"), (values[:, 2, :, 1] + values[:, 5, :, 4]) / 2, 1e-5)
    scores = wb.views.head_scores(pattern.assign_coords(key=range(6)).sel(key=[1, 3]))
    np.testing.assert_allclose(scores.sel(kind="induction"), values[:, 5, :, 1] + values[:, 5, :, 3], 1e-5)
    assert scores.sel(kind="first token").isnull().all()


@pytest.mark.parametrize(("is_decoder", "keys"), [(False, 5), (True, 2)])
def test_a_pattern_keeps_the_later_keys_that_its_tokens_attend_to(is_decoder, keys):
    model = wb.load(tiny_model("bert", is_decoder=is_decoder))
    acts = wb.capture(model, [[3, 4, 5, 6, 7], [3] * 7], "attn_probs", layers=0, tokens=[0, 1])
    drawn = wb.views.attention_pattern(acts.attn_probs.wb.select(sample=0).isel(head=0)).axes[0].images[0].get_array()
    assert drawn.shape == (2, keys)
    np.testing.assert_allclose(drawn.sum(1), 1, 1e-5)
