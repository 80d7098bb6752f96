"""Each kind of edit gives on a GPU what it gives on the CPU, and no block waits for it."""

import functools

import pytest
import torch

import workbench as wb
from tests.decoding.test_replaying import Bench
from tests.devices import stand_in
from tests.devices.accelerator.calls import IDS, METRIC, RAGGED, assert_same
from tests.devices.accelerator.placements import PLACEMENTS, placed, rules_of
from tests.hooks.edits.cases import normal


@functools.cache
def edits():
    """Each has a layer on either half of a model."""
    twins = wb.capture(placed("cpu"), [ids[::-1] for ids in RAGGED], ["post_act", "attn_weighted_values"])
    return [
        wb.noise("mlp_residual", [0.1, 0.2, 0.3, 0.4], positions="response"),
        wb.project_out("post_mlp", normal(3, 64)),
        wb.clamp("query_states", normal(4, 16), [1, 2, 3, 4], heads=1),
        wb.replace("value_states", normal(2, 16), positions=2),
        wb.replace("pre_mlp", normal(2, 64), positions=[-1, 1]),
        wb.ablate("post_act", neurons=range(9), method="mean", by="position", reference=twins, positions="prompt"),
        wb.ablate("attn_weighted_values", heads=2, method="paired", reference=twins, positions="prompt"),
    ]


def trained(model):
    directions, rows = (normal(2, 64, seed=seed).to(model.device).requires_grad_() for seed in (0, 1))
    hooks = [wb.project_out("post_mlp", directions), wb.replace("pre_mlp", rows, positions=[0, 3])]
    logits = model(IDS.to(model.device), pctx=wb.PrecomputeContext(hooks=hooks)).logits
    return torch.autograd.grad(logits.square().mean(), [directions, rows])


CALLS = {
    "capture": lambda model: wb.capture(model, RAGGED, "post_mlp", hooks=edits()),
    "score": lambda model: wb.score(model, RAGGED, METRIC, hooks=edits()),
    "generate": lambda model: wb.generate(model, RAGGED, edits(), "post_mlp", max_new_tokens=3).activations,
    "training": trained,
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_that_of_the_cpu_and_no_block_waits(name, placement):
    expected, model = CALLS[name](placed("cpu")), placed(placement)
    wb.describe(model)
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(CALLS[name](model), expected)
    assert not [line for line in waits if "to the host at workbench/transfers.py" not in line]


def test_steps_are_replayed(monkeypatch):
    bench, replayable = Bench("gpu", monkeypatch), [edit for edit in edits() if edit.is_replayable()]
    bench.compare(bench.model(), RAGGED, replayable, capture="post_mlp", max_new_tokens=8)
    assert (len(replayable), bench.counts) == (4, [7])
