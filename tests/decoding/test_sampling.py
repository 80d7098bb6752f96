"""Each prompt samples from a stream of its own, in either loop, and from the distribution that transformers would."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import workbench as wb
from tests.by_hand import close
from tests.experiments.test_generate import ENDS, PROMPTS
from tests.tiny import tiny_model

SAMPLING = {"do_sample": True, "seed": 5, "max_new_tokens": 8, "eos_token_id": ENDS, "temperature": 1.3, "top_p": 0.9}


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize(
    "options", [{}, {"num_return_sequences": 2, "repetition_penalty": 1.5}, {"num_beams": 2}], ids=str
)
def test_a_text_depends_on_no_other_prompt(kind, options):
    model, options = tiny_model(kind), SAMPLING | options
    each = [wb.generate(model, prompt, **options).token_ids for prompt in PROMPTS]
    for batch_size in (None, 2):
        out = wb.generate(model, PROMPTS[::-1], batch_size=batch_size, **options)
        assert out.token_ids == [text for texts in each[::-1] for text in texts]


def test_both_loops_draw_the_same(llama):
    options = SAMPLING | {"num_return_sequences": 2, "log_probs": True}
    ours, theirs = (wb.generate(llama, PROMPTS, **options, use_cache=cache) for cache in (True, False))
    assert ours.token_ids == theirs.token_ids
    close(ours.to_xarray()["new_log_prob"], theirs.to_xarray()["new_log_prob"])


def test_a_prompt_that_comes_twice_gets_two_texts_and_a_sweep_keeps_its_numbers(llama):
    first, second = wb.generate(llama, [PROMPTS[0]] * 2, **SAMPLING).token_ids
    assert first != second
    sweep = wb.steering_sweep(llama, PROMPTS[0], "post_mlp", torch.ones(64), [1e-6, 0], layers=1, **SAMPLING)
    assert sweep["token_id"].values[0].tolist() == [first, first]


def test_without_a_seed_torchs_generator_decides(llama):
    def sampled():
        return wb.generate(llama, PROMPTS, **SAMPLING | {"seed": None}).token_ids

    torch.manual_seed(0)
    first, second = sampled(), sampled()
    torch.manual_seed(0)
    assert sampled() == first != second


def test_two_steps_follow_the_models_distribution(llama):
    warp = LogitsProcessorList([TemperatureLogitsWarper(0.7), TopKLogitsWarper(5), TopPLogitsWarper(0.9)])

    def probs(ids):
        return warp(None, llama(torch.tensor([ids])).logits[:, -1].detach()).double().softmax(-1)[0].numpy()

    first = probs(PROMPTS[0])
    expected = np.stack([p * probs([*PROMPTS[0], token]) if p else 0 * first for token, p in enumerate(first)])
    options = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "num_return_sequences": 2000, "eos_token_id": None}
    out = wb.generate(llama, PROMPTS[0], do_sample=True, seed=0, max_new_tokens=2, **options)
    counts = np.zeros_like(expected)
    np.add.at(counts, tuple(np.transpose(out.token_ids)), 1)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 2000 * expected[expected > 0]).pvalue > 0.01


def test_log_probs_of_beams_are_those_of_the_returned_sequences(llama):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6, "eos_token_id": ENDS}
    out = wb.generate(llama, PROMPTS, log_probs=True, **options)
    for row, (new, log_probs) in enumerate(zip(out.token_ids, out.log_probs, strict=True)):
        logits = llama(torch.tensor([PROMPTS[row // 2] + new])).logits[0, -len(new) - 1 : -1].detach()
        close(log_probs, logits.log_softmax(-1)[range(len(new)), new])


def test_a_sweep_refuses_an_attached_edit_that_would_count_its_strengths_as_samples(llama):
    resample = wb.ablate("post_attn", 0, method="resample", reference=wb.capture(llama, PROMPTS, "post_attn"))
    with wb.PrecomputeContext(hooks=resample).attach(llama), pytest.raises(ValueError, match="Pass it in hooks="):
        wb.steering_sweep(llama, PROMPTS[0], "post_mlp", torch.ones(64), [0, 1], layers=1)


def test_no_bias_ends_a_text_before_its_least_length(llama):
    options = {"sequence_bias": [[[2], float("inf")]], "min_new_tokens": 3}
    assert (
        wb.generate(llama, PROMPTS[0], **options).token_ids
        == llama.generate(torch.tensor(PROMPTS[:1]), **options)[:, 4:].tolist()
    )
