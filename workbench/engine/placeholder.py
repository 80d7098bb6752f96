"""The mask that a model gets when we compute its attention ourselves.

transformers passes a 4-D mask on as it is, so this one stops it from building its own. It is a single zero, expanded.
"""

from typing import Any

import torch
from torch import Tensor

from ..anatomy.internals import PlainResults


class _Placeholder(PlainResults):
    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """accelerate moves each block's arguments to its device, and an ordinary move would write out every zero."""
        like = self.new_empty(0).to(*args, **kwargs)
        return like.new_zeros(()).expand(self.shape).as_subclass(_Placeholder)


def placeholder_mask(rows: int, length: int, device: torch.device) -> Tensor:
    return torch.zeros((), device=device).expand(rows, 1, length, length).as_subclass(_Placeholder)


def is_blank(mask: Tensor) -> bool:
    """Whether a mask that reaches attention is still a placeholder, to which the model has added nothing."""
    return not any(mask.stride()[2:])
