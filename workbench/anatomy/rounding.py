"""Whether two results are the same but for rounding."""

import torch
from torch import Tensor, nn

from .models import input_device


def tolerance(model: nn.Module) -> float:
    """The relative error that rounding can explain, in the least precise type that the model computes in."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.ndim > 1}
    if dtypes - {torch.float16, torch.float32, torch.float64}:
        return 6e-2
    # This setting follows torch's older switches too, whereas their getters raise once it has been set.
    uses_tf32 = input_device(model).type not in ("cpu", "mps") and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 1e-2 if torch.float16 in dtypes or uses_tf32 else 2e-4


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors are the same but for rounding, vector by vector."""
    if first.shape != second.shape:
        return False
    first, second = first.cpu().double(), second.cpu().double()
    first, second = (x.where(first.isfinite() | (first != second), 0) for x in (first, second))  # a banned token's -inf
    size = second.norm(dim=-1)
    return bool(((first - second).norm(dim=-1) <= tolerance * size.clamp(min=size.median())).all())
