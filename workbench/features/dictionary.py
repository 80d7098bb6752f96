"""One module for the sparse dictionaries that we load and train: ReLU, JumpReLU and top-k.

A gated dictionary is a JumpReLU with other numbers in it, so the loader turns it into one.
"""

import math
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .topk import largest

Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]

_BLOCK_VALUES = 1 << 21  # so many dense values still lie in a CPU's cache when the largest are picked from them
_LEAST_BLOCK_ROWS = 512  # with fewer, a product spends its time on reading the weights
_SPARSE_FROM = 32  # values for each active one; from there on it is faster to add only the active features' rows


class Dictionary(nn.Module):
    """Features are `relu(x @ W_enc + b_enc)`, and the reconstruction is `features @ W_dec + b_dec`.

    Parameters
    ----------
    W_enc, b_enc, W_dec, b_dec
        With the axes (hidden, feature), (feature), (feature, hidden) and (hidden). They get no gradient, and inputs
        are converted to their type.
    k
        Only the `k` largest features of a token stay.
    threshold
        Only the features above their entry of this stay.
    W_skip
        A (hidden, hidden) matrix. The input times it is added to the reconstruction.
    subtracts_bias
        Whether `b_dec` is subtracted from the input before it is encoded.
    normalise
        What is first done to each token's input. "constant_norm_rescale" gives it the length sqrt(hidden), and
        "layer_norm" a mean of 0 and a standard deviation of 1.
    restores_scale
        Whether the reconstruction undoes that, as an autoencoder's does and a transcoder's does not.
    """

    def __init__(
        self,
        W_enc: Tensor,
        b_enc: Tensor,
        W_dec: Tensor,
        b_dec: Tensor,
        *,
        k: int | None = None,
        threshold: Tensor | None = None,
        W_skip: Tensor | None = None,
        subtracts_bias: bool = False,
        normalise: Normalisation = "none",
        restores_scale: bool = True,
    ) -> None:
        super().__init__()
        self.W_enc, self.b_enc, self.W_dec, self.b_dec = map(_frozen, (W_enc, b_enc, W_dec, b_dec))
        self.threshold = None if threshold is None else _frozen(threshold)
        self.W_skip = None if W_skip is None else _frozen(W_skip)
        self.k, self.subtracts_bias, self.normalise = k, subtracts_bias, normalise
        self.restores_scale = restores_scale and normalise != "none"
        self.metadata: dict[str, Any] = {}  # where it came from, which is saved with it
        self._require_fit()

    def _require_fit(self) -> None:
        shapes = {name: tuple(weight.shape) for name, weight in self.named_parameters()}
        inputs, width, outputs = self.W_enc.shape[:1], self.W_enc.shape[-1:], self.W_dec.shape[-1:]
        expected = {"W_enc": inputs + width, "W_dec": width + outputs, "W_skip": inputs + outputs, "b_dec": outputs}
        if any(shape != expected.get(name, width) for name, shape in shapes.items()) or (
            (self.subtracts_bias or self.restores_scale) and inputs != outputs
        ):
            raise ValueError(f"These shapes make no dictionary, in which W_enc is (hidden, feature): {shapes}.")
        if self.k is not None and not (type(self.k) is int and 1 <= self.k <= width[0] and self.threshold is None):
            raise ValueError(f"k is a whole number from 1 to the width, {width[0]}, with no threshold; got {self.k!r}.")
        if self.normalise not in get_args(Normalisation):
            raise ValueError(f"normalise is one of {get_args(Normalisation)}, not {self.normalise!r}.")

    @classmethod
    def random(cls, hidden: int, width: int, k: int | None = None, seed: int = 0) -> Dictionary:
        """An untrained dictionary with directions of length 1, which is the baseline for a trained one."""
        generator = torch.Generator().manual_seed(seed)
        directions = F.normalize(torch.randn(width, hidden, generator=generator, device="cpu"))
        return cls(directions.clone().T, directions.new_zeros(width), directions, directions.new_zeros(hidden), k=k)

    @property
    def needs_input(self) -> bool:
        """Whether `decode` needs the input that was encoded."""
        return self.restores_scale or self.W_skip is not None

    def encode(self, x: Tensor) -> Tensor:
        """(..., hidden) to (..., feature)."""
        if self.k is not None:
            indices, values = self.encode_sparse(x)
            return values.new_zeros(*x.shape[:-1], len(self.b_enc)).scatter_(-1, indices, values)
        scores = self._scores(x)
        return scores.relu() if self.threshold is None else scores.relu() * (scores > self.threshold)

    def encode_sparse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers and values of each token's active features, both (..., places), with the value 0 in spare places.

        There are `k` places. Without a `k` there are as many as the fullest token needs, and counting them waits for
        the device.
        """
        if self.k is None:
            dense = self.encode(x)
            return largest(dense, max(1, int(dense.count_nonzero(-1).max())) if dense.numel() else 1)
        rows, shape = x.reshape(-1, x.shape[-1]), (*x.shape[:-1], self.k)
        blocks = rows.split(block_rows(len(self.b_enc), x.device))
        indices, values = zip(*(largest(self._scores(block), self.k) for block in blocks), strict=True)
        return torch.cat(indices).view(shape), torch.cat(values).relu().view(shape)

    def decode(self, features: Tensor, x: Tensor | None = None) -> Tensor:
        """(..., feature) to (..., hidden). `x` is the input that was encoded, and is read only if `needs_input`."""
        if features.shape[-1:] != self.b_enc.shape:
            raise ValueError(f"This dictionary has {len(self.b_enc)} features, not {tuple(features.shape)}.")
        features = features.to(self.W_dec.dtype)
        # An edit under `restores_scale` subtracts two results, which must round alike. A GPU would wait for the count.
        may_skip_zeros = features.is_cpu and not (features.requires_grad or self.restores_scale)
        if not (may_skip_zeros and _SPARSE_FROM * features.count_nonzero() < features.numel()):
            return self._completed(F.linear(features, self.W_dec.T), x)
        rows = features.reshape(-1, features.shape[-1])
        tokens, active = rows.nonzero(as_tuple=True)
        starts = torch.searchsorted(tokens.contiguous(), torch.arange(len(rows), device="cpu"))
        sums = F.embedding_bag(active, self.W_dec, starts, mode="sum", per_sample_weights=rows[tokens, active])
        return self._completed(sums.view(*features.shape[:-1], len(self.b_dec)), x)

    def decode_sparse(self, indices: Tensor, values: Tensor, x: Tensor | None = None) -> Tensor:
        """`decode` for what `encode_sparse` gives."""
        places = indices.shape[-1]
        weights = values.reshape(-1, places).to(self.W_dec.dtype)
        sums = F.embedding_bag(indices.reshape(-1, places), self.W_dec, mode="sum", per_sample_weights=weights)
        return self._completed(sums.view(*indices.shape[:-1], len(self.b_dec)), x)

    def forward(self, x: Tensor) -> Tensor:
        """The reconstruction."""
        return self.decode(self.encode(x), x) if self.k is None else self.decode_sparse(*self.encode_sparse(x), x)

    def scale_input(self, factor: float) -> None:
        """Change the weights of a dictionary that was trained on activations times `factor` to suit plain ones."""
        if self.normalise != "none":
            raise ValueError(
                f"This dictionary scales each input itself ({self.normalise}), so it takes no other scale."
            )
        self.W_enc.mul_(factor)
        self.W_dec.div_(factor)
        self.b_dec.div_(factor)

    def extra_repr(self) -> str:
        kind = f"top-{self.k}" if self.k else "ReLU" if self.threshold is None else "JumpReLU"
        return f"{kind}, {len(self.W_enc)} -> {len(self.W_dec)} -> {len(self.b_dec)}"

    def _scores(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.W_enc.shape[:1]:
            raise ValueError(f"This dictionary reads vectors of width {len(self.W_enc)}, not {tuple(x.shape)}.")
        x = x.to(self.W_enc.dtype)
        if self.normalise != "none":
            shift, scale = self._shift_and_scale(x)
            x = (x - shift) / (scale + 1e-5 if self.normalise == "layer_norm" else scale)
        return F.linear(x - self.b_dec if self.subtracts_bias else x, self.W_enc.T, self.b_enc)

    def _shift_and_scale(self, x: Tensor) -> tuple[Tensor | float, Tensor]:
        if self.normalise == "layer_norm":
            return x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
        scale = x.norm(dim=-1, keepdim=True) / math.sqrt(x.shape[-1])
        return 0.0, scale.masked_fill(scale == 0, 1.0)

    def _completed(self, sums: Tensor, x: Tensor | None) -> Tensor:
        result = sums + self.b_dec
        if not self.needs_input:
            return result
        if x is None:
            reason = "normalises its input" if self.restores_scale else "has a skip connection"
            raise ValueError(f"This dictionary {reason}, so it decodes only beside that input: decode(features, x).")
        x = x.to(result.dtype)
        if self.restores_scale:
            shift, scale = self._shift_and_scale(x)
            result = result * scale + shift
        return result if self.W_skip is None else result + x @ self.W_skip


def block_rows(width: int, device: torch.device) -> int:
    """How many tokens to encode at once, so that their dense values take little memory."""
    return max(_LEAST_BLOCK_ROWS, (_BLOCK_VALUES if device.type == "cpu" else 64 * _BLOCK_VALUES) // width)


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().contiguous(), requires_grad=False)
