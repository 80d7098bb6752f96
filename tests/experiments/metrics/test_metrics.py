"""Each metric against plain torch, in `score`, `capture` and `attribute_logits`."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from transformers import BatchEncoding

import workbench as wb
from tests.by_hand import close
from tests.experiments.metrics import oracle
from tests.experiments.metrics.oracle import CLEAN, FAMILIES, RIGHT, WRONG
from tests.tiny import tiny_model
from workbench.engine.engine import Engine
from workbench.experiments.metrics import scorer_for

tiny = functools.cache(lambda kind: wb.load(tiny_model(kind)))
DIFFERENCE = wb.log_prob(RIGHT) - wb.log_prob(WRONG)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def difference(model, sample, prompt=None):
    right, wrong = (oracle.log_prob(model, prompt or CLEAN[sample], x[sample]) for x in (RIGHT, WRONG))
    return right - wrong


def for_each(score):
    return torch.stack([score(sample) for sample in range(len(CLEAN))])


@pytest.mark.parametrize("kind", FAMILIES)
def test_long_answers_and_losses_are_those_of_plain_passes(kind):
    model = tiny(kind)
    close(wb.score(model, CLEAN, wb.log_prob(RIGHT)), for_each(lambda i: oracle.log_prob(model, CLEAN[i], RIGHT[i])))
    close(wb.score(model, CLEAN, DIFFERENCE), for_each(lambda i: difference(model, i)))
    close(wb.score(model, CLEAN, wb.loss()), for_each(lambda i: oracle.losses(model, CLEAN[i]).mean()))
    close(wb.score(model, CLEAN, wb.loss([1, -1])), for_each(lambda i: oracle.losses(model, CLEAN[i])[[0, -1]].mean()))
    close(wb.score(model, CLEAN, wb.loss(position=1)), for_each(lambda i: oracle.losses(model, CLEAN[i])[1]))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_gradient_covers_the_prompt_and_the_paths_through_both_answers(kind):
    model = tiny(kind)
    acts = wb.capture(model, CLEAN, "post_mlp", 1, metric=DIFFERENCE * wb.loss())
    xr.testing.assert_allclose(acts["post_mlp"], wb.capture(model, CLEAN, "post_mlp", 1)["post_mlp"], atol=1e-4)
    for i, prompt in enumerate(CLEAN):
        score = lambda i=i: difference(model, i) * oracle.losses(model, CLEAN[i]).mean()  # noqa: E731
        expected = oracle.gradient(model, oracle.blocks_of(model)[1], prompt, score)
        close(acts["post_mlp_grad"].wb.select(sample=i)[0], expected, 2e-3)


def test_the_gradient_of_a_pattern_is_the_sum_of_each_answers():
    whole, right, wrong = (
        wb.capture(tiny("llama"), iter(CLEAN), "attn_probs", 1, metric=metric)
        for metric in (DIFFERENCE, wb.log_prob(RIGHT), wb.log_prob(WRONG))
    )
    close(whole["attn_probs"], wb.capture(tiny("llama"), CLEAN, "attn_probs", 1)["attn_probs"])
    close(whole["attn_probs_grad"], right["attn_probs_grad"] - wrong["attn_probs_grad"])


RUNS = st.lists(st.integers(3, 5), min_size=1, max_size=4)


@given(
    st.sampled_from(["mistral", "bloom"]),
    st.lists(st.tuples(RUNS, st.lists(RUNS, min_size=1, max_size=3), RUNS), min_size=1, max_size=5),
    st.sampled_from([None, 1, 12]),
)
def test_prompts_and_answers_may_overlap_in_any_way(kind, samples, batch_tokens):
    """With three tokens in all, one sample's prompt often goes on as another's answer does."""
    model, (prompts, sets, others) = tiny(kind), zip(*samples, strict=True)
    metric = wb.log_prob(wb.any_of(sets)) - 2 * wb.log_prob(others)

    def expected(prompt, members, other):
        runs = {tuple(x) for x in members if not any(x[: len(y)] == y != x for y in members)}
        total = torch.stack([oracle.log_prob(model, prompt, list(run)) for run in runs]).logsumexp(0)
        return total - 2 * oracle.log_prob(model, prompt, other)

    close(wb.score(model, prompts, metric, batch_tokens=batch_tokens), torch.stack([expected(*x) for x in samples]))


def test_sets_positions_and_arithmetic():
    model = tiny("llama")
    whole = [model(torch.tensor([ids])).logits[0] for ids in CLEAN]
    last, second = (torch.stack([logits[at] for logits in whole]) for at in (-1, 1))
    probs, largest = last.softmax(-1), wb.Metric(lambda x: x.max(-1).values, position=1)
    for metric, expected in [
        (wb.prob(wb.any_of({4, 5, 6})) * 100, probs[:, 4:7].sum(1) * 100),
        (
            wb.log_prob(wb.any_of([[4, 4], [5, 6], [7]])),
            (probs[range(3), [4, 5, 7]] + probs[:, 6] * torch.eye(3)[1]).log(),
        ),
        (wb.logit_diff(wb.any_of([4, 5]), 6), (probs[:, 4:6].sum(1) / probs[:, 6]).log()),
        (wb.logit(4, position=1) - wb.logit(5), second[:, 4] - last[:, 5]),
        (1 - wb.prob(4) / wb.prob(5, position=1), 1 - probs[:, 4] / second.softmax(-1)[:, 5]),
        (np.float32(2) * -sum(map(wb.logit, (4, 5))) / 4, -last[:, 4:6].mean(1)),
        (3 / (largest + 1) + wb.logit(4), 3 / (second.max(-1).values + 1) + last[:, 4]),
        (wb.Metric(lambda x: x[:, -1, 4]) + DIFFERENCE, last[:, 4] + for_each(lambda i: difference(model, i))),
    ]:
        close(wb.score(model, CLEAN, metric), expected)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("positions", [-1, None, "response", "function"])
def test_edits_count_from_the_prompts_end_and_treat_an_answer_as_a_reply(kind, positions):
    model, vector = tiny(kind), torch.randn(64)
    steer = lambda x, ctx: x + ctx.mask[..., None] * vector  # noqa: E731
    hook = wb.Hook("post_mlp", steer, 1) if positions == "function" else wb.steer("post_mlp", vector, 1, 1, positions)

    def expected(i):
        places, last = torch.arange(20)[:, None], len(CLEAN[i]) - 1
        chosen = {-1: places == last, "response": places >= last}.get(positions, places >= 0)
        with oracle.editing(oracle.blocks_of(model)[1], lambda x: x + chosen[: len(x)] * vector):
            edited, after = difference(model, i), oracle.log_probs(model, CLEAN[i])[-2]
        before = oracle.log_probs(model, CLEAN[i])[-2]
        return edited + 10 * (before.exp() * (before - after)).sum()

    close(wb.score(model, CLEAN, DIFFERENCE + 10 * wb.kl_divergence(position=-2), hooks=hook), for_each(expected))


def test_two_long_answers_share_the_prompt_and_few_tokens_are_unembedded(monkeypatch):
    model, passes, run = tiny("llama"), [], Engine.run
    wb.describe(model)

    def counted(engine, batch, logits=None, **options):
        passes.append((batch.tokens.shape, len(logits.tokens), bool(logits.last_mlp)))
        return run(engine, batch, logits=logits, **options)

    monkeypatch.setattr(Engine, "run", counted)
    wb.score(model, CLEAN, DIFFERENCE)
    # The plain pass that confirms the shortcuts, and one for 18 tokens of prompts and 7 of answers.
    assert passes == [((1, 6), 3, False), ((1, 25), 10, True)]


def test_segments_and_positions_go_on_into_each_answer():
    model, ids = tiny("gpt2"), CLEAN[0]

    def encoded(more):
        positions = [*range(0, 14, 2), *range(13, 13 + len(more))]
        given = {"input_ids": ids + more, "position_ids": positions, "token_type_ids": [0, 0] + [1] * (5 + len(more))}
        return BatchEncoding(
            {name: torch.tensor([x]) for name, x in (given | {"attention_mask": [1] * len(positions)}).items()}
        )

    right, wrong = (
        model(**encoded(x)).logits[0, 6:].log_softmax(-1)[range(len(x)), x].sum() for x in (RIGHT[0], WRONG[0])
    )
    close(wb.score(model, encoded([]), wb.log_prob(RIGHT[:1]) - wb.log_prob(WRONG[:1])), [right - wrong])


def test_in_16_bits_and_offloaded(tmp_path):
    narrow = copy.deepcopy(tiny("llama")).bfloat16()
    narrow.save_pretrained(tmp_path)
    wide, metric = copy.deepcopy(narrow).float(), DIFFERENCE + wb.loss()
    expected = for_each(lambda i: difference(wide, i) + oracle.losses(wide, CLEAN[i]).mean())
    close(wb.score(narrow, CLEAN, metric), expected)
    close(wb.score(wb.offload(wide, 500_000, device="cpu"), CLEAN, metric, batch_tokens=8), expected)


def test_texts_and_spans(gpt2):
    encode, texts = gpt2.tokenizer.encode, ["The Space Needle is in", "I went to the Petronas Towers in"]
    places, cities = ["Space Needle", "Petronas Towers"], [" Seattle", " Kuala Lumpur"]
    expected = [oracle.log_prob(gpt2, encode(text), encode(city)) for text, city in zip(texts, cities, strict=True)]
    close(wb.score(gpt2, texts, wb.prob(cities)), torch.stack(expected).exp())
    starts = [encode(text.partition(f" {place}")[0]) for text, place in zip(texts, places, strict=True)]
    named = [(start, encode(f" {place}")) for start, place in zip(starts, places, strict=True)]
    expected = [-oracle.log_prob(gpt2, start, name) / len(name) for start, name in named]
    close(wb.score(gpt2, texts, wb.loss(positions=wb.span(places))), torch.stack(expected))
    expected = [oracle.log_prob(gpt2, start + name, encode(" in")) for start, name in named]
    close(wb.score(gpt2, texts, wb.log_prob(" in", position=wb.span(places)[-1])), torch.stack(expected))
    with pytest.raises(ValueError, match=r"is 3 in sample 0.*\[-1\]"):
        wb.score(gpt2, texts, wb.prob(" in", position=wb.span(places)))
    with pytest.raises(ValueError, match="has no tokens"):
        wb.score(gpt2, texts, wb.prob(""))


def test_the_loss_on_a_chats_reply(smollm):
    model = wb.load(tiny_model("llama", vocab_size=len(smollm.tokenizer)), tokenizer=smollm.tokenizer)
    chat = [{"role": "user", "content": "What colour is the sky?"}, {"role": "assistant", "content": "Blue, mostly."}]
    prompt = model.tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    losses = oracle.losses(model, model.tokenizer.apply_chat_template(chat)["input_ids"])[len(prompt) - 1 :]
    close(wb.score(model, [chat], wb.loss(wb.role("assistant"))), [losses[:4].mean()])
    close(wb.score(model, [chat], wb.loss("response")), [losses.mean()])


def test_a_linear_metric_splits_into_the_same_sum_of_parts():
    model, first, second = tiny("gpt2"), wb.logit_diff([4, 5, 6], 7), wb.logit(8, position=1)
    whole, *parts = (wb.attribute_logits(model, CLEAN, x) for x in (first / 2 - 3 * second + 1, first, second))
    for name in ("heads", "mlps", "embedding", "biases", "total"):
        close(whole[name], parts[0][name].values / 2 - 3 * parts[1][name].values + (name in ("biases", "total")))
    close(parts[1]["heads"], wb.attribute_logits(model, [ids[:2] for ids in CLEAN], wb.logit(8))["heads"])
    for metric, reason in [
        (first + wb.prob(4), "prob goes through a softmax"),
        (first * second, "multiplies two metrics"),
        (1 / first, "divides by a metric"),
        (wb.logit(wb.any_of([4, 5])), "any_of adds up"),
        (lambda logits: logits[:, -1, 4], "function of your own"),
    ]:
        with pytest.raises(ValueError, match=reason):
            wb.attribute_logits(model, CLEAN, metric)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.logit(RIGHT), r"is 4 tokens.*wb.log_prob\(correct\)"),
        (lambda: wb.log_prob(RIGHT, position=3), "at position 3 of the 7 tokens of sample 0"),
        (lambda: wb.log_prob([[5] * 251]), "context holds 256"),
        (lambda: wb.prob(5, position=5), "Sample 1 has 4 tokens, and so no position 5"),
        (lambda: wb.prob(5, position=[1, 2]), "one token"),
        (lambda: wb.prob(5, position="response"), "one token"),
        (lambda: wb.prob({5, 6, 7}), "any_of"),
        (lambda: wb.prob([[" a", " b"]]), "any_of"),
        (lambda: wb.prob([[]]), "a list of ids"),
        (lambda: wb.prob([[5, 128]]), "outside the model's vocabulary"),
        (lambda: wb.prob(wb.any_of([])), "empty list"),
        (lambda: wb.prob(wb.any_of([5, [6]])), "mix of both"),
        (lambda: wb.any_of([5, 6]), "made by a call"),
        (lambda: wb.loss, "made by a call"),
        (lambda: wb.loss(0), "first token"),
        (lambda: wb.loss("response"), "no token of 'response'"),
        (lambda: wb.loss(position=-1), "No token follows"),
        (lambda: wb.loss(1, position=1), "not both"),
        (lambda: wb.loss() + np.ones(3), "one number"),
        (lambda: wb.loss() * float("nan"), "tell nothing"),
        (lambda: wb.loss() / 0, "divided by 0"),
        (lambda: wb.loss() + wb.kl_divergence(), "under hooks="),
    ],
)
def test_a_bad_metric_is_told_why(make, message):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        wb.score(tiny("llama"), CLEAN, make())


@pytest.mark.parametrize("metric", [wb.loss(), wb.log_prob(RIGHT, position=-1)], ids=repr)
def test_a_model_that_sees_later_tokens_has_no_loss_and_no_long_answers(metric):
    with pytest.raises(ValueError, match="from those before it alone"):
        wb.score(tiny_model("bert", is_decoder=False), CLEAN, metric)


def test_a_metric_is_plain_data():
    metric = (wb.prob(wb.any_of([4, 5]), position=-2) - wb.log_prob(RIGHT[:1])) / wb.loss([1, 2])
    assert repr(metric) == "(prob(any_of([4, 5]), position=-2) - log_prob([(10, 11, 12, 13)])) / loss(positions=[1, 2])"
    assert pickle.loads(pickle.dumps(metric)) == metric
    assert wb.score(tiny("llama"), CLEAN, metric).name == "(prob - log_prob) ÷ loss"


def test_a_store_resumes_only_with_the_same_metric(tmp_path):
    def capture(metric):
        return wb.capture(tiny("llama"), CLEAN, "post_mlp", 1, metric=metric, to=tmp_path / "acts", resume=True)

    def scaled(factor):
        return wb.Metric(lambda logits: factor * logits[:, 4], position=-1)

    assert capture(DIFFERENCE + scaled(1)).identical(capture(DIFFERENCE + scaled(1)))
    for other in (DIFFERENCE - scaled(1), DIFFERENCE + scaled(2), wb.log_prob(RIGHT) + scaled(1)):
        with pytest.raises(Exception, match="metric"):
            capture(other)


def test_the_fingerprints_in_released_stores_stay():
    metrics = wb.logit_diff([4, 5, 6], 7), wb.logit(4), wb.log_prob(4), wb.kl_divergence()
    assert [scorer_for(metric, tiny("llama"), 3).fingerprint for metric in metrics] == [
        "logit_diff cd7f59284aee661f",
        "logit a784c868bb3b6130",
        "log_prob a784c868bb3b6130",
        "kl_divergence 2e38e77b22c314a4",
    ]
