"""MLPs that read only their predicted neurons, against the dense model with the same neurons held at rest."""

import copy
import gc
import tempfile

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from tests.weights.spilled import spilled_sizes
from tests.weights.test_offload import least_memory, offloaded
from workbench.weights.row_cache import RowCache

IDS, FITTED_ON = random_ids(2, 9), random_ids(16, 32, seed=1)


def fitted(kind, folder, rank=16, **options):
    tiny_model(kind, **options).save_pretrained(folder)
    dense = wb.load(folder)
    return dense, wb.fit_predictor(dense, wb.capture(dense, FITTED_ON, "pre_mlp"), rank)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("llama")), *fitted("llama", folder)


def sparse(folder, predictor, room=0, **rule):
    return offloaded(folder, room, neurons=wb.ActiveNeurons(predictor, **rule))


def resting_hooks(predictor, top_k):
    """Llama's rule, written out in plain torch on the dense model."""
    chosen = {}

    def arrays(ctx):
        return {name: torch.tensor(x.values) for name, x in predictor.sel(layer=ctx.context["layer"]).items()}

    def swiglu(parts):
        return torch.nn.functional.silu(parts[..., 0, :]) * parts[..., 1, :]

    def choose(x, ctx):
        p = arrays(ctx)
        guess = torch.einsum("bnd,dr,rkf->bnkf", x - p["mean"], p["down"].half().float(), p["up"].half().float())
        ends = [swiglu(guess + p["offset"] + sign * p["spread"]) - swiglu(p["resting"]) for sign in (1, -1)]
        score = (ends[0] ** 2 + ends[1] ** 2) * p["reach"] ** 2
        chosen["mask"] = score >= score.topk(top_k).values[..., -1:]

    def rest(x, ctx):
        return x.where(chosen["mask"], swiglu(arrays(ctx)["resting"]))

    return [wb.Hook("pre_mlp", choose), wb.Hook("post_act", rest)]


@pytest.mark.parametrize("top_k", [5, 40, 96])
def test_skipped_neurons_rest_forward_and_backward(llama, top_k):
    folder, dense, predictor = llama
    results = []
    for model, hooks in ((sparse(folder, predictor, top_k=top_k), []), (dense, resting_hooks(predictor, top_k))):
        for ids in (IDS, IDS[:1, :2]):
            logits = model(ids, pctx=wb.PrecomputeContext(model.config, hooks=hooks)).logits
            weights = model.model.layers[0].input_layernorm.weight, model.model.layers[1].mlp.up_proj.weight
            results.append([logits, *torch.autograd.grad(logits.square().mean(), weights)])
    for own, expected in zip(results[0] + results[1], results[2] + results[3], strict=True):
        close(own, expected)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "phi3", "gemma2", "bloom", "falcon", "gptj"])
@torch.no_grad()
def test_all_neurons_give_the_dense_model_and_half_move_half(kind, tmp_path):
    dense, predictor = fitted(kind, tmp_path)
    close(sparse(tmp_path, predictor, top_k=1.0)(IDS[:1, :1]).logits, dense(IDS[:1, :1]).logits)
    model = sparse(tmp_path, predictor, room=10**7, top_k=0.5)
    model(IDS[:1, :1])
    mlps = sum(p.nbytes for name, p in dense.named_parameters() if ".mlp." in name and p.ndim == 2)
    assert 0.48 * mlps <= model.offloading.bytes_moved <= 0.5 * mlps


@torch.no_grad()
def test_a_relu_model_whose_active_neurons_are_all_predicted_is_the_dense_model(tmp_path):
    dense, predictor = fitted("opt", tmp_path, rank=64)
    model = sparse(tmp_path, predictor, threshold=0)
    for ids in (IDS, IDS[:1, :2]):
        close(model(ids).logits, dense(ids).logits)
    assert wb.generate(model, IDS).token_ids == wb.generate(dense, IDS).token_ids
    report = wb.evaluate_predictor(model, IDS).squeeze()
    truly = float((wb.capture(dense, IDS, "post_act").post_act > 0).mean())
    assert (report.recall, report.agreement) == (1, 1)
    assert report.kl < 1e-6
    assert truly <= report.active < truly + 0.02


@torch.no_grad()
def test_the_cache_saves_bytes_and_moves_no_bit(llama):
    folder, _, predictor = llama
    models = [sparse(folder, predictor, room, top_k=24) for room in (0, 400_000, 10**7)]
    for token in [*FITTED_ON[0], *IDS[0]]:
        first, *others = (model(token.view(1, 1)).logits for model in models)
        assert all(torch.equal(first, other) for other in others)
    plans = [model.offloading for model in models]
    assert all(plan.resident + plan.buffers <= plan.budget for plan in plans)
    assert plans[0].bytes_moved > plans[1].bytes_moved > plans[2].bytes_moved
    before = plans[2].bytes_moved
    models[2](token.view(1, 1))
    assert plans[2].bytes_moved == before


