"""How torch functions are named and counted. Tracing and tapping must agree on this."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

SDPA = "scaled_dot_product_attention"
MULTI_HEAD = "multi_head_attention_forward"  # all of nn.MultiheadAttention
ATTENTION = "attention"  # a call through AttentionInterface, traced as one operation
CACHE = "cache"  # what a KV cache hands back
OPAQUE = "opaque"  # a kernel that torch cannot see into, such as a quantised product

MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "grouped_mm"}
# The residual stream never passes through one of these.
PRODUCTS = MATRIX_PRODUCTS | {"conv1d", "conv2d", "embedding", MULTI_HEAD, SDPA, ATTENTION, OPAQUE}
# These change no value, in evaluation mode.
PLUMBING = {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "contiguous", "clone"}
PLUMBING |= {"to", "type", "type_as", "float", "dropout"}

_ALIASES = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div", "itruediv": "div"}
_IN_PLACE = {"__iadd__", "__imul__", "__itruediv__", "__setitem__"}


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "").partition(".")[0].strip("_")
    return _ALIASES.get(name, name)


def is_in_place(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def counts(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a call takes a number. Arithmetic on indices and masks varies with the cache, so it takes none."""
    return sum(map(is_float, args)) >= (2 if name == "add" else 1)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def mapped(arguments: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(arguments, list | tuple):
        return (list if isinstance(arguments, list) else tuple)(mapped(item, kind, function) for item in arguments)
    return function(arguments) if isinstance(arguments, kind) else arguments


def items_of(output: Any) -> list[tuple[Any, Any]]:
    """The parts of what a module returned, each with its key. A lone tensor has the key None."""
    if isinstance(output, Mapping):
        return list(output.items())
    return list(enumerate(output)) if isinstance(output, tuple | list) else [(None, output)]


def with_item(output: Any, key: Any, tensor: torch.Tensor) -> Any:
    """A module's output with one part replaced."""
    if key is None:
        return tensor
    if isinstance(output, tuple):
        items = (*output[:key], tensor, *output[key + 1 :])
        return getattr(type(output), "_make", tuple)(items)
    output[key] = tensor
    return output
