"""The token loop gives each text what transformers gives its prompt alone, and computes what texts share once."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.experiments.test_generate import ENDS, assert_activations_are_those_of_the_sequences
from tests.tiny import random_ids, tiny_model
from workbench.decoding import cache, sharing, step_attention, suitability
from workbench.decoding.token_loop import TokenLoop

VECTOR = torch.linspace(-1, 1, 64)
OPENING = random_ids(1, 20, seed=99)[0].tolist()
# Two openings that begin alike, prompts with none, and one that comes twice.
PROMPTS = [
    opening + random_ids(1, 1 + seed % 5, seed)[0].tolist()
    for seed, opening in enumerate([OPENING, OPENING[:9] + [7] * 6, OPENING, [], OPENING[:9] + [7] * 6, OPENING, []])
]
PROMPTS.append(PROMPTS[0])


@pytest.fixture(autouse=True, scope="module")
def _small_limits():
    """So that tiny prompts have prefixes that are held apart, rows that grow, and several calls of attention."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "LEAST_SPARED", 4)
        patch.setattr(sharing, "SHORTEST", 2)
        patch.setattr(cache, "_AHEAD_ON_CPU", 2)
        patch.setattr(step_attention, "_CALL_COST", {"cpu": 12})
        yield


@pytest.fixture
def products(llama, monkeypatch):
    """For each layer's MLP, how many tokens it has multiplied in each pass since the model was checked."""
    wb.generate(llama, PROMPTS, max_new_tokens=1)
    monkeypatch.setattr("workbench.decoding.with_own_loop.packs_alike", lambda *_: True)
    counts = {block.mlp.up_proj: [] for block in llama.model.layers}
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda self, x: counts.get(self, []).append(x[..., 0].numel()) or forward(self, x)
    )
    return list(counts.values())


def alone(model, prompts, hooks=(), **options):
    """transformers' new tokens for each prompt, and their log-probabilities."""
    texts, log_probs = [], []
    for prompt in prompts:
        with wb.PrecomputeContext(hooks=hooks).attach(model):
            out = model.generate(
                input_ids=torch.tensor([prompt]), output_logits=True, return_dict_in_generate=True, **options
            )
        texts.append(new := out.sequences[0, len(prompt) :].tolist())
        log_probs.append([float(x[0].log_softmax(-1)[token]) for x, token in zip(out.logits, new, strict=False)])
    return texts, log_probs


def distinct_tokens(prompts):
    """Each prefix once, but every prompt's own last token."""
    return len({tuple(prompt[:stop]) for prompt in prompts for stop in range(1, len(prompt))}) + len(prompts)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        *((kind, None) for kind in ("gpt2", "llama", "mistral", "gpt_neox", "opt", "qwen3_moe", "deepseek_v3")),
        *((kind, None) for kind in ("llama4_text", "gemma4_text", "olmo2", "phi3")),
        *((kind, "eager") for kind in ("gemma2", "gpt_oss")),
    ],
)
def test_texts_and_log_probs_are_those_of_transformers(kind, attention, monkeypatch):
    model, hook = tiny_model(kind, attn_implementation=attention), wb.steer("post_mlp", VECTOR, 1, positions="response")
    options = {"max_new_tokens": 9, "eos_token_id": ENDS}
    texts, log_probs = alone(model, PROMPTS, hook, **options)
    monkeypatch.setattr("workbench.experiments.generate.generate_batch", None)  # it must not fall back
    out = wb.generate(model, PROMPTS, hook, "post_mlp", batch_size=4, log_probs=True, **options)
    assert out.token_ids == texts
    close(np.concatenate(out.log_probs), np.concatenate(log_probs))
    fixed = [wb.steer("post_mlp", VECTOR, 1, positions=range(len(prompt) - 1, 99)) for prompt in PROMPTS]
    for sample in (0, 4):
        expected = wb.capture(model, PROMPTS[sample] + texts[sample], "post_mlp", hooks=fixed[sample])["post_mlp"]
        close(out.activations["post_mlp"].isel(token=out.activations["sample"].values == sample), expected)


MODELS = {kind: tiny_model(kind) for kind in ("gpt2", "mistral", "qwen3")}
EDITS = [
    wb.steer("post_mlp", VECTOR, 2, positions=-1),
    wb.steer("pre_block", VECTOR, 1, positions="prompt"),
    wb.ablate("key_states", 1, heads=0, positions=[0, 3, 6]),
    wb.ablate("attn_probs", 2, heads=1),
    wb.Hook("post_attn", lambda x, ctx: x + 0.02 * ctx.positions[..., None] * VECTOR, 0, tokenwise=True),
    wb.Hook("post_mlp", lambda x, _: x * torch.linspace(2, 1, x.shape[1])[:, None], 1),
    wb.Hook("logits", lambda x, _: x.roll(1, -1)),
]


@settings(max_examples=40)
@given(
    st.sampled_from(list(MODELS)),
    st.lists(st.lists(st.integers(4, 5), min_size=1, max_size=10), min_size=1, max_size=6),
    st.lists(st.sampled_from(EDITS), max_size=2, unique_by=id),
    st.sampled_from([None, 1, 2, 3]),
    st.sampled_from([None, 6]),
    st.sampled_from(
        [{}, {"repetition_penalty": 2.0, "min_new_tokens": 2}, {"no_repeat_ngram_size": 2, "min_length": 6}]
    ),
)
def test_any_company_gives_each_prompt_its_own_text(kind, prompts, hooks, batch_size, batch_tokens, options):
    options = options | {"max_new_tokens": 5, "eos_token_id": ENDS}
    texts, log_probs = alone(MODELS[kind], prompts, hooks, **options)
    sizes = {"batch_size": batch_size, "batch_tokens": batch_tokens}
    out = wb.generate(MODELS[kind], prompts, hooks, log_probs=True, **sizes, **options)
    assert out.token_ids == texts
    close(np.concatenate(out.log_probs), np.concatenate(log_probs))


