"""`matrices`, `composition` and `unembed`, against weights that are cut up by hand for each family."""

import copy
import functools
import itertools

import numpy as np
import peft
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.anatomy.test_handwritten import Model
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded

IDS = random_ids(2, 6)
LIKE_LLAMA = ["llama", "qwen3", "gemma2", "olmo2", "granite", "cohere"]
FAMILIES = ["gpt2", "opt", "gpt_neox", "bloom", "falcon", "gpt_bigcode", "codegen", "phi3", "qwen3_next", *LIKE_LLAMA]
shared = functools.cache(tiny_model)


def block_by_hand(model, layer):
    """Queries, keys and values as (head * head_dim, hidden); then the output, and the MLP's in, gate and out."""
    kind, base = model.config.model_type, model.base_model
    blocks = base.h if hasattr(base, "h") else base.decoder.layers if kind == "opt" else base.layers
    w = {name.removesuffix(".weight"): x.detach().float() for name, x in blocks[layer].named_parameters()}
    if kind == "gpt2":
        return *w["attn.c_attn"].T.chunk(3), w["attn.c_proj"].T, w["mlp.c_fc"].T, None, w["mlp.c_proj"].T
    if kind == "gpt_bigcode":
        return *w["attn.c_attn"].split([64, 16, 16]), w["attn.c_proj"], w["mlp.c_fc"], None, w["mlp.c_proj"]
    if kind == "opt":
        return *(w[f"self_attn.{x}_proj"] for x in ("q", "k", "v", "out")), w["fc1"], None, w["fc2"]
    if kind == "codegen":
        q, v, k = w["attn.qkv_proj"].view(4, 3, 16, 64).unbind(1)
        return q, k, v, w["attn.out_proj"], w["mlp.fc_in"], None, w["mlp.fc_out"]
    if kind in ("gpt_neox", "bloom", "falcon"):
        name = "attention" if kind == "gpt_neox" else "self_attention"
        fused = w[f"{name}.query_key_value"]
        qkv = fused.split([64, 16, 16]) if kind == "falcon" else fused.view(4, 3, 16, 64).unbind(1)
        return *qkv, w[f"{name}.dense"], w["mlp.dense_h_to_4h"], None, w["mlp.dense_4h_to_h"]
    if kind == "phi3":
        gate, up = w["mlp.gate_up_proj"].chunk(2)
        return *w["self_attn.qkv_proj"].split([64, 32, 32]), w["self_attn.o_proj"], up, gate, w["mlp.down_proj"]
    q, k, v, o = (w[f"self_attn.{x}_proj"] for x in "qkvo")
    if kind == "qwen3_next":  # each head's query is followed by its gate, and the MLP has experts
        return q.view(4, 2, 16, 64)[:, 0], k, v, o, None, None, None
    return q, k, v, o, w["mlp.up_proj"], w["mlp.gate_proj"], w["mlp.down_proj"]


def by_hand(model, layer):
    q, k, v, o, *mlp = block_by_hand(model, layer)
    found = {name: x.reshape(-1, 16, 64).mT for name, x in {"query": q, "key": k, "value": v}.items()}
    found["output"] = o.T.reshape(4, 16, 64)
    found |= {name: x.T for name, x in zip(("mlp_in", "mlp_gate", "mlp_out"), mlp, strict=True) if x is not None}
    return found | {"embed": model.get_input_embeddings().weight, "unembed": model.get_output_embeddings().weight.T}


