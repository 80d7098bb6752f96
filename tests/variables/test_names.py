"""Each variable is the tensor that its name promises, and an edit of it does what it would do by hand."""

import pytest
import torch

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.tiny import random_ids, tiny_model

IDS = random_ids(3, 9)


def hooked(model, *hooks, ids=IDS, **options):
    return model(ids, pctx=wb.PrecomputeContext(model.config, hooks), **options)


def keeping(found):
    return lambda x, ctx: found.__setitem__((ctx.variable, ctx.context["layer"]), x)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "llama"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_every_variable_reads_as_by_hand(kind, kernel, use_cache):
    model, found = wb.load(tiny_model(kind, attn_implementation=kernel)), {}
    with torch.no_grad():
        output = hooked(model, *(wb.Hook(v, keeping(found)) for v in wb.describe(model).variables), use_cache=use_cache)
        assert torch.equal(output.logits, model(IDS, use_cache=use_cache).logits)
    expected = variables_by_hand(model, IDS)
    assert found.keys() == expected.keys()
    for point, x in expected.items():
        close(found[point], x)


@pytest.mark.parametrize("in_place", [False, True])
def test_every_edit_does_what_it_does_by_hand(family, in_place):
    def noise(x):
        return torch.rand(x.shape, generator=torch.Generator().manual_seed(1))

    def edit(x, ctx):
        if not in_place:
            return x + noise(x)
        x.add_(noise(x))

    plain = family(IDS, labels=IDS).loss
    for variable in wb.describe(family).variables:
        layer = 1 if wb.describe(family).layers[variable] else None
        output = hooked(family, wb.Hook(variable, edit, layer), labels=IDS)
        logits, loss = by_hand(
            family, IDS, lambda *at, point=(variable, layer): at[2] + noise(at[2]) * (at[:2] == point)
        )
        close(output.logits, logits)
        close(output.loss, loss)
        assert abs(output.loss - plain) > 1e-5, variable


def test_hooks_on_one_variable_chain_in_order(family):
    output = hooked(family, wb.Hook("post_mlp", lambda x, _: x + 1, 2), wb.Hook("POST_MLP", lambda x, _: x * x, -2))
    close(output.logits, by_hand(family, IDS, lambda *at: (at[2] + 1) ** 2 if at[:2] == ("post_mlp", 2) else at[2])[0])


def test_last_post_mlp_is_the_final_norms_input_and_hidden_states_show_edits(llama):
    llama(IDS, output_hidden_states=True)
    found = {}
    hooks = wb.Hook("post_mlp", lambda x, _: x * 2), wb.Hook("post_mlp", keeping(found))
    states = hooked(llama, *hooks, output_hidden_states=True).hidden_states
    close(llama.model.norm(found["post_mlp", 3]), states[-1])
    close(found["post_mlp", 1], states[2])


def test_head_size_need_not_divide_the_stream():
    acts = wb.capture(tiny_model("llama", head_dim=10), IDS, ["query_states", "key_states"], layers=0)
    assert acts["query_states"].sizes == {"layer": 1, "token": 27, "head": 4, "head_dim": 10}
    assert acts["key_states"].sizes == {"layer": 1, "token": 27, "kv_head": 2, "head_dim": 10}


@pytest.mark.parametrize("variable", ["key_states", "value_states"])
@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "llama", "mistral", "bloom"])
def test_an_edit_of_keys_or_values_lasts_in_the_cache(kind, variable):
    model = wb.load(tiny_model(kind))
    edit = wb.Hook(variable, lambda x, ctx: torch.where(ctx.positions[:, None, :, None] == 5, x * 4, x))
    first = hooked(model, edit, ids=IDS[:, :8], use_cache=True)
    name, cache = next((name, item) for name, item in first.items() if hasattr(item, "get_seq_length"))
    stepped = model(IDS[:, 8:], **{name: cache}).logits[:, -1]
    close(stepped, hooked(model, edit, use_cache=False).logits[:, -1])
    assert not torch.allclose(stepped, model(IDS).logits[:, -1], atol=1e-3)


