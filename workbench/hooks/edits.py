"""Ready-made hooks: add a vector to a variable, or knock parts of it out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..digests.simple import digest
from ..variables.names import DIMS, PER_HEAD, SCORES, V, variable_name
from ..variables.selection import Indices, in_range, integers
from .context import HookContext
from .hook import Edit, call_text
from .references import Reference
from .tokens import Tokens

Positions = Indices | Literal["prompt", "response"]


def steer(
    variable: str,
    vector: Tensor | np.ndarray | xr.DataArray,
    layers: Indices = None,
    strength: float | Sequence[float] = 1.0,
    positions: Positions = None,
) -> Edit:
    """A hook that adds `strength * vector` to a variable. The vector is not normalised.

        steer("post_mlp", vector, layers=[6], strength=4.0, positions="response")

    A DataArray with a `layer` dim or coordinate gives each layer its own vector, and `layers` defaults to those. A
    list of strengths has one for each sample.
    """
    variable, where = variable_name(variable), _Where(positions)
    by_layer: dict[int | None, Tensor]
    if isinstance(vector, xr.DataArray):
        if layers is None and "layer" in vector.coords:
            layers = vector["layer"].values
        vector = vector.squeeze([dim for dim in ("token", "sample") if vector.sizes.get(dim) == 1])
        parts = (
            {int(k): vector.sel(layer=k) for k in vector["layer"].values} if "layer" in vector.dims else {None: vector}
        )
        by_layer = {layer: torch.tensor(part.values) for layer, part in parts.items()}
    else:
        by_layer = {None: vector if isinstance(vector, Tensor) else torch.tensor(np.asarray(vector))}
    strengths = strength if isinstance(strength, Tensor) else torch.tensor(np.asarray(strength, dtype=float))
    if not all(x.isfinite().all() for x in (strengths, *by_layer.values())):
        raise ValueError("The steering vector or its strength holds NaN or infinity.")

    def add(x: Tensor, ctx: HookContext) -> Tensor:
        direction = by_layer.get(ctx.layer, by_layer.get(None))
        if direction is None:
            raise ValueError(f"The steering vector has layers {list(by_layer)}, and not layer {ctx.layer}.")
        precise = torch.promote_types(x.dtype, torch.float32)
        scale = strengths.to(x.device, precise)
        if scale.ndim:
            if (last := int(ctx.tokens.samples.max())) >= len(scale):
                raise ValueError(
                    f"`strength` has {len(scale)} values, one for each sample, but there is a sample {last}."
                )
            scale = ctx.along_tokens(scale[ctx.tokens.samples.to(x.device)])
        steered = (x + scale * _for_one_token(direction, x, ctx).to(x.device, precise)).to(x.dtype)
        return where.blend(steered, x, ctx)

    layers = integers(layers, "layers")
    learned: list[Tensor] = [strength] if isinstance(strength, Tensor) else []
    text = call_text("steer", repr(str(variable)), layers=layers, strength=strengths.tolist(), positions=where.given)

    def data() -> str:  # a tensor may be changed in place, as while it is trained
        return digest(*(part.detach().cpu().double().numpy().tobytes() for part in (*by_layer.values(), *learned)))

    return where.hook(variable, add, layers, text, data, per_sample=strengths.ndim > 0)


def ablate(
    variable: str,
    layers: Indices = None,
    heads: Indices | Iterable[tuple[int, int]] = None,
    neurons: Indices | Iterable[tuple[int, int]] = None,
    positions: Positions = None,
    method: Literal["zero", "mean", "resample"] = "zero",
    reference: xr.Dataset | xr.DataArray | None = None,
    seed: int = 0,
) -> Edit:
    """A hook that knocks out a variable, or some of its heads or neurons.

        ablate("attn_weighted_values", layers=[9], heads=[6, 9])
        ablate("attn_weighted_values", heads=[(9, 9), (10, 0)])     # (layer, head) pairs

    `method="mean"` puts in the mean over the tokens of `reference`, a capture. First tokens, whose values are far
    larger in most models, get their own mean, and the others theirs. `"resample"` gives each sample the values of
    another sample of the reference, picked by `seed`, position by position (where it lacks one, the nearest before).
    """
    variable, where = variable_name(variable), _Where(positions)
    if heads is not None and variable not in PER_HEAD:
        raise ValueError(f"{variable} has no heads. To ablate heads, use 'attn_weighted_values'.")
    if neurons is not None and DIMS.get(variable, ("neuron",)) not in (("neuron",), ("hidden",)):
        raise ValueError(f"{variable} has no neurons. To ablate neurons, use 'post_act'.")
    unit = "head" if heads is not None else "neuron"
    units, layers = _by_layer(neurons if heads is None else heads, integers(layers, "layers"), unit)
    replacement, data = _replacement(variable, method, reference, seed, where)

    def knock_out(x: Tensor, ctx: HookContext) -> Tensor:
        ablated = replacement(x, ctx).to(x)
        if units:
            axis = 1 if unit == "head" else x.ndim - 1
            chosen = torch.zeros(x.shape[axis], dtype=torch.bool, device=x.device)
            chosen[in_range(units.get(ctx.layer) or units[None], x.shape[axis], unit)] = True
            ablated = ablated.where(chosen.view(-1, *[1] * (x.ndim - 1 - axis)), x)
        return where.blend(ablated, x, ctx)

    pairs = [(layer, index) for layer, indices in units.items() for index in indices]
    shown: dict[str, Any] = {f"{unit}s": units.get(None, pairs or None)}
    options = {"positions": where.given, "method": None if method == "zero" else method}
    text = call_text("ablate", repr(str(variable)), layers=layers, **shown, **options)
    return where.hook(variable, knock_out, layers, text, data, per_sample=method == "resample")


class _Where:
    """The tokens that an edit applies to. Padding is never among them."""

    def __init__(self, positions: Positions) -> None:
        if isinstance(positions, str) and positions not in ("prompt", "response"):
            raise ValueError(f"`positions` takes None, integers, 'prompt' or 'response', not {positions!r}.")
        self.given = positions if isinstance(positions, str) else integers(positions, "positions")

    def hook(
        self, variable: str, fn: Any, layers: Indices, text: str, data: Callable[[], str], per_sample: bool
    ) -> Edit:
        first = min(self.given) if isinstance(self.given, tuple) else 0
        per_sample = per_sample or isinstance(self.given, str) or first < 0
        hook = Edit(variable, fn, layers, text=text, data=data, per_sample=per_sample)
        hook.first_position = first
        return hook

    def blend(self, edited: Tensor, x: Tensor, ctx: HookContext) -> Tensor:
        chosen = ctx.mask
        if not _has_token_axes(x, ctx):
            if self.given is None:
                return edited.expand_as(x).clone()
            raise ValueError(
                f"`positions` needs (batch, position, ...) axes; {ctx.variable} has shape {tuple(x.shape)}."
            )
        if self.given is not None:
            chosen = chosen & self._matches(ctx.positions, ctx.tokens)
        return edited.where(ctx.along_tokens(chosen), x)

    def _matches(self, positions: Tensor, tokens: Tokens) -> Tensor:
        if not isinstance(self.given, tuple):
            replies = tokens.reply_starts.to(positions.device)
            return positions < replies if self.given == "prompt" else positions >= replies - 1
        prompt_lengths = tokens.prompt_lengths.to(positions.device)
        if min(self.given) < 0 and min(self.given) < -(shortest := int(prompt_lengths.min())):
            raise ValueError(f"There is no position {min(self.given)} in a prompt of {shortest} tokens.")
        wanted = torch.tensor(self.given, device=positions.device)
        return (positions[..., None] == wanted.where(wanted >= 0, wanted + prompt_lengths[..., None])).any(-1)


def _for_one_token(values: Tensor, x: Tensor, ctx: HookContext) -> Tensor:
    """One token's worth of a variable, with its axes placed to broadcast against `x`."""
    expected = (x.shape[1], x.shape[3]) if ctx.variable in PER_HEAD else tuple(x.shape[2:] or x.shape[-1:])
    while values.ndim > len(expected) and values.shape[0] == 1:
        values = values[0]
    if values.shape not in (expected, expected[-1:]) and not (values.ndim == 0 and ctx.variable == V.UNREDUCED_LOSS):
        raise ValueError(f"The vector has shape {tuple(values.shape)}, but one token of {ctx.variable} has {expected}.")
    return values[:, None] if ctx.variable in PER_HEAD and values.ndim == 2 else values


