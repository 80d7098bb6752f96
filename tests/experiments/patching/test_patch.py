"""Sweeps against a naive loop: one whole forward pass for each cell, with torch's own hooks or by hand."""

import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.tiny import random_ids, tiny_model

CLEAN = [random_ids(1, length, seed)[0] for seed, length in enumerate([9, 5, 9])]
CORRUPT = [row.index_fill(0, torch.tensor(at), 3) for row, at in zip(CLEAN, [[2, 6], [0], [8]], strict=True)]
RIGHT, WRONG = [10, 11, 12], [20, 10, 22]
METRIC = wb.logit_diff(RIGHT, WRONG)
FAMILIES = ["gpt2", "opt", "llama", "mistral", "gpt_neox", "gptj", "gemma2", "mixtral", "gpt_oss", "deepseek_v3"]
FAMILIES += ["jamba", "bloom", "gemma4_text", "bert"]
shared_model = functools.cache(tiny_model)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def diff(logits, sample):
    return logits[0, -1, RIGHT[sample]] - logits[0, -1, WRONG[sample]]


def naive(model, module, sample, index):
    """The metric with `index` of the module's input taken from the clean run."""
    kept = []

    def swap(_, args):
        kept.append(args[0].clone())
        kept[-1][index] = kept[0][index]
        return (kept[-1], *args[1:])

    with module.register_forward_pre_hook(swap):
        model(CLEAN[sample][None], use_cache=False)
        return diff(model(CORRUPT[sample][None], use_cache=False).logits, sample)


def blocks_of(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == 4)


def output_projection(block):
    names = ("o_proj", "out_proj", "attn.c_proj", "attention.dense", "attention.output.dense")
    return next((m for path, m in block.named_modules() if path.endswith(names) and "mamba" not in path), None)


@pytest.mark.parametrize("kind", FAMILIES)
def test_sweeps_equal_a_naive_loop(kind):
    model = tiny_model(kind)
    stream = wb.patch(model, CLEAN, CORRUPT, "pre_block", metric=METRIC, batch_tokens=20)
    heads = wb.patch(model, CLEAN, CORRUPT, "attn_weighted_values", ["layer", "head"], metric=METRIC)
    assert stream.dims == ("layer", "position", "sample")
    for sample, row in enumerate(CLEAN):
        close(stream["clean"][sample], diff(model(row[None]).logits, sample))
        close(stream["corrupt"][sample], diff(model(CORRUPT[sample][None]).logits, sample))
        for layer, block in enumerate(blocks_of(model)):
            expected = [naive(model, block, sample, np.s_[:, at]) if at < len(row) else np.nan for at in range(9)]
            close(stream[layer, :, sample], expected)
            if (projection := output_projection(block)) is not None:
                size = projection.weight.shape[1] // 4
                expected = [naive(model, projection, sample, np.s_[..., h * size : (h + 1) * size]) for h in range(4)]
                close(heads.sel(layer=layer, sample=sample), expected)


def patched_by_hand(model, clean, corrupt, variable, layers, positions=None, units=None):
    donors = variables_by_hand(model, clean)

    def at(name, layer, x):
        if name != variable or (layer is not None and layer not in layers):
            return x
        here, own = (torch.zeros_like(x, dtype=torch.bool) for _ in range(2))
        here[:, :, positions or slice(None)] = x.ndim == 4
        here[:, positions if positions and x.ndim == 3 else slice(None)] |= x.ndim == 3
        own.movedim(1 if x.ndim == 4 else -1, 0)[units or slice(None)] = True
        return donors[name, layer].where(here & own, x)

    return by_hand(model, torch.as_tensor(corrupt)[None], at)[0]


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_every_variable_can_be_patched(kind):
    model = tiny_model(kind)
    for variable, layers in wb.describe(model).layers.items():
        if variable != "unreduced_loss":
            over, chosen = (["layer", "position"], [1, 3]) if layers else (["position"], None)
            effect = wb.patch(model, CLEAN, CORRUPT, variable, over, metric=METRIC, layers=chosen, positions=[2, 3, -1])
            for layer, at, sample in itertools.product(chosen or [None], [2, 3, -1], range(3)):
                expected = patched_by_hand(model, CLEAN[sample], CORRUPT[sample], variable, [layer], [at])
                close(
                    effect.sel(position=at, sample=sample, **({"layer": layer} if layers else {})),
                    diff(expected, sample),
                )


