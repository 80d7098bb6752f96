"""Edits of features, against the same edits written out in plain torch."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.features.modules import WIDTH, Curved, Normalising, Paired, Plain, dense, logits_by_hand, with_values
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded
from workbench.anatomy import anatomy_of
from workbench.features.dictionary import Dictionary
from workbench.hooks.derived import Derivations, Part
from workbench.variables.variable import Point

IDS = random_ids(3, 6)
PLACES = {
    "stream": (64, 64, {"variable": "post_mlp", "layer": 1}),
    "centred": (64, 64, {"variable": "pre_block", "layer": 2, "centre": True}),
    "embedding": (64, 64, {"variable": "post_tok_embeddings"}),
    "heads": (64, 64, {"variable": "attn_weighted_values", "layer": 1}),
    "transcoder": (64, 64, {"variable": "pre_mlp", "layer": 3, "writes": "mlp_residual"}),
    "neurons to stream": (96, 64, {"variable": "post_act", "layer": 0, "writes": "post_mlp", "centre": True}),
    "into heads": (64, 32, {"variable": "pre_attn", "layer": 2, "writes": "value_states"}),
}
MODEL = wb.load(tiny_model("llama"))


def features_at(place, kind=Plain, seed=0):
    inputs, outputs, where = PLACES[place]
    return wb.Features(kind(inputs, outputs, seed), **where)


def logits(model, hooks, ids=IDS):
    with torch.no_grad():
        return model(ids, pctx=wb.PrecomputeContext(hooks=hooks)).logits


def edits_of(sae):
    """Each with what it does to the features."""
    vector = torch.linspace(-1, 1, WIDTH)
    return [
        (wb.steer(sae, features=[7, -1], strength=4.0), with_values([7, -1], lambda x: x + 4)),
        (
            wb.steer(sae, [2.0, -1], features=[9, 3], positions=2),
            with_values([9, 3], lambda x: x + torch.tensor([2, -1]), 2),
        ),
        (wb.steer(sae, vector, strength=2), lambda x: x + 2 * vector),
        (wb.ablate(sae, features=range(40)), with_values(slice(40), 0)),
        (wb.clamp(sae, features=[7], value=10.0, positions=-1), with_values(7, 10, -1)),
        (wb.replace(sae, vector, features=[1, 2]), with_values([1, 2], vector[1:3])),
        (wb.project_out(sae, torch.eye(WIDTH)[:30]), with_values(slice(30), 0)),
        (wb.Hook(sae, lambda x, ctx: x.square() * 3), lambda x: x.square() * 3),
    ]


@torch.no_grad()
@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *((place, Plain) for place in PLACES),
        *((p, k) for p in ("centred", "transcoder") for k in (Normalising, Curved, Paired)),
    ],
)
def test_each_edit_and_splice_is_what_plain_torch_gives(place, kind):
    sae, plain = features_at(place, kind), logits(MODEL, [])
    assert sae.is_linear == (kind in (Plain, Paired))
    for hook, edit in edits_of(sae):
        expected = logits_by_hand(MODEL, IDS, sae, edit)
        assert (expected - plain).abs().max() > 2e-3, hook
        close(logits(MODEL, hook), expected)
    ablation, expected = (
        wb.ablate(sae, features=range(9)),
        logits_by_hand(MODEL, IDS, sae, with_values(slice(9), 0), True),
    )
    close(logits(MODEL, [wb.splice(sae), ablation]), expected)
    close(logits(MODEL, [ablation, wb.splice(sae)]), expected)
    close(logits(MODEL, [wb.splice(sae), ablation, wb.splice(sae)]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", [Plain, Normalising])
def test_with_no_change_no_logit_moves_by_a_bit(dtype, kind):
    model = wb.load(tiny_model("gpt2").to(dtype))
    for sae in (features_at("centred", kind), wb.Features(kind().half(), "pre_mlp", 1, "mlp_residual")):
        hooks = [
            wb.Hook(sae, lambda x, ctx: x),
            wb.steer(sae, features=3, strength=0),
            wb.noise(sae, 0.0),
            wb.Hook(sae, lambda x, ctx: None),
        ]
        assert torch.equal(logits(model, hooks), logits(model, []))
        assert not torch.equal(logits(model, wb.steer(sae, features=3)), logits(model, []))


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "qwen3", "gemma2", "mixtral", "phi", "mamba"])
def test_ragged_scores_agree_with_torchs_own_hook_on_each_sample_alone(kind):
    model, module = wb.load(tiny_model(kind)), Plain()
    path = anatomy_of(model).blocks[1]
    rows = [IDS[0], IDS[0, :4], IDS[1, :5], IDS[2]]

    def clamped(_, args, output):
        x = output[0] if isinstance(output, tuple) else output
        x = x + (5 - module.encode(x)[..., 7:8]) * module.decoder.weight[:, 7]
        return (x, *output[1:]) if isinstance(output, tuple) else x

    with torch.no_grad(), model.get_submodule(path).register_forward_hook(clamped):
        expected = torch.stack([model(row[None]).logits[0, -1, 9] for row in rows])
    for sae in (wb.Features(module, "post_mlp", 1), wb.Features(module, path)):
        hook = wb.clamp(sae, features=7, value=5)
        close(wb.score(model, [row.tolist() for row in rows], wb.logit(9), hooks=hook), expected)


@torch.no_grad()
@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.sampled_from([Plain, Normalising]))
def test_hooks_run_in_their_order_and_a_token_is_encoded_anew_only_if_its_source_changed(order, kind):
    sae, vector, seen = features_at("stream", kind), torch.linspace(-1, 1, 64), []
    module = sae.module
    hooks = [
        wb.clamp(sae, features=7, value=3.0),
        wb.steer(sae, features=[7, 8], strength=2.0),
        wb.Hook(sae, lambda x, ctx: x / 2),
        wb.steer("post_mlp", vector, 1, positions=2),
        wb.Hook("post_mlp", lambda x, ctx: None, 1),
    ]
    edits = [with_values(7, 3.0), with_values([7, 8], lambda x: x + 2), lambda x: x / 2]
    readers = [wb.Hook(name, lambda x, ctx: seen.append(x), 1) for name in ("post_mlp", sae)]
    logits(MODEL, [readers[0], *(hooks[step] for step in order), *readers])
    x = seen[0].clone()
    features, encoded = dense(module, x), x.clone()
    for step in order:
        if step < 3:
            before, features = features, edits[step](features.clone())
            x = x + module.decode_for(features, encoded) - module.decode_for(before, encoded)
        elif step == 3:
            x[:, 2] += vector
            features[:, 2], encoded[:, 2] = dense(module, x)[:, 2], x[:, 2]
    close(seen[1], x)
    close(seen[2], features)


@torch.no_grad()
def test_a_transcoders_edit_is_there_before_the_hooks_on_what_it_writes():
    sae = features_at("transcoder")
    halve = wb.Hook("mlp_residual", lambda x, ctx: x / 2, 3)
    expected = logits_by_hand(
        MODEL, IDS, sae, with_values(7, 9), at=lambda *point: point[2] / (2 if point[:2] == ("mlp_residual", 3) else 1)
    )
    close(logits(MODEL, [halve, wb.clamp(sae, features=7, value=9)]), expected)


@torch.no_grad()
@pytest.mark.parametrize("method", ["mean", "resample", "paired"])
def test_ablation_from_a_reference(method):
    sae, other, seen = features_at("stream"), random_ids(3, 6, seed=1), []
    logits(MODEL, wb.Hook(sae, lambda x, ctx: seen.append(x)), other)
    reference = wb.capture(MODEL, other, sae)
    hook = wb.ablate(sae, features=range(20), method=method, reference=reference)
    logits(MODEL, [hook, wb.Hook(sae, lambda x, ctx: seen.append(x))])
    theirs, put = (each[..., :20] for each in seen)
    if method == "mean":
        close(put[:, 1:], theirs[:, 1:].mean((0, 1)).expand(3, 5, 20))
    else:
        donors = [next(j for j in range(3) if torch.allclose(put[i], theirs[j], atol=1e-4)) for i in range(3)]
        assert (donors == [0, 1, 2]) == (method == "paired")
    close(logits(MODEL, hook), logits_by_hand(MODEL, IDS, sae, with_values(slice(20), put)))
    for whole_or_array in (reference, reference[sae.name]):
        with pytest.raises(ValueError, match="The reference holds"):
            wb.ablate(features_at("stream", seed=1), method=method, reference=whole_or_array)


@torch.no_grad()
def test_means_by_position_and_rows_from_a_sparse_store(tmp_path):
    sae, other = wb.Features(Dictionary.random(64, WIDTH, k=9), "post_mlp", 1), random_ids(3, 6, seed=1)
    stored = wb.capture(MODEL, other, sae, to=tmp_path / "acts")
    theirs = sae.encode(wb.capture(MODEL, other, "post_mlp", 1).post_mlp).view(3, 6, WIDTH)
    means = wb.ablate(sae, method="mean", by="position", reference=stored)
    for hook, put in ((means, theirs.mean(0).expand(3, 6, WIDTH)), (wb.replace(sae, stored), theirs)):
        close(wb.capture(MODEL, IDS, sae, hooks=hook)[sae.name], put.reshape(1, 18, WIDTH))


def test_steering_does_not_encode_and_is_steering_by_the_direction(monkeypatch):
    sae = wb.Features(Dictionary.random(64, WIDTH, k=4), "post_mlp", 2)
    monkeypatch.setattr(Dictionary, "encode", None)
    steered = logits(MODEL, wb.steer(sae, features=[7], strength=[1, 2, 3], positions=[1, 4]))
    assert torch.equal(steered, logits(MODEL, wb.steer("post_mlp", sae.directions[7], 2, [1, 2, 3], [1, 4])))


@pytest.mark.parametrize("place", ["stream", "transcoder"])
@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_gradients_reach_the_model_the_dictionary_and_backward_hooks(place, checkpointing):
    model, sae, found = wb.load(tiny_model("llama")).train(), features_at(place), []
    weights = [model.model.embed_tokens.weight, sae.module.decoder.weight]

    def edit(features):
        features = with_values(slice(9), 2.0)(features)
        features.register_hook(found.append)
        return features

    expected = torch.autograd.grad(logits_by_hand(model, IDS, sae, edit)[..., 9].sum(), weights)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    hooks = [wb.clamp(sae, features=range(9), value=2), wb.Hook(sae, lambda x, ctx: found.append(x), backward=True)]
    model(IDS, pctx=wb.PrecomputeContext(hooks=hooks), use_cache=False).logits[..., 9].sum().backward()
    for weight, gradient in zip(weights, expected, strict=True):
        close(weight.grad, gradient, 1e-3)
    close(found[1], found[0])


@torch.no_grad()
@pytest.mark.parametrize("place", ["heads", "transcoder"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=["our loop", "transformers' loop"])
def test_generation_with_a_capture(place, options):
    sae, prompts = features_at(place, Normalising), [IDS[0].tolist(), IDS[0, :3].tolist(), IDS[1, :5].tolist()]
    hooks = [wb.steer(sae, features=3, strength=5), wb.clamp(sae, features=7, value=9)]
    out = wb.generate(MODEL, prompts, hooks, max_new_tokens=3, min_new_tokens=3, capture=[sae, "logits"], **options)
    for number, (prompt, new) in enumerate(zip(prompts, out.token_ids, strict=True)):
        seen = []

        def edit(features, seen=seen):
            seen.append(with_values(7, 9)(with_values(3, lambda x: x + 5)(features)))
            return seen[0]

        expected = logits_by_hand(MODEL, torch.tensor([prompt + new]), sae, edit)[0]
        own = out.activations.wb.select(sample=number)
        close(own["logits"], expected)
        close(own[sae.name].values[0], seen[0][0])


def test_a_steering_sweep_over_a_feature_with_another_edit_of_features():
    sae, prompts, options = features_at("transcoder"), IDS[:2].tolist(), {"max_new_tokens": 4, "min_new_tokens": 4}
    others = [wb.splice(sae), wb.clamp(sae, features=2, value=[30, -30])]
    swept = wb.steering_sweep(MODEL, prompts, sae, features=[7], strengths=[0, 90], hooks=others, **options)
    for strength in (0, 90):
        alone = wb.generate(MODEL, prompts, [*others, wb.steer(sae, features=7, strength=strength)], **options)
        assert swept.token_id.sel(strength=strength).values.tolist() == alone.token_ids
    assert not np.array_equal(*swept.token_id.transpose("strength", ...).values)


def test_unembedding_a_dictionary_gives_each_features_tokens():
    sae = features_at("transcoder")
    expected = (sae.module.decoder.weight.T @ MODEL.lm_head.weight.T).argmax(1)
    assert wb.unembed(MODEL, sae, top_k=1).top_id.isel(rank=0).values.tolist() == expected.tolist()
    some = wb.unembed(MODEL, sae, top_k=1, features=[9, -1]).top_id.isel(rank=0, drop=True)
    xr.testing.assert_equal(some, xr.DataArray(expected[[9, -1]], {"feature": [9, WIDTH - 1]}))
    with pytest.raises(ValueError, match="not in the stream"):
        wb.unembed(MODEL, features_at("heads"))


@torch.no_grad()
@pytest.mark.parametrize("is_packed", [False, True])
def test_hooks_of_some_texts_in_a_pass_hand_on_their_features_and_their_writes(is_packed):
    """The server gives each text its own hooks, between those that hold for all and the capture."""
    sae, x, y = features_at("transcoder"), torch.randn(3, 3, 64), torch.randn(3, 3, 64)
    mask, part, whole = torch.ones(3, 3, dtype=torch.bool), Part(torch.tensor([1]), is_packed), Derivations()
    chosen = (slice(None), 1) if is_packed else (1,)

    def shift(derivations, x, feature):
        value = derivations.value_of(sae, x, mask[: len(x), : x.shape[1]])
        value.shift([feature], torch.ones(1, 1, 1))
        derivations.keep(value, 3)

    shift(whole, x, 5)
    shift(own := whole.of_part(x, part), part.of(x, sae.source), 6)
    whole.merge(own, part)
    change = torch.zeros(3, 3, WIDTH)
    change[..., 5] = change[*chosen, ..., 6] = 1
    close(whole.value_of(sae, x, mask).get(), sae.encode(x) + change)
    close(whole.arrive(Point(sae.writes, 3), y), y + change @ sae.directions)


def test_an_offloaded_model(tmp_path):
    MODEL.save_pretrained(tmp_path)
    sae, prompts = features_at("transcoder", Normalising), [IDS[0].tolist(), IDS[1, :3].tolist()]
    hooks = [wb.splice(features_at("centred")), wb.clamp(sae, features=7, value=9)]
    found, expected = (
        wb.generate(model, prompts, hooks, ["logits", sae], max_new_tokens=2).activations
        for model in (offloaded(tmp_path), MODEL)
    )
    xr.testing.assert_allclose(found, expected, atol=1e-4)
