"""Corrupting hooks, windows, unequal pairs, named positions and MLP paths, against one plain pass for each cell."""

import functools
import itertools
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.experiments.patching.test_patch import CLEAN, CORRUPT, FAMILIES, METRIC, blocks_of, diff
from tests.tiny import random_ids, tiny_model

VECTOR = torch.randn(64, generator=torch.Generator().manual_seed(0))
UNEQUAL = [random_ids(1, length, seed=7 + length)[0] for length in (6, 8, 9)]  # beside clean ones of 9, 5 and 9 tokens
shared_model = functools.cache(tiny_model)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def with_torch_hooks(model, clean, corrupt, layers, positions, added=0):
    """The logits with these blocks' inputs taken from the clean run, and with `added` on the corrupt embeddings."""
    kept = {}

    def swap(block, args):
        if block not in kept:
            kept[block] = args[0].clone()
            return None
        stream = args[0].clone()
        stream[:, positions] = kept[block][:, positions]
        return (stream, *args[1:])

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(blocks_of(model)[layer].register_forward_pre_hook(swap))
        model(clean[None], use_cache=False)
        stack.enter_context(model.get_input_embeddings().register_forward_hook(lambda _, __, x: x + added))
        return model(corrupt[None], use_cache=False).logits


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_causal_trace_and_unequal_pairs_equal_a_naive_loop(kind):
    model, prompts, strengths = shared_model(kind), [CLEAN[1]] * 3, [0.1, 0.2, -0.3]
    corrupting = wb.steer("post_tok_embeddings", VECTOR, strength=strengths, positions=[1, 2])
    options = {"metric": METRIC, "layers": [0, 2]}
    trace = wb.patch(model, prompts, prompts, "pre_block", corrupt_hooks=corrupting, window=2, **options)
    uneven = wb.patch(model, CLEAN, UNEQUAL, "pre_block", align="end", positions=[-6, -5, -1], **options)
    for sample, (row, strength) in enumerate(zip(prompts, strengths, strict=True)):
        added = torch.tensor([0, 1, 1, 0, 0])[:, None] * strength * VECTOR
        close(trace["clean"][sample], diff(model(row[None]).logits, sample))
        close(trace["corrupt"][sample], diff(with_torch_hooks(model, row, row, [], [], added), sample))
        for layer, window in {0: [0], 2: [1, 2]}.items():
            expected = [diff(with_torch_hooks(model, row, row, window, [at], added), sample) for at in range(5)]
            close(trace.sel(layer=layer, sample=sample), expected)
            pair = CLEAN[sample], UNEQUAL[sample]
            expected = [
                diff(with_torch_hooks(model, *pair, [layer], [at]), sample) if -at <= min(map(len, pair)) else np.nan
                for at in (-6, -5, -1)
            ]
            close(uneven.sel(layer=layer, sample=sample), expected)


def unchanged(name, layer, x):
    return x


def patched_by_hand(model, clean, corrupt, variable, layers, positions, both=unchanged, corrupting=unchanged):
    """`positions` count from the end."""
    donors = variables_by_hand(model, clean, both)

    def at(name, layer, x):
        x = corrupting(name, layer, both(name, layer, x)).clone()
        if name == variable and layer in layers:
            x[..., positions, :] = donors[name, layer][..., positions, :]
        return x

    return by_hand(model, torch.as_tensor(corrupt)[None], at)[0]


def adding(variable, layer, position, strength=1.0):
    def at(*where):
        x = where[2].clone()
        if where[:2] == (variable, layer):
            x[:, position] += strength * VECTOR
        return x

    return at


TOKENS = st.lists(st.integers(3, 4), min_size=3, max_size=7)
PLACES = st.lists(st.sampled_from([-3, -2, -1]), min_size=1, max_size=3, unique=True)


