"""Spans and roles give on a GPU what they give on the CPU, and no block waits for them."""

import pytest

import workbench as wb
from tests.decoding.test_replaying import Bench
from tests.devices import stand_in
from tests.devices.accelerator.calls import assert_same
from tests.devices.accelerator.placements import PLACEMENTS, placed, rules_of
from tests.serving.served import direction

NAMES = ["Bo", "Alice", "Zed"]
CHATS = [[{"role": "user", "content": f"I saw {name} go"}] for name in NAMES]
SPAN = wb.span(NAMES)
EDITS = [
    wb.steer("post_mlp", direction(0), layers=[0, 3], positions=SPAN[1:]),
    wb.ablate("mlp_residual", layers=[1, 2], positions=wb.role("user")[-1]),
]
IN_REPLY = wb.steer("pre_mlp", direction(1), layers=[1, 2], positions=wb.role("assistant"))
USES = {
    "capture": lambda model: wb.capture(model, CHATS, "post_mlp", tokens=SPAN, hooks=EDITS),
    "pooling": lambda model: wb.capture(model, CHATS, "post_mlp", tokens="mean", positions=SPAN),
    "score": lambda model: wb.score(model, CHATS, wb.logit(7), hooks=EDITS),
    "generate": lambda model: wb.generate(model, CHATS, [*EDITS, IN_REPLY], "post_mlp", max_new_tokens=3).activations,
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", USES)
def test_the_result_is_that_of_the_cpu_and_no_block_waits(name, placement):
    expected, model = USES[name](placed("cpu")), placed(placement)
    wb.describe(model)
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(USES[name](model), expected)
    assert not waits


def test_steps_are_replayed(monkeypatch):
    bench = Bench("gpu", monkeypatch)
    bench.compare(placed("one device"), CHATS, [*EDITS, IN_REPLY], capture="post_mlp", max_new_tokens=8)
    assert bench.counts[-1] == 7
