"""Name a tensor by its values: the same on any device, offloaded or not.

XXH3 goes at the speed of memory, ten times that of SHA-256. It guards against accidents, and not against forgery.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from .checkpoint import Stored
from .recipes import Recipe
from .streamed import Streamed
from .streamer import Weight

_of_offloaded: WeakKeyDictionary[Weight, str] = WeakKeyDictionary()  # those cannot change, and are slow to read


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that its bytes describe, unlike a quantised or sparse one."""
    if type(value) not in (nn.Parameter, Tensor, Streamed):
        return False
    return value.layout == torch.strided and value.numel() > 0 and not (value.is_meta or value.is_quantized)


def hash_of(tensor: Tensor) -> str:
    if not isinstance(tensor, Streamed) or tensor.recipe.cast_source() is None:  # the latter is a slice or transpose
        return _hash(tensor, [tensor])
    if tensor.weight not in _of_offloaded:
        _of_offloaded[tensor.weight] = _hash(tensor, _pieces(tensor.weight.recipe))
    return _of_offloaded[tensor.weight]


def bytes_of(tensor: Tensor) -> memoryview:
    values = tensor.copy_of_values() if isinstance(tensor, Streamed) else tensor
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _hash(like: Tensor, pieces: Iterable[Tensor]) -> str:
    found = xxhash.xxh3_128(f"{like.dtype} {tuple(like.shape)}".encode())
    for piece in pieces:
        found.update(bytes_of(piece))
    return found.hexdigest()


def _pieces(recipe: Recipe) -> Iterator[Tensor]:
    """An offloaded weight's values, in host memory. An embedding or a stack of experts may exceed the budget."""
    meta, source = recipe.meta, recipe.cast_source()
    if isinstance(source, Stored) and meta.ndim:
        for _, piece in source.pieces():
            yield piece.to(meta.dtype)
    elif meta.ndim == 3 and None not in (experts := [recipe.select(index) for index in range(len(meta))]):
        for expert in filter(None, experts):
            yield from _pieces(expert)
    else:
        values = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
        recipe.fill(values, lambda each: each.read() if isinstance(each, Stored) else each)
        yield values
