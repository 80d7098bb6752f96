"""A draft changes how many passes a generation takes, and nothing else."""

import peft
import pytest
import torch
import transformers
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.experiments.test_generate import Contrast
from tests.tiny import random_ids, tiny_model
from workbench.weights.drafts import LowBit, draft_size

PROMPT = random_ids(1, 6)
LONG = {"max_new_tokens": 40, "eos_token_id": None}


def offloaded(kind, folder, bits=8, **options):
    """The resident model, and the same in the smallest budget that has a draft of so many bits."""
    tiny_model(kind, **options).save_pretrained(folder)
    resident = wb.load(folder)
    size = sum(weight.nbytes for weight in resident.parameters())
    for percent in range(34, 100, 4):
        model = wb.load(folder, memory=size * percent // 100, device="cpu")
        if model.offloading.streamer.draft_bits == bits:
            report = model.offloading
            assert report.resident + report.buffers + report.draft <= report.budget
            return resident, model
    raise AssertionError("no budget has such a draft")


def plain(model, **options):
    return model.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), pad_token_id=0, **options)[0, 6:].tolist()


@given(st.integers(1, 300), st.integers(1, 200), st.sampled_from([(8, 0.02), (4, 0.25)]))
def test_low_bit_products_are_near_and_within_their_size(outputs, inputs, case):
    matrix, x = torch.randn(outputs, inputs), torch.randn(2, 8, inputs)
    low = LowBit(matrix, case[0])
    assert (low(x) - x @ matrix.T).norm() <= case[1] * (x @ matrix.T).norm()
    assert sum(x.nbytes for x in vars(low).values() if torch.is_tensor(x)) <= draft_size(matrix.shape, case[0])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "opt", "bloom", "falcon", "qwen3"])
def test_greedy_text_is_the_same_for_fewer_bytes(kind, tmp_path):
    resident, model = offloaded(kind, tmp_path)
    out = wb.generate(model, PROMPT, **LONG)
    assert out.token_ids == [plain(resident, **LONG)]
    drafted = out.timing.drafted
    assert (drafted.by, drafted.accepted + drafted.passes) == ("its own 8-bit weights", 39)
    assert drafted.passes < 13
    before = model.offloading.bytes_moved
    wb.generate(model, PROMPT, **LONG)
    assert model.offloading.bytes_moved - before < (drafted.passes + 3) * model.offloading.streamed


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("stop", [{"max_new_tokens": 30}, {"max_new_tokens": 1}, {"max_length": 20}, "end"])
def test_activations_are_the_true_models_under_edits(stop, bits, tmp_path):
    resident, model = offloaded("llama", tmp_path, bits, num_hidden_layers=8)
    hooks = [wb.steer("post_mlp", torch.randn(64), 1, 2, "response"), wb.ablate("key_states", 2, 1, positions=[9, 11])]
    variables = ["post_mlp", "attn_probs", "post_mask_attn_weights", "key_states", "unreduced_loss"]
    options = {"eos_token_id": None, **({} if stop == "end" else stop)}
    if stop == "end":
        options = LONG | {"eos_token_id": wb.generate(resident, PROMPT, hooks, **LONG).token_ids[0][9]}
    expected = wb.generate(resident, PROMPT, hooks, variables, **options)
    with wb.PrecomputeContext(hooks=hooks[0]).attach(model):
        out = wb.generate(model, PROMPT, hooks[1:], variables, draft=True, **options)
    assert out.token_ids == expected.token_ids
    xr.testing.assert_allclose(out.activations, expected.activations, atol=1e-4)
    if bits == 8 and stop == {"max_new_tokens": 30}:
        assert out.timing.drafted.accepted > 20  # so the draft is edited too


@pytest.mark.parametrize("options", [{"temperature": 0.7, "top_p": 0.9}, {"top_k": 0, "repetition_penalty": 1.5}])
def test_sampling_draws_the_very_same_tokens(options, tmp_path):
    resident, model = offloaded("llama", tmp_path)
    options = options | LONG | {"do_sample": True}
    assert wb.generate(model, PROMPT, seed=0, **options).timing.drafted is None
    for seed in range(2):
        expected = wb.generate(resident, PROMPT, seed=seed, **options).token_ids
        own, other = (wb.generate(model, PROMPT, seed=seed, draft=d, **options) for d in (True, tiny_model("gpt2")))
        assert own.token_ids == other.token_ids == expected
        assert own.timing.drafted.accepted > 25


def test_a_small_model_drafts_for_any_other_and_for_several_prompts(llama):
    prompts = [random_ids(1, length)[0] for length in (1, 4, 9)]
    adapted = wb.load(peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))).eval()
    expected = wb.generate(llama, prompts, **LONG).token_ids
    for model in (llama, adapted):
        twin = wb.generate(model, prompts, draft=tiny_model("llama"), **LONG)
        assert twin.token_ids == expected
        assert twin.timing.drafted.accepted == twin.timing.drafted.guessed > 100
    assert wb.generate(llama, prompts, draft=tiny_model("opt", vocab_size=100), **LONG).token_ids == expected