def composition_by_hand(sender, receiver, into):
    def products(w):
        key, value = (w[name].repeat_interleave(4 // len(w[name]), 0).double() for name in ("key", "value"))
        query_key = w["query"].double() @ key.mT
        return {"query": query_key, "key": query_key.mT, "value": value @ w["output"].double()}

    written, read = products(sender)["value"][:, None], products(receiver)[into]
    norm = torch.linalg.matrix_norm
    return norm(written @ read) / (norm(written) * norm(read))


@pytest.mark.parametrize("kind", FAMILIES)
def test_matrices_are_the_weights_cut_up_by_hand(kind):
    model = shared(kind)
    found, expected = wb.matrices(model).sel(layer=3), by_hand(model, 3)
    assert set(found) == set(expected)
    for name, matrix in expected.items():
        np.testing.assert_array_equal(found[name], matrix.detach(), name)
    assert ("missing_mlp_gate" in found.attrs) == ("mlp_gate" not in expected)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "bloom", "falcon", "phi3", "llama", "gemma2", "cohere", "olmo2"])
def test_with_folded_norms_the_matrices_read_the_stream(kind):
    model = shared(kind)
    plain, folded = (wb.matrices(model, layers=3, fold_norm=fold).squeeze("layer") for fold in (False, True))
    between = "post_attn" if "post_attn" in wb.describe(model).variables else "pre_block"
    places = {
        "query": ("pre_block", "pre_attn"),
        "value": ("pre_block", "pre_attn"),
        "mlp_in": (between, "pre_mlp"),
        "unembed": ("post_mlp", "post_final_layer_norm"),
    }
    acts = wb.capture(model, IDS, [*itertools.chain(*places.values()), "post_act", "mlp_residual"], layers=3)
    acts = acts.squeeze("layer", drop=True)
    for name, (stream, normed) in places.items():
        x = acts[stream]
        is_layer_norm = kind in ("gpt2", "opt", "bloom", "falcon", "cohere")
        size = np.sqrt((x.var("hidden") if is_layer_norm else (x**2).mean("hidden")) + 1e-6)
        size = 1 if kind == "olmo2" and name != "unembed" else size  # its norms come after the branches
        bias = xr.dot(acts[normed], plain[name], dim="hidden") - xr.dot(x / size, folded[name], dim="hidden")
        assert float(bias.std("token").max()) < 1e-3, name
    written = xr.dot(acts.post_act, folded.mlp_out, dim="neuron")
    if kind in ("gemma2", "olmo2"):
        size = np.sqrt((xr.dot(acts.post_act, plain.mlp_out, dim="neuron") ** 2).mean("hidden"))
        close(written / size, acts.mlp_residual, 1e-3)
    else:
        close(folded.mlp_out, plain.mlp_out, 0)


@given(st.data())
def test_any_selection_is_that_part_of_the_whole(data):
    lazy = wb.matrices(shared("gpt_neox"))[data.draw(st.sampled_from(["key", "output", "mlp_in", "embed", "unembed"]))]
    picks = {
        dim: data.draw(st.integers(-size, size - 1) | st.slices(size) | st.lists(st.integers(0, size - 1), min_size=1))
        for dim, size in lazy.sizes.items()
    }
    xr.testing.assert_identical(lazy.isel(picks).compute(), lazy.compute().isel(picks))


def test_values_are_read_late_and_are_copies():
    model = tiny_model("llama")
    weight, found = model.model.layers[1].mlp.down_proj.weight.detach(), wb.matrices(model).copy(deep=True)
    weight.fill_(2)
    found.mlp_out.sel(layer=1).values[:] = 0
    assert (found.mlp_out.sel(layer=1) == 2).all()
    assert (weight == 2).all()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie)")
def test_an_adapter_is_part_of_the_matrices(kind, dtype):
    targets = ["c_attn", "c_proj", "c_fc"] if kind == "gpt2" else ["q_proj", "o_proj", "up_proj", "embed_tokens"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, use_dora=kind == "llama")
    base = tiny_model(kind, tie_word_embeddings=False).to(dtype)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    merged, found = copy.deepcopy(model).float().merge_and_unload(), wb.matrices(model)
    for name, matrix in by_hand(merged, 2).items():
        close(found.sel(layer=2)[name], matrix, 1e-4 if dtype == torch.float32 or kind != "llama" else 1e-2)
    with model.disable_adapter():
        close(wb.matrices(model).query.sel(layer=2), by_hand(base, 2)["query"], 1e-6)


