"""Long answers, losses and other positions in `patch` and `path_patch`, against plain torch."""

import functools

import numpy as np
import pytest
import torch

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.experiments.metrics import oracle
from tests.experiments.metrics.oracle import CLEAN, CORRUPT, FAMILIES, RIGHT, WRONG
from tests.tiny import tiny_model

tiny = functools.cache(lambda kind: wb.load(tiny_model(kind)))
DIFFERENCE = wb.log_prob(RIGHT) - wb.log_prob(WRONG)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def patched(model, i, index, clean=CLEAN):
    block = oracle.blocks_of(model)[1]
    right, wrong = (oracle.patched(model, block, clean[i], CORRUPT[i], x[i], index) for x in (RIGHT, WRONG))
    return right - wrong


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_sweep_has_the_prompts_positions_and_a_whole_patch_covers_the_answers(kind):
    model = tiny(kind)
    sweep = functools.partial(wb.patch, model, CLEAN, CORRUPT, "post_mlp", layers=1, metric=DIFFERENCE)
    effect, last, whole = sweep("position"), sweep("layer", positions=-1), sweep("layer")
    assert effect["position"].values.tolist() == list(range(7))
    assert effect.sel(sample=1, position=slice(4, None)).isnull().all()
    for i, prompt in enumerate(CLEAN):
        close(effect[1:3, i], torch.stack([patched(model, i, at) for at in (1, 2)]))
        close(last[0, i], patched(model, i, len(prompt) - 1))
        close(whole[0, i], patched(model, i, slice(None)))
    close(whole[0], whole["clean"])


@pytest.mark.parametrize("kind", FAMILIES)
def test_attribution_is_the_gradient_of_the_whole_metric_times_the_change(kind):
    model, block = tiny(kind), oracle.blocks_of(tiny(kind))[1]
    metric = wb.log_prob(RIGHT) / wb.log_prob(WRONG) * 10
    effect = wb.patch(model, CLEAN, CORRUPT, "post_mlp", layers=1, metric=metric, method="attribution")
    for i, (clean, corrupt) in enumerate(zip(CLEAN, CORRUPT, strict=True)):

        def score(i=i):
            return oracle.log_prob(model, CORRUPT[i], RIGHT[i]) / oracle.log_prob(model, CORRUPT[i], WRONG[i]) * 10

        change = oracle.output_of(model, block, clean) - oracle.output_of(model, block, corrupt)
        close(effect[0, : len(clean), i], score() + (oracle.gradient(model, block, corrupt, score) * change).sum(1))


def test_integrated_gradients_reach_the_exact_patch():
    sweep = functools.partial(wb.patch, tiny("llama"), CLEAN, CORRUPT, "post_mlp", "layer", layers=2, metric=DIFFERENCE)
    close(sweep(method="attribution", steps=16), sweep(), 5e-3)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize("layer", [1, 3])
def test_tokens_that_are_read_before_a_patch_keep_their_part_of_the_score(kind, layer):
    model, block = tiny(kind), oracle.blocks_of(tiny(kind))[layer]
    own = wb.Metric(lambda logits: logits.log_softmax(-1).max(-1).values, position=1)
    metric = wb.loss() + wb.kl_divergence(position=2) + wb.log_prob(5, position=-2) + own
    effect = wb.patch(model, CLEAN, CORRUPT, "post_mlp", "position", layers=layer, metric=metric)
    for i, (clean, corrupt) in enumerate(zip(CLEAN, CORRUPT, strict=True)):
        donor, before = oracle.output_of(model, block, clean), oracle.log_probs(model, clean)[2]
        for at in range(len(clean)):
            with oracle.editing(block, lambda x, at=at, donor=donor: torch.cat([x[:at], donor[at, None], x[at + 1 :]])):
                after, loss = oracle.log_probs(model, corrupt), oracle.losses(model, corrupt).mean()
            close(effect[at, i], loss + (before.exp() * (before - after[2])).sum() + after[-2, 5] + after[1].max())


def by_hand_for_both_answers(model, i, edit_of):
    """`edit_of(the clean run's variables, the corrupt ids)` gives the edit for `by_hand`."""

    def log_prob(answer):
        ids = torch.tensor([CORRUPT[i] + answer])
        logits = by_hand(model, ids, edit_of(variables_by_hand(model, CLEAN[i] + answer), ids))[0][0]
        return logits[len(CLEAN[i]) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum()

    return log_prob(RIGHT[i]) - log_prob(WRONG[i])


def with_head(x, donor, head):
    return x.index_copy(1, torch.tensor([head]), donor[:, [head]])


@pytest.mark.parametrize("variable", ["attn_weighted_values", "attn_probs", "value_states"])
def test_heads(family, variable):
    effect = wb.patch(family, CLEAN, CORRUPT, variable, ("layer", "head"), heads=1, metric=DIFFERENCE)
    for i, layer in np.ndindex(3, 4):

        def edit_of(clean, _, point=(variable, layer)):
            return lambda *at: with_head(at[2], clean[point], 1) if at[:2] == point else at[2]

        close(effect[layer, 0, i], by_hand_for_both_answers(family, i, edit_of))


@pytest.mark.parametrize("hooks", [None, wb.Hook("post_mlp", lambda x, _: None)], ids=["packed", "plain"])
@pytest.mark.parametrize("to", ["logits", "key_states"])
def test_paths(to, hooks):
    model, receiver = tiny("llama"), ("key_states", 3)
    heads = None if to == "logits" else [(3, 0)]
    effect = wb.path_patch(model, CLEAN, CORRUPT, to, heads, layers=1, metric=DIFFERENCE, hooks=hooks)

    def edit_of(clean, ids):
        corrupt = variables_by_hand(model, ids)

        def send(name, layer, x):
            if name != "attn_weighted_values":
                return x
            return with_head(corrupt[name, layer], clean[name, layer], 2) if layer == 1 else corrupt[name, layer]

        arrived = variables_by_hand(model, ids, send)[receiver]
        return send if to == "logits" else lambda *at: with_head(at[2], arrived, 0) if at[:2] == receiver else at[2]

    close(effect[0, 2], torch.stack([by_hand_for_both_answers(model, i, edit_of) for i in range(3)]))


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_two_answers_in_one_metric_equal_each_alone_under_spans_noise_and_unequal_pairs(kind, gpt2):
    model = wb.load(tiny_model(kind, vocab_size=len(gpt2.tokenizer)), tokenizer=gpt2.tokenizer)
    clean, corrupt = ["The Space Needle is in", "Big Ben is in"], ["A Space Needle is in", "Our dear Big Ben is in"]
    subject = wb.span(["Space Needle", "Big Ben"])
    right, wrong = wb.log_prob([" downtown Seattle", " London"]), wb.log_prob(" Kuala Lumpur, Malaysia")
    hooks = [wb.noise("mlp_residual", std=0.3, layers=2), wb.ablate("attn_residual", layers=0, positions=-1)]
    options = {"hooks": hooks, "corrupt_hooks": wb.noise("post_tok_embeddings", std=0.3, positions=subject)}
    options |= {"layers": 1, "positions": {"subject": subject, "last": -1}, "align": "end"}
    both, first, second = (
        wb.patch(model, clean, corrupt, "post_mlp", metric=metric, **options)
        for metric in (right - wrong, right, wrong)
    )
    close(both, first.values - second.values)
    close(both["clean"], wb.score(model, clean, right - wrong, hooks=hooks))
    assert (abs(both - both["corrupt"]) > 1e-3).all()
