"""Batches on a GPU follow its free memory. Here the model is on the CPU, and the GPU and its memory are made up."""

import gc
from unittest import mock

import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.test_room import peak_of
from tests.tiny import random_ids, tiny_model
from workbench import room
from workbench.anatomy.sites import Anatomy
from workbench.engine import sizes
from workbench.engine.engine import Engine
from workbench.experiments import lens
from workbench.variables.names import V
from workbench.variables.variable import Point

GB = 10**9


def on_a_gpu_with(*free):
    """One device for each amount."""
    devices = {torch.device("cuda", index): amount for index, amount in enumerate(free)}
    return mock.patch.multiple(sizes, compute_devices=lambda _: set(devices), free_memory_on=devices.get)


def llama_8b():
    streams = dict.fromkeys((V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP), (4096,))
    heads = dict.fromkeys((V.QUERY_STATES, V.ATTN_WEIGHTED_VALUES), (32, 128))
    shared = dict.fromkeys((V.KEY_STATES, V.VALUE_STATES), (8, 128))
    shapes = streams | heads | shared | {V.POST_ACT: (14_336,), V.ATTN_PROBS: (32, 7)}
    widths = {Point(variable, layer): shape for variable, shape in shapes.items() for layer in range(32)}
    return Anatomy(tuple(map(str, range(32))), widths=widths | {Point(V.LOGITS): (128_256,)})


def tokens_of_8b(model, free, variable, layers=range(32), **job):
    with on_a_gpu_with(*free):
        engine = Engine(model, ())
    engine.anatomy = llama_8b()
    engine.size_batches([Point(variable, layer) for layer in layers], **job)
    return engine.batch_tokens


@pytest.mark.parametrize(("free", "expected"), [(6 * GB, [4096, 512, 128, 1024]), (60 * GB, [16384, 4096, 1024, 8192])])
def test_the_sizes_that_the_manual_gives_for_an_8b_model(llama, free, expected):
    with on_a_gpu_with(free), mock.patch.object(lens, "anatomy_of", return_value=llama_8b()):
        rows = lens._block_size(llama, 128_256)
    assert expected == [
        tokens_of_8b(llama, [free], V.POST_MLP, [16], stops_early=True),
        tokens_of_8b(llama, [free], V.POST_ACT, stops_early=True),
        tokens_of_8b(llama, [free], V.POST_ACT, backward=True),
        rows,
    ]


@given(st.lists(st.integers(0, 140 * GB), min_size=1, max_size=3), st.integers(1, 8192))
def test_attention_patterns_fit_the_fullest_device_and_do_not_waste_it(llama, free, keys):
    tokens, each = tokens_of_8b(llama, free, V.ATTN_PROBS, keys=keys, stops_early=True), 32 * 32 * keys * 4
    assert tokens == 1 or 2 * tokens * each <= min(free)
    assert tokens == sizes.MOST_TOKENS or 8 * tokens * (each + 200_000) > min(free)


def test_a_chosen_size_and_the_size_on_a_cpu_stay(llama):
    with on_a_gpu_with(1000):
        engines = [Engine(llama, (), 77)]
    engines.append(Engine(llama, ()))
    for engine in engines:
        engine.size_batches([Point(V.POST_ACT, 0)], backward=True)
    assert [engine.batch_tokens for engine in engines] == [77, 1024]
    assert lens._block_size(llama, 1 << 13) == 1024


IDS, METRIC = random_ids(16, 16), wb.logit_diff(5, 9)
CALLS = {
    "capture": lambda model: wb.capture(model, IDS, "post_act", tokens="last").post_act,
    "gradients": lambda model: wb.capture(model, IDS, "post_act", tokens="last", metric=METRIC).post_act_grad,
    "patterns": lambda model: wb.capture(model, IDS, "attn_probs", tokens="last").attn_probs,
    "patch": lambda model: wb.patch(model, IDS, IDS.flip(0), "post_act", "layer", layers=[2, 3], metric=METRIC),
    "attribution": lambda model: wb.patch(
        model, IDS, IDS.flip(0), "post_act", "layer", metric=METRIC, method="attribution"
    ),
    "parts": lambda model: wb.attribute_logits(model, IDS, METRIC).heads,
    "lens": lambda model: wb.logit_lens(model, IDS, layers=3, top_k=1).top_prob,
}


@pytest.fixture
def _no_collector():
    """Python does not know of a GPU's memory, so its collector may come only after many batches."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_stays_within_the_free_memory_and_gives_the_same(call):
    model = tiny_model("llama", vocab_size=512)
    expected, free = call(model), 800_000
    assert peak_of(lambda: call(model)) > free
    with on_a_gpu_with(free):
        found = []
        assert peak_of(lambda: found.append(call(model)) or found[0]) < free
    xr.testing.assert_allclose(found[0], expected, rtol=1e-3, atol=1e-5)


def test_a_batch_that_ran_out_of_memory_does_not_grow_back_in_the_next_window(llama, monkeypatch, tmp_path):
    wb.capture(llama, IDS, "post_mlp")
    failures = []

    def fail_if_large(_, ids, __):
        if ids[0].numel() > 64:
            failures.append(ids[0].numel())
            raise torch.OutOfMemoryError

    monkeypatch.setattr("workbench.experiments.capture.windows._WINDOW_TOKENS", 128)
    with on_a_gpu_with(GB), llama.model.embed_tokens.register_forward_hook(fail_if_large):
        assert wb.capture(llama, IDS, "post_mlp", to=tmp_path / "acts").sizes["token"] == IDS.numel()
    assert len(failures) == 1


def test_a_window_fits_the_host_however_much_the_gpu_holds(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "300kB")  # the whole capture has 390 kB
    with on_a_gpu_with(GB):
        assert wb.capture(llama, IDS, "post_act", to=tmp_path / "acts").sizes["token"] == IDS.numel()


@pytest.mark.parametrize(("host", "expected"), [("40GB", 8 * GB), ("2GB", 3 * GB)])
def test_apples_gpu_is_bounded_by_its_own_limit_and_by_the_host(monkeypatch, host, expected):
    amounts = {"recommended_max_memory": 12, "current_allocated_memory": 4, "driver_allocated_memory": 5}
    for name, amount in amounts.items():
        monkeypatch.setattr(torch.mps, name, lambda amount=amount: amount * GB)
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", host)
    assert room.free_memory_on(torch.device("mps")) == expected
