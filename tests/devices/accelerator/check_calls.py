"""Every public call gives on a GPU what it gives on the CPU."""

import copy
import functools
import inspect

import pytest
import torch

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import CALLS, assert_same
from tests.devices.accelerator.placements import placed, rules_of
from workbench.anatomy.sums import summands_of

# Streaming weights takes CUDA's own streams, events and pinned memory.
NEED_CUDA = {"offload", "evaluate_predictor"}
# The last drops padding from statistics, in the steps that it logs. The others check a model on made-up tokens.
WAIT_IN_BLOCKS = ("load", "fit_predictor", "matrices", "composition", "unembed", "Run.watch")
# These uses make tensors of their own, so they are not run with the GPU as torch's default device.
MAKE_TENSORS = ("Metric", "Run", "serve")


@functools.cache
def on_the_cpu(name, kind="llama"):
    return CALLS[name](placed("cpu", kind))


@pytest.mark.parametrize(
    ("name", "placement"),
    [(name, "two devices") for name in CALLS]
    + [(name, "no float64") for name in CALLS if name.startswith(MAKE_TENSORS)],
)
def test_the_result_is_that_of_the_cpu_and_no_block_waits(name, placement):
    expected, model = on_the_cpu(name), placed(placement)
    wb.describe(model)  # the check of a model's first use reads every layer
    summands_of(model)  # and so does that of its first graph
    with rules_of(placement), stand_in.host_waits(inside=type(model.model.layers[0])) as waits:
        assert_same(CALLS[name](model), expected)
    # Edits that need the samples' numbers fetch them once in a pass. `check_waits.py` counts that.
    unexpected = [line for line in waits if "to the host at workbench/transfers.py" not in line]
    assert not unexpected or name.startswith(WAIT_IN_BLOCKS)


@pytest.mark.parametrize("name", ["capture: pooled", "patch: heads", "generate: shared prefixes"])
@pytest.mark.parametrize(
    ("placement", "kind"),
    [("two devices", "mistral"), ("two devices", "qwen3_moe"), ("one device", "gpt2"), ("half on the cpu", "llama")],
)
def test_with_other_models_and_placements(name, placement, kind):
    assert_same(CALLS[name](placed(placement, kind)), on_the_cpu(name, kind))


@pytest.mark.parametrize("name", ["score: divergence", "patch: heads", "patch: attribution", "attribute_logits: parts"])
def test_runs_of_a_16_bit_model_are_compared_in_float32(name):
    widened = copy.deepcopy(placed("one device", dtype="bfloat16")).cpu().float()
    assert_same(CALLS[name](placed("two devices", dtype="bfloat16")), CALLS[name](widened))


def test_no_call_that_takes_a_model_is_left_out():
    public = {name: getattr(wb, name) for name in wb.__all__}
    for owner, kind in [item for item in public.items() if inspect.isclass(item[1])]:
        public |= {f"{owner}.{name}": getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    callables = {name: x for name, x in public.items() if inspect.isfunction(x) or inspect.isclass(x)}
    needed = {name for name, x in callables.items() if "model" in inspect.signature(x).parameters}
    covered = {callables[name] for name in NEED_CUDA | {name.partition(":")[0] for name in CALLS}}
    assert not {name for name in needed if callables[name] not in covered}, "Add a use of each to calls.py."


@pytest.mark.parametrize("name", [name for name in CALLS if not name.startswith(MAKE_TENSORS)])
def test_torchs_default_device_may_be_a_gpu_without_float64(name):
    expected, model = on_the_cpu(name), placed("no float64")
    with rules_of("no float64"), torch.device("gpu"):
        found = CALLS[name](model)
    assert_same(found, expected)