def test_it_is_left_out_where_it_could_be_told_and_refused_if_asked_for(tmp_path, llama):
    _, model = offloaded("llama", tmp_path)
    cases = {
        "function of your own": {"hooks": wb.Hook("post_mlp", lambda x, ctx: None)},
        "one sequence": {"num_beams": 2},
        "pre_mask": {"capture": "pre_mask_attn_weights"},
        "causal mask": {"hooks": wb.ablate("post_mask_attn_weights", 1, heads=[0, 1])},
        "StaticCache": {"cache": transformers.StaticCache(config=model.config, max_cache_len=32)},
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            wb.generate(model, PROMPT, draft=True, **options)
        assert wb.generate(model, PROMPT, max_new_tokens=8, **options).timing.drafted is None
    assert wb.generate(model, PROMPT, draft=False, **LONG).timing.drafted is None
    assert wb.load(tmp_path, memory=model.offloading.budget, device="cpu", draft=False).offloading.draft == 0
    with pytest.raises(ValueError, match="no low-bit copy"):
        wb.generate(llama, PROMPT, draft=True)
    with pytest.raises(ValueError, match="cannot be taken back"):
        wb.generate(tiny_model("mamba"), PROMPT, draft=llama)
    with pytest.raises(ValueError, match="LlamaModel, which has no language-model head"):
        wb.generate(model, PROMPT, draft=llama.model)
    adapted = wb.load(peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM")))
    with pytest.raises(ValueError, match="the model itself"):
        wb.generate(adapted, PROMPT, draft=adapted.get_base_model())


def test_ablating_any_other_variable_gives_the_same_text(llama):
    twin = tiny_model("llama")
    for variable in set(wb.HookVariableNames) - {"post_mask_attn_weights", "router_logits", "unreduced_loss"}:
        hook = wb.ablate(variable, positions=[6, 8, 9])
        expected, out = (wb.generate(llama, PROMPT, hook, draft=d, max_new_tokens=7) for d in (False, twin))
        assert out.token_ids == expected.token_ids, variable


@pytest.mark.parametrize(
    "options",
    [{"max_length": 20}, {"use_cache": None}, {"guidance_scale": 1}, {"cache_implementation": "dynamic"}],
    ids=str,
)
def test_options_that_change_nothing_keep_the_default_draft(options, tmp_path):
    resident, model = offloaded("llama", tmp_path)
    out = wb.generate(model, PROMPT, eos_token_id=None, **options)
    assert out.token_ids == [plain(resident, eos_token_id=None, max_length=options.get("max_length", 26))]
    assert out.timing.drafted.accepted > 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_drafts_only_when_asked(dtype, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = wb.load(tmp_path, dtype=dtype, memory=200_000, device="cpu")
    assert wb.generate(model, PROMPT, max_new_tokens=8).timing.drafted is None
    assert wb.generate(model, PROMPT, max_new_tokens=8, draft=True).timing.drafted.guessed


@pytest.mark.parametrize("do_sample", [False, True])
def test_guessing_never_sets_the_random_state_back(llama, do_sample):
    draft, drawn = tiny_model("llama"), []
    wb.generate(llama, PROMPT, draft=draft, max_new_tokens=2)  # the first use probes both models
    draft.register_forward_hook(lambda *_: drawn.append(torch.rand(4)))  # as another thread might, meanwhile
    wb.generate(llama, PROMPT, draft=draft, do_sample=do_sample, **LONG)
    assert len(torch.stack(drawn).unique(dim=0)) == len(drawn) > 20


def test_several_prompts_are_sampled_as_with_batches_of_one(llama):
    prompts, options = [[5, 6, 7], [9, 8, 3]], {"do_sample": True, "seed": 0, "max_new_tokens": 12}
    out = wb.generate(llama, prompts, draft=tiny_model("llama"), **options)
    assert out.token_ids == wb.generate(llama, prompts, batch_size=1, **options).token_ids


def test_a_processor_that_runs_the_model_is_not_taken_for_the_loop(llama):
    # One token longer than the prompt, so that its cache is as long as the loop's.
    expected = plain(llama, logits_processor=[Contrast(llama, 7)], **LONG)
    out = wb.generate(llama, PROMPT, draft=tiny_model("llama"), logits_processor=[Contrast(llama, 7)], **LONG)
    assert out.token_ids == [expected]
    assert out.timing.drafted.accepted + out.timing.drafted.passes == 39


def test_nothing_is_guessed_after_the_end(llama):
    (first,) = plain(llama, max_new_tokens=1)
    for stop in ({"eos_token_id": first}, {"stopping_criteria": [transformers.MaxLengthCriteria(7)]}):
        drafted = wb.generate(llama, PROMPT, capture="post_mlp", draft=tiny_model("llama"), **stop).timing.drafted
        assert (drafted.guessed, drafted.passes) == (0, 1)