def subsets(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True)


@given(
    rows=st.lists(
        st.lists(st.tuples(st.integers(3, 5), st.integers(3, 4)), min_size=4, max_size=9), min_size=1, max_size=3
    ),
    variable=st.sampled_from(["post_act", "post_mlp", "value_states", "query_states", "attn_probs"]),
    axes=st.tuples(subsets([0, 2, 3]), subsets([0, 1, 3, -1, -2]), subsets([0, 1])),
    order=st.permutations(range(3)),
    swept=st.integers(0, 3),
    batch_tokens=st.integers(1, 60),
)
def test_any_choice_of_axes_and_subsets(rows, variable, axes, order, swept, batch_tokens):
    model, (clean, corrupt) = shared_model("llama"), ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
    chosen = dict(zip(["layer", "position", "neuron" if variable.startswith("post") else "head"], axes, strict=True))
    over = [list(chosen)[index] for index in order[:swept]]
    subset = {f"{axis}s": values for axis, values in chosen.items()}
    effect = wb.patch(model, clean, corrupt, variable, over, metric=wb.log_prob(7), batch_tokens=batch_tokens, **subset)
    assert effect.dims == (*over, "sample")
    for sample, *cell in itertools.product(range(len(rows)), *(chosen[axis] for axis in over)):
        at = dict(zip(over, cell, strict=True))
        where = [[at[axis]] if axis in at else values for axis, values in chosen.items()]
        logits = patched_by_hand(model, clean[sample], corrupt[sample], variable, *where)
        close(effect.sel(at | {"sample": sample}), logits[0, -1].log_softmax(-1)[7])


def test_kl_and_the_users_own_metrics(llama):
    clean, corrupt, answers = CLEAN[::2], CORRUPT[::2], torch.tensor([4, 5])
    metrics = {
        "kl": wb.kl_divergence(),
        "whole": lambda logits: logits.square().mean((1, 2)),
        "closure": lambda logits: logits[torch.arange(2), -1, answers],
        "told": wb.Metric(lambda logits, samples: logits[:, -1].gather(1, answers[samples, None])[:, 0]),
    }
    found = {
        name: wb.patch(llama, clean, corrupt, "post_attn", metric=metric, layers=[1, 3])
        for name, metric in metrics.items()
    }
    for sample, layer, at in itertools.product(range(2), [1, 3], range(9)):
        logits = patched_by_hand(llama, clean[sample], corrupt[sample], "post_attn", [layer], [at])[0]
        reference = llama(clean[sample][None]).logits[0, -1].log_softmax(-1)
        kl = torch.nn.functional.kl_div(logits[-1].log_softmax(-1), reference, reduction="sum", log_target=True)
        expected = [kl, logits.square().mean(), logits[-1, answers[sample]], logits[-1, answers[sample]]]
        close([effect.sel(sample=sample, layer=layer, position=at).item() for effect in found.values()], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("variable", ["pre_block", "attn_probs"])
def test_a_sweep_in_16_bits_is_that_of_float32_but_for_rounding(dtype, tolerance, variable):
    model = tiny_model("llama").to(dtype)
    effect = wb.patch(
        model, CLEAN, CORRUPT, variable, metric=METRIC, layers=[0, 2], positions=[0, 2, -1], precision="model"
    )
    model.float()
    for layer, at, sample in itertools.product([0, 2], [0, 2, -1], range(3)):
        expected = diff(patched_by_hand(model, CLEAN[sample], CORRUPT[sample], variable, [layer], [at]), sample)
        assert abs(effect.sel(layer=layer, position=at, sample=sample).item() - expected) < tolerance
    assert abs(effect - effect["corrupt"]).max() > 3 * tolerance


@pytest.mark.parametrize("variable", ["pre_block", "attn_probs"])
def test_patching_a_run_with_itself_has_no_effect(llama, variable):
    effect = wb.patch(llama, CLEAN, CLEAN, variable, metric=METRIC)
    assert (effect.fillna(effect["corrupt"]) == effect["corrupt"]).all()
    assert (effect["clean"] == effect["corrupt"]).all()


@pytest.mark.parametrize("variable", ["pre_block", "post_mlp"])
def test_hooks_hold_in_every_run_of_a_sweep(llama, variable):
    vector, own = torch.linspace(-1, 1, 64), []
    ours = [wb.steer(name, vector, [1, 2], positions=-2) for name in ("pre_block", "post_mlp")]
    for name in ("pre_block", "post_mlp"):
        own.append(
            wb.Hook(
                name, lambda x, _: x.index_add(1, torch.tensor([x.shape[1] - 2]), vector.expand(len(x), 1, 64)), [1, 2]
            )
        )
    fast, plain = (wb.patch(llama, CLEAN, CORRUPT, variable, metric=METRIC, hooks=hooks) for hooks in (ours, own))
    close(fast, plain)
    close(plain["corrupt"][1], diff(llama(CORRUPT[1][None], pctx=wb.PrecomputeContext(hooks=own)).logits, 1))


def test_a_sweep_runs_only_the_tokens_and_layers_that_a_patch_reaches(llama, monkeypatch):
    wb.describe(llama)
    kind, counts = type(llama.model.layers[0].mlp), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: counts.append(x.shape[:-1].numel()) or forward(self, x))
    wb.patch(llama, [3, 4, 5, 6, 7], [3, 4, 5, 9, 7], "pre_block", metric=wb.logit(1), layers=[0, 2])
    # Two whole runs; layer 0 differs at one token, and layer 2 at two. The last MLP gets one token a run.
    checked = 5 * 4 + (4 * 3 + 3)  # a plain pass, and three short reruns to compare with it
    assert sum(counts) == 2 * (5 * 3 + 1) + (2 * 3 + 1) + (2 + 1) + (1 + 1) + checked


