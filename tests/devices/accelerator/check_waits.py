"""How often the host waits for the device. A GPU idles after each wait, so none may come with each layer."""

import pytest
import torch

import workbench as wb
from tests.devices import stand_in
from tests.devices.accelerator.calls import IDS, PATTERN_EDIT, PATTERNS, RAGGED, SAMPLING, every_edit
from tests.devices.accelerator.placements import placed
from tests.tiny import random_ids

ON_DEVICES = pytest.mark.parametrize("placement", ["one device", "two devices"])
SILENT = wb.Hook("post_mlp", lambda x, ctx: x * ctx.along_tokens(ctx.mask & (ctx.positions > 0)))
FEW, MANY = 2, 6


def waits_of(call):
    with stand_in.host_waits() as waits:
        call()
    return waits


def added_by_a_token(generate):
    """By line. What a call costs once, and the checks of a model's first use, cancel out."""
    generate(FEW)
    few, many = (waits_of(lambda count=count: generate(count)) for count in (FEW, MANY))
    return {line: count / (MANY - FEW) for line, count in (many - few).items()}


def generating(model, hooks=None, prompts=RAGGED, **options):
    return lambda count: wb.generate(model, prompts, hooks, max_new_tokens=count, eos_token_id=None, **options)


def assert_at_most(waits, budget):
    assert sum(waits.values()) <= budget, waits


@ON_DEVICES
def test_in_our_loop_only_tokens_and_recordings_are_waited_for(placement):
    model = placed(placement)
    devices = len({weight.device for weight in model.parameters()})
    assert_at_most(added_by_a_token(generating(model, [*every_edit(), SILENT], repetition_penalty=1.1, **SAMPLING)), 1)
    assert_at_most(added_by_a_token(generating(model, PATTERN_EDIT, capture=PATTERNS[:3])), 1 + devices)
    assert_at_most(added_by_a_token(generating(model, log_probs=True)), 2)


@ON_DEVICES
def test_under_attach_edits_add_one_wait_a_token(placement):
    model, ids = placed(placement), IDS.to("gpu")

    def generate(count):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None)

    bare = sum(added_by_a_token(generate).values())
    with wb.PrecomputeContext(hooks=[*every_edit(), PATTERN_EDIT, SILENT]).attach(model):
        assert_at_most(added_by_a_token(generate), bare + 1)


@ON_DEVICES
def test_in_transformers_loop_recording_adds_a_wait_for_each_device(placement):
    model, options = placed(placement), {"prefill_chunk_size": 64, "prompts": IDS}
    devices = len({weight.device for weight in model.parameters()})
    bare = sum(added_by_a_token(generating(model, **options)).values())
    assert_at_most(added_by_a_token(generating(model, capture=PATTERNS, **options)), bare + devices)


@pytest.mark.parametrize("call", [wb.score, wb.attribute_logits, wb.capture, wb.logit_lens])
def test_more_prompts_in_a_batch_bring_no_more_waits(call):
    model = placed("two devices")
    rest = {wb.capture: ["attn_probs"], wb.logit_lens: []}.get(call, [wb.logit_diff(5, 9)])
    _, few, many = (waits_of(lambda rows=rows: call(model, random_ids(rows, 6), *rest)) for rows in (4, 4, 16))
    assert_at_most(many, few.total())