@torch.no_grad()
def test_an_edit_of_a_skipped_neuron_counts(llama):
    folder, dense, predictor = llama
    model, edit = sparse(folder, predictor, top_k=5), wb.steer("post_act", torch.ones(96) * (torch.arange(96) < 9))
    own = wb.capture(model, IDS[:1, :3], "logits", hooks=[edit]).logits.values
    expected = wb.capture(dense, IDS[:1, :3], "logits", hooks=[*resting_hooks(predictor, 5), edit]).logits.values
    close(torch.tensor(own), torch.tensor(expected))


def test_the_report_is_what_plain_torch_measures(llama):
    folder, dense, predictor = llama
    report = wb.evaluate_predictor(sparse(folder, predictor, top_k=1), IDS, top_k=[0.25, 96, 24])
    assert report.isel(setting=0).identical(report.isel(setting=2))
    report = report.isel(setting=[0, 1])
    true, own = (
        torch.tensor(wb.capture(dense, IDS, "logits", hooks=hooks).logits.values).log_softmax(-1)
        for hooks in ([], resting_hooks(predictor, 24))
    )
    assert report.agreement.values == pytest.approx([(true.argmax(1) == own.argmax(1)).float().mean().item(), 1])
    assert report.kl.values == pytest.approx([(true.exp() * (true - own)).sum(1).mean().item(), 0], abs=1e-4)
    assert 0.3 < report.recall[0] < report.recall[1] == 1
    assert report.mlp_bytes.values.tolist() == [4 * 3 * 64 * count * 4 for count in (24, 96)]
    assert np.ptp(report.bytes_moved.values) == pytest.approx(np.ptp(report.mlp_bytes.values), rel=0.1)


def test_results_are_marked_and_a_store_does_not_mix_them(llama, tmp_path):
    folder, dense, predictor = llama
    model, metric = sparse(folder, predictor, top_k=24), wb.logit(5)
    for each in (model, dense):
        results = [
            wb.capture(each, IDS, "post_mlp", to=tmp_path / str(each is model)),
            wb.generate(each, IDS, max_new_tokens=1).to_xarray(),
            wb.patch(each, IDS[0, :3], IDS[1, :3], "pre_block", metric=metric),
            wb.path_patch(each, IDS[0, :3], IDS[1, :3], metric=metric, layers=3),
            wb.profile(each, prompt_lengths=2, new_tokens=2, batch_sizes=1, repeats=1),
            wb.steering_sweep(each, IDS[0], "post_mlp", torch.ones(64), [1.0], 1, max_new_tokens=1),
            wb.difference_of_means(wb.capture(each, IDS, "post_mlp", labels={"a": [False, True]}), "a"),
            wb.logit_lens(each, IDS[0]),
            wb.attribute_logits(each, IDS[0], metric),
        ]
        assert ["top_k=24" in result.attrs.get("approximate", "") for result in results] == [each is model] * 9
    assert wb.capture(model, [*IDS, IDS[0]], "post_mlp", to=tmp_path / "True", resume=True).sizes["token"] == 27
    assert "approximate" in repr(model.offloading)
    with pytest.raises(ValueError, match="approximate"):
        wb.capture(dense, IDS, "post_mlp", to=tmp_path / "True", resume=True)


@torch.no_grad()
def test_a_saved_predictor_serves_a_model_in_hand_until_it_is_offloaded_without(llama, tmp_path, monkeypatch):
    folder, dense, predictor = llama
    with wb.Run({}, root=tmp_path) as run:
        run.save("predictor", predictor)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = wb.offload(copy.deepcopy(dense), device="cpu", neurons=wb.ActiveNeurons(run.load("predictor"), top_k=24))
    close(model(IDS[:1, :2]).logits, sparse(folder, predictor, top_k=24)(IDS[:1, :2]).logits)
    close(wb.offload(model, device="cpu")(IDS).logits, dense(IDS).logits)
    assert model.offloading.approximate is None
    gc.collect()
    assert not spilled_sizes(tmp_path)


