"""An offloaded model is its resident self, in less memory."""

import copy
import gc
import io
import os
import pickle
import re
import tempfile
import threading
from functools import partial

import peft
import pytest
import torch
import xarray as xr
from safetensors.torch import save_file

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from tests.weights.spilled import spilled_sizes
from workbench.results.origin import weights_digest

IDS = random_ids(3, 9)
ROWS = [random_ids(1, length, seed)[0] for seed, length in enumerate([5, 11, 7, 5, 8, 12, 9])]
FAMILIES = ["gpt2", "opt", "gpt_neox", "llama", "gemma2", "gemma3", "bloom", "falcon", "gptj", "phi3", "mamba"]
FAMILIES += ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "jamba", "bert"]


def least_memory(load):
    with pytest.raises(ValueError, match="too small") as refusal:
        load(1)
    return int(re.search(r"memory=(\d+)", str(refusal.value))[1])


def offloaded(folder, room=0, **options):
    load = lambda memory: wb.load(folder, memory=memory, device="cpu", **options)  # noqa: E731
    return load(least_memory(load) + room)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("workbench")]


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_logits_are_bit_identical(kind, stored, tmp_path):
    tiny_model(kind).to(stored).save_pretrained(tmp_path, max_shard_size="200KB" if stored == torch.bfloat16 else "1GB")
    resident = wb.load(tmp_path)
    in_hand = wb.load(tmp_path)
    least = least_memory(lambda memory: wb.offload(in_hand, memory, device="cpu"))
    for model in (offloaded(tmp_path), offloaded(tmp_path, 150_000), wb.offload(in_hand, least, device="cpu")):
        assert model.offloading.resident + model.offloading.buffers <= model.offloading.budget
        for ids in (IDS, IDS[:1, :1]):
            assert torch.equal(model(ids).logits, resident(ids).logits)
        assert torch.equal(model.generate(IDS, max_new_tokens=3), resident.generate(IDS, max_new_tokens=3))
        assert model.offloading.bytes_moved > 0
        assert all(weight.sources[0].file.path.parent == tmp_path for weight in model.offloading.streamer.weights)
    assert wb.describe(model).variables == wb.describe(resident).variables
    assert not our_threads()


