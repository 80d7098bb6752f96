"""When hooks hold, and that they leave nothing behind."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.by_hand import close, variables_by_hand
from tests.tiny import random_ids, tiny_model

IDS = random_ids(2, 6)
VECTOR = torch.linspace(-1, 1, 64)


def steering():
    return wb.PrecomputeContext(hooks=[wb.steer("post_mlp", VECTOR, 1), wb.steer("attn_residual", VECTOR, 2)])


def marks(model):
    return [
        (sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks), id(vars(m).get("config")))
        for m in model.modules()
    ]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("variable", ["post_mlp", "attn_residual", "key_states", "attn_probs", "post_fc1"])
def test_a_failure_leaves_no_hook_behind(error, variable):
    model = tiny_model("llama")
    before, logits = marks(model), model(IDS).logits

    def fail(x, ctx):
        raise error

    pctx = steering()
    pctx.add_hooks(wb.Hook(variable, fail, 2))
    with pytest.raises(error), pctx.attach(model):
        model.generate(IDS, max_new_tokens=2)
    assert marks(model) == before
    assert not torch.overrides.has_torch_function((logits,))
    assert torch.equal(model(IDS).logits, logits)


def test_one_context_never_holds_twice(llama):
    pctx = steering()
    once = llama(IDS, pctx=pctx).logits
    assert not torch.allclose(once, llama(IDS).logits)
    with pctx.attach(llama), pctx.attach(wb.load(llama)):
        assert torch.equal(llama(IDS).logits, once)
        assert torch.equal(llama(IDS, pctx=pctx).logits, once)


def test_an_outer_hook_survives_an_inner_capture_and_shows_in_it(llama):
    with wb.PrecomputeContext(hooks=wb.steer("post_mlp", VECTOR, 1)).attach(llama):
        before = llama(IDS).logits
        acts = wb.capture(llama, IDS, "post_mlp", layers=1)
        assert torch.equal(llama(IDS).logits, before)
    close(acts["post_mlp"][0], variables_by_hand(llama, IDS)["post_mlp", 1].flatten(0, 1) + VECTOR)


def test_attach_holds_on_all_threads_except_isolated_ones(llama):
    plain, steered = llama(IDS).logits, llama(IDS, pctx=steering()).logits

    def alone():
        with wb.isolated():
            return llama(IDS).logits

    with steering().attach(llama), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(llama, IDS).result().logits, steered)
        assert torch.equal(pool.submit(alone).result(), plain)


@pytest.mark.parametrize("variable", ["post_mlp", "attn_residual", "attn_probs", "key_states"])
def test_a_calls_hooks_never_reach_another_thread(llama, variable):
    plain, inside, go_on = llama(IDS).logits, threading.Event(), threading.Event()

    def wait(x, ctx):
        inside.set()
        assert go_on.wait(30)
        return x * 0.5

    with ThreadPoolExecutor(1) as pool:
        hooked = pool.submit(llama, IDS, pctx=wb.PrecomputeContext(hooks=wb.Hook(variable, wait)))
        assert inside.wait(30)
        meanwhile = llama(IDS).logits
        go_on.set()
    assert torch.equal(meanwhile, plain)
    assert torch.equal(
        hooked.result().logits, llama(IDS, pctx=wb.PrecomputeContext(hooks=wb.Hook(variable, wait))).logits
    )


def test_threads_that_share_a_context_each_see_their_own_layer(llama):
    inside, go_on, main = threading.Event(), threading.Event(), threading.get_ident()

    def note(x, ctx):
        if threading.get_ident() != main and ctx.layer == 1:
            inside.set()
            assert go_on.wait(30)
        ctx.context.setdefault("seen", []).append((ctx.context["layer"], ctx.context.get("layer")))
        ctx.context[threading.get_ident() == main, ctx.layer] = ctx.context is pctx.context

    pctx = wb.PrecomputeContext(hooks=wb.Hook("post_mlp", note))
    with pctx.attach(llama), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llama, IDS)
        assert inside.wait(30)
        llama(IDS)
        go_on.set()
        waiting.result()
    assert pctx.context["seen"] == [(layer, layer) for layer in (0, 0, 1, 2, 3, 1, 2, 3)]
    assert (True, 3) in pctx.context
    assert pctx.context[False, 3]


def test_attach_reaches_the_base_model_when_that_is_called(llama):
    with steering().attach(llama):
        close(llama.lm_head(llama.model(IDS).last_hidden_state), llama(IDS).logits)


def test_a_loaded_model_is_still_the_plain_model(tmp_path):
    plain, model = tiny_model("gpt2"), wb.load(tiny_model("gpt2"))
    assert type(model) is type(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    model.save_pretrained(tmp_path)
    for same in (model, pickle.loads(pickle.dumps(model)), wb.load(tmp_path)):
        assert torch.equal(same(IDS).logits, plain(IDS).logits)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert not twin(IDS, pctx=steering()).logits.any()
    assert model(IDS).logits.any()


def test_a_model_can_be_freed_after_use():
    model = wb.load(tiny_model("llama"))
    wb.capture(model, IDS, "post_mlp", hooks=steering())
    wb.generate(model, IDS, hooks=steering(), capture="post_mlp", max_new_tokens=2)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_compiled_model_is_refused(llama):
    with pytest.raises(ValueError, match="compiled"), steering().attach(torch.compile(llama)):
        pass
    llama.model.layers[0].compile()
    with pytest.raises(ValueError, match="compiled"):
        llama(IDS, pctx=steering())


def test_a_module_that_never_runs_is_an_error(llama):
    llama.unused = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="never fired"):
        llama(IDS, pctx=wb.PrecomputeContext(hooks=wb.Hook("unused", print)))


def test_log_keeps_snapshots_by_layer(llama):
    def log(x, ctx):
        ctx.log(stream=x)
        x.zero_()

    pctx = wb.PrecomputeContext(hooks=wb.Hook("post_mlp", log, 2))
    llama(IDS, pctx=pctx), llama(IDS, pctx=pctx)
    close(torch.stack(pctx.logs["stream"][2]), torch.stack([variables_by_hand(llama, IDS)["post_mlp", 2]] * 2))


def test_the_base_model_takes_pctx_too(llama):
    ids, hook = random_ids(2, 5), wb.ablate("mlp_residual", 1)
    expected = variables_by_hand(llama, ids, lambda *at: at[2] * (at[:2] != ("mlp_residual", 1)))
    close(llama.model(ids, pctx=wb.PrecomputeContext(hooks=hook))[0], expected["post_final_layer_norm", None])
    with pytest.raises(ValueError, match="has no logits"):
        llama.model(ids, pctx=wb.PrecomputeContext(hooks=wb.ablate("logits")))
