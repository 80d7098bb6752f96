"""GPT-2 small's values from TransformerLens's demo notebooks, on the task of Wang et al. (arXiv 2211.00593)."""

import pytest
import torch

import workbench as wb
from tests.by_hand import close

STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]
CASES = [(f"<|endoftext|>{story}", *names[::order]) for story, *names in STORIES for order in (1, -1)]
CLEAN = [story.format(giver) for story, _, giver in CASES]
CORRUPT = [story.format(receiver) for story, receiver, _ in CASES]
METRIC = wb.logit_diff([case[1] for case in CASES], [case[2] for case in CASES])


def assert_heads(array, published):
    assert {head: array.sel(layer=head[0], head=head[1]).item() for head in published} == pytest.approx(
        published, abs=0.002
    )


def test_direct_logit_attribution(gpt2):
    parts = wb.attribute_logits(gpt2, CLEAN, METRIC)
    close(parts["total"], [3.337, 3.202, 2.709, 3.797, 1.720, 5.281, 2.601, 5.767], 0.0006)
    published = {(9, 9): 2.985, (9, 6): 1.384, (10, 0): 0.561, (10, 7): -1.899, (11, 10): -0.970}
    assert_heads(parts["heads"].mean("sample"), published)


def test_head_patching(gpt2):
    effect = wb.patch(gpt2, CLEAN, CORRUPT, "attn_weighted_values", ["layer", "head"], metric=METRIC)
    clean, corrupt = effect["clean"].mean().item(), effect["corrupt"].mean().item()
    assert (clean, corrupt) == pytest.approx((3.5519, -3.5519), abs=0.002)
    published = {
        (5, 5): 0.343,
        (8, 6): 0.319,
        (8, 10): 0.278,
        (9, 9): 0.264,
        (7, 9): 0.192,
        (10, 7): -0.48,
        (11, 10): -0.278,
    }
    assert_heads((effect.mean("sample") - corrupt) / (clean - corrupt), published)


def test_induction_and_previous_token_heads(gpt2):
    torch.manual_seed(0)
    probs = wb.capture(gpt2, torch.randint(100, 20000, (2, 100)).repeat(1, 2), "attn_probs")["attn_probs"]

    def looking_back(distance):
        return probs.where(probs["position"] - probs["key"] == distance).mean(["token", "key"])

    assert_heads(looking_back(99), {(5, 1): 0.931, (5, 5): 0.926, (6, 9): 0.926, (7, 10): 0.904, (7, 2): 0.851})
    assert_heads(looking_back(1), {(4, 11): 0.992})