def test_attribution_is_the_gradient_times_the_change(family):
    effect = wb.patch(
        family,
        CLEAN,
        CORRUPT,
        "attn_weighted_values",
        ["layer", "head", "position"],
        metric=METRIC,
        method="attribution",
    )
    for sample, row in enumerate(CORRUPT):
        found = {}
        with torch.enable_grad():
            score = diff(
                by_hand(family, row[None], lambda *at, found=found: found.setdefault(at[:2], at[2]))[0], sample
            )
            values = [found["attn_weighted_values", layer] for layer in range(4)]
            gradients = torch.autograd.grad(score, values)
        donors = variables_by_hand(family, CLEAN[sample])
        changes = [(donors["attn_weighted_values", layer] - values[layer]) * gradients[layer] for layer in range(4)]
        close(effect[..., : len(row), sample], score + torch.cat(changes).sum(-1))
    assert effect[..., 5:, 1].isnull().all()


@pytest.mark.parametrize("metric", [METRIC, wb.kl_divergence()])
def test_integrated_gradients_sum_to_the_exact_effect(llama, metric):
    exact = wb.patch(llama, CLEAN, CORRUPT, "post_act", "layer", metric=metric, neurons=range(50))
    cells = wb.patch(
        llama,
        CLEAN,
        CORRUPT,
        "post_act",
        ["layer", "neuron"],
        metric=metric,
        neurons=range(50),
        method="attribution",
        steps=16,
    )
    close((cells - cells["corrupt"]).sum("neuron"), exact - exact["corrupt"], 1e-2)


@pytest.mark.parametrize("through_mlps", [True, False])
@pytest.mark.parametrize("to", ["logits", "query_states", "key_states", "value_states"])
def test_path_patching_equals_its_definition(family, to, through_mlps):
    receivers = None if to == "logits" else [(2, 1), (3, 0), (3, 1)]
    effect = wb.path_patch(family, CLEAN, CORRUPT, to, receivers, metric=METRIC, through_mlps=through_mlps)
    for sample, row in enumerate(CORRUPT[:2]):
        clean, corrupt = variables_by_hand(family, CLEAN[sample]), variables_by_hand(family, row)
        for sender in itertools.product(range(4), [0, 3]):

            def freeze(name, layer, x, sender=sender, clean=clean, corrupt=corrupt):
                if name == "attn_weighted_values" or (name == "mlp_residual" and not through_mlps):
                    x = corrupt[name, layer].clone()
                if (name, layer) == ("attn_weighted_values", sender[0]):
                    x[:, sender[1]] = clean[name, layer][:, sender[1]]
                return x

            arrived = variables_by_hand(family, row, freeze)

            def receive(name, layer, x, arrived=arrived):
                heads = [head for at, head in receivers or () if (to, at) == (name, layer)]
                x = x.clone()
                x[:, heads] = arrived[name, layer][:, heads]
                return x

            logits = by_hand(family, row[None], receive)[0] if receivers else arrived["logits", None]
            close(effect[(*sender, sample)], diff(logits, sample))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrupt": ["Tom met Bartholomew"]}, r"clean, +3 tokens: \['Tom', ' met', ' Ann'\]\n.*' Barth'"),
        ({"corrupt": ["a", "b"]}, "1 clean prompts and 2 corrupt"),
        ({"metric": wb.logit_diff(" Bartholomew", " Tom")}, r"is \d tokens, \[' Barth'"),
        ({"metric": wb.log_prob([1, 2])}, "2 answers for 1 samples"),
        ({"metric": wb.kl_divergence}, "made by a call"),
        ({"over": ["layers"]}, "layer, position, head, neuron"),
        ({"over": ["head"]}, "has no heads"),
        ({"variable": "logits"}, "Leave 'layer' out"),
        ({"positions": 3}, "no position 3"),
        ({"steps": 4}, "attribution"),
        ({"method": "attribution", "over": "position"}, "several layers"),
    ],
)
def test_a_bad_sweep_is_told_why(gpt2, options, message):
    arguments = {"clean": ["Tom met Ann"], "corrupt": ["Tom met Sue"], "variable": "pre_block", "metric": wb.logit(1)}
    with pytest.raises((ValueError, TypeError), match=message):
        wb.patch(gpt2, **arguments | options)


