import dataclasses
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.tiny import random_ids, tiny_model

IDS = random_ids(3, 8)
VECTOR = torch.linspace(-1, 1, 64)


def logits_with(model, hook):
    return model(IDS, pctx=wb.PrecomputeContext(hooks=hook)).logits


def by_hand_with(model, variable, edit):
    def at(name, layer, x):
        if name == variable:
            edit(x := x.clone(), layer)
        return x

    with torch.no_grad():
        return by_hand(model, IDS, at)[0]


@pytest.mark.parametrize(
    ("positions", "columns"),
    [(None, slice(None)), ([0, -2], [0, 6]), (3, [3]), ("prompt", slice(None)), ("response", [7])],
)
def test_steer_adds_the_vector_at_the_positions(llama, positions, columns):
    def add(x, layer):
        x[:, columns] += 4 * VECTOR * (layer == 1)

    hook = wb.steer("post_mlp", VECTOR.numpy(), layers=[1], strength=4.0, positions=positions)
    close(logits_with(llama, hook), by_hand_with(llama, "post_mlp", add))


def test_steer_takes_a_vector_for_each_layer_and_a_strength_for_each_sample(llama):
    vectors = wb.capture(llama, IDS, "attn_weighted_values", layers=[0, 2])["attn_weighted_values"].mean("token")

    def add(x, layer):
        if layer in (0, 2):
            x += torch.tensor([0, 1, -3]).view(3, 1, 1, 1) * torch.tensor(vectors.sel(layer=layer).values)[:, None]

    hook = wb.steer("attn_weighted_values", vectors, strength=[0, 1, -3])
    close(logits_with(llama, hook), by_hand_with(llama, "attn_weighted_values", add))


def test_a_steering_vector_can_be_trained(llama):
    ours, theirs = (torch.zeros(64, requires_grad=True) for _ in range(2))
    logits_with(llama, wb.steer("post_mlp", ours, 1)).square().mean().backward()
    by_hand(llama, IDS, lambda *at: at[2] + theirs * (at[:2] == ("post_mlp", 1)) if at[0] == "post_mlp" else at[2])[
        0
    ].square().mean().backward()
    close(ours.grad, theirs.grad, 1e-6)


def test_steering_the_response_moves_the_first_new_token(llama):
    hook = wb.steer("post_mlp", VECTOR, 3, strength=30, positions="response")
    assert (
        wb.generate(llama, IDS, hook, max_new_tokens=1).token_ids != wb.generate(llama, IDS, max_new_tokens=1).token_ids
    )


@pytest.mark.parametrize("positions", [[1, -1, 9], "prompt", "response"])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "mamba"])
def test_steering_is_the_same_with_and_without_a_cache(kind, positions):
    model, hook = tiny_model(kind), wb.steer("post_mlp", VECTOR, 1, positions=positions)
    prompts = [IDS[0], IDS[1, :5]]
    cached, uncached = (
        wb.generate(model, prompts, hook, "logits", max_new_tokens=4, use_cache=use, eos_token_id=None)
        for use in (True, False)
    )
    close(cached.activations["logits"], uncached.activations["logits"])


def test_ablate_zeroes_heads_and_neurons(llama):
    def heads(x, layer):
        x[:, {1: [0, 3], 2: [1]}.get(layer, [])] = 0

    def neurons(x, layer):
        x[:, 2, [5, 95]] = 0

    pairs = wb.ablate("attn_weighted_values", heads=[(1, 0), (2, 1), (1, 3)])
    close(logits_with(llama, pairs), by_hand_with(llama, "attn_weighted_values", heads))
    close(
        logits_with(llama, wb.ablate("post_act", neurons=[5, -1], positions=2)),
        by_hand_with(llama, "post_act", neurons),
    )


def test_mean_ablation_gives_first_tokens_their_own_mean_and_the_others_theirs(llama, tmp_path):
    others = random_ids(4, 5, seed=1)
    reference = wb.capture(llama, others, "attn_weighted_values", to=tmp_path / "reference")

    def put_mean(x, layer):
        if layer == 2:
            values = variables_by_hand(llama, others)["attn_weighted_values", 2][:, 1]
            x[:, 1, 0], x[:, 1, 1:] = values[:, 0].mean(0), values[:, 1:].mean((0, 1))

    hook = wb.ablate("attn_weighted_values", 2, heads=1, method="mean", reference=reference)
    close(logits_with(llama, hook), by_hand_with(llama, "attn_weighted_values", put_mean))


