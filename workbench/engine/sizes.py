"""How many tokens go through a model at once on a GPU, by the memory that is free there.

These are estimates, with room to spare. On a CPU the sizes are fixed, since its cache matters more than its memory.
"""

import math
from collections.abc import Collection

import torch
from torch import nn

from ..anatomy.models import accelerators_of, input_device
from ..anatomy.parallel import least_on_all
from ..anatomy.sites import Anatomy
from ..room import free_memory_on
from ..variables.names import KEYS_AND_VALUES, V
from ..variables.variable import Point

MOST_TOKENS = 16_384  # a limit for small models, whose batches would otherwise take all the work in one step
_SHARE_OF_FREE = 0.5
_BYTES_A_VALUE = 4  # also in a 16-bit model, whose results are widened
_ALIVE_IN_A_BLOCK = {V.POST_MLP: 8, V.POST_ACT: 4}  # how many tensors as wide as each of these exist at once
_SAVED = (V.PRE_BLOCK, V.QUERY_STATES, V.KEY_STATES, V.VALUE_STATES, V.ATTN_WEIGHTED_VALUES, V.POST_ATTN, V.POST_ACT)


def compute_devices(model: nn.Module) -> set[torch.device]:
    """The devices that the model computes on, or none if that is the CPU."""
    return set() if input_device(model).type == "cpu" else accelerators_of(model)


def free_for_batches(model: nn.Module) -> int | None:
    """The free bytes of the fullest device of the model, on any of its ranks. It is None on a CPU."""
    devices = compute_devices(model)
    return least_on_all(model, min(map(free_memory_on, devices))) if devices else None


def fitting_tokens(anatomy: Anatomy, free: int, kept: int) -> int:
    """The tokens of a batch that keeps `kept` values for each token, beside those of the block that is running.

    It is a power of two, so that a small change in free memory leaves the batches, and so the rounding, as they were.
    """
    layers = range(len(anatomy.blocks))
    running = sum(
        count * max((width(anatomy, Point(variable, layer)) for layer in layers), default=0)
        for variable, count in _ALIVE_IN_A_BLOCK.items()
    )
    tokens = int(_SHARE_OF_FREE * free) // (_BYTES_A_VALUE * max(1, running + kept))
    return min(MOST_TOKENS, 1 << (max(1, tokens).bit_length() - 1))


def usually_kept(anatomy: Anatomy) -> int:
    """The values for one token of a job that says nothing of its own: logits, streams, keys and values, twice."""
    points = [Point(each, layer) for each in (V.PRE_BLOCK, *KEYS_AND_VALUES) for layer in range(len(anatomy.blocks))]
    return 2 * sum(width(anatomy, point) for point in (Point(V.LOGITS), *points))


def width(anatomy: Anatomy, point: Point, keys: int = 0) -> int:
    """The point's values for one token. Of a module's output, nothing is known."""
    shape = point.variable.shape or anatomy.widths.get(point, (0,))
    return shape[0] * keys if point.variable.has_keys else math.prod(shape)


def saved_for_backward(anatomy: Anatomy, points: Collection[Point]) -> int:
    """Values for one token: each later block keeps at least its norms' and its attention's inputs, and its neurons."""
    first = min(
        (p.layer or 0 for p in points if p.variable.dims and not p.variable.is_after_blocks),
        default=len(anatomy.blocks),
    )
    later = range(first + 1, len(anatomy.blocks))
    return sum(width(anatomy, Point(variable, layer)) for variable in _SAVED for layer in later)