@pytest.mark.parametrize("kind", ["gpt_neo", "bloom", "xglm"])
@pytest.mark.parametrize("variable", ["pre_mask_attn_weights", "post_mask_attn_weights", "attn_probs"])
def test_scores_can_be_patched_where_attention_is_written_out(kind, variable):
    model = tiny_model(kind)
    exact, pattern = (
        wb.patch(model, CLEAN, CORRUPT, name, "layer", metric=METRIC) for name in (variable, "attn_probs")
    )
    close(exact, pattern)
    with torch.inference_mode():
        options = {"metric": wb.logit_diff(RIGHT, WRONG), "layers": [1], "method": "attribution", "steps": 32}
        estimate = wb.patch(model, CLEAN, CORRUPT, variable, "layer", **options)
    close(estimate, exact.sel(layer=[1]), 0.02)


def test_metrics_that_would_be_silently_wrong_are_refused(llama):
    with pytest.raises(ValueError, match="treats each row differently"):
        wb.patch(llama, CLEAN, CORRUPT, "pre_block", metric=lambda logits: logits[:, -1, RIGHT].diag())
    with pytest.raises(ValueError, match="needs next-token logits"):
        wb.patch(llama.model, CLEAN, CORRUPT, "pre_block", metric=METRIC)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_early_positions_matter_where_an_edit_lifts_the_causal_mask(llama, method):
    clean, corrupt, hook = [5, 6, 7, 8, 9], [5, 6, 7, 20, 9], wb.ablate("post_mask_attn_weights", layers=0)
    options = {"layers": 1, "hooks": hook, "method": method, "steps": None if method == "exact" else 1}
    effect = wb.patch(llama, [clean], [corrupt], "post_mlp", metric=wb.logit_diff(RIGHT[0], WRONG[0]), **options)

    def lifted(name, layer, x):
        return torch.zeros_like(x) if (name, layer) == ("post_mask_attn_weights", 0) else x

    donor = variables_by_hand(llama, clean, lifted)["post_mlp", 1]
    for at in range(3):

        def patched(name, layer, x, at=at):
            is_here = (name, layer) == ("post_mlp", 1)
            return x.index_copy(1, torch.tensor([at]), donor[:, [at]]) if is_here else lifted(name, layer, x)

        expected = diff(by_hand(llama, torch.tensor([corrupt]), patched)[0], 0)
        assert effect[0, at, 0] != effect["corrupt"][0]
        if method == "exact":
            close(effect[0, at, 0], expected)


def test_a_heads_patch_does_not_compute_its_layers_projections_again(llama, monkeypatch):
    wb.describe(llama)
    watched, counts, forward = llama.model.layers[2].self_attn.q_proj, [], torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda m, x: counts.extend([x.shape[1]] * (m is watched)) or forward(m, x)
    )
    wb.patch(llama, CLEAN[0], CORRUPT[0], "attn_weighted_values", "head", layers=2, metric=wb.logit(1))
    assert counts == [9] * 3  # the two first runs, and the plain one that confirms them
