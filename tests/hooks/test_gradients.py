from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.by_hand import by_hand, close
from tests.tiny import random_ids, tiny_model

IDS = random_ids(3, 8)


def gradients_by_hand(model, ids, objective):
    found = {}

    def keep(name, layer, x):
        found[name, layer] = x.clone()
        return found[name, layer]

    total = objective(*by_hand(model, ids, keep))
    return dict(zip(found, torch.autograd.grad(total, list(found.values()), materialize_grads=True), strict=True))


@pytest.mark.parametrize("frozen", [False, True])
def test_backward_hooks_read_every_gradient(family, frozen):
    expected, found = gradients_by_hand(family, IDS, lambda _, loss: loss), {}
    family.requires_grad_(not frozen)
    keep = lambda gradient, ctx: found.__setitem__((ctx.variable, ctx.context["layer"]), gradient)  # noqa: E731
    hooks = [wb.Hook(variable, keep, backward=True) for variable in wb.describe(family).variables]
    family(IDS, labels=IDS, pctx=wb.PrecomputeContext(hooks=hooks)).loss.backward()
    assert found.keys() == expected.keys()
    for point, gradient in expected.items():
        close(found[point], gradient, 1e-5)


def test_backward_hooks_edit_gradients_in_order(llama):
    def at(name, layer, x):
        if (name, layer) == ("attn_residual", 2):
            x.register_hook(lambda gradient: (gradient + 0.01) * 2)
        return x

    weight = llama.model.layers[0].mlp.up_proj.weight
    hooks = [
        wb.Hook("attn_residual", edit, 2, backward=True) for edit in (lambda g, _: g + 0.01, lambda g, _: g.mul_(2))
    ]
    loss = llama(IDS, labels=IDS, pctx=wb.PrecomputeContext(hooks=hooks)).loss
    close(torch.autograd.grad(loss, weight)[0], torch.autograd.grad(by_hand(llama, IDS, at)[1], weight)[0], 1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("attach", [False, True])
def test_checkpointing_changes_neither_gradients_nor_logs(kind, reentrant, attach):
    def train(checkpointing):
        model, vector, seen = wb.load(tiny_model(kind)).train(), torch.zeros(64, requires_grad=True), []
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})

        def scale(x, ctx):
            ctx.log(size=x.norm())
            ctx.context.setdefault("calls", []).append(ctx.layer)
            return x * len(ctx.context["calls"]) ** 0.1

        hooks = [
            wb.Hook(variable, scale)
            for variable in ("pre_block", "attn_residual", "key_states", "attn_probs", "post_mlp")
        ]
        hooks += [
            wb.Hook("post_act", lambda x, _: seen.append(x.square().sum().item())),
            wb.steer("pre_mlp", vector, 1),
        ]
        hooks += [wb.Hook("mlp_residual", lambda g, ctx: ctx.log(gradient=g) or g * 2, backward=True)]
        pctx = wb.PrecomputeContext(hooks=hooks)
        torch.manual_seed(0)
        if attach:
            with pctx.attach(model):
                model(IDS, labels=IDS, use_cache=False).loss.backward()
        else:
            losses = [model(ids, labels=ids, use_cache=False, pctx=pctx).loss for ids in (IDS, IDS[:1, :5])]
            with ThreadPoolExecutor(1) as pool:
                pool.submit(sum(losses).backward).result()
        logs = [x for name in ("size", "gradient") for layer in range(4) for x in pctx.logs[name][layer]]
        return [*(weight.grad for weight in model.parameters()), vector.grad, *logs, seen, pctx.context["calls"]]

    for plain, checkpointed in zip(train(False), train(True), strict=True):
        close(checkpointed, plain, 1e-4)


