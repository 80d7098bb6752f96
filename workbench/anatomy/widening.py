"""Have this thread read every 16-bit tensor as float32, so that a model computes what `model.float()` would.

No tensor is changed. Each torch function gets a `_Widened` stand-in for a 16-bit argument, which has no memory and
makes float32 values only while an operation runs. Autograd keeps the stand-in, so the backward pass widens the weight
again. A 16-bit tensor also gives float32 as its `dtype`, since models make masks and scales in the type of a weight.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from .internals import is_grouped_product, is_onednn_linear, placing_hook, view_base, wrapper_tensor, writes_to
from .operations import is_in_place, mapped, tensors_in
from .overrides import wrapped

aten = torch.ops.aten

NARROW = (torch.float16, torch.bfloat16)
# A product widens so many weights at a time. On a CPU, larger blocks leave the cache and are mapped anew each time.
_BLOCK, _BLOCK_ELSEWHERE = 1 << 21, 1 << 26
# These are about the tensor itself, or convert it as they are told. They get their first argument as it is.
_ABOUT_ITSELF = {"__get__", "__set__", "__deepcopy__", "backward", "retain_grad"}
_ABOUT_ITSELF |= {"register_hook", "register_post_accumulate_grad_hook"}
_ABOUT_ITSELF |= {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
_READING_MEMORY = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__format__"}
_GIVING_MEMORY = {"data_ptr", "untyped_storage", "storage"}
_DTYPE: Any = vars(torch._C.TensorBase)["dtype"]


class _Thread(threading.local):
    is_widening: bool | None = None  # None on autograd's own threads, which torch gives the mode of their caller


_thread = _Thread()


class NotWidenedError(ValueError):
    """Code went around torch's operations, and would have taken 16-bit values for float32 ones."""


def is_widening() -> bool:
    return bool(_thread.is_widening)


@contextmanager
def widening(is_on: bool = True) -> Iterator[None]:
    """Switch it on or off, on this thread. Torch function modes that are entered inside see none of its work."""
    before, _thread.is_widening = _thread.is_widening, is_on
    try:
        with _Widening() if is_on and not before else nullcontext():
            yield
    finally:
        _thread.is_widening = before


@contextmanager
def made_as_stored[T](manager: AbstractContextManager[T]) -> Iterator[T]:
    """For code that moves a weight's bytes: it is entered and left without widening, which holds again in its block."""
    with widening(False), manager as value:
        _thread.is_widening = True
        try:
            yield value
        finally:
            _thread.is_widening = False


def as_stored(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with widening(False):
        return call(*args, **kwargs)


@contextmanager
def placed_as_stored(model: nn.Module) -> Iterator[None]:
    """Inside, accelerate brings weights without widening, since it gives new weights the old ones' dtype."""
    with ExitStack() as stack:
        for hook in filter(None, map(placing_hook, model.modules())):
            for method in ("pre_forward", "post_forward"):
                stack.enter_context(wrapped(hook, method, partial(as_stored)))
        yield


def is_narrow(x: Tensor) -> bool:
    """Whether it is stored in 16 bits, whatever `dtype` says."""
    with widening(False):
        return x.dtype in NARROW


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, tuple(kwargs.values())) if kwargs else args)
        if _thread.is_widening is False or not any(x.dtype in NARROW for x in tensors):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is _DTYPE:
            return torch.float32
        if name in _GIVING_MEMORY:
            raise NotWidenedError(
                f"Code asked for the memory of a 16-bit tensor ({name}), which cannot be widened to float32. "
                "Give it tensor.float(), or pass precision='model'."
            )
        if name in _READING_MEMORY:
            return func(args[0].float(), *args[1:], **kwargs)
        kept = args[:1] if name in _ABOUT_ITSELF or is_in_place(func) else ()
        if name == "__set__":
            return func(*args)
        options = {key: value if key == "out" else mapped(value, Tensor, _stand_in) for key, value in kwargs.items()}
        return _without_stand_ins(func(*kept, *mapped(args[len(kept) :], Tensor, _stand_in), **options))