@settings(max_examples=12)
@given(
    pairs=st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=2),
    variable=st.sampled_from(["post_mlp", "mlp_residual", "attn_residual", "key_states", "attn_weighted_values"]),
    names=st.dictionaries(st.sampled_from("abc"), PLACES, min_size=1),
    window=st.integers(1, 5),
    steered=st.tuples(st.sampled_from([0, -2]), st.sampled_from([1, -1]), st.integers(0, 3)),
    is_same=st.booleans(),
    batch_tokens=st.integers(1, 60),
)
def test_all_options_together(pairs, variable, names, window, steered, is_same, batch_tokens):
    model, (shared_at, own_at, own_layer) = shared_model("llama"), steered
    clean, corrupt = ([pair[side] for pair in pairs * 2] for side in (0, 0 if is_same else 1))
    strengths = [1.0 + sample for sample in range(len(clean))]
    effect = wb.patch(
        model,
        clean,
        corrupt,
        variable,
        metric=wb.log_prob(7),
        layers=[0, 3],
        positions=names,
        window=window,
        align="end",
        hooks=wb.steer("pre_mlp", VECTOR, layers=0, strength=strengths if own_at < 0 else 1, positions=shared_at),
        corrupt_hooks=wb.steer("post_mlp", VECTOR, layers=own_layer, strength=strengths, positions=own_at),
        batch_tokens=batch_tokens,
    )
    assert effect["position"].values.tolist() == list(names)
    for sample, layer, name in itertools.product(range(len(clean)), [0, 3], names):
        both = adding("pre_mlp", 0, shared_at, strengths[sample] if own_at < 0 else 1)
        corrupting = adding("post_mlp", own_layer, own_at, strengths[sample])
        layers = range(layer - window // 2, layer - (-window // 2))
        logits = patched_by_hand(model, clean[sample], corrupt[sample], variable, layers, names[name], both, corrupting)
        close(effect.sel(sample=sample, layer=layer, position=name), logits[0, -1].log_softmax(-1)[7])


def test_head_outputs_are_traced_as_the_values_that_make_them(llama):
    noise = wb.noise("post_tok_embeddings", 0.3, positions=1)
    options = {"metric": METRIC, "corrupt_hooks": noise, "window": 2, "align": "end", "layers": 2, "positions": -1}
    outputs, values = (
        wb.patch(llama, CLEAN, UNEQUAL, variable, ["layer", "head"], **options)
        for variable in ("head_output", "attn_weighted_values")
    )
    close(outputs, values)


def test_a_common_beginning_is_not_skipped_where_the_ends_are_aligned(llama):
    clean, corrupt = [5, 6, 7, 8], [5, 6, 7, 9, 8]
    hook = wb.steer("post_mlp", VECTOR, layers=0, positions=-4)
    effect = wb.patch(llama, clean, corrupt, "pre_block", metric=wb.logit(7), layers=1, align="end", hooks=hook)
    both = adding("post_mlp", 0, -4)
    expected = [patched_by_hand(llama, clean, corrupt, "pre_block", [1], [at], both)[0, -1, 7] for at in range(-4, 0)]
    close(effect[0, :, 0], expected)
    assert effect["token_id"].values.ravel().tolist() == clean
    assert effect["corrupt_token_id"].values.ravel().tolist() == corrupt[1:]


def test_noise_is_the_same_in_every_cell_and_a_function_corrupts_as_an_edit_does(llama):
    prompts, noise = [CLEAN[0]] * 3, wb.noise("post_tok_embeddings", 0.3, positions=[2, 3])
    noisy = torch.tensor(wb.capture(llama, prompts, "post_tok_embeddings", hooks=noise).post_tok_embeddings.values)
    noisy = noisy.view(3, 9, 64)
    function = wb.Hook("post_tok_embeddings", lambda _, ctx: noisy[ctx.samples])
    fast, plain = (
        wb.patch(llama, prompts, prompts, "post_mlp", metric=wb.kl_divergence(), corrupt_hooks=hook, batch_tokens=30)
        for hook in (noise, function)
    )
    close(fast, plain)
    close(fast["clean"], [0, 0, 0])
    assert len(set(fast["corrupt"].values)) == 3
    close(fast[-1, -1], [0, 0, 0])


def test_a_trace_runs_a_repeated_clean_prompt_once_and_no_rerun_starts_before_the_noise(llama, monkeypatch):
    prompts, noise = [[3, 4, 5, 6, 7]] * 10, wb.noise("post_tok_embeddings", 0.3, positions=3)
    wb.describe(llama)
    watched, counts, forward = llama.model.layers[2].mlp, [], type(llama.model.layers[2].mlp).forward
    monkeypatch.setattr(
        type(watched), "forward", lambda m, x: counts.extend([x.shape[1]] * (m is watched)) or forward(m, x)
    )
    wb.patch(llama, prompts, prompts, "post_mlp", metric=wb.logit(1), layers=[1, 2], corrupt_hooks=noise)
    # The clean run, the corrupt one, two passes that confirm the shortcuts, and the two cells of layer 1.
    assert counts == [5 + 9, 50, 5, 4, 10 * (2 + 1)]


@pytest.mark.parametrize("steps", [None, 16])
def test_attribution_takes_corrupting_hooks_names_and_unequal_pairs(llama, steps):
    names, corrupting = {"early": [-5, -3], "last": -1}, wb.steer("post_mlp", VECTOR, layers=0, positions=1)
    options = {"metric": METRIC, "positions": names, "align": "end", "corrupt_hooks": corrupting, "layers": 2}
    estimate = wb.patch(llama, CLEAN, UNEQUAL, "post_act", method="attribution", steps=steps, **options)
    if steps is not None:
        options["positions"] = [-5, -3, -1]
        exact = wb.patch(llama, CLEAN, UNEQUAL, "post_act", "layer", **options)
        close((estimate - estimate["corrupt"]).sum("position"), exact - exact["corrupt"], 1e-2)
        return
    for sample, row in enumerate(UNEQUAL):
        found, at = {}, adding("post_mlp", 0, 1)
        with torch.enable_grad():
            score = diff(by_hand(llama, row[None], lambda *x, f=found, at=at: f.setdefault(x[:2], at(*x)))[0], sample)
            (gradient,) = torch.autograd.grad(score, value := found["post_act", 2])
        donor = variables_by_hand(llama, CLEAN[sample])["post_act", 2]
        expected = [score + ((donor[0, p] - value[0, p]) * gradient[0, p]).sum() for p in names.values()]
        close(estimate[0, :, sample], expected)


def test_spans_are_found_in_each_clean_prompt(gpt2):
    clean = ["The Eiffel Tower is in", "Everyone knows that Big Ben stands in"]
    corrupt = ["We saw the old stone bridge is in", "That the tall tree stands in"]
    subjects, metric = wb.span(["Eiffel Tower", "Big Ben"]), wb.logit([" Paris", " London"])
    options = {"metric": metric, "layers": 10, "align": "end"}
    named = wb.patch(gpt2, clean, corrupt, "pre_block", positions={"subject": subjects, "last": -1}, **options)
    assert named["token_text"].values.tolist() == [[" Eiffel Tower", " Big Ben"], [" in", " in"]]
    assert named["corrupt_token_text"].values[0].tolist() == [" the old stone bridge", " tall tree"]
    for sample, places in enumerate([[-6, -5, -4, -3], [-4, -3]]):
        options["metric"] = wb.logit([" Paris", " London"][sample])
        listed = wb.patch(gpt2, clean[sample], corrupt[sample], "pre_block", "layer", positions=places, **options)
        close(named[0, 0, sample], listed[0, 0], 1e-3)
    within = wb.patch(gpt2, clean, corrupt, "pre_block", positions=subjects, **options)
    patched = [within["position"][within[0, :, sample].notnull()].values.tolist() for sample in range(2)]
    assert patched == [[-6, -5, -4, -3], [-4, -3]]


@pytest.mark.parametrize("through_mlps", [True, False])
@pytest.mark.parametrize(
    ("senders", "to"), [("mlps", "logits"), ("mlps", "key_states"), ("mlps", "pre_mlp"), ("heads", "pre_mlp")]
)
def test_mlps_send_and_receive_as_path_patching_is_defined(family, senders, to, through_mlps):
    receivers = {"logits": {}, "key_states": {"heads": [(1, 1), (3, 1)]}, "pre_mlp": {"mlps": [1, -1]}}[to]
    corrupting, variable = adding("post_tok_embeddings", None, 1), {"mlps": "mlp_residual"}.get(senders)
    options = {"senders": senders, "through_mlps": through_mlps, "align": "end", "metric": METRIC}
    hook = wb.steer("post_tok_embeddings", VECTOR, positions=1)
    effect = wb.path_patch(family, CLEAN, UNEQUAL, to, corrupt_hooks=hook, **receivers, **options)
    assert effect.dims == (("layer", "sample") if senders == "mlps" else ("layer", "head", "sample"))
    for sample, sender in itertools.product(range(2), range(4)):
        row, shared = UNEQUAL[sample], min(len(CLEAN[sample]), len(UNEQUAL[sample]))
        clean, corrupt = variables_by_hand(family, CLEAN[sample]), variables_by_hand(family, row, corrupting)
        part = np.s_[:, -shared:] if senders == "mlps" else np.s_[:, 2, -shared:]

        def freeze(name, layer, x, sender=sender, clean=clean, corrupt=corrupt, part=part):
            x = corrupting(name, layer, x)
            if name == "attn_weighted_values" or (name == "mlp_residual" and not through_mlps):
                x = corrupt[name, layer].clone()
            if (name, layer) == (variable or "attn_weighted_values", sender):
                x[part] = clean[name, layer][part]
            return x

        arrived = variables_by_hand(family, row, freeze)

        def receive(name, layer, x, arrived=arrived):
            x, where = corrupting(name, layer, x), np.s_[:, 1] if to == "key_states" else np.s_[:]
            if name == to and layer in (1, 3):
                x[where] = arrived[name, layer][where]
            return x

        logits = arrived["logits", None] if to == "logits" else by_hand(family, row[None], receive)[0]
        close(effect[sender, ..., sample] if senders == "mlps" else effect[sender, 2, sample], diff(logits, sample))


@pytest.mark.parametrize("kind", ["gptj", "gemma2", "mixtral", "bloom", "jamba", "bert"])
def test_the_last_mlps_path_is_its_whole_effect(kind):
    model, options = shared_model(kind), {"metric": METRIC, "layers": -1}
    direct = wb.path_patch(model, CLEAN, CORRUPT, senders="mlps", **options)
    close(direct, wb.patch(model, CLEAN, CORRUPT, "mlp_residual", "layer", **options))


@pytest.mark.parametrize("how", ["offloaded", "bfloat16"])
def test_a_trace_is_the_same_however_the_model_is_held(how):
    def trace(model):
        noise = wb.noise("post_tok_embeddings", 0.3, positions=1)
        options = {"corrupt_hooks": noise, "window": 3, "align": "end", "hooks": wb.ablate("post_act", neurons=3)}
        return wb.patch(model, CLEAN, UNEQUAL, "mlp_residual", metric=METRIC, **options)

    expected, model = trace(tiny_model("llama").bfloat16().float()), tiny_model("llama").bfloat16()
    close(trace(wb.offload(model.float(), 300_000, device="cpu") if how == "offloaded" else model), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrupt": "Sue"}, "align='end'"),
        ({"align": "start"}, "None or 'end'"),
        ({"corrupt": "Sue", "align": "end", "variable": "attn_probs"}, "keys do not match"),
        ({"corrupt": "Sue", "align": "end", "positions": 0}, "Position 0 of the clean prompts has no counterpart"),
        ({"corrupt": "Tom met", "align": "end", "positions": wb.span("Tom met")}, "the corrupt one has only 2"),
        ({"corrupt": "Tom met", "align": "end", "positions": {"first": 0}}, "the corrupt one has only 2"),
        ({"positions": {"name": wb.span("Sue")}}, "[Ss]ample 0"),
        ({"positions": {"name": 5}}, "[Ss]ample 0"),
        ({"positions": {"name": "Ann"}}, r"positions\['name'\]"),
        ({"positions": {0: 0}}, "look like"),
        ({"positions": {"last": -1}, "over": "layer"}, "'position' in `over`"),
        ({"window": 0}, "number of layers"),
        ({"window": 2.0}, "number of layers"),
        ({"window": 2, "over": "position"}, "Put 'layer' in `over`"),
        ({"window": 2, "method": "attribution"}, "Leave `window` out"),
        ({"corrupt_hooks": [len]}, "Expected a Hook"),
        ({"corrupt_hooks": wb.noise("post_mlp", 1, positions=wb.span("Ann"))}, "[Ss]ample 0"),
        ({"corrupt_hooks": wb.noise("post_mlp", 1, positions=wb.span(["Tom"] * 2))}, "2 texts"),
        ({"hooks": wb.noise("post_mlp", 1, positions=wb.span(["Tom"] * 2))}, "2 texts"),
        ({"positions": {"name": wb.span(["Tom"] * 2)}}, "2 texts"),
    ],
)
def test_a_bad_sweep_is_told_why(gpt2, options, message):
    arguments = {"clean": "Tom met Ann", "corrupt": "Tom met Sue", "variable": "pre_block", "metric": wb.logit(1)}
    with pytest.raises((ValueError, TypeError), match=message):
        wb.patch(gpt2, **arguments | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "pre_mlp"}, "with mlps="),
        ({"mlps": 1}, "with mlps="),
        ({"to": "pre_mlp", "mlps": 1, "heads": [(1, 1)]}, "with mlps="),
        ({"to": "pre_mlp", "mlps": 9}, "no layer 9"),
        ({"senders": "neurons"}, "'heads' or 'mlps'"),
        ({"positions": {"last": -1}}, "wb.patch"),
    ],
)
def test_a_bad_path_is_told_why(llama, options, message):
    with pytest.raises(ValueError, match=message):
        wb.path_patch(llama, CLEAN, CORRUPT, metric=METRIC, **options)


