"""Faster kernels for the same arithmetic, on this thread and for our own calls only."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from ..anatomy.internals import onednn_linear
from ..anatomy.models import input_device
from ..anatomy.overrides import Wrapper, own_method
from ..anatomy.widening import is_widening
from ..weights.streamed import Streamed

# torch sends float32 products to MKL. On AMD processors that leaves AVX-512 unused, and spreads a few rows badly over
# threads. oneDNN does neither, but without AVX-512 it is the slower for many rows.
_CPU = torch.cpu.get_capabilities()
_HAS_FASTER_PRODUCTS = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "")
_HAS_AVX512 = bool(_CPU.get("avx512_f"))
_LEAST_WEIGHTS = 1 << 16  # below so many, setting a kernel up costs more than it saves
_MOST_ROWS = math.inf if _HAS_AVX512 else 256
# With AVX-512, oneDNN reads the weights at half the memory's rate for up to so many rows, with so many values in all.
_SLICED_ROWS, _SLICED_VALUES = 4, 4096
_MOST_SLICED_WEIGHTS = 1 << 23  # without it, oneDNN is the faster only for more than so many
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
            if isinstance(args[2], Streamed) and not torch.is_grad_enabled():  # its values are the quicker to transpose
                with args[2].values_held() as values:
                    return linear(args[1], values.T, args[0])
            return linear(args[1], args[2].T, args[0], is_frozen={id(args[0]), id(args[2])} <= self._frozen)
        return func(*args, **(kwargs or {}))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, is_frozen: bool = False) -> Tensor:
    if _is_drafted(weight):  # `Streamed` would do the same, but only after torch has made a transposed view of it
        return weight.drafted(x) if bias is None else weight.drafted(x) + bias
    if isinstance(weight, Streamed) and not torch.is_grad_enabled():
        with weight.values_held() as values:
            return linear(x, values, bias)
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not (_suits_faster_kernels(weight, bias) and _is_plain(x) and _has_few_enough_rows(x)):
        return F.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return _product(x, weight, bias)
    if is_frozen:
        return _FrozenLinear.apply(x, weight.detach(), None if bias is None else bias.detach())
    return F.linear(x, weight, bias)


def _suits_faster_kernels(weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _HAS_FASTER_PRODUCTS
        and _is_plain(weight)
        and (bias is None or _is_plain(bias))
        and weight.ndim == 2
        and weight.numel() >= _LEAST_WEIGHTS
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu


def _has_few_enough_rows(x: Tensor) -> bool:
    return x.ndim > 1 and 0 < x.numel() <= _MOST_ROWS * x.shape[-1]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With few rows what counts is how fast the weights are read, so each thread gets a slice of them."""
    sliced = _sliced_with_avx512 if _HAS_AVX512 else _sliced_with_avx2
    if x.shape[-1] != weight.shape[1] or is_widening() or (result := sliced(x, weight)) is None:
        return onednn_linear(x, weight, bias)
    result = result.view(*x.shape[:-1], weight.shape[0])
    return result if bias is None else result.add_(bias)


def _sliced_with_avx2(x: Tensor, weight: Tensor) -> Tensor | None:
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    if outputs % threads or outputs * inputs > _MOST_SLICED_WEIGHTS:
        return None
    rows = x.reshape(-1, inputs).expand(threads, -1, -1)
    result = torch.bmm(rows, weight.view(threads, -1, inputs).mT)
    return result if result.shape[1] == 1 else result.transpose(0, 1).contiguous()


def _sliced_with_avx512(x: Tensor, weight: Tensor) -> Tensor | None:
    (outputs, inputs), size, threads = weight.shape, x.numel(), torch.get_num_threads()
    if size > _SLICED_VALUES or size > _SLICED_ROWS * inputs:
        return None
    if weight.is_contiguous() and not outputs % threads:
        columns = x.contiguous().as_strided((threads, inputs, size // inputs), (0, 1, inputs))
        result = torch.bmm(weight.view(threads, -1, inputs), columns)
        return result if size == inputs else result.view(outputs, -1).T.contiguous()
    if size == inputs and not (weight.is_contiguous() or inputs % threads):  # a weighted sum of a Conv1D's rows
        rows, shares = torch.arange(inputs, device="cpu").view(threads, -1), x.reshape(threads, -1)
        return F.embedding_bag(rows, weight.detach().T, mode="sum", per_sample_weights=shares).sum(0)
    return None


class _FrozenLinear(torch.autograd.Function):
    """Only the input has a gradient, so it need not be kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias).detach()  # autograd would let no model write to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), ctx.weight.T), None, None


def _is_drafted(weight: Tensor) -> TypeGuard[Streamed]:
    return isinstance(weight, Streamed) and weight.is_drafted


def faster_modules(model: nn.Module) -> dict[str, Wrapper]:
    """What `faster_products` and `fused_modules` do, as wrappers for passes without gradients.

    Looking at every operation costs a tenth of a pass over one token. These look only where the matrices are.
    """
    wrappers = fused_modules(model)
    for path, module in model.named_modules() if _HAS_FASTER_PRODUCTS and input_device(model).type == "cpu" else ():
        if isinstance(module, nn.Embedding) or not any(w.ndim > 1 for w in module.parameters(recurse=False)):
            continue
        wrappers[path] = partial(_with_faster_products, module)
        if type(module) in (nn.Linear, Conv1D) and own_method(module, "forward") is None:
            layer: Any = module
            weight = layer.weight.T if type(module) is Conv1D and _is_plain(layer.weight) else layer.weight
            if _suits_faster_kernels(weight, layer.bias):
                wrappers[path] = partial(_plain_product, weight, layer.bias)
            elif not isinstance(weight, Streamed):
                del wrappers[path]
    return wrappers


def _plain_product(weight: Tensor, bias: Tensor | None, forward: Callable[..., Any], x: Tensor) -> Tensor:
    return _product(x, weight, bias) if _is_plain(x) and _has_few_enough_rows(x) else forward(x)


def _with_faster_products(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _FasterProducts(module):
        return forward(*args, **kwargs)


def fused_modules(model: nn.Module) -> dict[str, Wrapper]:
    """Faster ways to the same for the modules that spell out GELU's tanh form or, on a GPU, Llama's norm."""
    wrappers: dict[str, Wrapper] = {}
    is_on_gpu = input_device(model).type != "cpu"
    for path, module in model.named_modules():
        if type(module) in (NewGELUActivation, FastGELUActivation):
            wrappers[path] = _gelu
        elif is_on_gpu and _is_llamas_norm(type(module).forward) and own_method(module, "forward") is None:
            wrappers[path] = partial(_norm, module)
    return wrappers


@cache
def _is_llamas_norm(forward: Callable[..., Any]) -> bool:
    """Many families have a copy of it, and others have a norm of that name that computes something else."""
    own, llamas = getattr(forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return all(getattr(own, part, None) == getattr(llamas, part) for part in ("co_code", "co_names", "co_consts"))


def _norm(module: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The weight stays out of the fused kernel, so that 16 bits are rounded where the model rounds them."""
    if x.dtype == torch.float64:  # the model narrows it
        return forward(x)
    return module.weight * F.rms_norm(x, x.shape[-1:], eps=module.variance_epsilon)


def _gelu(_: Any, x: Tensor) -> Tensor:
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    # Half of 1 + tanh(u) is sigmoid(2u), which a CPU computes three times as fast.
    return (x * x).mul_(_GELU_SCALE * 0.044715).add_(_GELU_SCALE).mul_(x).sigmoid_().mul_(x)
