"""The largest entries of long rows, several times as fast as `torch.topk` finds them on a CPU."""

import math

import torch
from torch import Tensor

_LEAST_GROUP = 4
_LEAST_VALUES = 1 << 15  # with fewer, the extra steps cost more than they save


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices and values of the `k` largest along the last axis, in no order.

    The entries are dealt into groups. The k largest entries lie in the k groups with the largest maxima, and maxima
    are found with vector instructions, so only those groups are searched one entry at a time.
    """
    width = scores.shape[-1]
    size = next(size for size in range(max(1, math.isqrt(width // k)), 0, -1) if width % size == 0)
    if not scores.is_cpu or size < _LEAST_GROUP or scores.numel() < _LEAST_VALUES:
        values, indices = scores.topk(k, sorted=False)
        return indices, values
    groups = scores.detach().unflatten(-1, (size, -1)).amax(-2).topk(k, sorted=False).indices
    candidates = (torch.arange(0, width, width // size, device="cpu")[:, None] + groups[..., None, :]).flatten(-2)
    values, places = scores.gather(-1, candidates).topk(k, sorted=False)
    return candidates.gather(-1, places), values
