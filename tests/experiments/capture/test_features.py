"""Captures of dictionaries, against their encoders in plain torch on each sample's own activations."""

import importlib
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import workbench as wb
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded
from workbench.features.dictionary import Dictionary

PREFIX = random_ids(1, 6)[0].tolist()
ROWS = [PREFIX[: 2 * n] + random_ids(1, length, n)[0].tolist() for n, length in enumerate([5, 1, 7, 3, 2])]
FAMILIES = ["llama", "gpt2", "gpt_neox", "qwen2", "gemma2", "mistral", "opt", "mixtral"]


class Signed:
    """It has no `encode_sparse`, and its values have either sign. Some tokens have none."""

    def __init__(self, width):
        self.W_dec = torch.randn(width, 64, generator=torch.Generator().manual_seed(0)) / 8

    def encode(self, x):
        scores = x @ self.W_dec.T
        return scores * (scores.abs() > 2.2 * x.std(-1, keepdim=True))

    def decode(self, features):
        return features @ self.W_dec


def top_k(layer=1, width=96, k=4, name="sae", variable="post_mlp"):
    return wb.Features(Dictionary.random(64, width, k), variable, layer, name=name)


def by_hand(model, sae, rows=ROWS):
    """From transformers' own hidden states, one sample at a time."""
    with torch.no_grad():
        streams = [
            model(torch.tensor([row]), output_hidden_states=True).hidden_states[sae.layer + 1][0] for row in rows
        ]
        x, module = torch.cat(streams), sae.module
        if isinstance(module, Signed):
            return module.encode(x).numpy()
        scores = (x @ module.W_enc).relu()
        return scores.where(scores >= scores.topk(module.k or sae.width).values[:, -1:], 0).numpy()


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def model():
    return wb.load(tiny_model("llama", num_hidden_layers=3))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("workbench.experiments.capture.windows._WINDOW_TOKENS", 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dictionary_is_captured_like_any_variable(family):
    model, sae = wb.load(tiny_model(family)), top_k()
    array = wb.capture(model, ROWS, sae)[sae.name]
    assert array.wb.is_sparse
    assert (array.dims, array["layer"].values.tolist()) == (("layer", "token", "feature"), [1])
    assert array["feature"].values.tolist() == list(range(96))
    assert array.attrs == {"variable": "post_mlp", "layer": 1, "width": 96, "dictionary": sae.digest}
    assert_close(array[0], by_hand(model, sae))


@pytest.mark.parametrize("is_stored", [False, True])
def test_dictionaries_of_other_layers_and_widths_beside_dense_variables(model, tmp_path, small_windows, is_stored):
    saes = top_k(), top_k(0, 40, None, "relu"), wb.Features(Signed(70), "post_mlp", 1, name="signed")
    last = wb.Features(Dictionary.random(64, 30, 3), "post_final_layer_norm", name="last")
    heads = top_k(0, name="heads", variable="attn_weighted_values")
    dense = ["post_mlp", "post_final_layer_norm", "attn_weighted_values"]
    acts = wb.capture(model, ROWS, [*saes, last, heads, *dense], [0, 2], to=tmp_path / "acts" if is_stored else None)
    assert acts["layer"].values.tolist() == [0, 1, 2]
    for sae in saes:
        expected = np.full(acts[sae.name].shape, np.nan)
        expected[sae.layer, :, : sae.width] = by_hand(model, sae)
        assert acts[sae.name].wb.is_sparse
        assert_close(acts[sae.name], expected)
    assert (acts["signed"] < 0).any()
    assert_close(acts["last"][:, :30], last.encode(acts["post_final_layer_norm"].values))
    assert_close(acts["heads"][0], heads.encode(acts["attn_weighted_values"][0].values.reshape(-1, 64)))
    assert acts["post_mlp"].sel(layer=1).isnull().all()
    assert_close(acts["post_mlp"].sel(layer=[0, 2]), wb.capture(model, ROWS, "post_mlp", [0, 2])["post_mlp"])


def test_an_array_that_was_looked_up_by_its_dictionary_is_saved(model, tmp_path):
    sae = top_k()
    array = wb.capture(model, ROWS, sae)[sae]
    with wb.Run({}, tmp_path) as run:
        run.save("features", array)
    xr.testing.assert_identical(run.load("features"), array)


def test_an_offloaded_model_in_16_bits(tmp_path):
    tiny_model("llama", num_hidden_layers=3).bfloat16().save_pretrained(tmp_path)
    sae = top_k()
    acts = wb.capture(offloaded(tmp_path, dtype=torch.bfloat16), ROWS, [sae, "post_mlp"], [1])
    scores = (torch.from_numpy(acts["post_mlp"].values) @ sae.module.W_enc).relu()
    assert_close(acts["sae"], scores.where(scores >= scores.topk(4).values[..., -1:], 0))


def test_chosen_tokens_and_means_are_those_of_the_features(model):
    sae = top_k()
    whole = wb.capture(model, ROWS, sae)
    whole["sae"] = whole["sae"].copy(data=by_hand(model, sae)[None])
    for options, expected in [
        ({"tokens": "last"}, whole.wb.select(position=-1)),
        ({"tokens": [0, -1]}, whole.wb.select(position=[0, -1])),
        ({"tokens": "mean"}, whole.wb.pool()),
        ({"tokens": "mean", "positions": [0, 1]}, whole.wb.select(position=[0, 1]).wb.pool()),
    ]:
        found = wb.capture(model, iter(ROWS), sae, **options)["sae"]
        assert found.wb.is_sparse
        assert_close(found, expected["sae"])
    rounded = wb.capture(model, ROWS, sae, dtype="bfloat16")["sae"]
    assert_close(rounded, torch.from_numpy(wb.capture(model, ROWS, sae)["sae"].values).bfloat16().float())


def test_edits_and_nan_are_captured(model):
    sae = top_k()
    expected = by_hand(model, sae)
    expected[:, 7] = -3
    assert_close(wb.capture(model, ROWS, sae, hooks=wb.clamp(sae, features=[7], value=-3.0))["sae"][0], expected)
    spoilt = wb.Hook("post_mlp", lambda x, ctx: x * torch.nan, layers=0)
    assert np.isnan(wb.capture(model, ROWS[:1], top_k(k=None), hooks=spoilt)["sae"].values).all()


def test_the_gradient_is_that_of_every_feature(model):
    sae = top_k()
    acts = wb.capture(model, ROWS, [sae, "post_mlp"], [1], metric=wb.logit_diff(5, 9))
    assert acts["sae"].wb.is_sparse
    assert_close(acts["sae"][0], by_hand(model, sae))
    plain = wb.capture(model, ROWS, "post_mlp", [1], metric=wb.logit_diff(5, 9))["post_mlp_grad"]
    assert_close(acts["post_mlp_grad"], plain)
    assert_close(acts["sae_grad"], plain.values @ sae.module.W_dec.numpy().T)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"to": "acts"}])