def test_an_edit_in_place_reaches_neither_weights_nor_earlier_readings():
    model, found = wb.load(tiny_model("gpt2")), {}
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    with torch.no_grad():
        spoilers = [wb.Hook(v, lambda x, _: x.zero_(), 2) for v in ("post_mlp", "pre_block")]
        hooked(
            model, wb.Hook("post_mlp", keeping(found), 1), *spoilers, wb.Hook("transformer.wte", lambda x, _: x.mul_(1))
        )
    close(found["post_mlp", 1], variables_by_hand(model, IDS)["post_mlp", 1])
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())


def test_a_hook_may_call_the_models_own_modules(llama):
    lens = []
    pctx = wb.PrecomputeContext(
        hooks=[
            wb.Hook("mlp_residual", lambda x, _: lens.append(llama(IDS).logits), 3),
            wb.Hook("post_mlp", lambda x, _: lens.append(llama.lm_head(llama.model.norm(x))), 3),
            wb.Hook("logits", lambda x, _: x + 1),
        ]
    )
    with pctx.attach(llama):
        logits = llama(IDS).logits
    assert len(lens) == 2
    close(torch.stack(lens), torch.stack([logits - 1] * 2))


def test_context_tells_the_tokens_with_padding_and_a_cache(llama):
    seen = []
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])

    def note(x, ctx):
        seen.append([t.tolist() for t in (ctx.mask, ctx.positions, ctx.token_ids, ctx.samples, ctx.key_positions)])

    pctx = wb.PrecomputeContext(llama.config, wb.Hook("attn_probs", note, 0))
    ids = llama.generate(IDS[:2, :4], attention_mask=mask, max_new_tokens=2, pctx=pctx)
    assert seen[0][:3] == [mask.bool().tolist(), [[0, 0, 0, 1], [0, 1, 2, 3]], IDS[:2, :4].tolist()]
    assert seen[1] == [[[True]] * 2, [[2], [4]], ids[:, 4:5].tolist(), [0, 1], [[-1, -1, 0, 1, 2], [0, 1, 2, 3, 4]]]


def test_a_script_for_the_precompute_package_runs(tmp_path):
    from workbench import Hook, HookedOPTForCausalLM, HookVariableNames, PrecomputeContext

    tiny_model("opt").save_pretrained(tmp_path)
    model = HookedOPTForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float16).to("cpu")

    def log(x, ctx):
        streams = ctx.context.setdefault("post-mlp", torch.zeros(ctx.config.num_hidden_layers, *x.shape))
        streams[ctx.context["layer"]] = x.detach()
        return x

    pctx = PrecomputeContext(model.config, hooks=[Hook(HookVariableNames.POST_MLP, log)])
    assert model(IDS, pctx=pctx).logits.dtype == torch.float16
    expected = torch.stack([variables_by_hand(tiny_model("opt"), IDS)["post_mlp", layer] for layer in range(4)])
    close(torch.fft.rfft(pctx.context["post-mlp"], dim=2).abs(), torch.fft.rfft(expected, dim=2).abs(), 0.1)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (wb.Hook("post_mpl", print), "Did you mean 'post_mlp'"),
        (wb.Hook("resid_post", print), "TransformerLens.*Did you mean 'post_mlp'"),
        (wb.Hook("blocks.3.attn.hook_pattern", print), "Did you mean 'attn_probs'"),
        (wb.Hook("model.layers.1.mpl", print), "Did you mean 'model.layers.1.mlp'"),
        (wb.Hook("model.layers", print), "never runs"),
        (wb.Hook("post_mlp", print, 4), "no layer 4: there are 4"),
        (wb.Hook("logits", print, 1), "takes no `layers`"),
        (wb.Hook("router_logits", print), "not a mixture of experts"),
        (wb.Hook("post_mlp", lambda x, _: x[0]), r"returned shape \(9, 64\) for post_mlp at layer 0.*\(3, 9, 64\)"),
        (wb.Hook("post_mlp", lambda x, _: (x,)), "returned a tuple"),
        (wb.Hook("unreduced_loss", lambda x, _: x * 2), "Pass labels="),
    ],
)
def test_a_bad_hook_is_told_why(llama, hook, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hooked(llama, hook)
