"""Run by each of two ranks. The oracle is the same checkpoint, loaded whole by the rank itself."""

import functools
import json
import os
import re
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import xarray as xr
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, DistributedConfig

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench import ranks
from workbench.anatomy.parallel import from_all, is_split
from workbench.store import StoreWriter

RANK = int(os.environ.get("RANK", 0))
IDS = random_ids(2, 8)
TEXTS = [ids[: 4 + row].tolist() for row, ids in enumerate(random_ids(4, 8, seed=1))]
METRIC = wb.logit_diff(5, 9)
UNITS = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
# The type, its settings, and how it is split.
MODELS = {
    "llama": ("llama", {"intermediate_size": 97}, {}),  # slices of unequal width
    "qwen3_moe": ("qwen3_moe", {}, {"ep_size": 2}),  # a norm on each head, and experts spread over the ranks
    "gpt_neox": ("gpt_neox", {}, {}),  # one projection for queries, keys and values
    "phi3": ("phi3", {}, {}),  # split weights, whose outputs are gathered at once
    "deepseek_v3": ("deepseek_v3", {"first_k_dense_replace": 2}, {}),  # a projection whose output has four axes
    "one_kv_head": (
        "llama",
        {"num_key_value_heads": 1},
        {"tp_plan": UNITS | {"model.layers.*.self_attn.o_proj": "unit_rowwise"}},
    ),
}
FAMILIES = ("llama", "qwen3_moe", "gpt_neox", "phi3")
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def for_each_family(function):
    CHECKS.update({f"{function.__name__}-{name}": functools.partial(function, name) for name in FAMILIES})
    return function


@functools.cache
def saved(name):
    if RANK == 0:
        kind, settings, _ = MODELS[name]
        tiny_model(kind, num_hidden_layers=2, **settings).save_pretrained(name)
    dist.barrier()
    return name


def load_split(name="llama", **options):
    return wb.load(saved(name), distributed_config=DistributedConfig(tp_size=2, **MODELS[name][2]), **options)


@functools.cache
def models(name="llama"):
    return load_split(name), wb.load(saved(name))


def same(first, second):
    if isinstance(first, xr.Dataset | xr.DataArray):
        xr.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-4)
    else:
        torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-4)


def compare(work, name="llama"):
    split, single = map(work, models(name))
    same(split, single)
    return split


def hooked(model, *hooks, **options):
    return model(IDS, pctx=wb.PrecomputeContext(hooks=hooks), **options)


def ramp(x, _):
    """Depends on the whole tensor, and treats no two places alike."""
    return x * torch.linspace(0.5, 1, x.numel()).view(x.shape) + 0.1 * x.detach().clamp(-1, 1).flatten().flip(0).view(
        x.shape
    )


def weight_gradients(model):
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients.items()}


def variables_of(name):
    return [variable for variable in wb.describe(models(name)[1]).variables if variable != "unreduced_loss"]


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


@for_each_family
def describes_the_whole(name):
    split, single = map(wb.describe, models(name))
    assert sum(isinstance(weight, DTensor) for weight in models(name)[0].parameters()) > 8
    assert (split.variables, split.dims, split.layers) == (single.variables, single.dims, single.layers)
    assert split.parts.equals(single.parts)
    assert [shortcut for shortcut, fault in split.shortcuts.items() if fault] == ["few_logits"]
    assert "split over 2 ranks" in repr(split)


@for_each_family
def reads_every_variable(name):
    compare(lambda model: wb.capture(model, TEXTS[:2], [*variables_of(name), "unreduced_loss"]), name)


@check
def captures_every_gradient():
    compare(lambda model: wb.capture(model, TEXTS[:1], variables_of("llama"), metric=METRIC))


@for_each_family
def edits_every_variable(name):
    with torch.no_grad():
        plain = models(name)[1](IDS).logits
        for variable in variables_of(name):
            edited = compare(lambda model, v=variable: hooked(model, wb.Hook(v, ramp)).logits, name)
            assert not torch.allclose(edited, plain, atol=1e-3), variable


