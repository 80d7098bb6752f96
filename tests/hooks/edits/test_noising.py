import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import workbench as wb
from tests.by_hand import close
from tests.hooks.edits.cases import PROMPTS, draws
from tests.hooks.edits.test_every_edit import model_of
from tests.tiny import random_ids


def drawn(inputs, variable="post_mlp", layers=1, std=1.0, batch_tokens=None, **options):
    hooks = [wb.ablate(variable, layers), wb.noise(variable, std, layers, **options)]
    return wb.capture(model_of(), inputs, variable, layers, hooks=hooks, batch_tokens=batch_tokens)[variable]


def test_draws_are_normal_and_independent_along_every_axis():
    ids, state = random_ids(1, 32).expand(32, -1), torch.get_rng_state()
    x = np.stack([drawn(ids, layers=[0, 1], seed=seed).values.reshape(2, 32, 32, 64) for seed in (0, 1)])
    assert torch.equal(torch.get_rng_state(), state)
    assert stats.kstest(x.ravel(), "norm").pvalue > 0.01
    for axis, size in enumerate(x.shape):
        series = np.moveaxis(x, axis, 0).reshape(size, -1)
        assert np.abs(np.corrcoef(series) - np.eye(size)).max() < 4.5 / np.sqrt(series.shape[1])


@given(seed=st.integers(-(2**70), 2**70), batch_tokens=st.integers(1, 40), first=st.integers(1, 4))
def test_a_draw_depends_on_nothing_but_its_place_and_the_seed(seed, batch_tokens, first):
    found = drawn(PROMPTS[:first], seed=seed, batch_tokens=batch_tokens)
    expected = [draws("post_mlp", 1, seed, sample, len(ids), 64) for sample, ids in enumerate(PROMPTS[:first])]
    close(found[0], torch.cat(expected), 1e-5)


def test_heads_modules_and_a_deviation_for_each_sample():
    found = drawn(PROMPTS[:2], "key_states", std=[0, 2], heads=1)[0].values
    expected = 2 * draws("key_states", 1, 0, 1, 9, 32)[:, 16:]
    close(found[6:, 1], expected)
    assert not found[:6].any()
    assert not found[:, 0].any()
    path = "model.layers.2.mlp"
    close(drawn(PROMPTS[:1], path, None), draws(path, None, 0, 0, 6, 64))


@pytest.mark.parametrize("variable", ["pre_mask_attn_weights", "post_mask_attn_weights"])
def test_noise_in_scores_is_the_same_with_a_cache_and_shows_no_later_token(variable):
    model, edit = model_of(), wb.noise(variable, 3.0)
    out = wb.generate(model, PROMPTS, edit, "logits", max_new_tokens=3, eos_token_id=None)
    whole = [ids + new for ids, new in zip(PROMPTS, out.token_ids, strict=True)]
    close(out.activations.logits, wb.capture(model, whole, "logits", hooks=edit).logits)
    assert abs(out.activations.logits - wb.capture(model, whole, "logits").logits).max() > 0.1


def test_noise_in_the_loss_of_a_packed_batch():
    found = drawn(PROMPTS, "unreduced_loss", None, std=[1, 2, 3, 4]).wb.select(sample=2)
    close(found[:-1], 3 * draws("unreduced_loss", None, 0, 2, 6, 1)[:, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.noise("post_mlp", -1), "cannot be negative"),
        (lambda: wb.noise("post_mlp", np.nan), "NaN"),
        (lambda: wb.noise("post_mlp", np.ones((2, 2))), "one for each sample"),
        (lambda: wb.noise("post_mlp", [1, 2]), "`std` has 2 values"),
        (lambda: wb.noise("post_mlp", [1] * 5), "`std` has 5 values"),
        (lambda: wb.noise("post_mlp", 1, seed=[0, 1]), "give the prompt several times"),
        (lambda: wb.noise("attn_probs", 1), "see later ones"),
    ],
)
def test_bad_noise_is_told_why(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.capture(model_of(), PROMPTS, "logits", hooks=make())
