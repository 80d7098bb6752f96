"""Each private part of torch and transformers that we use still does what we take it to do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from workbench.anatomy import internals

aten = torch.ops.aten


def test_the_names_are_there(llama):
    llama.gradient_checkpointing_enable()
    assert internals.CHECKPOINT_FUNCTION in vars(llama.model.layers[0])
    assert hasattr(llama, internals.REPLICATE)
    assert getattr(llama.config, internals.ATTENTION_SETTING) == "sdpa"


def test_views_and_writes_are_told():
    x = torch.randn(8, 16)
    assert internals.view_base(x[1:]) is x
    assert internals.write_count(x.clone().add_(1)) == 1
    assert internals.writes_to(aten.add_.Tensor, ("first", "second"), {}) == ["first"]
    assert internals.writes_to(aten.add.out, ("first", "second"), {"out": "third"}) == ["third"]
    assert internals.writes_to(aten.add.Tensor, ("first", "second"), {}) == []


def test_a_subclass_can_give_plain_results():
    assert type(torch.ones(2).as_subclass(internals.PlainResults) + 1) is torch.Tensor


def test_a_wrapper_has_the_layout_of_its_model():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    wrapper = internals.wrapper_tensor(Empty, torch.zeros(4, 6).T[1:], torch.device("cpu"))
    assert (type(wrapper), wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == (Empty, (5, 4), (1, 6), 1)


def test_the_kernels_multiply():
    x, codes = torch.randint(-1, 2, (3, 64)).bfloat16(), torch.randint(6, 11, (64, 64), dtype=torch.int32)
    weight, ones = (codes - 8).float(), torch.ones(64, dtype=torch.bfloat16)
    expected, scales_and_zeros = x.float() @ weight.T, torch.stack([ones, 0 * ones], 1)[None]
    close(internals.int8_product(x, weight.to(torch.int8), ones).float(), expected)
    close(internals.int4_product(x, internals.int4_packed(codes), 64, scales_and_zeros).float(), expected)
    if torch.backends.mkldnn.is_available():
        close(internals.onednn_linear(x.float(), weight, None), expected)


def test_the_attention_kernel_gives_the_log_sum_exp_of_its_scores():
    query, key, value, mask = torch.randn(2, 3, 2, 8), *torch.randn(2, 2, 3, 5, 8), torch.randn(2, 1, 1, 5)
    weighted, totals = internals.attention_with_totals(query, key, value, mask, 0.3)
    close(totals, (scores := 0.3 * query @ key.mT + mask).logsumexp(-1))
    close(weighted, scores.softmax(-1) @ value)


def test_operations_and_the_parts_of_tensors_are_recognised():
    import transformers.integrations.moe  # noqa: F401

    assert internals.is_grouped_product(torch.ops.transformers.grouped_mm_fallback.default)
    assert not internals.is_grouped_product(aten.mm.default)
    if torch.backends.mkldnn.is_available():
        assert internals.is_onednn_linear(torch.ops.mkldnn._linear_pointwise.default)
    nested = torch.nested.nested_tensor([torch.ones(2, dtype=torch.half)], layout=torch.jagged)
    assert {torch.half, torch.int64} <= {part.dtype for part in internals.inner_tensors(nested)}


def test_the_grouped_product_is_the_one_that_torch_calls():
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Noting():
        F.grouped_mm(torch.ones(4, 8), torch.ones(2, 8, 8), offs=torch.tensor([1, 4], dtype=torch.int32))
    assert internals.GROUPED_PRODUCT in seen


def test_the_users_torch_hooks_are_told_from_those_of_transformers(llama):
    ids, calls = random_ids(1, 4), []
    llama(ids, output_hidden_states=True)
    assert not internals.has_torch_hooks(llama)
    llama.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
    assert internals.has_torch_hooks(llama)
    with internals.torch_hooks_muted(llama):
        llama(ids)
    llama(ids)
    assert calls == [1]


def test_a_hook_that_one_thread_mutes_still_counts_for_another(llama):
    ids, calls = random_ids(1, 4), []
    llama.lm_head.register_forward_pre_hook(hook := lambda *_: calls.append(1))
    with ExitStack() as theirs, ThreadPoolExecutor(1) as pool:
        with internals.torch_hooks_muted(llama):
            assert pool.submit(internals.has_torch_hooks, llama).result()
            pool.submit(theirs.enter_context, internals.torch_hooks_muted(llama)).result()
        pool.submit(llama, ids).result()
        llama(ids)
    assert calls == [1]
    assert list(llama.lm_head._forward_pre_hooks.values()) == [hook]


def test_hidden_states_are_recorded_after_an_edit(llama):
    ids, pctx = random_ids(1, 4), wb.PrecomputeContext(hooks=wb.ablate("post_mlp", layers=1))
    assert llama(ids, output_hidden_states=True).hidden_states[2].any()
    assert not llama(ids, output_hidden_states=True, pctx=pctx).hidden_states[2].any()


@pytest.mark.parametrize("afterwards", [lambda model: model, wb.load])
def test_a_compiled_forward_method_is_found(afterwards):
    model = tiny_model("llama")
    assert not internals.is_compiled(model)
    model.forward = torch.compile(model.forward)
    assert internals.is_compiled(afterwards(model))


def test_checkpoints_are_told_from_other_modes():
    def where(x):
        found.append((internals.recording_checkpoint() is not None, internals.is_in_autograd_function()))
        return x * 2

    found, x = [], torch.ones(1, requires_grad=True)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autograd.graph.save_on_cpu()):
        with mode:
            where(x)
    checkpoint(where, x, use_reentrant=False)
    checkpoint(where, x, use_reentrant=True)
    assert found == [(False, False)] * 3 + [(True, False), (False, True)]
    assert internals.WRAPPERS_CHECKPOINT_FUNCTION in vars(checkpoint_wrapper(torch.nn.Identity()))
