"""Positions stay right however generation is driven."""

import copy

import pytest
import torch

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids

IDS, VECTOR = random_ids(3, 7), torch.linspace(-1, 1, 64)


def steering(positions):
    return wb.PrecomputeContext(hooks=wb.steer("post_mlp", VECTOR, 1, 5, positions))


def cache_of(output):
    return next({name: item} for name, item in output.items() if hasattr(item, "get_seq_length"))


@pytest.mark.parametrize("positions", ["response", -1])
def test_padding_that_generate_infers_from_the_pad_token(llama, positions):
    padded = torch.cat([torch.zeros(1, 4, dtype=torch.long), IDS[:1]], 1)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with_pads, without = (llama.generate(ids, pctx=steering(positions), **options).logits for ids in (padded, IDS[:1]))
    close(torch.cat(with_pads), torch.cat(without))


@pytest.mark.parametrize("hooked_prefill", [True, False])
@torch.no_grad()
def test_a_copied_cache_with_rows_dropped_still_knows_its_prompt(llama, hooked_prefill):
    pctx = steering("prompt")
    cache = copy.deepcopy(cache_of(llama(IDS[:, :5], pctx=pctx if hooked_prefill else None)))
    next(iter(cache.values())).batch_select_indices(torch.tensor([0, 2]))
    unhooked = copy.deepcopy(cache)
    for step in (5, 6):
        ids = IDS[[0, 2], step : step + 1]
        assert torch.equal(llama(ids, pctx=pctx, **cache).logits, llama(ids, **unhooked).logits)


def test_a_hooked_module_fires_when_it_is_called_directly(llama):
    mlp, x = llama.model.layers[1].mlp, torch.randn(2, 64)
    with wb.PrecomputeContext(hooks=[wb.Hook("model.layers.1.mlp", lambda x, _: 2 * x), *steering(None).hooks]).attach(
        llama
    ):
        doubled = mlp(x)
    assert torch.equal(doubled, 2 * mlp(x))


def test_a_hook_added_to_an_attached_context_holds_where_that_is_passed(llama):
    pctx = steering(0)
    with pctx.attach(llama):
        pctx.add_hooks(wb.ablate("attn_residual", 2))
        inside = llama(IDS, pctx=pctx).logits
    assert torch.equal(inside, llama(IDS, pctx=pctx).logits)
