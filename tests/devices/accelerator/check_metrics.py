"""Long answers, sets, losses and arithmetic give on a GPU what they give on the CPU."""

import functools

import pytest

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import CORRUPT, FUNCTION, RAGGED, STEER, assert_same
from tests.devices.accelerator.placements import PLACEMENTS, placed, rules_of

LONG = wb.log_prob([[5, 6, 7], [8], [9, 10], [11, 12]]) - wb.log_prob(wb.any_of([[[13, 14], [15]]]))
MIXED = LONG + wb.loss() / 2 + wb.prob(5, position=1)
USES = {
    "score": lambda model: wb.score(model, RAGGED, MIXED + wb.kl_divergence(position=2), hooks=STEER),
    "plain batches": lambda model: wb.score(model, RAGGED, LONG + wb.Metric(lambda x: x[:, -1, 5]), hooks=FUNCTION),
    "gradients": lambda model: wb.capture(model, RAGGED, ["post_act", "attn_probs"], metric=MIXED),
    "patch": lambda model: wb.patch(model, RAGGED, CORRUPT, "pre_block", positions=[1, -1], metric=MIXED),
    "attribution": lambda model: wb.patch(model, RAGGED, CORRUPT, "post_mlp", metric=MIXED, method="attribution"),
    "paths": lambda model: wb.path_patch(model, RAGGED, CORRUPT, layers=2, metric=LONG),
    "parts": lambda model: wb.attribute_logits(model, RAGGED, 2 * wb.logit(5, position=1) - wb.logit(6)),
}


@functools.cache
def on_the_cpu(name):
    return USES[name](placed("cpu"))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", USES)
def test_the_result_is_that_of_the_cpu_and_no_block_waits(name, placement):
    expected, model = on_the_cpu(name), placed(placement)
    wb.describe(model)  # the check of a model's first use reads every layer
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(USES[name](model), expected)
    assert not waits