def _by_layer(units: Any, layers: tuple[int, ...] | None, unit: str) -> tuple[dict[int | None, list[int]], Any]:
    """Heads or neurons by layer (None: every layer), and the layers to hook."""
    units = list(units) if isinstance(units, Iterable) else units
    if not (isinstance(units, list) and any(np.ndim(item) for item in units)):
        indices = integers(units, f"{unit}s")
        return ({None: list(indices)} if indices else {}), layers
    if layers is not None or any(np.shape(item) != (2,) or item[0] < 0 for item in units):
        raise ValueError(f"Give either `layers` and plain `{unit}s`, or only (layer, {unit}) pairs with layers from 0.")
    by_layer: dict[int | None, list[int]] = {}
    for layer, index in units:
        by_layer.setdefault(int(layer), []).append(int(index))
    return by_layer, tuple(by_layer)


def _replacement(
    variable: str, method: str, reference: xr.Dataset | xr.DataArray | None, seed: int, where: _Where
) -> tuple[Callable[[Tensor, HookContext], Tensor], Callable[[], str]]:
    """What takes the place of an ablated value, and a digest of where it comes from."""
    if method not in ("zero", "mean", "resample"):
        raise ValueError(f"`method` is 'zero', 'mean' or 'resample', not {method!r}.")
    if (method == "zero") != (reference is None):
        raise ValueError(
            f"method='mean' and 'resample', and only they, take reference=wb.capture(model, texts, '{variable}')."
        )
    if reference is None:
        return lambda x, _: x.new_zeros(()), str
    if variable in SCORES:
        raise ValueError(
            f"{variable} has an axis of keys, which differs from sample to sample. Only method='zero' applies."
        )
    if isinstance(reference, xr.Dataset) and variable not in reference:
        raise ValueError(f"The reference holds {list(reference)}, and not {variable}. Capture that variable.")
    values = reference[variable] if isinstance(reference, xr.Dataset) else reference
    if "token" not in values.dims:
        raise ValueError("The reference has no `token` dim. Capture it without pooling.")
    source = Reference(values, seed)
    if method == "mean" and source.has_only_first_tokens and where.given != (0,):
        raise ValueError(
            "The reference holds only first tokens, whose mean is unlike that of any others. Capture later tokens too, "
            "or pass positions=0."
        )

    def mean(x: Tensor, ctx: HookContext) -> Tensor:
        first, later = (_for_one_token(_narrowed(part, x), x, ctx).to(x) for part in source.means(ctx.layer))
        is_first = ctx.positions == 0
        if _has_token_axes(x, ctx):
            return first.where(ctx.along_tokens(is_first), later)
        return first.where(is_first.view(-1, 1), later) if x.shape[:-1] == (is_first.numel(),) else later

    def resample(x: Tensor, ctx: HookContext) -> Tensor:
        return _narrowed(ctx.along_tokens(source.of_donors(ctx)), x)

    return (mean if method == "mean" else resample), source.digest


def _narrowed(values: Tensor, x: Tensor) -> Tensor:
    """A capture is as wide as its widest layer."""
    return values[..., : x.shape[-1]] if values.ndim else values


def _has_token_axes(x: Tensor, ctx: HookContext) -> bool:
    """Whether `x` is laid out by row and position. Nothing is known of a module's output."""
    return isinstance(ctx.variable, V) or x.shape[:2] == ctx.tokens.shape
