"""The memory that one pass over one sample is sure to hold. Batches can be cut smaller, but a sample cannot."""

from collections.abc import Collection

from torch import nn

from ..anatomy import anatomy_of
from ..anatomy.models import float_size, input_device
from ..anatomy.sites import Anatomy
from ..engine.sizes import saved_for_backward, width
from ..variables.names import V
from ..variables.variable import Point


def pass_bytes(
    model: nn.Module, points: Collection[Point], length: int, result: int = 0, copies: int = 1, backward: bool = False
) -> int:
    """For a pass over `length` tokens that keeps `copies` of each point, and fills `result` bytes."""
    if input_device(model).type != "cpu":  # a GPU that runs out raises an error of its own
        return result
    anatomy, itemsize = anatomy_of(model), float_size(model)
    kept = copies * sum(width(anatomy, point, length) for point in points)
    saved = saved_for_backward(anatomy, points) if backward else 0
    passing = length * max(_passing_bytes(anatomy, point, length, itemsize) for point in points)
    return length * (kept + saved) * itemsize + max(passing, result)


def _passing_bytes(anatomy: Anatomy, point: Point, keys: int, itemsize: int) -> int:
    """For one token, beside the copy that is kept. Each step of attention is there beside the one before it."""
    if point.variable.has_keys:
        return (1 if point.variable == V.PRE_MASK_ATTN_WEIGHTS else 2) * width(anatomy, point, keys) * itemsize
    if point.variable in (V.LOGITS, V.UNREDUCED_LOSS):
        return width(anatomy, Point(V.LOGITS), keys) * itemsize
    return 0
