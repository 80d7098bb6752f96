"""Under tensor parallelism each rank computes a slice of the heads and neurons. Gather it for hooks, and cut it again.

What is no slice should be the same on every rank, and so should its gradient. That is checked at each visit.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..variables.variable import Point
from .parallel import require_same


@dataclass(frozen=True)
class Slices:
    """How much of `axis` each rank holds, in order. Without an axis, each holds the whole tensor."""

    axis: int | None = None
    sizes: tuple[int, ...] = ()

    def gathered(self, point: Point, x: Tensor) -> Tensor:
        if self.axis is not None:
            return _Exchange.apply(x, self._joined, self._own)
        require_same(x, f"{point} differs from rank to rank, and it is not known how the parts make a whole.")
        return x

    def cut(self, point: Point, x: Tensor) -> Tensor:
        """What this rank goes on with."""
        if self.axis is not None:
            return _Exchange.apply(x, self._own, self._joined)

        def checked(gradient: Tensor) -> Tensor:
            require_same(gradient, f"Each rank has only a part of the gradient at {point}. Hook another place.")
            return gradient

        return _Exchange.apply(x, torch.clone, checked) if x.requires_grad else x

    def _own(self, x: Tensor) -> Tensor:
        assert self.axis is not None
        return x.split(list(self.sizes), self.axis)[dist.get_rank()].clone(memory_format=torch.contiguous_format)

    def _joined(self, x: Tensor) -> Tensor:
        assert self.axis is not None
        # A collective takes parts of one size.
        padded = F.pad(x, (0, 0) * (x.ndim - 1 - self.axis % x.ndim) + (0, max(self.sizes) - x.shape[self.axis]))
        parts = [x.new_empty(padded.shape) for _ in self.sizes]
        dist.all_gather(parts, padded.contiguous())
        return torch.cat([part.narrow(self.axis, 0, n) for part, n in zip(parts, self.sizes, strict=True)], self.axis)


class _Exchange(torch.autograd.Function):
    """All ranks do the same with a whole tensor, so each has its whole gradient: nothing is summed on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Any, back: Any) -> Tensor:
        ctx.there, ctx.back = there, back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Exchange.apply(gradient, ctx.back, ctx.there), None, None