@pytest.mark.parametrize("is_clamped", [False, True])
def test_a_generation_captures_features(model, tmp_path, monkeypatch, options, is_clamped):
    monkeypatch.chdir(tmp_path)
    sae = top_k()
    hooks = [wb.clamp(sae, features=[7], value=3.0)] * is_clamped
    acts = wb.generate(model, ROWS[:3], capture=sae, hooks=hooks, max_new_tokens=3, **options).activations
    rows = [acts.wb.select(sample=n)["token_id"].values.tolist() for n in range(3)]
    expected = by_hand(model, sae, rows)
    expected[:, 7] = 3 if is_clamped else expected[:, 7]
    assert acts.wb.is_sparse
    assert_close(acts["sae"][0], expected)


def test_a_store_is_resumed_only_with_the_same_dictionary(model, tmp_path, small_windows):
    sae, path = top_k(), tmp_path / "acts"
    wb.capture(model, ROWS[:3], sae, to=path, dtype="float16")
    with pytest.raises(ValueError, match="other settings: derived was"):
        wb.capture(model, ROWS, top_k(k=5), to=path, dtype="float16", resume=True)
    resumed = wb.capture(model, ROWS, top_k(), to=path, dtype="float16", resume=True)
    assert_allclose(resumed["sae"][0], by_hand(model, sae), rtol=1e-3)


def test_probes_and_components_are_those_of_the_dense_values(model):
    acts = wb.capture(model, random_ids(12, 6), top_k(width=20), labels={"odd": [n % 2 for n in range(12)]})
    dense = acts.copy(data={"sae": acts["sae"].values})
    for call in (lambda x: wb.probe(x, "odd", folds=2), lambda x: wb.pca(x, components=3)):
        xr.testing.assert_allclose(call(acts), call(dense))


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_a_large_probe_stays_sparse(model, monkeypatch, task):
    saes = top_k(width=20), top_k(0, 30, name="wider")
    acts = wb.capture(model, random_ids(12, 6), saes, labels={"odd": [n % 2 for n in range(12)]})["sae"]
    expected = wb.probe(acts, "odd", folds=2, task=task)
    monkeypatch.setattr(importlib.import_module("workbench.experiments.probe"), "_MOST_MADE_DENSE", 0)
    xr.testing.assert_allclose(wb.probe(acts, "odd", folds=2, task=task), expected, atol=5e-3)


def test_room_is_counted_by_the_active_values(model, tmp_path, monkeypatch):
    rows, wide = random_ids(40, 100), top_k(0, 16_384, 32)  # which would take 260 MB if it were dense
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "20MB")
    tracemalloc.start()
    acts = wb.capture(model, rows, wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert acts.nbytes < 400 * 4000
    assert peak < 10e6
    half_active = top_k(0, 2048, None)
    with pytest.raises(MemoryError, match=r"sae, with 1,0\d\d active values a row so far, needs 3\d\.\d MB"):
        wb.capture(model, rows, half_active)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000_000))
    with pytest.raises(OSError, match=r"active values a row so far, needs 2\d\.\d MB on the disk"):
        wb.capture(model, rows, half_active, to=tmp_path / "acts")
    assert not (tmp_path / "acts").exists()


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (lambda: [top_k(), top_k(k=5)], {}, "Two variables are both named 'sae'"),
        (lambda: [top_k(), top_k(0, name="b")], {"layers": [1]}, r"layers of sae, b are \[0, 1\]"),
        (top_k, {"labels": {"feature": range(5)}}, "'feature'"),
        (lambda: top_k(name="position"), {}, "'position' is the name of a coordinate"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(model, variables, options, message):
    with pytest.raises(ValueError, match=message):
        wb.capture(model, ROWS, variables(), **options)
