"""Models and helpers for the checks. The oracle is the same checkpoint, loaded whole by the rank itself."""

import functools
import os

import torch
import torch.distributed as dist
import xarray as xr
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

import workbench as wb
from tests.tiny import random_ids, tiny_model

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
