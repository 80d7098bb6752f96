"""Low-bit copies of streamed matrices, which stay in memory so that the model can guess tokens ahead without its link.

They are only ever used while `drafting`, and nothing that they compute reaches a result.
"""

from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..anatomy.internals import int4_packed, int4_product, int8_product

drafting: ContextVar[bool] = ContextVar("drafting", default=False)

_BLOCK = 64  # the kernels take sizes in multiples of this, and at 4 bits so many inputs share a scale
_ROWS_AT_ONCE = 4 * _BLOCK
_FAST = torch.bfloat16  # the only type for which these kernels are vectorised


def draft_size(shape: torch.Size, bits: int) -> int:
    """In bytes, whichever way round the matrix is used."""
    rows, columns = map(_padded, shape)
    return rows * columns + 2 * max(rows, columns) if bits == 8 else rows * columns // 2 + 4 * rows * columns // _BLOCK


class LowBit:
    """`F.linear` with a rounded matrix: 8 bits with a scale for each output, or 4 with one for each 64 inputs."""

    def __init__(self, matrix: Tensor, bits: int) -> None:
        self._outputs, self._bits = len(matrix), bits
        rows, self._inputs = map(_padded, matrix.shape)
        self._values = torch.empty(
            rows, self._inputs * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8, device="cpu"
        )
        scales = []
        for start in range(0, rows, _ROWS_AT_ONCE):  # in pieces, to stay within the budget
            target, piece = (x[start : start + _ROWS_AT_ONCE] for x in (self._values, matrix))
            piece = F.pad(piece.float(), (0, self._inputs - piece.shape[1], 0, len(target) - len(piece))).contiguous()
            values, scale = _in_8_bits(piece) if bits == 8 else _in_4_bits(piece)
            target.copy_(values)
            scales.append(scale)
        self._scales = torch.cat(scales) if bits == 8 else torch.cat(scales).transpose(0, 1).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(_FAST).contiguous()
        if rows.shape[1] < self._inputs:
            rows = F.pad(rows, (0, self._inputs - rows.shape[1]))
        if self._bits == 8:
            result = int8_product(rows, self._values, self._scales)
        else:
            result = int4_product(rows, self._values, _BLOCK, self._scales)
        return result[:, : self._outputs].to(x.dtype).reshape(*x.shape[:-1], -1)


def _in_8_bits(piece: Tensor) -> tuple[Tensor, Tensor]:
    scales = (piece.abs().amax(1) / 127).clamp(min=1e-20).to(_FAST)
    return (piece / scales[:, None]).round_().clamp_(-127, 127), scales


def _in_4_bits(piece: Tensor) -> tuple[Tensor, Tensor]:
    groups = piece.unflatten(1, (-1, _BLOCK))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-20).to(_FAST)
    eighths = (low + 8 * scales.float()).to(_FAST)  # the kernel reads a code as (code - 8) * scale + this
    codes = ((groups - eighths) / scales + 8).round_().clamp_(0, 15)
    return int4_packed(codes.flatten(1).int()), torch.cat([scales, eighths], 2)


def _padded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
