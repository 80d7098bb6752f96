"""Edits: hooks that are plain data. Each treats every token alone, so the engine keeps all its shortcuts."""

import inspect
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..digests.simple import digest, digest_of_array
from ..transfers import to_device
from ..variables.names import V
from ..variables.selection import Indices, Selection, TokenChoice
from .context import HookContext
from .hook import Hook, call_text
from .references import Reference


@dataclass(frozen=True, eq=False, repr=False)
class Edit(Hook):
    """What `steer` and `ablate` return: a hook that cannot change, and can be compared, pickled and written as JSON.

    Attributes
    ----------
    selection : Selection
        The part of a variable that is edited. Make an edit with `steer`, `ablate` or `Edit.from_json`.

    Examples
    --------
    >>> edit = wb.ablate("attn_weighted_values", heads=[(9, 9)])
    >>> edit
    ablate('attn_weighted_values', heads=[(9, 9)])
    >>> wb.Edit.from_json(edit.to_json()) == edit
    True
    """

    selection: Selection
    # A kind of edit is a subclass with `_edited` and `_options`, and the name of the public function that makes it.
    kind: ClassVar[str]
    is_users = False

    def __post_init__(self) -> None:
        first = min(self.selection.positions.listed, default=0)
        own = {"variable": self.selection.variable, "layers": self.selection.layers, "first_position": first}
        vars(self).update(own, backward=False, tokenwise=True)

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        """What takes the place of `x` where it is selected. It broadcasts against `x`."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """The arguments that make it again, besides the selection. Values of any size are DataArrays."""
        raise NotImplementedError

    def __call__(self, x: Tensor, ctx: HookContext) -> Tensor:
        edited, selection = self._edited(x, ctx).to(x), self.selection
        if selection.units:
            axis = selection.variable.unit_axis % x.ndim
            chosen = torch.zeros(x.shape[axis], dtype=torch.bool, device="cpu")
            chosen[selection.units_at(ctx.layer, len(chosen))] = True
            edited = edited.where(to_device(chosen, x.device).view(-1, *[1] * (x.ndim - 1 - axis)), x)
        if ctx.variable.has_token_axes(x, ctx.tokens.shape):
            return edited.where(ctx.along_tokens(self._chosen_tokens(ctx)), x)
        if selection.positions.given is not None:
            raise ValueError(
                f"`positions` needs (batch, position, ...) axes; {ctx.variable} has shape {tuple(x.shape)}."
            )
        return edited.expand_as(x).clone()

    def _chosen_tokens(self, ctx: HookContext) -> Tensor:
        """Padding is never among them."""
        return ctx.chosen(self.selection.positions)

    def differs_by_sample(self) -> bool:
        return self.selection.positions.differ_by_sample

    def effects(self, rows: Sequence[Any]) -> list[tuple[np.ndarray, Hashable]]:
        return [(self.selection.positions.in_row(row), self._variant(row.sample)) for row in rows]

    def _variant(self, sample: int) -> Hashable:
        """Equal for samples whose selected tokens get the same treatment."""
        return None

    def __repr__(self) -> str:
        return self._as_call({})

    def _as_call(self, also: dict[str, Any]) -> str:
        given = also | self.selection.arguments() | self._options()
        names = [name for name in inspect.signature(_MAKERS[self.kind]).parameters if name in given]
        shown = {name: given[name] for name in names if not isinstance(given[name], xr.DataArray)}
        return call_text(self.kind, repr(str(self.variable)), **shown)

    def _arrays(self) -> list[xr.DataArray]:
        return [value for value in self._options().values() if isinstance(value, xr.DataArray)]

    def _digests(self) -> list[str]:
        return list(map(digest_of_array, self._arrays()))

    def fingerprint(self) -> str:
        """Stores keep this text, and resume only with the same, so it must not change."""
        return " ".join([self._as_call({"layers": list(self.layers)} if self.layers else {}), *self._digests()])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Edit) or repr(self) != repr(other):
            return False
        return all(a is b or a.equals(b) for a, b in zip(self._arrays(), other._arrays(), strict=True))

    def __hash__(self) -> int:
        return hash((self.kind, self.selection))

    def to_json(self) -> str:
        """Write the edit with all its values, including any reference.

        Returns
        -------
        str
            A JSON object with the name of the function that makes the edit under "edit", and its arguments.

        Examples
        --------
        >>> wb.ablate("post_act", layers=3, neurons=7).to_json()
        '{"edit": "ablate", "variable": "post_act", "layers": [3], "neurons": [7]}'
        """
        options = {name: _as_json(x) if isinstance(x, xr.DataArray) else x for name, x in self._options().items()}
        return json.dumps({"edit": self.kind, "variable": self.variable} | self.selection.arguments() | options)

    @staticmethod
    def from_json(text: str) -> Edit:
        """Read an edit that `to_json` wrote, or one typed in that form. No code is run.

        Parameters
        ----------
        text : str
            A JSON object with "steer" or "ablate" under "edit", and that function's arguments.

        Returns
        -------
        Edit
            What that function returns.

        Examples
        --------
        >>> wb.Edit.from_json('{"edit": "ablate", "variable": "mlp_residual", "layers": 3}')
        ablate('mlp_residual', layers=[3])
        """
        given = json.loads(text)
        if not isinstance(given, dict) or (make := _MAKERS.get(str(given.pop("edit", None)))) is None:
            raise ValueError(f'An edit is a JSON object whose "edit" is one of {", ".join(_MAKERS)}.')
        return make(**{name: _from_json(x) if isinstance(x, dict) else x for name, x in given.items()})


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Edit):
    vectors: Mapping[int | None, Tensor]  # by layer, or under None for every layer
    strength: Tensor
    kind = "steer"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        direction = self.vectors.get(ctx.layer, self.vectors.get(None))
        if direction is None:
            raise ValueError(f"The steering vector has layers {list(self.vectors)}, and not layer {ctx.layer}.")
        precise = torch.promote_types(x.dtype, torch.float32)
        scale = to_device(self.strength, x.device, precise)
        if scale.ndim:
            if (last := ctx.tokens.on_host.samples.max()) >= len(scale):
                raise ValueError(
                    f"`strength` has {len(scale)} values, one for each sample, but there is a sample {last}."
                )
            scale = ctx.along_tokens(scale[ctx.tokens.samples.to(x.device)])
        return x + scale * to_device(_for_one_token(direction, x, ctx), x.device, precise)

    def _options(self) -> dict[str, Any]:
        vector = xr.DataArray(np.stack([part.detach().cpu().double().numpy() for part in self.vectors.values()]))
        vector = (
            vector[0] if None in self.vectors else vector.rename(dim_0="layer").assign_coords(layer=[*self.vectors])
        )
        return {"strength": self.strength.tolist(), "vector": vector}

    def _digests(self) -> list[str]:
        return [digest(*(part.detach().cpu().double().numpy().tobytes() for part in self.vectors.values()))]

    def differs_by_sample(self) -> bool:
        return super().differs_by_sample() or self.strength.ndim > 0

    def is_replayable(self) -> bool:
        return True

    def _variant(self, sample: int) -> Hashable:
        return tuple(self.strength[sample : sample + 1].tolist()) if self.strength.ndim else None


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Edit):
    method: str
    reference: Reference | None
    kind = "ablate"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        if self.reference is None:
            return x.new_zeros(())
        if self.method == "resample":
            return _narrowed(ctx.along_tokens(self.reference.of_donors(ctx).to(x.dtype)), x)
        means = (_for_one_token(_narrowed(part, x), x, ctx) for part in self.reference.means(ctx.layer))
        first, later = (to_device(mean, x.device, x.dtype) for mean in means)
        is_first = ctx.positions == 0
        if ctx.variable.has_token_axes(x, ctx.tokens.shape):
            return first.where(ctx.along_tokens(is_first), later)
        return first.where(is_first.view(-1, 1), later) if x.shape[:-1] == (is_first.numel(),) else later

    def _options(self) -> dict[str, Any]:
        if self.reference is None:
            return {}
        seed = {"seed": self.reference.seed} if self.method == "resample" else {}
        return {"method": self.method, "reference": self.reference.values} | seed

    def differs_by_sample(self) -> bool:
        return super().differs_by_sample() or self.method == "resample"

    def is_replayable(self) -> bool:
        return self.method != "resample"  # the host looks up each position's donor

    def _variant(self, sample: int) -> Hashable:
        return sample if self.method == "resample" else None

    def may_lift_the_mask(self) -> bool:
        return self.variable == V.POST_MASK_ATTN_WEIGHTS  # a pattern of zeros shows nothing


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
    positions : int, list of int, "prompt" or "response", optional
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
    parts: dict[int | None, Any] = {None: vector}
    if isinstance(vector, xr.DataArray):
        layers = vector["layer"].values if layers is None and "layer" in vector.coords else layers
        vector = vector.squeeze([dim for dim in ("token", "sample") if vector.sizes.get(dim) == 1])
        parts = (
            {int(k): vector.sel(layer=k) for k in vector["layer"].values} if "layer" in vector.dims else {None: vector}
        )
    vectors, strengths = {layer: _own_tensor(part) for layer, part in parts.items()}, _own_tensor(strength, float)
    if not all(x.isfinite().all() for x in (strengths, *vectors.values())):
        raise ValueError("The steering vector or its strength holds NaN or infinity.")
    return Steering(Selection.of(variable, layers, positions), vectors, strengths)


def ablate(
    variable: str,
    layers: Indices = None,
    heads: Indices | Iterable[tuple[int, int]] = None,
    neurons: Indices | Iterable[tuple[int, int]] = None,
    positions: TokenChoice = None,
    method: Literal["zero", "mean", "resample"] = "zero",
    reference: xr.Dataset | xr.DataArray | None = None,
    seed: int = 0,
) -> Edit:
    """Make a hook that knocks out a variable, or some of its heads or neurons.

    Parameters
    ----------
    variable : str
        A name such as "attn_weighted_values" for heads or "post_act" for neurons, or a module's path.
    layers : int or list of int, optional
        By default, all that have the variable.
    heads, neurons : int, list of int, or list of (layer, index), optional
        By default, all. Pairs name their own layers.
    positions : int, list of int, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    method : "zero", "mean" or "resample"
        What is put in. "mean" gives first tokens the mean of the reference's first tokens, and the others that of its
        others. "resample" gives each sample another sample's values, position by position.
    reference : Dataset or DataArray, optional
        A capture of the variable, for "mean" and "resample".
    seed : int
        It picks the samples for "resample".

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> wb.ablate("attn_weighted_values", layers=9, heads=[6, 9])
    ablate('attn_weighted_values', layers=[9], heads=[6, 9])
    """
    selection = Selection.of(variable, layers, positions, heads, neurons)
    if method not in ("zero", "mean", "resample"):
        raise ValueError(f"`method` is 'zero', 'mean' or 'resample', not {method!r}.")
    if (method == "zero") != (reference is None):
        raise ValueError(
            f"method='mean' and 'resample', and only they, take reference=wb.capture(model, texts, '{variable}')."
        )
    source = None if reference is None else Reference(reference, selection.variable, int(seed))
    if source is not None and method == "mean" and source.has_only_first_tokens and selection.positions.given != (0,):
        raise ValueError(
            "The reference holds only first tokens, whose mean is unlike that of any others. Capture later tokens too, "
            "or pass positions=0."
        )
    return Ablation(selection, method, source)


_MAKERS: dict[str, Callable[..., Edit]] = {"steer": steer, "ablate": ablate}


def _own_tensor(values: Any, dtype: type | None = None) -> Tensor:
    if isinstance(values, Tensor):
        return values if values.requires_grad else values.clone()
    return torch.tensor(np.asarray(values, dtype))


def _for_one_token(values: Tensor, x: Tensor, ctx: HookContext) -> Tensor:
    """One token's worth of a variable, with its axes placed to broadcast against `x`."""
    variable = ctx.variable
    expected = (x.shape[1], x.shape[3]) if variable.has_heads else tuple(x.shape[2:] or x.shape[-1:])
    while values.ndim > len(expected) and values.shape[0] == 1:
        values = values[0]
    if values.shape not in (expected, expected[-1:]) and not (values.ndim == 0 and variable.dims == ()):
        raise ValueError(f"The vector has shape {tuple(values.shape)}, but one token of {variable} has {expected}.")
    return values[:, None] if variable.has_heads and values.ndim == 2 else values


def _narrowed(values: Tensor, x: Tensor) -> Tensor:
    """A capture is as wide as its widest layer."""
    return values[..., : x.shape[-1]] if values.ndim else values


def _as_json(array: xr.DataArray) -> dict[str, Any]:
    """In the form of `DataArray.to_dict`, with null for NaN, which JSON lacks."""
    return array.astype(object).where(array.notnull(), None).to_dict() | {"dtype": array.dtype.name}


def _from_json(given: dict[str, Any]) -> xr.DataArray:
    return xr.DataArray.from_dict(given).astype(given.get("dtype", float))
