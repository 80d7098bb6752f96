"""What fails the check is refused, a shortcut that fails is not taken, and checking leaves no mark."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import workbench as wb
from tests.architectures import compare_engine
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model

IDS = random_ids(2, 8)


def test_the_check_is_a_few_passes_once_and_leaves_no_mark(monkeypatch):
    model, passes = tiny_model("gpt2").train(), []
    model.transformer.h[1].eval()
    modes, weights = [m.training for m in model.modules()], [w.clone() for w in model.parameters()]
    forward = type(model.transformer.wte).forward
    monkeypatch.setattr(
        nn.Embedding, "forward", lambda *args: passes.append(args[0] is model.transformer.wte) or forward(*args)
    )
    state = torch.get_rng_state()
    for _ in range(2):
        with wb.PrecomputeContext(hooks=wb.Hook("post_mlp", print)).attach(model):
            assert sum(passes) == 3
    wb.describe(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert [m.training for m in model.modules()] == modes
    assert all(torch.equal(a, b) and a.grad is None for a, b in zip(model.parameters(), weights, strict=True))


def test_attention_with_an_unknown_twist_is_refused(monkeypatch):
    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda module, q, *rest, **kw: eager(module, 2 * q, *rest, **kw)
    )
    model = tiny_model("llama", attn_implementation="eager")
    described = wb.describe(model)
    assert "pattern times the values" in described.missing["attn_probs"]
    assert described.shortcuts["packing"]
    with pytest.raises(ValueError, match="no attn_probs: failed the check"):
        wb.capture(model, IDS, "attn_probs")
    compare_engine(model)


def test_residuals_that_do_not_sum_are_refused(monkeypatch):
    def forward(self, x, **kwargs):
        x = x.add(self.self_attn(self.input_layernorm(x), **kwargs)[0], alpha=0.5)
        return x + self.mlp(self.post_attention_layernorm(x))

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", forward)
    assert "do not sum" in wb.describe(tiny_model("llama")).missing["attn_residual"]


def test_packing_is_not_taken_where_an_mlp_mixes_tokens(monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x + nn.functional.pad(x, (0, 0, 1, -1)))
    )
    model = tiny_model("llama")
    assert wb.describe(model).shortcuts["packing"] == "it changes the output"
    compare_engine(model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 30}),
        ("llama4_text", {"attention_chunk_size": 30}),
        ("llama4_text", {"floor_scale": 32}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 30,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
            },
        ),
    ],
)
def test_what_only_long_rows_show_is_respected(kind, options):
    model, ids = tiny_model(kind, **options), random_ids(1, 70)[0]
    rows = [ids[:20], ids, ids[:50], ids[5:12]]
    assert wb.describe(model).shortcuts["packing"] is None
    close(wb.capture(model, rows, "logits")["logits"], torch.cat([model(row[None]).logits[0] for row in rows]).detach())


def test_weights_that_start_at_zero_hide_nothing():
    model = tiny_model("gpt2")
    for block in model.transformer.h:
        for projection in (block.attn.c_proj, block.mlp.c_proj):
            nn.init.zeros_(projection.weight)
    assert wb.describe(model).missing.keys() == {"router_logits"}


def test_a_changed_model_is_checked_again(llama):
    assert wb.describe(llama).layers["post_mlp"] == (0, 1, 2, 3)
    del llama.model.layers[3]
    assert wb.describe(llama).layers["post_mlp"] == (0, 1, 2)


def test_layers_that_lack_a_variable_or_are_narrower_read_as_nan():
    acts = wb.capture(tiny_model("jamba"), IDS, ["post_mlp", "attn_probs"])
    assert acts["attn_probs"].notnull().all(["token", "head", "key"]).values.tolist() == [False, True, False, True]
    with pytest.raises(ValueError, match=r"no attn_probs at layer 0.*Layers \[1, 3\] have it"):
        wb.capture(tiny_model("jamba"), IDS, "attn_probs", layers=0)
    acts = wb.capture(tiny_model("deepseek_v3", v_head_dim=12), IDS, ["key_states", "value_states"], layers=0)
    assert (
        acts["value_states"].notnull().all(["layer", "token", "kv_head"]).values.tolist() == [True] * 12 + [False] * 4
    )


def test_describe_as_text_and_table():
    model = tiny_model("gpt_neox")
    model.name_or_path = "<b>mine</b>"
    described, block = wb.describe(model), model.gpt_neox.layers[0]
    assert "(batch, head 4, position, head_dim 16)" in repr(described)
    assert "run in parallel" in repr(described)
    assert "&lt;b&gt;mine" in described._repr_html_()
    assert described.parts["parameters"].sum() == model.num_parameters() == described.parts["bytes"].sum() / 4
    mlp = sum(w.numel() for part in (block.mlp, block.post_attention_layernorm) for w in part.parameters())
    assert described.parts.loc["MLP", "parameters"] == 4 * mlp


@pytest.mark.parametrize("draw", [lambda x: torch.rand([]), lambda x: nn.functional.dropout(x, 0.5, training=True)])
def test_a_model_that_draws_while_it_is_checked_leaves_the_random_state(llama, draw):
    norm, state = llama.model.norm, torch.get_rng_state()
    norm.forward = lambda x: type(norm).forward(norm, x) + 0 * draw(x)
    wb.describe(llama)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_check_does_not_undo_another_threads_draws(llama):
    norm, drawn = llama.model.norm, []
    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        norm.forward = lambda x: drawn.append(pool.submit(torch.rand, []).result()) or type(norm).forward(norm, x)
        wb.describe(llama)
    drawn.append(torch.rand([]))
    torch.manual_seed(0)
    assert drawn == [torch.rand([]) for _ in drawn]


@pytest.mark.parametrize("failing_pass", [0, 1, 3])
def test_a_lack_of_memory_is_not_held_against_the_model(llama, failing_pass):
    norm, passes = llama.model.norm, itertools.count()

    def forward(x):
        if next(passes) == failing_pass:
            torch.empty(1 << 60, dtype=torch.uint8)
        return type(norm).forward(norm, x)

    norm.forward = forward
    with pytest.raises(RuntimeError, match="allocate"):
        wb.describe(llama)
    assert wb.describe(llama).missing.keys() == {"router_logits"}


@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_an_attention_function_that_was_assigned_to_the_table_still_runs_under_hooks(name):
    def doubled(*args, **kwargs):
        return 2 * sdpa_attention_forward(*args, **kwargs)[0], None

    ALL_ATTENTION_FUNCTIONS[name] = doubled
    try:
        model = wb.load(tiny_model("llama", attn_implementation=name))
        reading = wb.PrecomputeContext(hooks=wb.Hook("query_states", lambda *_: None))
        assert torch.equal(model(IDS, pctx=reading).logits, model(IDS).logits)
        assert "attn_probs" in wb.describe(model).missing
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]


def test_a_changed_config_or_forward_is_checked_again():
    model = tiny_model("mistral")
    compare_engine(model)
    model.config.sliding_window = 3
    compare_engine(model)
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: type(mlp).forward(mlp, x.cumsum(1))
    compare_engine(model)


def test_an_encoder_is_not_taken_for_causal_while_its_attention_is_silent():
    model = tiny_model("bert", is_decoder=False)
    for block in model.bert.encoder.layer:
        nn.init.zeros_(block.attention.output.dense.weight)
    assert "unreduced_loss" in wb.describe(model).missing
    assert wb.describe(model).shortcuts["packing"]


@pytest.mark.parametrize("variable", ["key_states", "value_states"])
@pytest.mark.parametrize("kind", ["gemma4_text", "doge"])
def test_an_edit_reaches_all_who_read_keys_and_values_with_or_without_a_cache(kind, variable):
    model, pctx = wb.load(tiny_model(kind)), wb.PrecomputeContext(hooks=wb.ablate(variable, 0))
    close(model(IDS, pctx=pctx, use_cache=False).logits, model(IDS, pctx=pctx, use_cache=True).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_scores_in_sixteen_bits_are_not_refused(dtype):
    assert wb.describe(wb.load("EleutherAI/pythia-70m", dtype=dtype)).layers["attn_probs"] == tuple(range(6))


def test_another_thread_may_run_the_model_during_the_check():
    model, done = tiny_model("llama"), threading.Event()
    ids = random_ids(1, 4)
    expected, outputs = model(ids).logits, []

    def keep_running():
        while not done.is_set():
            outputs.append(model(ids).logits.detach())

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_running)
        try:
            found = wb.describe(model)
        finally:
            done.set()
        other.result()
    assert found.variables == wb.describe(tiny_model("llama")).variables
    assert all(torch.equal(output, expected) for output in outputs)
