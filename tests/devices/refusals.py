"""Checks that what cannot be right on a split model is an error on every rank."""

from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import DistributedConfig

import workbench as wb
from tests.devices.harness import IDS, METRIC, RANK, TEXTS, check, compare, hooked, load_split, models, ramp, saved


@check
def refuses_to_give_parts_of_matrices():
    with pytest.raises(ValueError, match="only a part of this model's matrices"):
        wb.matrices(models()[0])


@check
def ranks_that_disagree_are_refused():
    split, _ = models()
    with pytest.raises(ValueError, match="different inputs"):
        wb.capture(split, TEXTS[RANK : RANK + 1], "post_mlp")
    with pytest.raises(ValueError, match="different prompts"):
        wb.generate(split, TEXTS[RANK : RANK + 1])
    with pytest.raises(ValueError, match="different hooks"):
        hooked(split, wb.ablate("post_act", layers=RANK))
    with pytest.raises(ValueError, match="different values on different ranks"):
        hooked(split, wb.steer("post_mlp", torch.full((64,), RANK)))
    with pytest.raises(ValueError, match="different destinations"):
        wb.capture(split, TEXTS, "post_mlp", to=None if RANK else "one_sided")
    with pytest.raises(ZeroDivisionError):
        wb.capture(split, TEXTS, "post_mlp", hooks=wb.Hook("post_act", lambda x, _: x * (1 // (1 - RANK))))


@check
def an_edit_that_one_rank_cannot_keep_stops_all():
    with pytest.raises(ValueError, match="would not last"):
        wb.generate(models("deepseek_v3")[0], TEXTS[0], wb.ablate("value_states", heads=3), num_beams=2)


@check
def a_partial_gradient_is_refused():
    """Both ranks compute the one key head, and each uses it for half of the queries."""
    compare(lambda model: wb.capture(model, TEXTS, ["key_states", "attn_probs"]), "one_kv_head")
    compare(lambda model: wb.capture(model, TEXTS[:1], "query_states", metric=METRIC), "one_kv_head")
    with pytest.raises(ValueError, match="only a part of the gradient"):
        wb.capture(models("one_kv_head")[0], TEXTS, "key_states", metric=METRIC)


@check
def a_partial_sum_is_refused():
    model = load_split()
    mlp = model.model.layers[0].mlp
    mlp.adapter = torch.nn.Linear(49 - RANK, 3)
    mlp.forward = lambda x: type(mlp).forward(mlp, x) + 0 * mlp.adapter(mlp.up_proj(x)).sum(-1, keepdim=True)
    with pytest.raises(ValueError, match="do not lie side by side"):
        hooked(model, wb.Hook("model.layers.0.mlp.adapter", ramp))


@check
def other_ways_to_split_are_refused():
    by_torch = wb.load(saved("llama"))
    parallelize_module(by_torch.lm_head, dist.init_device_mesh("cpu", (2,)), ColwiseParallel())
    with pytest.raises(ValueError, match="tp_size=2"):
        wb.capture(by_torch, TEXTS, "lm_head")
    with pytest.raises(ValueError, match="pipeline"):
        wb.capture(wb.load(saved("llama"), distributed_config=DistributedConfig(pp_size=2)), TEXTS, "post_mlp")
    with pytest.raises(ValueError, match="client="):
        wb.capture(models()[0], TEXTS, "post_mlp", client=object())
    for option in ({"memory": "1MB"}, {"device": "cpu"}):
        with pytest.raises(TypeError, match="split"):
            load_split(**option)
    with pytest.raises(TypeError, match="split"):
        wb.offload(models()[0], "1MB")


@check
def lack_of_memory_on_one_rank_stops_all():
    memory = psutil.virtual_memory()._replace(available=10 if RANK else 1 << 30)
    with mock.patch("psutil.virtual_memory", return_value=memory), pytest.raises(MemoryError, match="10 bytes free"):
        wb.capture(models()[0], TEXTS, "post_act")

    def allocate(x, _):
        if RANK:
            raise torch.OutOfMemoryError

    with pytest.raises(MemoryError, match="batch_tokens"):
        wb.capture(models()[0], IDS, "post_act", hooks=wb.Hook("post_act", allocate))