@pytest.mark.parametrize("way", ["bfloat16", "float16", "offloaded", "device_map"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_however_the_weights_are_held(kind, way, tmp_path):
    model = tiny_model(kind, tie_word_embeddings=False).to(torch.float16 if way == "float16" else torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    exact = copy.deepcopy(model).float()
    if way == "offloaded":
        model = offloaded(tmp_path / "model")
    elif way == "device_map":
        places = {name: "cpu" if name == "lm_head" else "disk" for name, _ in model.named_children()}
        model = wb.load(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload", dtype="bfloat16")
    for call in (wb.matrices, lambda m, **o: wb.composition(m, "key", **o)):
        xr.testing.assert_allclose(*(call(m, fold_norm=True).compute() for m in (model, exact)), atol=1e-5)
    direction = torch.randn(64)
    close(*(wb.unembed(m, direction, fold_norm=True).top_logit for m in (model, exact)))


def test_a_handwritten_model():
    model = Model("fused", {})
    found = wb.matrices(model)
    close(found.key.sel(layer=1), model.blocks[1].qkv.weight[16:32].view(4, 4, 16).mT, 0)
    close(found.mlp_out.sel(layer=0), model.blocks[0].mlp[2].weight.T, 0)
    with pytest.raises(ValueError, match="no norm can be folded in, since `rms_norm`"):
        wb.matrices(model, "query", fold_norm=True)


def test_what_cannot_be_had_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="no mlp_in matrix: a mixture of experts"):
        wb.matrices(shared("mixtral"), "mlp_in")
    latent = wb.matrices(shared("deepseek_v3"))
    assert "no one linear layer makes key_states" in latent.missing_key
    assert "in layers [1, 2, 3], a mixture" in latent.missing_mlp_out
    assert latent.mlp_out.notnull().all(["neuron", "hidden"]).values.tolist() == [True, False, False, False]
    with pytest.raises(ValueError, match=r"needs the value matrix of layer 0, but no one linear layer"):
        wb.composition(shared("deepseek_v3"), "key")
    with pytest.raises(ValueError, match="no heads to compose"):
        wb.composition(shared("mamba"), "key")
    with pytest.raises(ValueError, match="32 entries and the stream 64"):
        wb.unembed(tiny_model("opt", word_embed_proj_dim=32), torch.ones(64))
    with pytest.raises(ValueError, match="No matrix was found"):
        wb.matrices(nn.Linear(3, 3))


def test_a_layer_that_only_looks_linear_is_refused():
    class Bent(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = tiny_model("llama")
    model.model.layers[0].self_attn.v_proj = Bent(64, 32)
    with pytest.raises(ValueError, match="Bent does not compute x @ W"):
        wb.matrices(model).value.load()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda m: wb.matrices(m, "W_Q"), "takes some of query"),
        (lambda m: wb.matrices(m, layers=4), "no layer 4"),
        (lambda m: wb.matrices(m, "embed", layers=0), "takes no `layers`"),
        (lambda m: wb.matrices(m, fold_norm="yes"), "True or False"),
        (lambda m: wb.composition(m, "k"), "'query', 'key' or 'value'"),
        (lambda m: wb.unembed(m, torch.ones(63)), "64 entries"),
        (lambda m: wb.unembed(m, " Paris"), "vectors of numbers"),
        (lambda m: wb.unembed(m, torch.ones(64), top_k=129), "top_k must be"),
        (lambda m: wb.unembed(m, wb.matrices(m)), "one of its arrays"),
    ],
)
def test_bad_arguments(call, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        call(shared("llama"))


@pytest.mark.parametrize("into", ["query", "key", "value"])
@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "bloom", "falcon", "codegen", "phi3", "llama", "gemma2"])
def test_composition_is_that_of_the_whole_products(kind, into):
    model = shared(kind)
    scores = wb.composition(model, into)
    assert scores.dims == ("sender_layer", "sender_head", "layer", "head")
    assert (scores.notnull() == (scores.sender_layer < scores.layer)).all()
    for sender, layer in itertools.combinations(range(4), 2):
        expected = composition_by_hand(by_hand(model, sender), by_hand(model, layer), into)
        close(scores.sel(sender_layer=sender, layer=layer), expected, 1e-5)
    some = {"sender_layer": [0, 2], "layer": [1, 2]}
    xr.testing.assert_allclose(wb.composition(model, into, sender_layers=[2, 0], layers=[1, -2]), scores.sel(some))