def _stand_in(x: Tensor) -> Tensor:
    if x.dtype not in NARROW:
        return x
    is_weight = isinstance(x, nn.Parameter) or isinstance(view_base(x), nn.Parameter)  # these get no gradient
    if x.layout != torch.strided or (x.requires_grad and not is_weight):
        return x.float()
    if isinstance(x, DTensor):
        part = _Widened(x.to_local().detach())
        return DTensor.from_local(part, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    return _Widened(x.detach())


def _without_stand_ins(result: Any) -> Any:
    """A view of a 16-bit tensor is handed on as such, so that no stand-in can end up in the model."""
    if type(result) in (tuple, list):
        return type(result)(map(_without_stand_ins, result))
    return result.narrow_values if isinstance(result, _Widened) else result


class _Widened(Tensor):
    """A float32 tensor whose values are those of a 16-bit one."""

    narrow_values: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: Tensor) -> _Widened:
        tensor = wrapper_tensor(cls, values, values.device, torch.float32)
        tensor.narrow_values = values
        return tensor

    def __init__(self, values: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, _Widened):
            if op.is_view and op.overloadpacket is not aten.to and op is not aten.view.dtype:
                return mapped(op(first.narrow_values, *args[1:], **kwargs), Tensor, _Widened)
            if op in (aten.embedding.default, aten.index.Tensor, aten.index_select.default):
                return op(first.narrow_values, *args[1:], **kwargs).float()
        if (product := _product_in_parts(op, args, kwargs)) is not None:
            return product
        written = writes_to(op, args, kwargs)

        def values(x: _Widened) -> Tensor:
            return x.narrow_values if any(x is other for other in written) else _in_float32(x.narrow_values)

        return op(*mapped(args, cls, values), **{key: mapped(x, cls, values) for key, x in kwargs.items()})


def _in_float32(values: Tensor) -> Tensor:
    """At this level of torch, `values.float()` counts as a view, which an offloaded weight would put off."""
    return aten._to_copy.default(values, dtype=torch.float32)


def _product_in_parts(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Products whose weight may be large: an unembedding, or all of a layer's experts."""

    def wide(x: Any, part: Any = ...) -> Any:
        return _in_float32(x.narrow_values[part]) if isinstance(x, _Widened) else x if x is None else x[part]

    if kwargs or not any(isinstance(x, _Widened) for x in args[:3]):
        return None
    if op is aten.mm.default and isinstance(args[1], _Widened):
        return _by_blocks(args[1], 1, lambda part: op(wide(args[0]), wide(args[1], (..., part))))
    if op is aten.addmm.default and isinstance(args[2], _Widened) and args[0].shape == args[2].shape[1:]:
        return _by_blocks(args[2], 1, lambda p: op(wide(args[0], p), wide(args[1]), wide(args[2], (..., p))))
    if is_onednn_linear(op) and isinstance(args[1], _Widened):
        return _by_blocks(args[1], 0, lambda p: op(wide(args[0]), wide(args[1], p), wide(args[2], p), *args[3:]))
    if is_grouped_product(op) and (args[0].ndim, args[1].ndim) == (2, 3) and not any(tensors_in(args[3:])):
        x, ends = wide(args[0]), [0, *args[2].tolist()]
        spans = enumerate(itertools.pairwise(ends))
        products = [x[start:stop] @ wide(args[1], expert) for expert, (start, stop) in spans if start < stop]
        return torch.cat([*products, x.new_zeros(len(x) - ends[-1], args[1].shape[2])])
    return None


def _by_blocks(weight: Tensor, axis: int, product: Callable[[slice], Tensor]) -> Tensor:
    """Each block of the weight along `axis` gives its own part of the result's last axis."""
    size, most = weight.shape[axis], _BLOCK if weight.is_cpu else _BLOCK_ELSEWHERE
    if weight.numel() <= most:
        return product(slice(None))
    step = max(1, most * size // weight.numel())
    first = product(slice(step))
    result = first.new_empty(*first.shape[:-1], size)
    for start, part in zip(range(0, size, step), result.split(step, -1), strict=True):
        part.copy_(product(slice(start, start + step)) if start else first)
    return result
