"""`head_output` in every call. `tests/by_hand.py` has it too, so the tests of all variables hold it to plain torch."""

import copy
import functools

import peft
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded
from workbench.anatomy.head_outputs import HeadTap

IDS = random_ids(2, 7)
ROWS = [IDS[0, :3], IDS[0], IDS[1, :5], IDS[1]]
CORRUPT = [torch.cat([row[:1], torch.tensor([9]), row[2:]]) for row in ROWS]
METRIC = wb.logit_diff(5, 6)
PROJECTIONS = {
    "gpt2": "transformer.h.3.attn.c_proj",
    "opt": "model.decoder.layers.3.self_attn.out_proj",
    "gpt_neox": "gpt_neox.layers.3.attention.dense",
    "gptj": "transformer.h.3.attn.out_proj",
    **dict.fromkeys(["bloom", "falcon"], "transformer.h.3.self_attention.dense"),
    **dict.fromkeys(["llama", "granite", "gemma2", "olmo2", "qwen3_next"], "model.layers.3.self_attn.o_proj"),
}


@functools.cache
def shared(kind):
    return tiny_model(kind, **{"residual_multiplier": 0.3} if kind == "granite" else {})


@pytest.mark.parametrize("kind", PROJECTIONS)
@torch.no_grad()
def test_it_is_each_heads_part_of_what_attention_adds(kind):
    model, seen = shared(kind), []
    projection = model.get_submodule(PROJECTIONS[kind])
    with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for row in ROWS:
            model(row[None])
    matrix, x = projection.weight if kind == "gpt2" else projection.weight.T, torch.cat(seen)
    expected = torch.einsum("nhc,hcd->nhd", x.view(-1, 4, 16), matrix.reshape(4, 16, 64))
    if kind in ("gemma2", "olmo2"):
        gain = model.model.layers[3].post_attention_layernorm.weight + (kind == "gemma2")
        expected *= gain * ((x @ matrix).square().mean(-1) + model.config.rms_norm_eps).rsqrt()[:, None, None]
    acts = wb.capture(model, ROWS, ["head_output", "attn_residual"], layers=3).squeeze("layer")
    assert acts.head_output.dims == ("token", "head", "hidden")
    close(acts.head_output, expected * (0.3 if kind == "granite" else 1))
    bias = torch.zeros(64) if projection.bias is None else projection.bias
    close(acts.attn_residual - acts.head_output.sum("head"), bias.expand(len(x), -1))


@given(st.sampled_from(list(PROJECTIONS)), st.integers(0, 3), st.integers(-3, 2))
def test_a_vector_added_to_one_head_is_added_to_the_stream(kind, head, position):
    vector = torch.linspace(-1, 1, 64)
    one_head = torch.zeros(4, 64).index_copy(0, torch.tensor(head), vector[None])
    edits = (
        wb.steer("head_output", one_head, 3, positions=position),
        wb.steer("attn_residual", vector, 3, positions=position),
    )
    close(*(wb.capture(shared(kind), ROWS, "logits", hooks=edit).logits for edit in edits))


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("kind", ["gpt2", "bloom", "granite"])
def test_patching_it_is_patching_the_weighted_values(kind, method):
    options = {"over": ["layer", "position", "head"], "metric": METRIC, "method": method}
    close(*(wb.patch(shared(kind), ROWS, CORRUPT, name, **options) for name in ("head_output", "attn_weighted_values")))


@pytest.mark.parametrize("kind", ["llama", "bloom", "gemma2"])
def test_in_generation(kind):
    model, options = shared(kind), {"max_new_tokens": 4, "eos_token_id": None}
    edit = wb.ablate("head_output", heads=[(1, 2), (2, 0)])
    out = wb.generate(model, ROWS, edit, capture="head_output", **options)
    with wb.PrecomputeContext(hooks=edit).attach(model):
        whole = [model.generate(row[None], use_cache=False, **options)[0] for row in ROWS]
    assert out.token_ids == [row[-4:].tolist() for row in whole]
    close(out.activations.head_output, wb.capture(model, whole, "head_output", hooks=edit).head_output)


def test_it_is_computed_only_when_asked_for(monkeypatch):
    model, layers, shares = tiny_model("llama"), [], HeadTap._shares
    monkeypatch.setattr(HeadTap, "_shares", lambda tap, *args: layers.append(tap._point.layer) or shares(tap, *args))
    wb.capture(model, ROWS, ["attn_weighted_values", "logits"])
    assert not layers
    wb.describe(model)
    layers.clear()
    wb.capture(model, IDS, "head_output", layers=2)
    assert layers == [2]


@pytest.mark.parametrize("way", ["adapter", "offloaded", "bfloat16"])
def test_however_the_weights_are_held(way, tmp_path):
    plain = tiny_model("gemma2").bfloat16().float()
    if way == "adapter":
        config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(plain, config)
        plain = copy.deepcopy(model).merge_and_unload()
    elif way == "offloaded":
        plain.save_pretrained(tmp_path)
        model = offloaded(tmp_path)
    else:
        model = copy.deepcopy(plain).bfloat16()
    found, expected = (wb.capture(m, ROWS, "head_output", layers=0).head_output for m in (model, plain))
    close(found, expected, 0.05 if way == "bfloat16" else 2e-4)
    for method in ("exact", "attribution"):
        options = {"over": ["layer", "head"], "metric": METRIC, "method": method}
        scores = (wb.patch(m, ROWS, CORRUPT, "head_output", **options) for m in (model, plain))
        xr.testing.assert_allclose(*scores, atol=2e-3)


def test_a_hook_on_the_projection_sees_an_edit_of_heads_once():
    model, seen = shared("llama"), []
    hooks = [wb.Hook(PROJECTIONS["llama"], lambda x, _: seen.append(x)), wb.ablate("head_output", 3)]
    wb.score(model, IDS, METRIC, hooks=hooks)
    close(torch.cat(seen), torch.zeros(2, 7, 64))


def test_heads_that_are_mixed_before_their_projection_are_refused():
    model = tiny_model("llama")
    attention = model.model.layers[1].self_attn

    class Mixing(torch.nn.Module):
        def __init__(self, projection):
            super().__init__()
            self.projection = projection

        def forward(self, x):
            return self.projection(x.roll(8, -1))

    attention.o_proj = Mixing(attention.o_proj)
    assert wb.describe(model).layers["head_output"] == (0, 2, 3)
    with pytest.raises(ValueError, match="does not get the heads side by side"):
        wb.capture(model, IDS, "head_output", layers=1)
    close(wb.matrices(model).output.sel(layer=1), attention.o_proj.projection.weight.T.roll(-8, 0).view(4, 16, 64), 0)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_edits_that_are_linear_do_to_all_heads_what_they_do_to_their_sum(kind):
    model, direction = tiny_model(kind), torch.randn(64)
    for name, weight in model.named_parameters():
        if name.endswith("attn.c_proj.bias"):
            weight.detach().zero_()
    edits = (wb.project_out(name, direction, positions=[1, -1]) for name in ("head_output", "attn_residual"))
    close(*(wb.capture(model, ROWS, "logits", hooks=edit).logits for edit in edits))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_through_an_edit_under_checkpointing(reentrant):
    def gradient(checkpointed):
        model = wb.load(tiny_model("gemma2")).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        hooks = wb.PrecomputeContext(hooks=wb.ablate("head_output", heads=[(1, 2)]))
        model(IDS, labels=IDS, use_cache=False, pctx=hooks).loss.backward()
        return model.model.layers[1].self_attn.o_proj.weight.grad

    close(gradient(True), gradient(False), 1e-5)
