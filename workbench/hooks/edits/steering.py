"""The edit that adds a vector, or some of a dictionary's features."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...digests.simple import digest
from ...transfers import to_device
from ...variables.selection import Indices, RowLike, Selection, TokenChoice, in_range
from ..context import HookContext
from ..derived import DerivedValue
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

    def is_replayable(self) -> bool:
        return True

    def _variant(self, row: RowLike) -> Hashable:
        return of_sample(self.strength, row.sample)


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSteering(Steering):
    """Its vector, if it has one, has an entry for each selected feature. It does not read the features' values."""

    def __call__(self, x: Tensor, ctx: HookContext) -> Tensor:
        units, amounts = self._amounts(x, ctx)
        return x.index_add(2, to_device(units, x.device), amounts.to(x))

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        value.shift(*self._amounts(ctx.like, ctx))
        return True

    def _amounts(self, x: Tensor, ctx: HookContext) -> tuple[list[int], Tensor]:
        """The features, and what each token gets of each."""
        units = [in_range([index], x.shape[-1], "feature")[0] for _, index in self.selection.units]
        vector = (
            at_layer(self.vectors, ctx, "steering vector") if self.vectors else torch.ones(len(units), device="cpu")
        )
        amounts = of_each_sample(self.strength, "strength", x, ctx) * precise(vector, x)
        return units, amounts.where(ctx.along_tokens(ctx.chosen(self.selection.positions)), 0)

    def _options(self) -> dict[str, Any]:
        return super()._options() if self.vectors else {"strength": self.strength.tolist()}


@maker
def steer(
    variable: str,
    vector: Tensor | np.ndarray | xr.DataArray | None = None,
    layers: Indices = None,
    strength: float | Sequence[float] = 1.0,
    positions: TokenChoice = None,
    *,
    features: Indices = None,
) -> Edit:
    """Make a hook that adds `strength * vector` to a variable, or `strength` to features. Nothing is normalised.

    Parameters
    ----------
    variable : str or Features
        A name such as "post_mlp", a module's path, or a dictionary.
    vector : tensor, array or DataArray, optional
        One token's worth of the variable. A DataArray with a `layer` dim gives each layer its own. It is copied, unless
        it requires a gradient, which it then gets.
    layers : int or list of int, optional
        By default, those of the vector's `layer` coordinate, or else all.
    strength : float or list of float
        One for all samples, or one for each.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    features : int or list of int, optional
        Those of a dictionary that are raised. A `vector` then has one entry for each, and is by default all ones.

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
    selection = Selection.of(variable, layers, positions, features=features)
    if vector is None:
        if features is None:
            raise TypeError("steer takes a `vector`, or a dictionary's `features`.")
        return FeatureSteering(selection, {}, numbers(strength, "strength"))
    if isinstance(vector, xr.DataArray):
        listed = [index for _, index in selection.units]
        if listed and "feature" in vector.coords and vector["feature"].values.ravel().tolist() != listed:
            raise ValueError(f"`vector` is labelled with other features than {listed}. Select those, in order.")
        vector = vector.squeeze([dim for dim in ("token", "sample") if vector.sizes.get(dim) == 1])
    parts, selection = by_layer(vector, selection)
    vectors = {layer: own_tensor(part, "vector") for layer, part in parts.items()}
    for part in vectors.values() if selection.units else ():
        if part.shape != (len(selection.units),):
            raise ValueError(
                f"`vector` has shape {tuple(part.shape)}, and needs one entry for each of the "
                f"{len(selection.units)} different `features`."
            )
    return (FeatureSteering if selection.units else Steering)(selection, vectors, numbers(strength, "strength"))