@for_each_family
def edits_gradients(name):
    def backward(model):
        seen = {}

        def edit(gradient, ctx):
            seen[f"{ctx.variable} {ctx.layer}"] = gradient
            return gradient * torch.linspace(0.9, 1.1, gradient.numel()).view(gradient.shape)

        hooks = [wb.Hook(variable, edit, backward=True) for variable in variables_of(name)]
        hooked(model, *hooks, wb.Hook("query_states", ramp), labels=IDS).loss.backward()
        return {key: 100 * x for key, x in (seen | weight_gradients(model)).items()}

    assert "attn_probs 0" in compare(backward, name)


@for_each_family
def hooks_every_module_whole(name):
    split, single = models(name)
    paths = [path for path, module in single.named_modules() if path and not isinstance(module, torch.nn.ModuleList)]
    for path in [path for path in paths if ".experts." in path]:
        paths.remove(path)
        with pytest.raises(ValueError, match="each rank does a share"):
            hooked(split, wb.Hook(path, ramp))

    def run(model):
        seen = {}
        hooks = [wb.Hook(path, lambda x, ctx: ramp(seen.setdefault(ctx.variable, x), ctx)) for path in paths]
        with torch.no_grad():
            hooked(model, *hooks)
        return seen

    assert len(compare(run, name)) == len(paths)


CHECKS["hooks_every_module_whole-deepseek_v3"] = functools.partial(hooks_every_module_whole, "deepseek_v3")


@check
def hooks_a_module_that_is_called_alone():
    def run(model):
        seen, mlp = [], model.model.layers[0].mlp
        with wb.PrecomputeContext(hooks=wb.Hook("model.layers.0.mlp.up_proj", lambda x, _: seen.append(x))).attach(
            model
        ):
            mlp(torch.linspace(-1, 1, 192).view(1, 3, 64))
        return seen

    assert compare(run)[0].shape == (1, 3, 97)


@check
def trains_a_vector_under_checkpointing():
    def backward(model, reentrant):
        vector = torch.linspace(-1, 1, 97).requires_grad_()
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        hooked(model, wb.Hook("post_act", lambda x, _: x + vector), labels=IDS, use_cache=False).loss.backward()
        model.eval().gradient_checkpointing_disable()
        model.disable_input_require_grads()
        return weight_gradients(model) | {"vector": vector.grad}

    for reentrant in (False, True):
        compare(functools.partial(backward, reentrant=reentrant))


@check
def steers_and_ablates():
    reference = wb.capture(models()[1], TEXTS, "attn_weighted_values")
    hooks = [
        wb.steer("post_fc1", torch.linspace(-1, 1, 97), layers=0),
        wb.ablate("attn_weighted_values", heads=[(0, 3), (1, 0)], method="mean", reference=reference),
        wb.ablate("value_states", layers=0, heads=1),
        wb.ablate("post_act", neurons=[2, 48, 49, 96]),
    ]
    found = compare(lambda model: wb.capture(model, TEXTS, ["post_act", "logits"], hooks=hooks))
    assert np.flatnonzero((found["post_act"] == 0).all(("layer", "token"))).tolist() == [2, 48, 49, 96]


@check
def patches():
    clean, corrupt = IDS[:, :5].tolist(), IDS[:, 3:].tolist()
    for variable, axis in (("attn_weighted_values", "head"), ("key_states", "head"), ("pre_block", "position")):
        compare(lambda model, v=variable, a=axis: wb.patch(model, clean, corrupt, v, ["layer", a], metric=METRIC))
    compare(lambda m: wb.patch(m, clean, corrupt, "post_act", ["layer", "neuron"], metric=METRIC, method="attribution"))
    compare(lambda model: wb.path_patch(model, clean, corrupt, "query_states", [(1, 3)], metric=METRIC))


@for_each_family
def lens_and_attribution(name):
    compare(lambda model: wb.logit_lens(model, TEXTS, target=5), name)
    compare(lambda model: wb.attribute_logits(model, TEXTS[:1], METRIC), name)


@check
def generates():
    def run(model, **options):
        return wb.generate(model, TEXTS[:2], wb.ablate("key_states", heads=1), max_new_tokens=5, **options)

    compare(lambda model: run(model, capture=["value_states", "attn_probs", "post_act"]).activations)
    compare(lambda model: run(model, do_sample=True, seed=3).token_ids)
    torch.manual_seed(RANK)
    sampled = run(models()[0], do_sample=True).token_ids
    torch.manual_seed(0)
    assert sampled == run(models()[1], do_sample=True).token_ids
    with pytest.raises(ValueError, match="max_time"):
        run(models()[0], max_time=1.0)
    with pytest.raises(ValueError, match="split"):
        wb.generate(models()[0], TEXTS[:1], draft=models()[1])


