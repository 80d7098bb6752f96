"""The edits that set a variable's component in a subspace: to zero, or along one direction to any value."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...variables.selection import Indices, RowLike, Selection, TokenChoice
from ...variables.variable import Variable
from ..context import HookContext
from .edit import Edit, maker
from .shapes import precise, token_shape
from .values import ByLayer, as_array, at_layer, by_layer, count_of, numbers, of_each_sample, of_sample, own_tensor

_LEAST_NEW = 1e-5  # of a unit vector. If less lies outside the span of the others, that is float32's rounding.

type Vector = Tensor | np.ndarray | xr.DataArray


class Subspace:
    """What some directions span. Where the variable has heads, each head has a subspace of its own."""

    def __init__(self, given: Any, variable: Variable, name: str) -> None:
        is_several = isinstance(given, list | tuple) and any(hasattr(each, "shape") for each in given)
        self._parts = [_own_directions(part, variable, name) for part in (given if is_several else [given])]
        self._has_heads = variable.has_heads
        if len(shapes := {self._as_rows(part).shape[1:] for part in self._parts}) > 1:
            raise ValueError(f"The vectors of `{name}` differ in shape: {sorted(map(tuple, shapes))}.")
        self._basis = None  # one that is being trained changes from call to call
        if not any(part.requires_grad for part in self._parts):
            with torch.inference_mode(False):
                self._basis = _orthonormal(self.directions().cpu())
            if not self._basis.any():
                raise ValueError(f"`{name}` is zero, and so points nowhere.")

    def directions(self) -> Tensor:
        """(direction, head or 1, width) for a variable with heads, and otherwise (direction, width)."""
        return torch.cat([self._as_rows(part) for part in self._parts])

    def basis(self, x: Tensor, ctx: HookContext) -> Tensor:
        """(..., direction, width), with rows that are orthonormal or zero."""
        basis = _orthonormal(self.directions()) if self._basis is None else self._basis
        if basis.shape[-1] != x.shape[-1] or (self._has_heads and len(basis) not in (1, x.shape[1])):
            layout = "(direction, head or 1, width)" if self._has_heads else "(direction, width)"
            raise ValueError(
                f"The directions have shape {tuple(self._parts[0].shape)}, but one token of {ctx.variable} has "
                f"{token_shape(x, ctx)}. Several are given as {layout}."
            )
        return precise(basis, x)

    def _as_rows(self, part: Tensor) -> Tensor:
        return part.reshape(-1, *torch.atleast_2d(part).shape[-1 - self._has_heads :])


def _own_directions(given: Any, variable: Variable, name: str) -> Tensor:
    if variable.has_keys or variable.dims == ():
        raise ValueError(f"A token of {variable} is no vector of fixed length, so it has no directions.")
    if isinstance(given, xr.DataArray) and variable.has_heads and variable.dims and variable.dims[-1] in given.dims:
        head = variable.dims[0]
        given = (given if head in given.dims else given.expand_dims(head)).transpose(..., *variable.dims)
    if not (directions := own_tensor(given, name)).ndim:
        raise ValueError(f"`{name}` is one number, and must be a vector.")
    return directions


def _orthonormal(directions: Tensor) -> Tensor:
    """(..., direction, width) with the same span. A direction that adds nothing to those before it becomes zero.

    Unlike a QR or singular value decomposition, Gram-Schmidt needs no full rank, has a gradient where directions are
    orthonormal already, and does not wait for a GPU.
    """
    wide = torch.float64 if directions.is_cpu else torch.promote_types(directions.dtype, torch.float32)
    return _gram_schmidt(_unit(directions.to(wide).movedim(0, -2), 0))


def _gram_schmidt(rows: Tensor) -> Tensor:
    if (count := rows.shape[-2]) == 1:
        return _unit(rows, _LEAST_NEW)
    first, rest = _gram_schmidt(rows[..., : count // 2, :]), rows[..., count // 2 :, :]
    # The second time takes out what rounding left.
    return torch.cat([first, _gram_schmidt(_outside(_outside(rest, first), first))], -2)


def _unit(rows: Tensor, least: float) -> Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / lengths.where(lengths > least, torch.inf)


def _outside(rows: Tensor, basis: Tensor) -> Tensor:
    kind = rows.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if is_cast else nullcontext():
        return rows - rows @ basis.mT @ basis


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Edit):
    subspaces: ByLayer[Subspace]
    kind = "project_out"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        return _outside(precise(x, x), at_layer(self.subspaces, ctx, "array of directions").basis(x, ctx))

    def _options(self) -> dict[str, Any]:
        return {"directions": as_array({layer: each.directions() for layer, each in self.subspaces.items()})}

    def is_replayable(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Edit):
    subspaces: ByLayer[Subspace]
    value: Tensor
    kind = "clamp"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        unit = at_layer(self.subspaces, ctx, "direction").basis(x, ctx)
        return _outside(precise(x, x), unit) + of_each_sample(self.value, "value", x, ctx) * unit

    def _options(self) -> dict[str, Any]:
        direction = as_array({layer: each.directions()[0] for layer, each in self.subspaces.items()})
        return {"direction": direction, "value": self.value.tolist()}

    def counts_of_samples(self) -> dict[str, int]:
        return count_of(self.value, "value")

    def is_replayable(self) -> bool:
        return True

    def _variant(self, row: RowLike) -> Hashable:
        return of_sample(self.value, row.sample)


@dataclass(frozen=True, eq=False, repr=False)
class FeatureClamp(Edit):
    value: Tensor
    kind = "clamp"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        return of_each_sample(self.value, "value", x, ctx)

    def _options(self) -> dict[str, Any]:
        return {"value": self.value.tolist()}

    def counts_of_samples(self) -> dict[str, int]:
        return count_of(self.value, "value")

    def is_replayable(self) -> bool:
        return True

    def _variant(self, row: RowLike) -> Hashable:
        return of_sample(self.value, row.sample)


@maker
def project_out(
    variable: str,
    directions: Vector | Sequence[Vector],
    layers: Indices = None,
    positions: TokenChoice = None,
    *,
    heads: Indices | Iterable[tuple[int, int]] = None,
) -> Edit:
    """Make a hook that removes from a variable all that lies in the span of some directions.

    Parameters
    ----------
    variable : str
        A name such as "post_mlp", or a module's path.
    directions : tensor, array, DataArray or list of these
        One token's worth of the variable, or several along a first axis. They need not be orthogonal, independent or
        of unit length. Each head is projected on its own. A DataArray with a `layer` dim gives each layer its own.
        They are copied, unless they require a gradient, which they then get.
    layers : int or list of int, optional
        By default, those of the directions' `layer` coordinate, or else all.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    heads : int, list of int, or list of (layer, head), optional
        By default, all. Pairs name their own layers.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> import torch
    >>> model, direction = wb.load("openai-community/gpt2"), torch.eye(768)[7]
    >>> acts = wb.capture(model, "The cat sat", "post_mlp", 6, hooks=wb.project_out("post_mlp", direction))
    >>> acts.post_mlp.values[0, :, 7].tolist()
    [0.0, 0.0, 0.0]
    """
    return Projection(*_subspaces(variable, directions, layers, positions, heads, "directions"))


@maker
def clamp(
    variable: str,
    direction: Vector | None = None,
    value: float | Sequence[float] | Tensor | None = None,
    layers: Indices = None,
    positions: TokenChoice = None,
    *,
    heads: Indices | Iterable[tuple[int, int]] = None,
    features: Indices = None,
) -> Edit:
    """Make a hook that sets a variable's component along a direction, or some features, and leaves the rest as it is.

    Parameters
    ----------
    variable : str or Features
        A name such as "post_mlp", a module's path, or a dictionary.
    direction : tensor, array or DataArray, optional
        One token's worth of the variable, whose length does not matter. Each head is clamped on its own. A DataArray
        with a `layer` dim gives each layer its own. It is copied, unless it requires a gradient, which it then gets.
    value : float or list of float
        The variable's product with the direction's unit vector afterwards: one for all samples, or one for each.
    layers : int or list of int, optional
        By default, those of the direction's `layer` coordinate, or else all.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    heads : int, list of int, or list of (layer, head), optional
        By default, all. Pairs name their own layers.
    features : int or list of int, optional
        In place of a direction, those of a dictionary that each get the value.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> import torch
    >>> model, direction = wb.load("openai-community/gpt2"), 10 * torch.eye(768)[7]
    >>> acts = wb.capture(model, "The cat sat", "post_mlp", 6, hooks=wb.clamp("post_mlp", direction, 4.0, layers=6))
    >>> acts.post_mlp.values[0, :, 7].tolist()
    [4.0, 4.0, 4.0]
    """
    if value is None or (direction is None) == (features is None):
        raise TypeError("clamp takes a `value`, and either a `direction` or a dictionary's `features`.")
    if features is not None:
        return FeatureClamp(
            Selection.of(variable, layers, positions, heads, features=features), numbers(value, "value")
        )
    selection, subspaces = _subspaces(variable, direction, layers, positions, heads, "direction")
    if (count := max(len(each.directions()) for each in subspaces.values())) > 1:
        raise ValueError(f"`direction` holds {count} vectors, and a clamp has one. Make a clamp for each.")
    return Clamp(selection, subspaces, numbers(value, "value"))


def _subspaces(
    variable: str, directions: Any, layers: Indices, positions: TokenChoice, heads: Any, name: str
) -> tuple[Selection, ByLayer[Subspace]]:
    if isinstance(directions, list | tuple) and directions and all(isinstance(x, xr.DataArray) for x in directions):
        directions = xr.concat(directions, "direction", coords="different", compat="equals", join="exact")
    parts, selection = by_layer(directions, Selection.of(variable, layers, positions, heads))
    return selection, {layer: Subspace(part, selection.variable, name) for layer, part in parts.items()}
