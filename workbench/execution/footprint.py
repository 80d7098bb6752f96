"""The memory that one pass over one sample is sure to hold. Batches can be cut smaller, but a sample cannot."""

import math
from collections.abc import Collection

from torch import nn

from ..anatomy import anatomy_of
from ..anatomy.models import float_size, input_device
from ..anatomy.sites import Anatomy
from ..variables.names import V
from ..variables.variable import Point


def pass_bytes(
    model: nn.Module, points: Collection[Point], length: int, result: int = 0, copies: int = 1, backward: bool = False
) -> int:
    """For a pass over `length` tokens that keeps `copies` of each point, and fills `result` bytes."""
    if input_device(model).type != "cpu":  # a GPU that runs out raises an error of its own
        return result
    anatomy, itemsize = anatomy_of(model), float_size(model)
    kept = copies * sum(_width(anatomy, point, length) for point in points)
    saved = _saved_for_backward(anatomy, points) if backward else 0
    passing = length * max(_passing_bytes(anatomy, point, length, itemsize) for point in points)
    return length * (kept + saved) * itemsize + max(passing, result)


def _width(anatomy: Anatomy, point: Point, keys: int) -> int:
    """Values for one token. Of a module's output, nothing is known."""
    shape = anatomy.widths.get(point, (0,))
    return shape[0] * keys if point.variable.has_keys else math.prod(shape)


def _passing_bytes(anatomy: Anatomy, point: Point, keys: int, itemsize: int) -> int:
    """For one token, beside the copy that is kept. Each step of attention is there beside the one before it."""
    if point.variable.has_keys:
        return (1 if point.variable == V.PRE_MASK_ATTN_WEIGHTS else 2) * _width(anatomy, point, keys) * itemsize
    if point.variable in (V.LOGITS, V.UNREDUCED_LOSS):
        return _width(anatomy, Point(V.LOGITS), keys) * itemsize
    return 0


def _saved_for_backward(anatomy: Anatomy, points: Collection[Point]) -> int:
    """Values for one token: each later block keeps at least its norms' and its attention's inputs, and its neurons."""
    first = min(
        (p.layer or 0 for p in points if p.variable.dims and not p.variable.is_after_blocks),
        default=len(anatomy.blocks),
    )
    saved = (V.PRE_BLOCK, V.QUERY_STATES, V.KEY_STATES, V.VALUE_STATES, V.ATTN_WEIGHTED_VALUES, V.POST_ATTN, V.POST_ACT)
    later = range(first + 1, len(anatomy.blocks))
    return sum(_width(anatomy, Point(variable, layer), 0) for variable in saved for layer in later)
