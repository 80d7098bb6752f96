"""The state of the process around a call: TF32, random numbers, memory and what a device has yet to compute."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers.generation.utils as transformers_loop

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import IDS, PATTERNS, RAGGED, generating
from tests.devices.accelerator.check_calls import assert_same
from tests.devices.accelerator.placements import placed
from tests.tiny import tiny_model
from workbench.anatomy.randomness import reseeded
from workbench.anatomy.rounding import tolerance


@pytest.mark.parametrize(
    "allow",
    [
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),  # as `TrainingArguments(tf32=True)` does
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("high"),
    ],
)
def test_however_tf32_is_set_it_widens_the_tolerance_and_is_off_in_float32(allow):
    model = wb.load(tiny_model("llama", num_hidden_layers=1), device="gpu")
    exact = tolerance(model)
    try:
        allow()
        assert tolerance(model) > 10 * exact
        seen = []
        watch = wb.Hook("logits", lambda x, ctx: seen.append(torch.backends.cuda.matmul.fp32_precision))
        for precision in ("float32", "model"):
            wb.score(model, RAGGED[:1], wb.logit(5), hooks=watch, precision=precision)
        assert seen == ["ieee", "tf32"]
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            owner.fp32_precision = "none"


def random_states():
    return [state.tolist() for state in (torch.get_rng_state(), *map(torch.gpu.get_rng_state, (0, 1)))]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_seed_fixes_draws_on_every_device_and_leaves_their_generators(options):
    noise = wb.Hook("post_mlp", lambda x, ctx: x + torch.randn_like(x))
    generate = generating(hooks=lambda: noise, do_sample=True, seed=1, **options)
    first = generate(placed("two devices"))
    torch.manual_seed(5)
    before = random_states()
    assert generate(placed("two devices")) == first
    assert random_states() == before


def test_a_workers_task_puts_back_each_generator_that_it_seeds():
    model, before, draws = placed("one device"), random_states(), []
    for seed in (1, 1, 2):
        with reseeded(model, seed):
            draws.append([torch.rand(1, device=device).item() for device in ("cpu", "gpu")])
    assert draws[0] == draws[1]
    assert not set(draws[0]) & set(draws[2])
    assert random_states() == before


def test_profile_counts_the_memory_of_both_devices():
    ballast = torch.empty(50_000_000, dtype=torch.uint8, device="gpu:1")
    held = sum(memory.used for memory in stand_in.memory)
    peak = wb.profile(placed("two devices"), 4, 2, repeats=1)["peak_memory"].item()
    assert ballast.nbytes < peak < held + 5_000_000


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
def test_the_first_token_is_timed_once_it_has_been_computed(options):
    """Here the clock moves only when the host waits after a pass, by a second for each pass that was queued."""
    model, clock = placed("one device"), SimpleNamespace(now=1.0, queued=0)

    def queue(x, ctx):
        clock.queued += 1

    def read_clock():
        return clock.now

    def wait(_):
        clock.now, clock.queued = clock.now + clock.queued, 0

    with mock.patch.object(stand_in, "_wait", wait), mock.patch.object(time, "perf_counter", read_clock):
        timing = wb.generate(model, IDS[:1], wb.Hook("logits", queue), max_new_tokens=3, **options).timing
    assert (timing.first_token, timing.total) == (1, 3)


@pytest.mark.skipif(not hasattr(transformers_loop, "DeferredStopCheck"), reason="this transformers stops in time")
@pytest.mark.parametrize("options", [{"prefill_chunk_size": 64}, {"use_cache": False}])
def test_a_step_past_the_end_changes_no_result_and_adds_no_pass(options):
    """On MPS, transformers learns a step late that all texts have ended."""
    second_token = generating(IDS[:1])(placed("cpu"))[0][0][1]
    counter = wb.Hook("logits", lambda x, ctx: ctx.log(positions=ctx.positions))

    def generate(model):
        pctx = wb.PrecomputeContext(hooks=counter)
        ending = {"eos_token_id": second_token, "max_new_tokens": 6}
        return generating(IDS[:1], lambda: pctx, capture=PATTERNS, log_probs=True, **ending, **options)(
            model
        ), pctx.logs

    expected, expected_logs = generate(placed("cpu"))
    late = mock.patch.object(transformers_loop.DeferredStopCheck, "is_supported", return_value=True)
    placed("one device").generate(IDS.to("gpu"), max_new_tokens=1)
    with late, mock.patch.object(torch, "Event"):
        found, logs = generate(placed("one device"))
    assert len(found[0][0]) == 2
    assert_same(found, expected)
    assert len(logs["positions"][None]) == 3 <= len(expected_logs["positions"][None])
