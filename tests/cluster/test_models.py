"""A model computes on workers what it computes here, whatever was done to it."""

import copy
import gc
import os
import shutil
import threading

import peft
import pytest
import torch
import xarray as xr
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import workbench as wb
from tests.execution.test_precision import CALLS, narrow, same
from tests.tiny import random_ids, tiny_model

IDS = random_ids(16, 12)


def same_on_workers(client, model, **options):
    acts = wb.capture(model, IDS, "logits", client=client, **options)
    xr.testing.assert_allclose(acts, wb.capture(model, IDS, "logits", **options), atol=2e-5)
    return acts


def on_each_worker(client, model, note):
    """`note(the worker's model)` by process."""
    pctx = wb.PrecomputeContext(hooks=wb.Hook("logits", lambda x, ctx: ctx.log(notes=(os.getpid(), note(model)))))
    for _ in range(50):
        wb.capture(model, IDS, "logits", hooks=pctx, client=client, batch_tokens=12)
        if len(notes := dict(pctx.logs["notes"][None])) == 2:
            return list(notes.values())
    raise AssertionError("One worker never got a task.")


def count_loads(model, file):
    def load_and_note(load=model.loaded_by, **options):
        with file.open("a") as stream:
            stream.write(f"{os.getpid()}\n")
        return load(**options)

    model.loaded_by = load_and_note


def test_each_worker_loads_a_model_once_and_is_sent_only_what_was_edited(client, checkpoint, tmp_path, sent):
    count_loads(model := wb.load(checkpoint), tmp_path / "loads")
    assert set(on_each_worker(client, model, id)) == set(on_each_worker(client, model, id))
    before = same_on_workers(client, model)
    assert sent == []
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data[[0, 1]] = weight.data[[1, 0]]  # no sum, and no count of writes, shows this
    assert abs(same_on_workers(client, model) - before)["logits"].max() > 1e-2
    assert set(sent) == {weight.nbytes}
    assert len(sent) <= 2
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) == 2


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def test_edits_of_every_kind_reach_the_workers(client, checkpoint):
    model = wb.load(checkpoint)
    layer, last = model.model.layers[0], same_on_workers(client, model)
    model(IDS, output_hidden_states=True)  # transformers leaves hooks of its own behind
    model.train()
    model.set_attn_implementation("eager")
    for edit in (
        lambda: model.model.rotary_emb.inv_freq.mul_(3),
        lambda: setattr(layer.self_attn, "scaling", 1.0),
        lambda: setattr(layer, "mlp", Doubled(layer.mlp)),
        lambda: setattr(model.config, "num_hidden_layers", 1),
        lambda: layer.mlp.register_forward_hook(lambda module, args, output: -output),
    ):
        edit()
        earlier, last = last, same_on_workers(client, model)
        assert abs(last - earlier)["logits"].max() > 1e-2
    assert model.training


def test_an_adapter_is_sent_without_its_base(client, checkpoint, sent):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(wb.load(checkpoint), config)
    adapted = same_on_workers(client, model)
    assert set(sent) == {2 * 64 * 4}
    with model.disable_adapter():
        assert abs(same_on_workers(client, model) - adapted)["logits"].max() > 1e-2


def test_an_offloaded_model_is_offloaded_on_workers(client, checkpoint, sent):
    model = wb.load(checkpoint, memory="250kB", device="cpu")
    assert (
        on_each_worker(client, model, lambda own: (own.offloading.budget, own.offloading.streamed > 0))
        == [(250_000, True)] * 2
    )
    same_on_workers(client, model)
    assert sent == []
    edited = wb.load(checkpoint)
    edited.lm_head.weight.data[-1] += 1
    same_on_workers(client, wb.offload(edited, "250kB", device="cpu"))
    assert set(sent) == {edited.lm_head.weight.nbytes}
    same_on_workers(client, wb.load(checkpoint))


def test_a_checkpoint_that_was_replaced_or_deleted_does_not_matter(client, checkpoint, tmp_path):
    replaced = wb.load(checkpoint, dtype="float64")
    shutil.rmtree(checkpoint)
    tiny_model("llama", seed=77, num_hidden_layers=2).save_pretrained(checkpoint)
    same_on_workers(client, replaced)
    deleted = wb.load(checkpoint)
    shutil.rmtree(checkpoint)
    same_on_workers(client, deleted)


def test_a_folder_may_be_saved_over_between_two_offloaded_loads(client, checkpoint, sent):
    on_each_worker(client, wb.load(checkpoint, memory="250kB", device="cpu"), id)
    tuned = copy.deepcopy(wb.load(checkpoint))
    tuned.lm_head.weight.data *= 2
    tuned.save_pretrained(checkpoint)
    same_on_workers(client, wb.load(checkpoint, memory="250kB", device="cpu"))
    assert sent == []


def test_a_worker_lets_go_of_the_model_before(client, model):
    def models_alive(_):
        gc.collect()
        return sorted(
            type(x).__name__
            for x in gc.get_objects()
            if type(x).__name__.endswith("ForCausalLM") and isinstance(x, nn.Module)
        )

    on_each_worker(client, model, id)
    on_each_worker(client, wb.load(tiny_model("opt", num_hidden_layers=1)), id)
    assert list(client.run(models_alive, None).values()) == [["OPTForCausalLM"]] * 2


def test_autocast_holds_on_workers(client, model):
    with torch.autocast("cpu", torch.bfloat16):
        there, here = (wb.capture(model, IDS[:1], "logits", client=where) for where in (client, None))
    xr.testing.assert_equal(there, here)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_workers_widen_a_16_bit_model(client, call):
    model, hook = narrow(), wb.steer("post_mlp", torch.ones(64).bfloat16(), 0, 0.1)
    there, fast = (call(model, hooks=hook, client=client, precision=name) for name in ("float32", "model"))
    same(there, call(model.float(), hooks=hook))
    assert fast.attrs["precision"] == "bfloat16"
    assert not fast.equals(there)


def test_what_cannot_be_sent_is_refused(client, model, monkeypatch):
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(ValueError, match="global torch hook"),
    ):
        wb.capture(model, IDS, "logits", client=client)
    with monkeypatch.context() as patched:
        patched.setattr(model, "guard", threading.Lock(), raising=False)
        with pytest.raises(TypeError, match=r"Cannot send the model to workers.*lock"):
            wb.capture(model, IDS, "logits", client=client)
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    with pytest.raises(RuntimeError, match="another output on a worker"):
        wb.capture(model, IDS, "logits", client=client)
