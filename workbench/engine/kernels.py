"""Faster kernels for the same float32 arithmetic, on this thread and for our own calls only."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..anatomy.internals import onednn_linear
from ..anatomy.models import input_device
from ..anatomy.overrides import Wrapper, own_method
from ..weights.streamed import Streamed

# torch sends float32 products to MKL. On AMD processors that leaves AVX-512 unused, and multiplies a few rows on one
# thread. oneDNN does neither, but without AVX-512 it is the slower for many rows.
_CPU = torch.cpu.get_capabilities()
_HAS_FASTER_PRODUCTS = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "")
# Below so many weights, setting oneDNN up costs more than it saves.
_LEAST_WEIGHTS, _MOST_ROWS = (1 << 16, math.inf) if _CPU.get("avx512_f") else (1 << 19, 32)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def faster_products(model: nn.Module) -> AbstractContextManager[Any]:
    """Inside, the model's own matrices get no gradient."""
    return _FasterProducts(model) if _HAS_FASTER_PRODUCTS and input_device(model).type == "cpu" else nullcontext()


class _FasterProducts(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._frozen = set(map(id, model.parameters())) if torch.is_grad_enabled() else set()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return linear(args[0], args[1], args[2] if args[2:] else None, id(args[1]) in self._frozen)
        is_conv1d = func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]  # GPT-2's linear layer
        if is_conv1d and not _is_drafted(args[2]):
            return linear(args[1], args[2].T, args[0], is_frozen={id(args[0]), id(args[2])} <= self._frozen)
        return func(*args, **(kwargs or {}))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, is_frozen: bool = False) -> Tensor:
    if _is_drafted(weight):  # `Streamed` would do the same, but only after torch has made a transposed view of it
        return weight.drafted(x) if bias is None else weight.drafted(x) + bias
    if isinstance(weight, Streamed) and not torch.is_grad_enabled():
        with weight.values_held() as values:
            return linear(x, values, bias)
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not (
        _HAS_FASTER_PRODUCTS
        and weight.ndim == 2
        and weight.numel() >= _LEAST_WEIGHTS
        and x.ndim > 1
        and 0 < x.numel() <= _MOST_ROWS * x.shape[-1]
        and all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in operands)
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
    ):
        return F.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return onednn_linear(x, weight, bias)
    if is_frozen:
        return _FrozenLinear.apply(x, weight.detach(), None if bias is None else bias.detach())
    return F.linear(x, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    """Only the input has a gradient, so it need not be kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), ctx.weight.T), None, None


def _is_drafted(weight: Tensor) -> TypeGuard[Streamed]:
    return isinstance(weight, Streamed) and weight.is_drafted


def faster_modules(model: nn.Module) -> dict[str, Wrapper]:
    """What `faster_products` and `fused_activations` do, as wrappers for passes without gradients.

    Looking at every operation costs a tenth of a pass over one token. These look only where the matrices are.
    """
    wrappers = fused_activations(model)
    for path, module in model.named_modules() if _HAS_FASTER_PRODUCTS and input_device(model).type == "cpu" else ():
        if isinstance(module, nn.Embedding) or not any(w.ndim > 1 for w in module.parameters(recurse=False)):
            continue
        is_plain = type(module) in (nn.Linear, Conv1D) and own_method(module, "forward") is None
        wrappers[path] = partial(_plain_product if is_plain else _with_faster_products, module)
    return wrappers


def _plain_product(module: Any, forward: Callable[..., Any], x: Tensor) -> Tensor:
    weight = module.weight
    if type(module) is nn.Linear:
        return linear(x, weight, module.bias)
    return forward(x) if _is_drafted(weight) else linear(x, weight.T, module.bias)


def _with_faster_products(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _FasterProducts(module):
        return forward(*args, **kwargs)


def fused_activations(model: nn.Module) -> dict[str, Wrapper]:
    """For the modules that spell GELU's tanh form out in eight operations: a faster way to the same."""
    spelled_out = (NewGELUActivation, FastGELUActivation)
    return {path: _gelu for path, module in model.named_modules() if type(module) in spelled_out}


def _gelu(_: Any, x: Tensor) -> Tensor:
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    # Half of 1 + tanh(u) is sigmoid(2u), which a CPU computes three times as fast.
    return (x * x).mul_(_GELU_SCALE * 0.044715).add_(_GELU_SCALE).mul_(x).sigmoid_().mul_(x)
