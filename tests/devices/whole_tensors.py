"""Checks that hooks and experiments give on a split model what they give on a whole one."""

import functools

import numpy as np
import pytest
import torch
from torch.distributed.tensor import DTensor

import workbench as wb
from tests.devices.harness import (
    CHECKS,
    IDS,
    METRIC,
    RANK,
    TEXTS,
    check,
    compare,
    for_each_family,
    hooked,
    load_split,
    models,
    ramp,
    same,
    saved,
    variables_of,
    weight_gradients,
)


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
def widens_16_bit_weights(name):
    split, single = load_split(name, dtype="bfloat16"), wb.load(saved(name), dtype="bfloat16").float()
    clean, corrupt = IDS[:, :5].tolist(), IDS[:, 3:].tolist()
    for method in ("exact", "attribution"):
        same(*(wb.patch(m, clean, corrupt, "pre_block", metric=METRIC, method=method) for m in (split, single)))
    same(*(wb.attribute_logits(model, TEXTS[:1], METRIC) for model in (split, single)))
    assert {weight.dtype for weight in split.parameters()} == {torch.bfloat16}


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
