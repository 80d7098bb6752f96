"""The edit that adds a vector."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from ...digests.simple import digest
from ...variables.selection import Indices, RowLike, Selection, TokenChoice
from ..context import HookContext
from .edit import Edit, maker
from .shapes import for_one_token, precise
from .values import ByLayer, as_array, at_layer, by_layer, count_of, numbers, of_each_sample, of_sample, own_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Edit):
    vectors: ByLayer[Tensor]
    strength: Tensor
    kind = "steer"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        direction = for_one_token(at_layer(self.vectors, ctx, "steering vector"), x, ctx)
        return x + of_each_sample(self.strength, "strength", x, ctx) * precise(direction, x)

    def _options(self) -> dict[str, Any]:
        return {"strength": self.strength.tolist(), "vector": as_array(self.vectors)}

    def _digests(self) -> list[str]:
        return [digest(*(part.detach().cpu().double().numpy().tobytes() for part in self.vectors.values()))]

    def counts_of_samples(self) -> dict[str, int]:
        return count_of(self.strength, "strength")

    def require_samples(self, count: int) -> None:
        """A list of strengths may serve a call on only its first samples."""
        self.selection.positions.require_samples(count)

    def is_replayable(self) -> bool:
        return True

    def _variant(self, row: RowLike) -> Hashable:
        return of_sample(self.strength, row.sample)


@maker
def steer(
    variable: str,
    vector: Tensor | np.ndarray | xr.DataArray,
    layers: Indices = None,
    strength: float | Sequence[float] = 1.0,
    positions: TokenChoice = None,
) -> Edit:
    """Make a hook that adds `strength * vector` to a variable. The vector is not normalised.

    Parameters
    ----------
    variable : str
        A name such as "post_mlp", or a module's path.
    vector : tensor, array or DataArray
        One token's worth of the variable. A DataArray with a `layer` dim gives each layer its own. It is copied, unless
        it requires a gradient, which it then gets.
    layers : int or list of int, optional
        By default, those of the vector's `layer` coordinate, or else all.
    strength : float or list of float
        One for all samples, or one for each.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> import torch
    >>> wb.steer("post_mlp", torch.ones(768), layers=6, strength=4.0, positions="response")
    steer('post_mlp', layers=[6], strength=4.0, positions='response')
    """
    if isinstance(vector, xr.DataArray):
        vector = vector.squeeze([dim for dim in ("token", "sample") if vector.sizes.get(dim) == 1])
    parts, selection = by_layer(vector, Selection.of(variable, layers, positions))
    vectors = {layer: own_tensor(part, "vector") for layer, part in parts.items()}
    return Steering(selection, vectors, numbers(strength, "strength"))
