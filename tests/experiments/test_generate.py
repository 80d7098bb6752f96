from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, TextIteratorStreamer

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model

PROMPTS = [random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([4, 9, 6])]
VARIABLES = ["post_mlp", "key_states", "attn_probs", "post_mask_attn_weights", "logits", "unreduced_loss"]
ENDS = list(range(3, 128, 9))  # so many that sequences end at different steps


class Contrast:
    """A logits processor that runs the model on another prompt, with a cache of its own."""

    def __init__(self, model, length):
        self.model, self.prompt, self.cache = model, torch.arange(3, 3 + length)[None], None

    def __call__(self, ids, scores):
        output = self.model(input_ids=ids[:, -1:] if self.cache else self.prompt, cache=self.cache, use_cache=True)
        self.cache = output.cache
        return scores - 0.5 * output.logits[:, -1]


def assert_activations_are_those_of_the_sequences(model, out, prompts, variables=VARIABLES, hooks=None):
    repeats = len(out.token_ids) // len(prompts)
    rows = [prompts[i // repeats] + new for i, new in enumerate(out.token_ids)]
    expected = wb.capture(model, rows, variables, hooks=hooks)
    for name in (*variables, "token_id", "position", "sample"):
        close(out.activations[name], expected[name])
    assert out.activations["token_id"].values[out.activations["generated"].values].tolist() == sum(out.token_ids, [])  # noqa: RUF017
    assert (out.activations["prompt"] == out.activations["sample"] // repeats).all()


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 2}])
def test_a_batch_gives_what_transformers_gives_for_each_prompt(family, options):
    options = options | {"max_new_tokens": 8, "eos_token_id": ENDS}
    alone = [family.generate(torch.tensor([row]), **options)[0, len(row) :].tolist() for row in PROMPTS]
    assert wb.generate(family, PROMPTS, **options).token_ids == alone


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"batch_size": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"do_sample": True, "seed": 1, "num_return_sequences": 2},
        {"num_beams": 4, "num_return_sequences": 3},
        {"num_beams": 2, "use_cache": False},
        {"prompt_lookup_num_tokens": 3, "batch_size": 1, "eos_token_id": None, "max_new_tokens": 20},
    ],
    ids=str,
)
def test_activations_cover_each_returned_sequence(kind, options):
    model, hook = tiny_model(kind), wb.steer("post_mlp", torch.linspace(-1, 1, 64), 1, positions=[2, 7, 10])
    out = wb.generate(model, PROMPTS, hook, VARIABLES, **{"max_new_tokens": 7, "eos_token_id": ENDS} | options)
    assert_activations_are_those_of_the_sequences(model, out, PROMPTS, hooks=hook)


@pytest.mark.parametrize("kind", ["mamba", "rwkv", "qwen3_next", "bloom", "bart", "deepseek_v3"])
def test_activations_on_models_with_other_caches(kind):
    model = tiny_model(kind)
    out = wb.generate(model, PROMPTS, capture="post_mlp", max_new_tokens=4)
    assert_activations_are_those_of_the_sequences(model, out, PROMPTS, ["post_mlp"])


def test_the_users_own_passes_between_steps_are_not_captured(llama):
    def never(ids, scores, **kwargs):
        return llama(ids.flip(1)).logits[:, 0, 0].isnan()

    options = {"logits_processor": [Contrast(llama, 3)], "stopping_criteria": [never], "max_new_tokens": 5}
    out = wb.generate(llama, PROMPTS[2], capture=VARIABLES, **options)
    assert_activations_are_those_of_the_sequences(llama, out, PROMPTS[2:])


def test_activations_that_cannot_fit_are_refused_with_their_size(llama, monkeypatch):
    options = {
        "capture": ["post_mlp", "attn_probs"],
        "eos_token_id": None,
        "do_sample": True,
        "num_return_sequences": 2,
    }
    size = sum(x.nbytes for x in wb.generate(llama, PROMPTS, **options).activations.values())
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2 * size))
    assert len(wb.generate(llama, PROMPTS, **options).texts) == 6
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=size))
    with pytest.raises(MemoryError, match="Lower max_new_tokens"):
        wb.generate(llama, PROMPTS, **options)
    with pytest.raises(MemoryError, match=r"needs 2\.0 TB"):
        wb.generate(tiny_model("mamba"), [5], capture="post_mlp", max_new_tokens=10**9)