def test_composition_of_heads_without_full_rank_and_with_folded_norms():
    model = tiny_model("llama")
    values = model.model.layers[0].self_attn.v_proj.weight.detach()
    values[1:16], values[16:] = values[0], 0
    folded, scores = wb.matrices(model, fold_norm=True), wb.composition(model, "value", fold_norm=True)
    sender, receiver = ({name: torch.tensor(x.values) for name, x in folded.sel(layer=n).items()} for n in (0, 2))
    close(scores.sel(sender_layer=0, layer=2), composition_by_hand(sender, receiver, "value").nan_to_num(0), 1e-5)
    assert wb.composition(model, "key", layers=0).isnull().all()


def test_composition_makes_no_matrix_of_the_streams_width_squared():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            seen.add(getattr(result, "shape", ())[-2:])
            return result

    model, seen = tiny_model("llama", hidden_size=80), set()
    with Shapes():
        wb.composition(model, "key", fold_norm=True)
    assert (16, 80) in seen
    assert (80, 80) not in seen


def test_the_previous_token_head_of_gpt2_feeds_the_keys_of_its_induction_heads(gpt2):
    scores = wb.composition(gpt2, "key", layers=[5, 6], fold_norm=True)
    for layer, head in ((5, 1), (5, 5), (6, 9)):
        assert scores.sel(layer=layer, head=head).to_series().idxmax() == (4, 11)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "bloom", "falcon", "phi3", "llama", "gemma2", "mamba"])
@pytest.mark.parametrize("fold_norm", [False, True])
@torch.no_grad()
def test_unembed_gives_both_ends_of_the_logits(kind, fold_norm, monkeypatch):
    monkeypatch.setattr("workbench.experiments.unembedding._TOKENS_AT_ONCE", 62)
    monkeypatch.setattr("workbench.experiments.unembedding._ROWS_AT_ONCE", 4)
    model, x = shared(kind), torch.randn(2, 3, 64) + 1
    found = wb.unembed(model, x, top_k=7, fold_norm=fold_norm)
    if fold_norm:
        norm = [m for path, m in model.named_modules() if "Norm" in type(m).__name__ and path.count(".") < 3][-1]
        x = x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x
        x = x * (norm.weight + (kind == "gemma2"))
    logits = x @ model.get_output_embeddings().weight.T
    for end, expected in (("top", logits.topk(7)), ("bottom", logits.topk(7, largest=False))):
        close(found[f"{end}_logit"], expected.values)
        np.testing.assert_array_equal(found[f"{end}_id"], expected.indices)


def test_unembed_keeps_the_labels_of_its_directions():
    model = shared("deepseek_v3")
    neurons = wb.matrices(model).mlp_out.sel(layer=[0, 1], neuron=[5, 9]).transpose("hidden", ...)
    found = wb.unembed(model, neurons, top_k=3)
    assert found.top_id.dims == ("layer", "neuron", "rank")
    one = wb.unembed(model, neurons.sel(layer=0, neuron=9).values.tolist(), top_k=3)
    close(found.bottom_logit.sel(layer=0, neuron=9), one.bottom_logit)
    assert (found.top_id.sel(layer=1) == -1).all()
    assert found.top_logit.sel(layer=1).isnull().all()