LONG = [[10, 11, 12], [20, 21]]


def long_answers(logits_of, row):
    """The first answer's log-probability less the second's, each from a pass of its own."""
    totals = []
    for answer in LONG:
        log_probs = logits_of(torch.cat([row, torch.tensor(answer[:-1])]))[0, len(row) - 1 :].log_softmax(-1)
        totals.append(log_probs[range(len(answer)), answer].sum())
    return totals[0] - totals[1]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "bloom", "jamba"])
def test_long_answers_with_corrupting_hooks_and_unequal_pairs(kind):
    model, corrupting = shared_model(kind), wb.steer("post_tok_embeddings", VECTOR, strength=0.2, positions=1)
    clean, metric = [CLEAN[0], CLEAN[1], CLEAN[0]], wb.log_prob([LONG[0]] * 3) - wb.log_prob([LONG[1]] * 3)
    options = {"metric": metric, "layers": [1, 3], "align": "end", "corrupt_hooks": corrupting}
    each = wb.patch(model, clean, UNEQUAL, "pre_block", positions=[-4, -1], **options)
    response = wb.patch(model, clean, UNEQUAL, "pre_block", "layer", positions="response", **options)
    for sample, layer, at in itertools.product(range(3), [1, 3], [-4, -1, "response"]):

        def logits_of(ids, sample=sample, layer=layer, at=at):
            answer = ids[len(UNEQUAL[sample]) :]
            places = list(range(-1 - len(answer), 0)) if at == "response" else [at - len(answer)]
            added = (torch.arange(len(ids)) == 1)[:, None] * 0.2 * VECTOR
            return with_torch_hooks(model, torch.cat([clean[sample], answer]), ids, [layer], places, added)

        found = response if at == "response" else each.sel(position=at)
        close(found.sel(layer=layer, sample=sample), long_answers(logits_of, UNEQUAL[sample]))
    close(each["clean"], [long_answers(lambda ids: model(ids[None]).logits, row) for row in clean])


def test_long_answers_by_attribution_and_along_paths(llama):
    options = {"layers": [1, 3]}
    options |= {"metric": wb.log_prob([LONG[0]] * 3) - wb.log_prob([LONG[1]] * 3), "align": "end"}
    exact = wb.patch(llama, CLEAN, UNEQUAL, "mlp_residual", "layer", **options)
    close(
        wb.patch(llama, CLEAN, UNEQUAL, "mlp_residual", "layer", method="attribution", steps=12, **options), exact, 2e-2
    )
    close(wb.path_patch(llama, CLEAN, UNEQUAL, senders="mlps", **options)[-1], exact[-1])
    plainly = wb.Hook("post_mlp", lambda x, _: None, layers=0)  # two answers are then not packed
    fast, plain = (
        wb.path_patch(llama, CLEAN, UNEQUAL, "pre_mlp", mlps=2, hooks=hooks, **options) for hooks in (None, plainly)
    )
    close(fast, plain)