def test_capture_returns_a_metrics_gradient_in_the_same_layout(family, tmp_path):
    rows, right, wrong = [IDS[0], IDS[1, :5], IDS[2]], [5, 6, 7], 9
    variables = ["post_tok_embeddings", "pre_block", "key_states", "attn_probs", "post_act", "logits"]
    acts = wb.capture(family, rows, variables, layers=1, metric=wb.logit_diff(right, wrong), to=tmp_path / "acts")
    assert all(weight.grad is None for weight in family.parameters())
    for sample, row in enumerate(rows):
        expected = gradients_by_hand(
            family, row[None], lambda x, _, token=right[sample]: x[0, -1, token] - x[0, -1, wrong]
        )
        for variable in variables:
            actual = acts[f"{variable}_grad"].wb.select(sample=sample)
            assert actual.dims == acts[variable].dims
            x = expected[variable, 1 if "layer" in actual.dims else None][0]
            x = x.transpose(0, 1) if x.ndim == 3 else x
            close(actual.squeeze()[..., : x.shape[-1]], x)


def test_capture_takes_a_function_of_the_logits_and_refuses_what_has_no_gradient(llama):
    acts = wb.capture(llama, IDS, "post_mlp", layers=2, metric=lambda logits: logits.square().mean((1, 2)))
    expected = gradients_by_hand(llama, IDS, lambda logits, _: logits.square().mean((1, 2)).sum())
    close(acts["post_mlp_grad"][0], expected["post_mlp", 2].flatten(0, 1), 1e-6)
    for options, message in [
        ({"metric": lambda logits: logits.mean()}, "one number for each row"),
        ({"metric": lambda logits: logits[:, 0, 0].detach()}, "no gradient"),
        ({"metric": wb.kl_divergence()}, "this run's logits"),
        ({"hooks": wb.Hook("post_mlp", print, backward=True)}, "Pass metric="),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.capture(llama, IDS, "post_mlp", **options)


class OwnCheckpoint(torch.nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def weight_gradients(model, hooks, call=lambda model: model(IDS, labels=IDS, use_cache=False)):
    with wb.PrecomputeContext(hooks=hooks).attach(model):
        loss = call(model).loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


EDITS = [
    wb.Hook("post_act", lambda x, _: x.tanh() + 1, 1),
    wb.steer("post_fc1", torch.ones(96), 1, positions=2),
    wb.Hook("post_act", lambda gradient, _: gradient * 2, 1, backward=True),
]


@pytest.mark.parametrize("kind", list(CheckpointImpl))
def test_hooks_follow_torchs_checkpoint_wrapper(kind):
    hooks, model = [*EDITS, wb.ablate("attn_probs", 1, heads=0)], tiny_model("llama")
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1], kind)
    close(weight_gradients(model, hooks), weight_gradients(tiny_model("llama"), hooks), 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_that_cannot_be_followed_refuses_what_would_be_wrong(reentrant, nested):
    def model():
        found = tiny_model("llama")
        found.model.layers[1].mlp = OwnCheckpoint(found.model.layers[1].mlp, reentrant)
        if nested:
            found.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        return found

    for hook in EDITS if reentrant else EDITS[:2]:
        with pytest.raises(ValueError, match="inside a gradient checkpoint"):
            weight_gradients(model(), hook)
    if not (nested and reentrant):
        harmless = [wb.Hook("post_act", lambda x, ctx: ctx.log(size=x.square().sum())), wb.ablate("mlp_residual", 0)]
        harmless += EDITS[2:] * (not reentrant)
        close(weight_gradients(model(), harmless), weight_gradients(tiny_model("llama"), harmless), 1e-5)


def test_a_checkpoint_around_the_whole_call_takes_hooks_that_are_passed_inside(llama):
    def call(model, **options):
        return checkpoint(lambda: model(IDS, labels=IDS, use_cache=False, **options), use_reentrant=False)

    with pytest.raises(ValueError, match="pass pctx="):
        weight_gradients(llama, EDITS, call)
    passed = weight_gradients(llama, [], lambda model: call(model, pctx=wb.PrecomputeContext(hooks=EDITS)))
    close(passed, weight_gradients(tiny_model("llama"), EDITS), 1e-5)