@torch.no_grad()
def test_a_tied_model_with_every_matrix_on_disk(tmp_path):
    tiny_model("gemma2").save_pretrained(tmp_path)
    model = offloaded(tmp_path)
    assert set(model.offloading.plan["tier"]) == {"disk"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.inference_mode():
        assert torch.equal(model(IDS).logits, wb.load(tmp_path)(IDS).logits)


def test_a_real_model_in_a_part_of_its_size(gpt2):
    model = wb.load("openai-community/gpt2", memory="220MB", device="cpu")
    assert model.offloading.resident > 170e6
    for ids in (IDS, IDS[:1, :1]):
        assert torch.equal(model(ids).logits, gpt2(ids).logits)
    hook = wb.ablate("attn_weighted_values", heads=[(9, 9)])
    assert (
        wb.generate(model, "Once upon a", hook, max_new_tokens=4).texts
        == wb.generate(gpt2, "Once upon a", hook, max_new_tokens=4).texts
    )


def test_stored_bytes_move_once_a_pass_and_widen_on_arrival(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    model = offloaded(tmp_path, 120_000)
    report, plan = model.offloading, model.offloading.plan.drop("model.embed_tokens.weight")
    assert report.streamed == plan["bytes"][plan["tier"] == "disk"].sum() / 2
    wb.describe(model)
    assert report.bytes_moved == 0
    model(IDS)
    assert report.bytes_moved == report.streamed + len(IDS.unique()) * 64 * 2
    assert "waited so far" in repr(report)


@pytest.mark.parametrize("variables", [["post_mlp"], ["attn_probs", "post_act"]])
def test_capture_brings_each_weight_once_and_none_above_the_last_layer(folder, variables):
    model = offloaded(folder, 100_000)
    acts = wb.capture(model, ROWS, variables, layers=1, batch_tokens=14)
    xr.testing.assert_allclose(acts, wb.capture(wb.load(folder), ROWS, variables, layers=1), atol=1e-5)
    plan = model.offloading.plan
    needed = plan["bytes"][(plan["tier"] == "disk") & plan.index.str.match(r"model\.layers\.[01]\.")].sum()
    assert needed / 2 < model.offloading.bytes_moved <= needed + (sum(map(len, ROWS)) + max(map(len, ROWS))) * 64 * 4
    assert not our_threads()


def test_experiments_give_what_they_give_on_the_resident_model(folder):
    clean, corrupt, metric = IDS, IDS.flip(1), wb.logit_diff(5, 6)
    hook = wb.Hook("post_mlp", lambda x, _: x.roll(1, 1), 1)
    experiments = [
        lambda model: wb.patch(model, clean, corrupt, "pre_block", metric=metric, batch_tokens=64),
        lambda model: wb.patch(
            model, clean, corrupt, "post_act", ["layer", "neuron"], metric=metric, method="attribution"
        ),
        lambda model: wb.path_patch(model, clean, corrupt, "key_states", [(3, 0)], metric=wb.kl_divergence()),
        lambda model: wb.logit_lens(model, ROWS, 7)["target_prob"],
        lambda model: wb.attribute_logits(model, ROWS, metric)["heads"],
        lambda model: wb.capture(model, ROWS, "post_mlp", metric=metric)["post_mlp_grad"],
        lambda model: wb.capture(model, ROWS, "post_mlp", hooks=hook)["post_mlp"],
        lambda model: wb.generate(model, ROWS, hook, "attn_probs", max_new_tokens=3, num_beams=2).activations[
            "attn_probs"
        ],
    ]
    model, resident = offloaded(folder, 100_000), wb.load(folder)
    for experiment in experiments:
        close(experiment(model), experiment(resident))
    assert not our_threads()


def test_a_sweep_shares_each_weight_among_its_layers_and_backward_brings_it_again(folder):
    model = offloaded(folder, 100_000)
    report, arguments = model.offloading, (model, IDS, IDS.flip(1), "pre_block")
    wb.patch(*arguments, metric=wb.logit(5))
    assert report.bytes_moved < 3.2 * report.streamed  # the first runs, their check, and all the reruns
    before = report.bytes_moved
    wb.patch(*arguments, metric=wb.logit(5), method="attribution")
    assert 3.2 * report.streamed < report.bytes_moved - before < 4.5 * report.streamed


@torch.no_grad()
def test_edits_survive_and_only_they_are_copied(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = wb.load(folder)
    model.model.layers[2].mlp.up_proj.weight[3, 5] += 1
    model.model.norm.weight.mul_(2)
    expected = model(IDS).logits
    wb.offload(model, least_memory(partial(wb.offload, model, device="cpu")), device="cpu")
    assert torch.equal(model(IDS).logits, expected)
    assert spilled_sizes(tmp_path) == [model.model.layers[2].mlp.up_proj.weight.nbytes]
    wb.offload(model, 300_000, device="cpu")  # again, as when a cell is run twice
    gc.collect()
    assert torch.equal(model(IDS).logits, expected)
    del model
    gc.collect()
    assert not spilled_sizes(tmp_path)


@torch.no_grad()
def test_models_without_a_checkpoint_and_with_adapters(folder):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    plain = torch.nn.Sequential(torch.nn.Embedding(128, 64), *(torch.nn.Linear(64, 64) for _ in range(9)))
    for model in (tiny_model("gpt2"), peft.get_peft_model(wb.load(folder), config), plain):
        output = lambda model=model: getattr(out := model(IDS), "logits", out)  # noqa: E731
        expected = output()
        wb.offload(model, 130_000, device="cpu")
        assert torch.equal(output(), expected)


def test_a_model_that_fits_stays_as_it_is(folder):
    for model in (wb.offload(wb.load(folder), device="cpu"), wb.load(folder, memory="auto", device="cpu")):
        assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
        assert torch.equal(model(IDS).logits, wb.load(folder)(IDS).logits)
        model.save_pretrained(folder.parent / "again")


def test_an_offloaded_weight_reads_true_and_refuses_changes(folder):
    model, true = offloaded(folder), wb.load(folder).lm_head.weight.detach()
    weight = model.lm_head.weight.detach()
    torch.save(model.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    for values in (weight + 0, torch.tensor(weight.numpy()), weight.T.T.clone(), torch.load(saved)["lm_head.weight"]):
        assert torch.equal(values, true)
    close(
        weight @ model.model.layers[0].self_attn.q_proj.weight,
        true @ wb.load(folder).model.layers[0].self_attn.q_proj.weight,
    )
    assert torch.equal(copy.deepcopy(model)(IDS).logits, model(IDS).logits)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight is offloaded"):
        weight[3] = 0
    with pytest.raises(RuntimeError, match="cannot be saved"):
        model.save_pretrained(folder.parent / "again")


def test_conversions_and_new_data_are_refused_and_change_nothing(folder):
    model = offloaded(folder, 100_000)
    expected = model(IDS).logits
    for convert in (model.half, model.model.double, partial(model.to, "meta"), partial(wb.load, model, dtype="half")):
        with pytest.raises(RuntimeError, match="cannot change its dtype or device"):
            convert()
    weight = model.model.embed_tokens.weight
    with pytest.raises(RuntimeError, match=r"embed_tokens\.weight is offloaded"):
        weight.data = torch.ones(weight.shape)
    assert torch.equal(model.to("cpu").float()(IDS).logits, expected)
    assert wb.offload(model, "1GB", device="cpu").half().dtype == torch.float16


def test_other_ways_to_save_work_or_say_why_not(folder):
    model = offloaded(folder)
    with pytest.raises(TypeError, match="offloaded model cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(RuntimeError, match="is offloaded"):
        save_file(model.state_dict(), folder / "copy")
    whole = pickle.loads(pickle.dumps(wb.offload(wb.load(folder), device="cpu")))
    assert torch.equal(whole(IDS).logits, model(IDS).logits)


def test_a_view_of_an_offloaded_weight_survives_offloading_again(folder):
    model = offloaded(folder)
    projection = model.model.layers[0].self_attn.q_proj
    projection.weight = torch.nn.Parameter(projection.weight.detach().T)
    expected = model(IDS).logits
    close(wb.offload(model, 200_000, device="cpu")(IDS).logits, expected)


def test_an_adapter_that_fits_can_be_trained_and_saved(folder):
    model = peft.get_peft_model(wb.load(folder), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    loss = wb.offload(model, 400_000, device="cpu")(IDS, labels=IDS).loss
    loss.backward()
    optimizer.step()
    assert model(IDS, labels=IDS).loss < loss
    model.save_pretrained(folder.parent / "adapter")


@pytest.mark.parametrize("shard", ["200KB", "1GB"])
def test_a_variant_is_read_from_its_own_files(folder, shard):
    other = tiny_model("llama", seed=1)
    other.save_pretrained(folder, variant="other", max_shard_size=shard)
    close(offloaded(folder, variant="other")(IDS).logits, other(IDS).logits)


def test_models_made_in_inference_mode(folder):
    with torch.inference_mode():
        model, resident, made_inside = offloaded(folder), wb.load(folder), tiny_model("llama")
        assert torch.equal(model.lm_head.weight.to("cpu", torch.half), resident.lm_head.weight.half())
        close(*(wb.capture(m, ROWS, "post_mlp")["post_mlp"] for m in (model, resident)))
        close(wb.offload(made_inside, 200_000, device="cpu")(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_autocast_keeps_no_copies_of_streamed_weights(folder):
    model = offloaded(folder)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            assert torch.equal(model(IDS).logits, wb.load(folder)(IDS).logits)
        assert torch.is_autocast_cache_enabled()
    assert model.offloading.bytes_moved >= 2 * model.offloading.streamed


@torch.no_grad()
def test_an_edit_to_any_row_changes_the_digest(folder):
    digests = set()
    for change in (1, 2):
        model = wb.load(folder)
        model.model.embed_tokens.weight[5, 5] += change
        for _ in range(2):
            wb.offload(model, 100_000, device="cpu")
        assert model.offloading.plan["tier"]["model.embed_tokens.weight"] == "disk"
        digests.add(weights_digest(model))
    assert len(digests) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there(folder):
    with pytest.raises(ValueError, match="no GPU"):
        wb.load(folder, memory="1GB", device="cuda")


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_leaves_the_model_usable_and_no_thread(folder, error, monkeypatch):
    model = offloaded(folder, 100_000)
    expected = model(IDS).logits

    def fail(*_):
        raise error

    with pytest.raises(error):
        wb.generate(model, IDS, wb.Hook("post_act", fail, 2))
    assert not our_threads()
    wb.describe(model)
    with monkeypatch.context() as patched, pytest.raises(error):  # noqa: PT012
        patched.setattr(type(model.model.layers[0].mlp), "forward", fail)
        wb.capture(model, ROWS, "post_mlp", batch_tokens=12)
    assert not our_threads()
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    "harm", [lambda file: os.truncate(file, 50_000), lambda file: file.write_bytes(file.read_bytes()), os.unlink]
)
def test_a_harmed_checkpoint_is_named(folder, harm):
    model = offloaded(folder, 100_000)
    model(IDS)
    harm(folder / "model.safetensors")
    with pytest.raises(OSError, match=r"model\.safetensors (was changed|is gone)"):
        model(IDS)
    assert not our_threads()


def test_bad_requests_change_nothing(folder):
    model = wb.load(folder)
    least = least_memory(partial(wb.offload, model, device="cpu"))
    for memory, message in ((least - 1, "too small"), ("plenty", "such as '4GB'"), (float("inf"), "such as")):
        with pytest.raises(ValueError, match=message):
            wb.offload(model, memory, device="cpu")
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    with pytest.raises(TypeError, match=r"wb\.load"):
        wb.offload(str(folder))
    del model
    os.truncate(folder / "model.safetensors", 50_000)
    with pytest.raises(OSError, match=r"model\.safetensors is damaged or cut short"):
        wb.load(folder, memory="1GB")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
@torch.no_grad()
def test_on_a_gpu_from_host_memory_and_from_disk(kind, tmp_path):
    tiny_model(kind).half().save_pretrained(tmp_path)
    resident, ids = wb.load(tmp_path, device="cuda"), IDS.cuda()
    for model in (wb.offload(wb.load(tmp_path, dtype="float16"), 200_000), wb.load(tmp_path, memory=200_000)):
        assert torch.equal(model(ids).logits, resident(ids).logits)
        assert torch.equal(model.generate(ids, max_new_tokens=8), resident.generate(ids, max_new_tokens=8))
        close(*(wb.capture(m, ROWS, "post_mlp", batch_tokens=14)["post_mlp"] for m in (model, resident)), 0.05)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_only_routed_experts_move_and_hot_ones_stay(kind, implementation, tmp_path):
    many = {"num_local_experts": 32} | ({"num_experts": 32} if kind == "qwen3_moe" else {})
    tiny_model(kind, **many).save_pretrained(tmp_path)
    resident = wb.load(tmp_path, experts_implementation=implementation)
    size = sum(weight.nbytes for weight in resident.parameters())
    model = wb.load(tmp_path, memory=size * 2 // 5, device="cpu", experts_implementation=implementation)
    report, stacks = model.offloading, sum(w.nbytes for w in resident.parameters() if w.ndim == 3)
    assert report.resident + report.buffers <= report.budget
    with torch.no_grad():
        for expected in (stacks * 2 // 32, 0):
            before = report.bytes_moved
            assert torch.equal(model(IDS[:1, :1]).logits, resident(IDS[:1, :1]).logits)
            assert report.bytes_moved - before == expected + 64 * 4  # and a row of the embedding
        for seed in range(8):  # other experts push those out
            assert torch.equal(*(each(random_ids(2, 3, seed // 3)).logits for each in (model, resident)))
        before, x = report.bytes_moved, torch.linspace(-1, 1, 64).view(1, 1, 64)
        model.model.layers[0].mlp(x)  # outside a call of the model, too, each is read once
        assert report.bytes_moved - before <= stacks * 2 // 32 // 4
    before = report.bytes_moved
    found = wb.capture(model, ROWS, "post_mlp", batch_tokens=12)
    assert report.bytes_moved - before < 1.5 * stacks
    xr.testing.assert_allclose(found, wb.capture(resident, ROWS, "post_mlp"), atol=1e-4)
    options = {"metric": wb.logit(3), "method": "attribution"}
    xr.testing.assert_allclose(
        *(wb.patch(m, IDS[0], IDS[1], "pre_block", **options) for m in (model, resident)), atol=1e-4
    )
