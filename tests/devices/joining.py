"""Checks of ranks that hold whole models, and of the moment when they first share one."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, DistributedConfig

import workbench as wb
from tests.devices.harness import IDS, RANK, TEXTS, check, hooked, ramp, same, saved
from tests.tiny import random_ids
from workbench import ranks
from workbench.anatomy.parallel import from_all, is_split
from workbench.execution.precision import computing_in


@check
def ranks_with_whole_models_stay_independent():
    """This runs before any split model is loaded."""
    model = wb.load(saved("llama"))
    texts = TEXTS[: 1 + 2 * RANK]
    with wb.Run({}, "own") as run:
        run.log(0, rank=RANK)
        same(wb.capture(model, texts, "post_act", to=run), wb.capture(model, texts, "post_act"))
    assert run.history()["rank"].item() == RANK
    assert sorted(from_all(run.attempt)) == [0, 1]

    sharded, ids = wb.load(saved("llama")), random_ids(1, 5, seed=RANK)
    for part in (*sharded.model.layers, sharded):
        fully_shard(part)
    pctx = wb.PrecomputeContext(hooks=wb.Hook("model.layers.0.mlp.act_fn", ramp))
    same(sharded(ids, pctx=pctx).logits, model(ids, pctx=pctx).logits)

    def watched(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with wb.Run({}, "own") as run, run.watch(model, optimizer, stats=True):
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        return run.history().drop_vars("time")

    same(watched(sharded), watched(model))

    mixed = fully_shard(wb.load(saved("llama")), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(ValueError, match="cannot compute in float32: FSDP"):
        wb.score(mixed, IDS, wb.logit(5))
    with computing_in("model", mixed) as dtype:
        assert dtype == "bfloat16"


@check
def a_run_that_is_older_than_the_model_is_shared():
    """The first split model, which the user loads and hooks without `wb.load`."""
    plain, hook = wb.load(saved("llama")), wb.Hook("attn_probs", ramp)
    with wb.Run({}, "early") as run, wb.Run({"rank": RANK}, "of_each") as own:
        config = DistributedConfig(tp_plan="auto")
        model = AutoModelForCausalLM.from_pretrained(saved("llama"), distributed_config=config)
        with wb.PrecomputeContext(hooks=hook).attach(model):
            same(model(IDS).logits, hooked(plain, hook).logits)
        for each in (run, own):
            each.log(0, rank=RANK)
        assert wb.load(model) is model
        wb.capture(model, TEXTS, "post_act", to=run)
    dist.barrier()
    assert wb.list_runs("early")[["path", "status", "rank"]].values.tolist() == [[str(run.path), "finished", 0]]
    assert len(list(run.path.parent.iterdir())) == 1
    same(run.load("capture"), wb.capture(plain, TEXTS, "post_act"))
    assert own.history()["rank"].item() == RANK

    with mock.patch.object(ranks, "_store", None), wb.Run({}, "written") as run:  # as if no model had been seen
        run.log(0, rank=RANK)
        with pytest.raises(ValueError, match="before you write") if RANK else nullcontext():
            is_split(model)
    assert run.history()["rank"].item() == RANK