def test_the_result_of_an_approximate_model_says_so(llama, monkeypatch):
    exact = wb.generate(llama, PROMPTS, max_new_tokens=2)
    assert (exact.approximate, exact.to_xarray().attrs) == (None, {})
    monkeypatch.setattr("workbench.execution.session.approximation", lambda _: {"approximate": "rounded"})
    out = wb.generate(llama, PROMPTS, max_new_tokens=2)
    assert (out.approximate, out.to_xarray().attrs) == ("rounded", {"approximate": "rounded"})


def test_a_seed_repeats_a_sample_and_leaves_the_random_state(llama):
    state = torch.get_rng_state()
    first, again, other = (wb.generate(llama, PROMPTS, do_sample=True, seed=seed).token_ids for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_rows_end_where_a_stopping_criterion_says(llama):
    class StopFirstRow(StoppingCriteria):
        def __call__(self, ids, scores, **kwargs):
            return (torch.arange(len(ids)) == 0) & (ids.shape[1] >= 11)

    out = wb.generate(
        llama, PROMPTS, capture=VARIABLES, stopping_criteria=[StopFirstRow()], max_new_tokens=5, eos_token_id=None
    )
    assert list(map(len, out.token_ids)) == [2, 5, 5]
    assert out.timing.tokens == 12
    assert_activations_are_those_of_the_sequences(llama, out, PROMPTS)


def test_streaming_a_chat(smollm):
    streamer = TextIteratorStreamer(smollm.tokenizer, skip_prompt=True, skip_special_tokens=True)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    out = wb.generate(
        smollm, chat, capture="post_mlp", layers=3, streamer=streamer, max_new_tokens=12, stop_strings="Paris"
    )
    assert out.texts == ["".join(streamer)]
    assert out.texts[0].endswith("Paris")
    assert 0 < out.timing.first_token < out.timing.total


def test_a_hook_on_logits_steers_generation(llama):
    shapes = []

    def force(x, ctx):
        shapes.append(x.shape[1])
        x[..., 77] = 100

    assert wb.generate(llama, PROMPTS[0], wb.Hook("logits", force), max_new_tokens=3).token_ids == [[77] * 3]
    assert shapes == [4, 1, 1]


def test_bad_requests_are_refused_before_generating(llama):
    with pytest.raises(ValueError, match=r"Prompt 1 has 9 tokens.*max_new_tokens=247"):
        wb.generate(llama, PROMPTS, max_new_tokens=250)
    with pytest.raises(ValueError, match="one prompt"):
        wb.generate(llama, PROMPTS, streamer=object())
    with pytest.raises(ValueError, match="guidance_scale does not go with"):
        wb.generate(llama, PROMPTS, capture="post_mlp", guidance_scale=2.0)
    with pytest.raises(TypeError, match="cannot generate"):
        wb.generate(llama.model, PROMPTS)


def test_several_greedy_sequences_are_refused(llama):
    with pytest.raises(ValueError, match="needs do_sample=True"):
        wb.generate(llama, PROMPTS, num_return_sequences=2)


def test_a_sweep_gives_one_text_a_strength_whatever_the_configs_say():
    model, several = tiny_model("llama"), GenerationConfig(do_sample=True, num_return_sequences=2, max_new_tokens=2)
    arguments = model, PROMPTS, "post_mlp", torch.ones(64), [0, 1]
    with pytest.raises(ValueError, match="just one text"):
        wb.steering_sweep(*arguments, generation_config=several)
    model.generation_config = several
    assert wb.steering_sweep(*arguments)["text"].shape == (3, 2)


def test_a_cache_of_the_users_serves_one_batch_that_goes_beyond_it(llama):
    opening, cache = PROMPTS[0], DynamicCache()
    prompts = [[*opening, 5], opening + PROMPTS[1]]
    with torch.no_grad():
        llama(torch.tensor([opening]), past_key_values=cache, use_cache=True)
    with pytest.raises(ValueError, match="serves one batch"):
        wb.generate(llama, prompts, past_key_values=cache, max_new_tokens=3)
    out = wb.generate(llama, prompts[1], past_key_values=cache, max_new_tokens=3)
    assert out.token_ids == llama.generate(torch.tensor(prompts[1:]), max_new_tokens=3)[:, 13:].tolist()
    for draft in (False, tiny_model("llama")):
        with pytest.raises(ValueError, match="The cache holds 15 tokens, and prompt 0 has 13"):
            wb.generate(llama, prompts[1], past_key_values=cache, draft=draft)
