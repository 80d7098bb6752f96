"""The edit that adds Gaussian noise.

A generator's draws depend on its device, and on how many came before. So each number here is a hash of the place that
it goes to: nothing is kept, nothing waits for the device, and no way to batch, cache or skip tokens changes a draw.
"""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...digests.simple import digest
from ...variables.names import V
from ...variables.selection import Indices, RowLike, Selection, TokenChoice
from ..context import HookContext
from .edit import Edit, maker
from .shapes import along_tokens, samples_of, token_shape
from .values import count_of, numbers, of_each_sample

_MOST_KEYS = 1 << 22  # of one head, when a token's attention scores are numbered


@dataclass(frozen=True, eq=False, repr=False)
class Noise(Edit):
    std: Tensor
    seed: int
    kind = "noise"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        name = digest(f"{self.seed} {ctx.variable} {ctx.layer}".encode())
        first, second = np.frombuffer(bytes.fromhex(name), "<i4").tolist()
        entries = _entries(x, ctx)
        samples, positions = (
            _scrambled(places.int() ^ key).view(*places.shape, *[1] * (entries.ndim - 2))
            for places, key in ((samples_of(ctx), first), (ctx.positions, second))
        )
        bits = _scrambled(_scrambled(_scrambled(entries) ^ samples) ^ positions)
        return x + of_each_sample(self.std, "std", x, ctx) * along_tokens(_normal(bits), x, ctx)

    def _options(self) -> dict[str, Any]:
        return {"std": self.std.tolist(), "seed": self.seed}

    def counts_of_samples(self) -> dict[str, int]:
        return count_of(self.std, "std")

    def differs_by_sample(self) -> bool:
        return True

    def is_replayable(self) -> bool:
        return True

    def _variant(self, row: RowLike) -> Hashable:
        return row.sample

    def may_lift_the_mask(self) -> bool:
        return False  # a masked score stays too low to count


def _entries(x: Tensor, ctx: HookContext) -> Tensor:
    """(batch or 1, 1, ...): a number for each entry of a token's value. Keys go by their positions."""
    shape = token_shape(x, ctx)
    if ctx.variable.has_keys:
        heads = torch.arange(shape[0], device=x.device)[:, None]
        return (heads * _MOST_KEYS + ctx.key_positions[:, None, None]).int()
    return torch.arange(math.prod(shape), dtype=torch.int32, device=x.device).view(1, 1, *shape)


def _scrambled(bits: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit integers, in place. The masks undo the sign that a shift brings in."""
    bits ^= (bits >> 16) & 0xFFFF
    bits *= 0x21F0AAAD
    bits ^= (bits >> 15) & 0x1FFFF
    bits *= 0x735A2D97
    bits ^= (bits >> 15) & 0x1FFFF
    return bits


def _normal(bits: Tensor) -> Tensor:
    """The top 24 bits give one of as many evenly spaced points inside (-1, 1), each of which float32 holds exactly."""
    return (bits >> 8).float().add_(0.5).mul_(2.0**-23).erfinv_().mul_(math.sqrt(2))


@maker
def noise(
    variable: str,
    std: float | Sequence[float] | Tensor,
    layers: Indices = None,
    positions: TokenChoice = None,
    seed: int = 0,
    *,
    heads: Indices | Iterable[tuple[int, int]] = None,
    neurons: Indices | Iterable[tuple[int, int]] = None,
    features: Indices = None,
) -> Edit:
    """Make a hook that adds Gaussian noise to a variable.

    Each sample, position and layer has its own draw, which depends on nothing but those, the variable and the seed. So
    a sample gets the same noise in every batch, in every cell of a patching sweep and on every device. For several
    draws, give a prompt several times.

    Parameters
    ----------
    variable : str or Features
        A name such as "post_tok_embeddings", a module's path, or a dictionary.
    std : float or list of float
        The standard deviation of each number: one for all samples, or one for each.
    layers : int or list of int, optional
        By default, all that have the variable.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    seed : int
        Another seed gives other draws. torch's own generator is neither used nor changed.
    heads, neurons : int, list of int, or list of (layer, index), optional
        By default, all. Pairs name their own layers.
    features : int or list of int, optional
        Those of a dictionary. By default, all.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> wb.noise("post_tok_embeddings", std=0.3, positions=[0, 1, 2])
    noise('post_tok_embeddings', std=0.3, positions=[0, 1, 2], seed=0)
    """
    selection, deviations = Selection.of(variable, layers, positions, heads, neurons, features), numbers(std, "std")
    if selection.variable == V.ATTN_PROBS:
        raise ValueError("Noise in attn_probs would let each token see later ones. Add it to pre_mask_attn_weights.")
    if (deviations < 0).any():
        raise ValueError(f"`std` cannot be negative, and is {deviations.tolist()}.")
    if not hasattr(seed, "__index__"):
        raise TypeError(f"`seed` is one integer, not {seed!r}. For several draws, give the prompt several times.")
    return Noise(selection, deviations, operator.index(seed))