@torch.no_grad()
def test_bfloat16_weights_move_as_they_are_stored(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    dense = wb.load(tmp_path)
    predictor = wb.fit_predictor(dense, wb.capture(dense, FITTED_ON, "pre_mlp"))
    for dtype in (torch.float32, torch.bfloat16):
        model = wb.load(tmp_path, dtype=dtype, device="cpu", neurons=wb.ActiveNeurons(predictor, top_k=24))
        assert model(IDS[:1, :1]).logits.dtype == dtype
        assert model.offloading.bytes_moved == pytest.approx(4 * 3 * 64 * 24 * 2, rel=0.03)


@torch.no_grad()
def test_in_bfloat16_no_chosen_neuron_is_taken_to_be_at_rest(tmp_path):
    dense, predictor = fitted("gpt2", tmp_path)
    dense, x = dense.bfloat16(), torch.randn(1, 1, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    for top_k, rows in ((96, 2 * 96), (24, 2 * 24)):
        model = wb.load(tmp_path, dtype="bfloat16", device="cpu", neurons=wb.ActiveNeurons(predictor, top_k))
        mlp, neurons = model.transformer.h[0].mlp, []
        mlp.c_proj.register_forward_pre_hook(lambda _, args, neurons=neurons: neurons.append(args[0]))
        close(mlp(x).float(), dense.transformer.h[0].mlp.c_proj(neurons[0]).float(), 0.01)
        assert rows - 4 <= model.offloading.bytes_moved / (64 * 2) <= rows


def test_batches_of_a_capture_share_each_read(llama):
    model = sparse(llama[0], llama[2], top_k=8)
    wb.capture(model, FITTED_ON[:, :4], "post_mlp", batch_tokens=4)
    assert model.offloading.bytes_moved < 1.2 * model.offloading.streamed


def test_a_missing_or_mismatched_predictor_is_refused_and_the_model_left_whole(llama):
    _, dense, predictor = llama
    tuned = copy.deepcopy(dense)
    with torch.no_grad():
        tuned.model.layers[2].mlp.down_proj.weight.mul_(1.05)
    cases = [
        (tuned, predictor, "other weights than those of layer 2"),
        (tiny_model("llama", intermediate_size=80), predictor, "other sizes"),
        (tiny_model("llama", num_hidden_layers=5), predictor, "4 layers with silu, not 5"),
        (tiny_model("llama", hidden_act="relu"), predictor, "not 4 layers with relu"),
        (tiny_model("gpt2"), predictor, "another model"),
        (copy.deepcopy(dense), predictor.sel(layer=[0, 1]), r"lacks the layers \[2, 3\]"),
    ]
    for model, given_, message in cases:
        before = model(IDS).logits
        with pytest.raises(ValueError, match=message):
            wb.offload(model, device="cpu", neurons=wb.ActiveNeurons(given_, top_k=8))
        assert torch.equal(model(IDS).logits, before)
    for rule in (
        {},
        {"top_k": 0},
        {"top_k": True},
        {"top_k": 97},
        {"top_k": 1.5},
        {"threshold": -1},
        {"threshold": float("nan")},
    ):
        with pytest.raises(ValueError, match=r"top_k|threshold"):
            wb.ActiveNeurons(predictor, **rule)
    with pytest.raises(TypeError, match="fit_predictor"):
        wb.ActiveNeurons(None, top_k=8)
    with pytest.raises(TypeError, match="fit_predictor"):
        wb.load(llama[0], neurons=True)
    with pytest.raises(ValueError, match="all its neurons"):
        wb.evaluate_predictor(dense, IDS)
    assert least_memory(
        lambda memory: wb.load(llama[0], memory=memory, device="cpu", neurons=wb.ActiveNeurons(predictor, 8))
    )


def test_fitting_refuses_what_it_cannot_predict(llama):
    dense = llama[1]
    acts = wb.capture(dense, IDS, "pre_mlp")
    adapted = peft.get_peft_model(
        copy.deepcopy(dense), peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    )
    with pytest.raises(ValueError, match="merge"):
        wb.fit_predictor(adapted, acts)
    with pytest.raises(ValueError, match="mixture of experts"):
        wb.fit_predictor(tiny_model("mixtral"), acts)
    with pytest.raises(ValueError, match=r"lacks the layers \[0, 3\]"):
        wb.fit_predictor(dense, acts.sel(layer=[1, 2]))
    with pytest.raises(TypeError, match="pre_mlp"):
        wb.fit_predictor(dense, wb.capture(dense, IDS, "post_mlp"))
    with pytest.raises(ValueError, match="another model"):
        wb.fit_predictor(dense, wb.capture(tiny_model("gpt2"), IDS, "pre_mlp"))
    with pytest.raises(ValueError, match="whole texts"):
        wb.fit_predictor(dense, wb.capture(dense, IDS, "pre_mlp", tokens="last"))
    with pytest.raises(ValueError, match="the same for all tokens"):
        wb.fit_predictor(dense, wb.capture(dense, [[5], [5], [5]], "pre_mlp"))
    with pytest.raises(ValueError, match="rank"):
        wb.fit_predictor(dense, acts, rank=65)


@given(st.integers(0, 12), st.lists(st.sets(st.integers(0, 11), min_size=1), max_size=40))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_a_cache_holds_each_row_once_and_with_its_own_values(size, requests):
    cache, table, seen = RowCache(12, torch.zeros(size, 1)), torch.arange(12.0)[:, None], set()
    for wanted in requests:
        rows = np.array(sorted(wanted))
        cache.count(rows)
        missing = rows[cache.places[rows] < 0]
        cache.offer(missing, table[missing])
        held, seen = np.flatnonzero(cache.places >= 0), seen | wanted
        assert torch.equal(cache.pool[cache.places[held]], table[held])
        assert len(held) == min(size, len(seen))