@pytest.mark.parametrize("variables", [["post_mlp", "value_states"], ["attn_probs"], ["unreduced_loss"], ["lm_head"]])
def test_captures_of_shared_and_waiting_prompts(llama, variables):
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 2, "max_new_tokens": 6, "eos_token_id": ENDS}
    out = wb.generate(llama, PROMPTS, capture=variables, batch_size=3, **options)
    assert_activations_are_those_of_the_sequences(llama, out, PROMPTS, variables)


def test_a_prefix_is_computed_once_and_finished_rows_leave(llama, products):
    out = wb.generate(llama, PROMPTS, batch_size=3, max_new_tokens=9, eos_token_id=ENDS)
    lengths = list(map(len, out.token_ids))
    assert len(set(lengths)) > 2
    assert sum(products[0]) <= distinct_tokens(PROMPTS) + sum(lengths) - len(lengths) + 1
    assert len(products[0]) < sum(lengths) / 3 + max(lengths)  # waiting prompts join the passes of the others


def test_a_prefix_is_held_once(llama, monkeypatch):
    step, held = TokenLoop.step, []

    def counting(loop):
        texts = step(loop)
        prefixes = {prefix for path in loop._cache.paths.values() for prefix in path.prefixes}
        held.append(np.prod(loop._cache.room) + sum(prefix.states[0][0].shape[1] for prefix in prefixes))
        return texts

    monkeypatch.setattr(TokenLoop, "step", counting)
    wb.generate(llama, [*random_ids(1, 200)[0].tolist()], do_sample=True, num_return_sequences=30, max_new_tokens=3)
    assert 199 < max(held) <= 199 + 30 * 4


@pytest.mark.parametrize("positions", [None, "response"])
def test_strengths_share_what_the_edit_has_not_reached(llama, products, positions):
    strengths, options = [-2.0, -1.0, 0.0, 3.0], {"max_new_tokens": 1, "positions": positions}
    wb.steering_sweep(llama, OPENING, "post_mlp", VECTOR, strengths, layers=1, **options)
    assert list(map(sum, products)) == [20, 20, *[4 * 20 if positions is None else 19 + 4] * 2]
    sweep = wb.steering_sweep(llama, PROMPTS, "post_mlp", VECTOR, strengths, 1, positions=positions, max_new_tokens=4)
    for index, strength in enumerate(strengths):
        texts, _ = alone(llama, PROMPTS, wb.steer("post_mlp", VECTOR, 1, strength, positions), max_new_tokens=4)
        assert [[token for token in row if token >= 0] for row in sweep["token_id"].values[:, index]] == texts


def test_a_row_that_overflows_harms_no_other(llama):
    hook = wb.steer("post_mlp", VECTOR * 1e30, 0, strength=[1e30, *[0] * (len(PROMPTS) - 1)])
    out = wb.generate(llama, PROMPTS, hook, batch_size=2, max_new_tokens=4)
    assert out.token_ids[1:] == alone(llama, PROMPTS[1:], max_new_tokens=4)[0]
    with pytest.raises(ValueError, match="No token can follow prompt 0"):
        wb.generate(llama, PROMPTS, hook, do_sample=True)


def test_functions_that_hand_values_from_layer_to_layer(llama):
    def keep(x, ctx):
        ctx.context["early"] = x

    hooks = [wb.Hook("post_mlp", keep, 0), wb.Hook("post_mlp", lambda x, ctx: x + 3 * ctx.context["early"], 2)]
    options = {"max_new_tokens": 6, "eos_token_id": ENDS}
    assert (
        wb.generate(llama, PROMPTS, hooks, batch_size=3, **options).token_ids
        == alone(llama, PROMPTS, hooks, **options)[0]
    )


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
def test_windows_hold_beyond_the_longest_packed_row(kind, monkeypatch):
    monkeypatch.setattr("workbench.engine.shortcuts.MOST_PACKED", 24)
    model, options = tiny_model(kind), {"max_new_tokens": 20, "eos_token_id": None}
    monkeypatch.setattr("workbench.experiments.generate.generate_batch", None)
    assert wb.generate(model, PROMPTS, **options).token_ids == alone(model, PROMPTS, **options)[0]


def test_the_batch_is_as_large_as_memory_allows(llama, products, monkeypatch):
    options = {"max_new_tokens": 100, "eos_token_id": None}
    prompts, row = random_ids(6, 4).tolist(), 104 * 4 * 2 * 2 * 16 * 4
    monkeypatch.setattr(suitability, "free_memory_on", lambda _: 3.5 * row / suitability._SHARE_OF_MEMORY)
    wb.generate(llama, prompts, **options)
    assert set(products[0]) == {3 * 4, 3}


def test_an_offloaded_model_brings_its_weights_once_a_step(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model, options = wb.load(tmp_path, memory=250_000, device="cpu", draft=False), {"eos_token_id": None}
    expected = wb.generate(model, PROMPTS, max_new_tokens=10, **options).token_ids
    before = model.offloading.bytes_moved
    assert wb.generate(model, PROMPTS * 10, max_new_tokens=10, **options).token_ids == expected * 10
    assert model.offloading.bytes_moved - before < 11 * model.offloading.streamed
    assert expected == alone(wb.load(tmp_path), PROMPTS, max_new_tokens=10, **options)[0]
