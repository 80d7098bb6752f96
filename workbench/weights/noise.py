"""Fixed noise in place of streamed weights during a trial, which checks a model's code and need not read its values."""

import torch
from torch import Tensor


class Noise:
    def __init__(self) -> None:
        self._filled: dict[int, torch.dtype] = {}  # by the address of a buffer

    def like(self, meta: Tensor, buffer: Tensor) -> Tensor:
        """Noise of that shape and dtype in a buffer of bytes, which is filled only if it does not hold it already."""
        values = buffer[: len(buffer) // 8 * 8].view(meta.dtype)
        if self._filled.get(buffer.data_ptr()) != meta.dtype:
            noise = torch.randn(100_003, generator=torch.Generator().manual_seed(0), device="cpu").mul_(0.02).to(values)
            for piece in values.split(len(noise)):
                piece.copy_(noise[: len(piece)])
            self._filled[buffer.data_ptr()] = meta.dtype
        return values[: meta.numel()].view(meta.shape)

    def forget(self) -> None:
        """Called before true weights go into the buffers."""
        self._filled.clear()
