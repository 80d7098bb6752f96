"""What packed attention asks of a GPU's kernel, and that it is right."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import CALLS, RAGGED
from tests.devices.accelerator.placements import placed
from tests.tiny import random_ids, tiny_model
from workbench.anatomy.attention import Attention
from workbench.engine import packing
from workbench.engine.packing import Bank, Packing

GPU = torch.device("gpu")


def kernel_calls(work):
    """The fused kernel's calls as (query, key, mask, enable_gqa), after the checks of a model's first use."""
    calls, kernel = [], F.scaled_dot_product_attention

    def note(query, key, value, attn_mask=None, *args, enable_gqa=False, **kwargs):
        calls.append((query, key, attn_mask, enable_gqa))
        return kernel(query, key, value, attn_mask, *args, enable_gqa=enable_gqa, **kwargs)

    work()
    with mock.patch("workbench.anatomy.attention.F", SimpleNamespace(**vars(F) | {kernel.__name__: note})):
        work()
    assert calls
    return calls


@pytest.mark.parametrize("name", ["capture: shared prefixes", "patch: heads", "generate: draft"])
def test_in_float32_the_kernel_gets_no_grouped_heads(name):
    assert not any(grouped for *_, grouped in kernel_calls(lambda: CALLS[name](placed("one device"))))


def test_in_16_bits_it_gets_them_only_without_a_mask():
    model = wb.load(tiny_model("llama"), device="gpu", dtype="bfloat16")
    calls = kernel_calls(lambda: [CALLS[name](model) for name in ("capture: shared prefixes", "capture: pooled")])
    assert {(mask is None, grouped) for *_, mask, grouped in calls} == {(True, True), (False, False)}


def test_many_short_prompts_are_a_batch_without_a_mask():
    prompts = [[row, *ids[: 14 + row % 2]] for row, ids in enumerate(random_ids(256, 15).tolist())]
    model = wb.load(
        tiny_model("llama", num_hidden_layers=1, max_position_embeddings=4096, vocab_size=256), device="gpu"
    )
    calls = kernel_calls(lambda: wb.capture(model, prompts, "post_attn", layers=0, batch_tokens=4096))
    scores = sum(len(query) * query.shape[2] * key.shape[2] for query, key, *_ in calls)
    assert [mask for *_, mask, _ in calls] == [None]
    assert scores < 1.5 * 256 * 16**2


@given(
    rows=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=9),
    window=st.none() | st.integers(1, 8),
    most_keys=st.sampled_from([40, 1000]),
)
def test_each_row_attends_as_it_would_alone(rows, window, most_keys):
    """A row knows some first tokens from a bank, and has some of its own."""
    counts = [count for _, count in rows]
    starts = 30 + np.cumsum([0, *counts])
    slots = [np.concatenate([np.arange(known), np.arange(*starts[i : i + 2])]) for i, (known, _) in enumerate(rows)]
    query, key, value = (torch.randn(1, heads, starts[-1], 8) for heads in (4, 2, 2))
    earliest = {} if window is None else {0: np.maximum(np.arange(42) - window + 1, 0)}
    bank = Bank(30, {0: (key[:, :, :30].to(GPU), value[:, :, :30].to(GPU))})
    packed, new = Packing(slots, counts, bank, earliest, GPU), [x[:, :, 30:].to(GPU) for x in (query, key, value)]
    call = SimpleNamespace(
        mask=packed.placeholder_mask, query=new[0], implementation="sdpa", unmasked=lambda: Attention(*new)
    )
    with mock.patch.object(packing, "_MOST_STACKED_KEYS", most_keys):
        found = packed.attend(0, call, (), None).cpu().split(counts, 2)
    for own, count, weighted in zip(slots, counts, found, strict=True):
        distance = torch.arange(len(own))[:, None] - torch.arange(len(own))
        mask = (distance >= 0) & (distance < (window or len(own)))
        alone = F.scaled_dot_product_attention(*(x[:, :, own] for x in (query, key, value)), mask, enable_gqa=True)
        torch.testing.assert_close(weighted, alone[:, :, -count:])


@pytest.mark.parametrize("run", [wb.generate, wb.capture])
def test_the_placeholder_mask_takes_no_room_on_a_second_device(run):
    model, prompts = placed("two devices"), [ids[: 20 + row] for row, ids in enumerate(random_ids(8, 28).tolist())]
    options = {"max_new_tokens": 1} if run is wb.generate else {"variables": "post_mlp"}
    made, hold = [], stand_in.memory[1].hold
    run(model, prompts, **options)
    with mock.patch.object(stand_in.memory[1], "hold", lambda storage: made.append(storage.nbytes()) or hold(storage)):
        run(model, prompts, **options)
    assert made
    assert 4 * sum(map(len, prompts)) ** 2 not in made


@pytest.mark.parametrize("packs", [False, True])
def test_a_function_that_reads_patterns_changes_no_bit(packs):
    model = wb.load(tiny_model("llama"), device="gpu", dtype="bfloat16")
    prompts = RAGGED if packs else RAGGED[:1]
    reads, halves = (wb.Hook("pre_mask_attn_weights", fn) for fn in (lambda x, ctx: None, lambda x, ctx: x / 2))
    other = wb.Hook("post_act", lambda x, ctx: None)
    plain, read, halved = (wb.capture(model, prompts, "logits", hooks=hook) for hook in (other, reads, halves))
    assert read.equals(plain)
    assert not halved.equals(plain)
