import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr

import workbench as wb
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded
from workbench.features.dictionary import Dictionary

ROWS = [[9, 8, *ids[: 2 * row].tolist()] for row, ids in enumerate(random_ids(4, 6))] + [[5]]


@torch.no_grad()
def by_hand(model, path, module, is_transcoder=False, centre=False):
    """With torch's own hooks, one text at a time."""
    seen = []

    def centred(x):
        return x - x.mean(-1, keepdim=True) if centre else x

    def loss(change, first=1):
        def hook(_, inputs, output):
            y = output[0] if isinstance(output, tuple) else output
            x = centred(inputs[0] if is_transcoder else y)
            seen.append((module.encode(x)[0], module(x)[0], centred(y)[0].clone()))
            y[:, first:] = change(y, module(x) + y - centred(y))[:, first:]

        with model.get_submodule(path).register_forward_hook(hook):
            losses = [
                F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
                for ids in map(torch.tensor, ROWS)
            ]
        return torch.cat(losses).mean()

    clean = loss(lambda y, guess: y)
    (first_f, first_guess, first_y), (f, guess, y) = (
        [torch.cat([x[part] for x in each]) for each in zip(*seen, strict=True)] for part in (slice(1), slice(1, None))
    )
    spliced, ablated = loss(lambda y, guess: guess), loss(lambda y, guess: 0 * y)
    return {
        "variance_explained": 1 - (guess - y).square().sum() / (y - y.mean(0)).square().sum(),
        "cosine_similarity": (F.normalize(guess) * F.normalize(y)).sum(1).mean(),
        "active_features": (f > 0).sum(1).float().mean(),
        "dead_features": (f == 0).all(0).float().mean(),
        "density": (f > 0).float().mean(0),
        "first_token_error": (first_guess - first_y).square().sum() / first_y.square().sum(),
        "first_token_active_features": (first_f > 0).sum(1).float().mean(),
        "loss": clean,
        "loss_spliced": spliced,
        "loss_ablated": ablated,
        "loss_spliced_with_first_token": loss(lambda y, guess: guess, 0),
        "loss_recovered": (ablated - spliced) / (ablated - clean),
    }


def assert_matches(found, expected):
    assert set(found.data_vars) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=5e-3 if name == "loss_recovered" else 1e-4, err_msg=name)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "opt", "llama", "qwen3", "gemma2", "phi", "mixtral"])
def test_the_measures_are_those_of_plain_torch(kind):
    model, module = tiny_model(kind), Dictionary.random(64, 128, k=4)
    path = next(name for name, _ in model.named_modules() if name.endswith(".3"))
    found = wb.evaluate_features(model, wb.Features(module, "post_mlp", 3), ROWS, batch_tokens=12)
    assert_matches(found, by_hand(model, path, module))
    assert found.attrs["tokens"] == 16


@pytest.mark.parametrize(("is_transcoder", "centre"), [(True, False), (True, True), (False, True)])
def test_transcoders_and_the_centred_stream(llama, is_transcoder, centre):
    module = Dictionary(*Dictionary.random(64, 32).parameters(), W_skip=torch.eye(64) / 2 if is_transcoder else None)
    sae = wb.Features(module, "pre_mlp" if is_transcoder else "mlp_residual", 1, "mlp_residual", centre=centre)
    assert_matches(
        wb.evaluate_features(llama, sae, iter(ROWS)),
        by_hand(llama, "model.layers.1.mlp", module, is_transcoder, centre),
    )


def test_hooks_hold_in_every_pass_and_sixteen_bits_are_widened():
    model, sae = tiny_model("llama").bfloat16(), wb.Features(Dictionary.random(64, 32, k=4), "attn_weighted_values", 2)
    edit, fractions = wb.ablate("post_act", 0), []
    found = wb.evaluate_features(model, sae, ROWS, hooks=edit, progress=fractions.append)
    model.float().model.layers[0].mlp.down_proj.weight.data.zero_()
    xr.testing.assert_allclose(found, wb.evaluate_features(model, sae, ROWS), rtol=1e-3)
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)


def test_an_offloaded_model(tmp_path):
    model, sae = tiny_model("llama"), wb.Features(Dictionary.random(64, 32, k=4), "pre_mlp", 1, "mlp_residual")
    model.save_pretrained(tmp_path)
    found = wb.evaluate_features(offloaded(tmp_path), sae, ROWS)
    xr.testing.assert_allclose(found, wb.evaluate_features(model, sae, ROWS), rtol=1e-3)


def test_a_model_without_logits_and_bad_input(llama):
    sae = wb.Features(Dictionary.random(64, 32, k=4), "post_mlp", 2)
    found = wb.evaluate_features(llama.model, sae, ROWS, loss=False)
    xr.testing.assert_allclose(found, wb.evaluate_features(llama, sae, ROWS)[list(found)])
    with pytest.raises(ValueError, match="some text must have a second"):
        wb.evaluate_features(llama, sae, [[5], [6]])
    with pytest.raises(ValueError, match="is measured against"):
        wb.evaluate_features(llama, sae, ROWS, hooks=wb.ablate(sae, features=3))
    with pytest.raises(TypeError, match=r"Expected a Hook, got Features\("):
        wb.evaluate_features(llama, sae, ROWS, hooks=sae)
    with pytest.raises(TypeError, match="Pass a dictionary"):
        wb.evaluate_features(llama, sae.module, ROWS)