@check
def random_hooks_draw_as_rank_0_does():
    noise = wb.Hook("post_act", lambda x, _: x + torch.randn_like(x))
    torch.manual_seed(RANK)
    split = hooked(models()[0], noise).logits
    torch.manual_seed(0)
    same(split, hooked(models()[1], noise).logits)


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
        wb.generate(models("deepseek_v3")[0], TEXTS[0], wb.ablate("value_states", heads=3), max_new_tokens=3)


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
def rank_0_writes_the_store():
    split, single = models()
    expected = wb.capture(single, TEXTS, "post_act")
    with mock.patch.object(StoreWriter, "append", autospec=True, side_effect=StoreWriter.append) as append:
        same(wb.capture(split, TEXTS[:2], "post_act", to="acts"), wb.capture(single, TEXTS[:2], "post_act"))
    assert append.called == (RANK == 0)
    with pytest.raises(FileExistsError, match="resume=True"):
        wb.capture(split, TEXTS, "post_act", to="acts")
    same(wb.capture(split, TEXTS, "post_act", to="acts", resume=True), expected)
    with (
        mock.patch.object(StoreWriter, "append", side_effect=OSError("disk full")),
        pytest.raises(OSError, match="full"),
    ):
        wb.capture(split, TEXTS, "post_act", to="acts", overwrite=True)
    same(wb.open_store("acts"), expected)

    if RANK == 0:
        wb.capture(single, TEXTS[:1], "post_act", to="begun_alone")
    same(wb.capture(split, TEXTS, "post_act", to="begun_alone", resume=True), expected)

    tuned = load_split()
    tuned.model.layers[0].mlp.up_proj.weight.data.to_local()[0, 0] += RANK
    with pytest.raises(ValueError, match="weights"):
        wb.capture(tuned, TEXTS, "post_act", to="acts", resume=True)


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


@check
def rank_0_writes_the_run():
    def train(model, name):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with (
            wb.Run({"model": name}) as run,
            run.watch(model, optimizer, every=1, stats=["post_act", "weights", "gradients"]),
        ):
            for step in range(2):
                (loss := model(IDS, labels=IDS).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(step, loss=loss)
        return run

    split, single = train(load_split(), "split"), train(wb.load(saved("llama")), "single")
    same(*(run.history().drop_vars("time") for run in (split, single)))
    assert split.records("loss").size == 2
    assert wb.list_runs()["status"].tolist() == ["finished"] * 2
    dist.barrier()  # or rank 0 would reopen the run while the other still reads

    with wb.Run({"model": "split"}, resume=True) as run:
        assert run.path == split.path
        same(wb.capture(models()[0], TEXTS, "post_act", to=run), run.load("capture"))
        wb.generate(models()[0], TEXTS[:1], max_new_tokens=2, to=run)
        run.memmap("rows", 2)[:] = [RANK, 7]
        assert run.save("rank", [RANK]) == 0
        with pytest.raises(TypeError, match="Cannot store"):
            run.save("object", object())
    assert run.artifacts["name"].tolist() == ["capture", "generation", "rows", "rank"]
    assert (run.load("rows").values.tolist(), run.load("rank").item()) == ([0, 7], 0)

    for config, repeat in (({"rank": RANK}, 0), ({}, RANK)):
        if RANK == 0:
            wb.Run(config, repeat=repeat).close()  # it waits for no other
        else:
            with pytest.raises(ValueError, match="same config"):
                wb.Run(config, repeat=repeat)


def main():
    # Where torch is built for CPUs alone, no name also means gloo, but the backend is then called "undefined".
    dist.init_process_group("gloo" if torch.accelerator.current_accelerator() else None, timeout=timedelta(seconds=120))
    outcomes = {}
    for name in filter(re.compile("|".join(sys.argv[1:])).search, CHECKS):
        try:
            CHECKS[name]()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(f"rank{RANK}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
