"""The calls on weights, and `head_output`, give on a GPU what they give on the CPU."""

import pytest

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import CALLS, CORRUPT, METRIC, RAGGED, assert_same
from tests.devices.accelerator.placements import placed, rules_of

ABLATION = wb.ablate("head_output", heads=[(1, 2), (2, 0)])
IN_PASSES = {
    "capture": lambda model: wb.capture(model, RAGGED, "head_output", hooks=ABLATION),
    "patch": lambda model: wb.patch(model, RAGGED, CORRUPT, "head_output", ["layer", "head"], metric=METRIC),
    "generate": lambda model: wb.generate(model, RAGGED, ABLATION, max_new_tokens=4).token_ids,
}


@pytest.mark.parametrize("name", ["matrices: folded", "composition: keys", "unembed: one direction"])
def test_weights_are_read_from_a_model_that_is_half_on_the_cpu(name):
    assert_same(CALLS[name](placed("half on the cpu")), CALLS[name](placed("cpu")))


@pytest.mark.parametrize(("placement", "kind"), [("two devices", "llama"), ("no float64", "olmo2")])
@pytest.mark.parametrize("name", IN_PASSES)
def test_head_output_is_that_of_the_cpu_and_no_block_waits(name, placement, kind):
    expected, model = IN_PASSES[name](placed("cpu", kind)), placed(placement, kind)
    wb.describe(model)
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(IN_PASSES[name](model), expected)
    assert not [line for line in waits if "to the host at workbench/transfers.py" not in line]
