"""Between the shape in which a hook gets a tensor, and one row for each token of the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..anatomy.sites import Anatomy
from ..variables.names import PER_HEAD, V


def to_rows(anatomy: Anatomy, variable: str, x: Tensor, shape: tuple[int, int]) -> Tensor:
    """`x` as (token, ...), for a batch of `shape` = (rows, positions)."""
    if variable == V.UNREDUCED_LOSS:
        x = F.pad(x, (0, 1), value=torch.nan)  # the last token has no next one
    axis = _position_axis(anatomy, variable, x, shape)
    return x if axis is None else x.expand(shape[0], *x.shape[1:]).movedim(axis, 1).flatten(0, 1)


def from_rows(anatomy: Anatomy, variable: str, x: Tensor, shape: tuple[int, int], rows: Tensor) -> Tensor:
    """`rows` in the shape of `x`."""
    axis = _position_axis(anatomy, variable, x, shape)
    return rows if axis is None else rows.unflatten(0, shape).movedim(1, axis)


def _position_axis(anatomy: Anatomy, variable: str, x: Tensor, shape: tuple[int, int]) -> int | None:
    """None if batch and position are one axis already."""
    if isinstance(variable, V):
        return 2 if variable in PER_HEAD else 1
    batch, length = shape
    axis = anatomy.token_axes.get(variable, x.shape.index(length, 1) if length in x.shape[1:] else 1)
    if x.ndim < 3 and variable not in anatomy.token_axes and x.shape[:1] == (batch * length,):
        return None
    # Position embeddings have one row for all.
    if x.ndim > axis and x.shape[0] in (1, batch) and x.shape[axis] == length:
        return axis
    if x.shape[:1] == (batch * length,):
        return None
    raise ValueError(
        f"{variable} gave shape {tuple(x.shape)} for {batch} rows of {length} tokens, which is not one entry for each "
        "token. Read it with a Hook."
    )
