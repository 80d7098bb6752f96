"""Causal traces, unequal pairs and paths through MLPs give on a GPU what they give on the CPU."""

import pytest

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import CORRUPT, METRIC, RAGGED, STEER, assert_same
from tests.devices.accelerator.placements import PLACEMENTS, placed, rules_of

NOISE = wb.noise("post_tok_embeddings", 0.3, positions=[1, 2])
REPEATED, NAMES = [RAGGED[1]] * 4, {"subject": [-3, -2], "last": -1}
UNEQUAL = {"metric": METRIC, "align": "end"}
USES = {
    "trace": lambda model: wb.patch(
        model, REPEATED, REPEATED, "mlp_residual", metric=METRIC, hooks=STEER, corrupt_hooks=NOISE, window=3
    ),
    "names": lambda model: wb.patch(model, RAGGED, CORRUPT[::-1], "pre_block", positions=NAMES, **UNEQUAL),
    "attribution": lambda model: wb.patch(model, RAGGED, CORRUPT[::-1], "post_act", method="attribution", **UNEQUAL),
    "mlps": lambda model: wb.path_patch(
        model, RAGGED, CORRUPT[::-1], "pre_mlp", mlps=[1, 3], senders="mlps", **UNEQUAL
    ),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", USES)
def test_the_result_is_that_of_the_cpu_and_no_block_waits(name, placement):
    expected, model = USES[name](placed("cpu")), placed(placement)
    wb.describe(model)
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(USES[name](model), expected)
    assert not waits