def test_resampling_takes_another_sample_however_the_batches_are_cut(llama):
    reference = wb.capture(llama, IDS, "mlp_residual", layers=1)
    hook = wb.ablate("mlp_residual", 1, method="resample", reference=reference)
    whole, cut = (wb.capture(llama, IDS, "mlp_residual", 1, hooks=hook, batch_tokens=n) for n in (100, 1))
    close(whole["mlp_residual"], cut["mlp_residual"])
    taken, given = (acts["mlp_residual"].values.reshape(3, -1) for acts in (whole, reference))
    donors = [next(i for i in range(3) if np.array_equal(row, given[i])) for row in taken]
    assert donors in ([1, 2, 0], [2, 0, 1])


def test_an_edit_that_no_row_reaches_warns(llama):
    with pytest.warns(UserWarning, match="changed nothing"):
        logits_with(llama, wb.steer("post_mlp", VECTOR, positions=8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.steer("post_mlp", VECTOR[:8]), r"shape \(8,\), but one token of post_mlp has \(64,\)"),
        (lambda: wb.steer("post_mlp", VECTOR / 0), "NaN or infinity"),
        (lambda: wb.steer("post_mlp", VECTOR, positions="answer"), "'prompt' or 'response'"),
        (lambda: wb.steer("post_mlp", VECTOR, positions=-9), "no position -9 in a prompt of 8"),
        (lambda: wb.steer("post_mlp", VECTOR, strength=[1, 2]), "2 values"),
        (lambda: wb.steer("post_mlp", VECTOR, layers=[]), "empty"),
        (lambda: wb.ablate("post_mlp", heads=1), "has no heads"),
        (lambda: wb.ablate("key_states", heads=2), "no head 2: there are 2"),
        (lambda: wb.ablate("post_mlp", method="mean"), "reference="),
    ],
)
def test_a_bad_edit_is_told_why(llama, make, message):
    with pytest.raises(ValueError, match=message):
        logits_with(llama, make())


def test_resampling_goes_by_the_positions_that_the_reference_has(llama):
    reference = wb.capture(llama, IDS[:1], "mlp_residual", layers=1, tokens=[2, 4])
    hook = wb.ablate("mlp_residual", 1, method="resample", reference=reference)
    acts = wb.capture(llama, IDS[1], "mlp_residual", 1, hooks=hook)
    close(acts["mlp_residual"], reference["mlp_residual"][:, [0, 0, 0, 0, 1, 1, 1, 1]])


def test_mean_ablation_of_a_reference_that_lacks_first_or_later_tokens(llama):
    def ablated(reference, **options):
        hook = wb.ablate("post_mlp", 1, method="mean", reference=reference, **options)
        return wb.capture(llama, IDS[0], "post_mlp", 1, hooks=hook)["post_mlp"][0]

    whole, values = wb.capture(llama, IDS, "post_mlp", 1), variables_by_hand(llama, IDS)["post_mlp", 1]
    close(ablated(whole.wb.select(position=-1)), values[:, -1].mean(0).expand(8, -1))
    close(ablated(whole.drop_vars("position")), values.mean((0, 1)).expand(8, -1))
    close(ablated(whole.wb.select(position=0), positions=0)[0], values[:, 0].mean(0))
    with pytest.raises(ValueError, match="only first tokens"):
        ablated(whole.wb.select(position=0))


def test_mean_ablation_keeps_gpt2s_loss_near_that_of_the_intact_model(gpt2):
    texts = ["The cat sat on the mat", "Prices rose again in May", "I like green tea very much"]
    hook = wb.ablate("mlp_residual", 2, method="mean", reference=wb.capture(gpt2, texts, "mlp_residual", 2))
    intact, ablated = (wb.capture(gpt2, texts, "unreduced_loss", hooks=hooks) for hooks in (None, hook))
    assert 0 < (ablated - intact)["unreduced_loss"].mean() < 0.3


@given(
    held=st.lists(st.integers(0, 5), min_size=2, unique=True),
    run=st.lists(st.integers(0, 5), min_size=1, max_size=6),
    seed=st.integers(0, 9),
    first=st.integers(0, 2),
)
def test_no_sample_is_resampled_from_itself_under_any_number(llama, held, run, seed, first):
    ids = random_ids(6, 4, seed=3)
    values = variables_by_hand(llama, ids)["post_mlp", 1]
    reference = wb.capture(llama, ids, "post_mlp", 1).wb.select(sample=held, position=slice(first, None))
    hook = wb.ablate("post_mlp", 1, method="resample", reference=reference, seed=seed)
    captured = wb.capture(llama, ids[run], "post_mlp", 1, hooks=hook)
    generated = wb.generate(llama, ids[run], hook, "post_mlp", 1, max_new_tokens=1).activations
    close(generated["post_mlp"].wb.select(position=slice(4)), captured["post_mlp"])
    for own, taken in zip(run, captured["post_mlp"].values.reshape(len(run), 4, -1), strict=True):
        (donor,) = (i for i in range(6) if np.allclose(taken[2:], values[i, 2:], atol=1e-4))
        assert donor in set(held) - {own}


