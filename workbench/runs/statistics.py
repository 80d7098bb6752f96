"""Statistics and histograms that add up over any number of tensors, and stay on their device until they are read.

Bins are fixed, two to each power of two, so that histograms of different batches, layers and steps line up.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_PIECE = 1 << 18  # elements a step on a CPU, so that temporaries stay in its cache
# The top ten bits of a float32 are its sign, its exponent and the half of the octave that it lies in.
_CODES, _LOWEST, _HIGHEST = 512, 2 * (127 - 30), 2 * (127 + 17)
_EDGES = (np.arange(_LOWEST, _HIGHEST + 1, dtype=np.uint32) << 22).view(np.float32).astype(float)
_MIDDLES = (_EDGES[1:] + _EDGES[:-1]) / 2
BINS: list[float] = [*(-_MIDDLES[::-1]).tolist(), 0.0, *_MIDDLES.tolist()]


@dataclass
class Summary:
    with_histogram: bool
    _sizes: list[int] = field(default_factory=list)
    _pieces: list[Tensor] = field(default_factory=list)  # each: mean, squared deviations, least, greatest
    _counts: Tensor | None = None

    def add(self, values: Tensor) -> None:
        flat = (values.detach().to_dense() if values.is_sparse else values.detach()).reshape(-1)
        for piece in flat.split(_PIECE if flat.is_cpu else 64 * _PIECE) if len(flat) else ():
            piece = piece.float()
            mean = piece.mean()
            deviations = piece - mean
            self._sizes.append(len(piece))
            self._pieces.append(torch.stack([mean, deviations.square_().sum(), piece.amin(), piece.amax()]))
            if self.with_histogram:
                codes = (piece.contiguous().view(torch.int32) >> 22).bitwise_and_(2 * _CODES - 1)
                counts = torch.bincount(codes, minlength=2 * _CODES)
                self._counts = counts if self._counts is None else self._counts + counts.to(self._counts.device)

    def values(self) -> dict[str, np.ndarray]:
        """Empty if nothing was added."""
        if not self._pieces:
            return {}
        means, squares, least, greatest = torch.stack([x.cpu() for x in self._pieces]).double().numpy().T
        sizes = np.array(self._sizes, float)
        with np.errstate(invalid="ignore"):
            mean = np.average(means, weights=sizes)
            variance = (squares.sum() + sizes @ (means - mean) ** 2) / sizes.sum()
        norm = math.sqrt((variance + mean**2) * sizes.sum())
        found = {"mean": mean, "std": math.sqrt(variance), "min": least.min(), "max": greatest.max(), "norm": norm}
        if self._counts is not None:
            # Too small counts as zero, too large joins the last bin, and not finite is left out.
            by_sign = self._counts.cpu().numpy().reshape(2, _CODES)[:, :-2]
            up, down = np.add.reduceat(by_sign, [0, *range(_LOWEST, _HIGHEST)], axis=1)
            found["histogram"] = np.concatenate([down[:0:-1], [up[0] + down[0]], up[1:]])
        return {name: np.asarray(value) for name, value in found.items()}


def extremes(values: Tensor) -> Tensor:
    """Two numbers, which are finite only if all the values are."""
    values = values.detach().coalesce().values() if values.is_sparse else values.detach()
    return torch.stack([values.amin(), values.amax()]).float() if values.numel() else values.new_zeros(2).float()
