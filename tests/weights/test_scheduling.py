import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from workbench.anatomy.trials import is_trial
from workbench.weights import slots
from workbench.weights.checkpoint import tensors_of
from workbench.weights.plan import MOST_SLOTS, Candidate, Plan, make_plan
from workbench.weights.readers import Job
from workbench.weights.recipes import Recipe
from workbench.weights.streamer import Streamer, Weight

CPU = torch.device("cpu")
candidates = st.builds(
    lambda size, kind, is_lookup: Candidate(size, *[(size, 0), (size // 2, size)][kind], is_lookup),
    st.sampled_from([10, 40, 400]),
    st.integers(0, 1),
    st.booleans(),
)


@given(st.lists(candidates, min_size=1, max_size=30), st.integers(0, 2000))
def test_a_plan_fits_and_wastes_no_room(weights, budget):
    try:
        plan = make_plan(weights, 7, budget)
    except ValueError as refusal:
        budget = int(str(refusal).split("memory=")[1].split()[0])
        with pytest.raises(ValueError, match="too small"):
            make_plan(weights, 7, budget - 1)
        plan = make_plan(weights, 7, budget)
    left = budget - 7 - plan.buffers - sum(weights[i].size for i in plan.resident)
    streamed = [weight for i, weight in enumerate(weights) if i not in plan.resident]
    assert left >= 0
    assert all(weight.size > left for weight in streamed)
    assert all(
        weight.slot <= plan.slot_size and weight.work <= plan.work_size for weight in streamed if not weight.is_lookup
    )


def test_the_small_weights_stay_and_an_even_spread_of_the_next_size():
    weights = [Candidate(size, size, 0) for size in (40, 10) * 12]
    plan = make_plan(weights, 0, MOST_SLOTS * 40 + 12 * 10 + 3 * 40)
    assert plan.resident == {*range(1, 24, 2), 4, 12, 20}


@given(st.lists(st.integers(0, 7), max_size=40), st.integers(1, 4), st.booleans())
def test_weights_in_host_memory_arrive_right_in_any_order(order, count, loops):
    values = [torch.randn(3 + i, 5) for i in range(8)]
    weights = [Weight(str(i), Recipe(x.to("meta"), x), 0, False) for i, x in enumerate(values)]
    streamer = Streamer(weights, Plan(frozenset(), count, 4096), CPU)
    with streamer.running(loops):
        for i in order:
            with streamer.holding(weights[i]) as held:
                assert torch.equal(held, values[i])


def test_reading_ahead_follows_the_order_of_use():
    values, order = [torch.zeros(1, 2**i) for i in range(6)], [4, 0, 5, 2, 1]  # a sum of sizes tells which were read
    weights = [Weight(str(i), Recipe(x.to("meta"), x), 0, False) for i, x in enumerate(values)]
    streamer = Streamer(weights, Plan(frozenset(), 3, 4096), CPU)
    for _ in range(2):
        before, moved = streamer.bytes_moved, []
        with streamer.one_pass():
            for i in order:
                with streamer.holding(weights[i]):
                    moved.append(streamer.bytes_moved - before)
    assert moved == [sum(values[i].nbytes for i in order[: step + 3]) for step in range(5)]


def test_an_interrupt_while_the_last_reads_end_leaves_no_thread(monkeypatch):
    values = [torch.full((2, 2), float(i)) for i in range(4)]
    weights = [Weight(str(i), Recipe(x.to("meta"), x), 0, False) for i, x in enumerate(values)]
    streamer = Streamer(weights, Plan(frozenset(), 3, 4096), CPU)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), streamer.running(), streamer.holding(weights[0]):
        monkeypatch.setattr(Job, "wait", interrupt)
    monkeypatch.undo()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("workbench")]
    with streamer.running():
        for weight, expected in zip(weights, values, strict=True):
            with streamer.holding(weight) as held:
                assert torch.equal(held, expected)


def test_a_slot_that_held_noise_is_released_before_its_next_load(monkeypatch):
    values, calls = torch.ones(2, 2), []
    weight = Weight("0", Recipe(values.to("meta"), values), 0, False)
    streamer = Streamer([weight], Plan(frozenset(), 1, 4096), CPU)
    monkeypatch.setattr(slots.HostSlot, "release", lambda _: calls.append("release"))
    token = is_trial.set(True)
    try:
        with streamer.holding(weight):
            calls.append("use")
    finally:
        is_trial.reset(token)
    assert calls == ["use", "release"]


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("rows", [[], [0], [1, 2, 3, 7, 8], [0, 150, 299], range(300)])
def test_rows_are_read_alone_however_they_lie(rows, is_cached, tmp_path, monkeypatch):
    table = torch.arange(300 * 7).view(300, 7).bfloat16()
    save_file({"table": table}, tmp_path / "table.safetensors")
    monkeypatch.setattr("workbench.weights.checkpoint.in_page_cache", lambda *_: is_cached)
    found = tensors_of(tmp_path / "table.safetensors")["table"].rows(np.array(rows, np.int64))
    assert torch.equal(found, table[list(rows)])