def test_a_sample_that_is_its_whole_reference_cannot_be_resampled(llama):
    hook = wb.ablate("post_mlp", 1, method="resample", reference=wb.capture(llama, IDS[0], "post_mlp", 1))
    with pytest.raises(ValueError, match="no sample but sample 0 itself"):
        wb.capture(llama, IDS[0], "post_mlp", hooks=hook)


def test_edits_are_data(llama, tmp_path):
    stored = wb.capture(
        llama, random_ids(3, 9, seed=1), ["post_mlp", "unreduced_loss"], to=tmp_path, labels={"y": [*"abc"]}
    )
    by_layer = stored["post_mlp"].sel(layer=[1, 3]).mean("token")
    makers = [
        lambda: wb.steer("post_mlp", VECTOR, 1, 2.0, "response"),
        lambda: wb.steer("post_mlp", VECTOR.bfloat16(), 1, 2.0, "response"),
        lambda: wb.steer("post_mlp", by_layer, strength=[1, 2, 3]),
        lambda: wb.steer("model.layers.1.mlp", VECTOR, positions=[0, -1]),
        lambda: wb.ablate("attn_weighted_values", heads=[(1, 0), (2, 3)]),
        lambda: wb.ablate("post_mlp", 2, neurons=[3, 4], method="mean", reference=stored),
        *(
            lambda seed=seed: wb.ablate("post_mlp", 2, method="resample", reference=stored, seed=seed)
            for seed in (0, 1)
        ),
    ]
    assert len({make() for make in makers * 2}) == len(makers)
    for make in makers:
        edit = make()
        for twin in (pickle.loads(pickle.dumps(edit)), wb.Edit.from_json(edit.to_json())):
            assert (twin, repr(twin)) == (edit, repr(edit))
            assert torch.equal(logits_with(llama, twin), logits_with(llama, edit))
        with pytest.raises(dataclasses.FrozenInstanceError):
            edit.layers = (0,)
    assert "NaN" not in wb.ablate("unreduced_loss", method="mean", reference=stored).to_json()
    with pytest.raises(ValueError, match="one of ablate, clamp, noise, project_out, replace, splice, steer"):
        wb.Edit.from_json('{"edit": "exec"}')


def test_an_edit_keeps_its_own_vector_and_counts_twice_if_given_twice(llama):
    vector = VECTOR.clone()
    edits = [wb.steer("post_mlp", vector, 1) for _ in range(2)]
    vector.zero_()
    close(logits_with(llama, edits), logits_with(llama, wb.steer("post_mlp", VECTOR, 1, strength=2)))


def test_edits_have_the_fingerprints_that_stores_of_format_1_hold():
    edits = [wb.steer("post_mlp", np.ones(4), 6, 2, "response"), wb.ablate("attn_probs", heads=[(9, 9)], positions=-1)]
    assert [edit.fingerprint() for edit in edits] == [
        "steer('post_mlp', layers=[6], strength=2.0, positions='response') c914e8188e43fff1",
        "ablate('attn_probs', layers=[9], heads=[(9, 9)], positions=[-1])",
    ]


@pytest.mark.parametrize(
    "edit",
    [wb.steer("post_mlp", VECTOR, strength=[1, 2, 3, 4]), wb.noise("post_mlp", [1, 2, 3, 4])],
    ids=lambda edit: edit.kind,
)
def test_values_for_more_samples_than_there_are_are_refused_also_when_attached(llama, edit):
    with pytest.raises(ValueError, match="4 values, one for each sample, and there are 3"):
        wb.score(llama, IDS, wb.logit(5), hooks=edit)
    for call in (partial(wb.score, metric=wb.logit(5)), partial(wb.capture, variables="post_mlp"), wb.generate):
        with pytest.raises(ValueError, match="4 values"), wb.PrecomputeContext(hooks=edit).attach(llama):
            call(llama, IDS)


def test_a_seed_is_refused_where_nothing_is_drawn(llama):
    with pytest.raises(ValueError, match="Nothing is drawn for method='mean'"):
        wb.ablate("post_mlp", method="mean", reference=wb.capture(llama, IDS, "post_mlp"), seed=1)
