"""The numbers that an edit is given: its own copy of them, by layer and by sample, and their form as data."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...variables.selection import Selection, integers
from ..context import HookContext
from .shapes import along_tokens, precise, samples_of

type ByLayer[Value] = Mapping[int | None, Value]  # what is under None holds for every layer


def own_tensor(values: Any, name: str, *, is_finite: bool = True) -> Tensor:
    """A copy, unless the values require a gradient: then the edit follows them as they are trained."""
    with torch.inference_mode(False):  # the copy may come to be part of a graph
        if isinstance(values, Tensor):
            tensor = values if values.requires_grad else values.clone()
        elif (array := np.asarray(values)).dtype.kind in "biuf":
            tensor = torch.tensor(np.array(array, order="C"), device="cpu")
        else:
            raise TypeError(f"`{name}` takes numbers, as a tensor, an array or a list, not a {type(values).__name__}.")
    if not tensor.numel():
        raise ValueError(f"`{name}` is empty.")
    if is_finite and not tensor.isfinite().all():
        raise ValueError(f"`{name}` holds NaN or infinity.")
    return tensor


def numbers(values: Any, name: str) -> Tensor:
    """One number for all samples, or one for each."""
    tensor = own_tensor(values if isinstance(values, Tensor) else np.asarray(values, float), name)
    if tensor.ndim > 1:
        raise ValueError(f"`{name}` is a number, or a list with one for each sample, and has shape {(*tensor.shape,)}.")
    return tensor


def of_each_sample(values: Tensor, name: str, x: Tensor, ctx: HookContext) -> Tensor:
    """What `numbers` gave, placed to broadcast against `x`."""
    values = precise(values, x)
    if not values.ndim:
        return values
    if (last := ctx.tokens.on_host.samples.max()) >= len(values):
        raise ValueError(f"`{name}` has {len(values)} values, one for each sample, but there is a sample {last}.")
    return along_tokens(values[samples_of(ctx)], x, ctx)


def of_sample(values: Tensor, sample: int) -> Hashable:
    """Equal for samples that get the same number."""
    return tuple(values[sample : sample + 1].tolist()) if values.ndim else None


def count_of(values: Tensor, name: str) -> dict[str, int]:
    return {name: len(values)} if values.ndim else {}


def by_layer(values: Any, selection: Selection) -> tuple[ByLayer[Any], Selection]:
    """The parts of a DataArray with a `layer` dim. A selection without layers gets those that the array names."""
    if not isinstance(values, xr.DataArray):
        return {None: values}, selection
    if selection.layers is None and "layer" in values.coords and selection.variable.is_in_blocks:
        selection = replace(selection, layers=integers(values["layer"].values, "layers"))
    if selection.variable.has_heads and not selection.units:
        _require_every_head(values, (selection.variable.dims or ("head",))[0])
    values = values.transpose(..., *(selection.variable.dims or ()), missing_dims="ignore")
    if "layer" not in values.dims:
        return {None: values}, selection
    return {int(layer): values.sel(layer=layer) for layer in values["layer"].values}, selection


def _require_every_head(values: xr.DataArray, dim: str) -> None:
    """Values go to the heads by their order, and those of one head would go to all."""
    if dim in values.coords and (heads := values[dim].values.tolist()) != list(range(values[dim].size)):
        raise ValueError(
            f"The values are labelled {dim}={heads}, but the edit is for every head, in order. Name the heads with "
            f"heads= where the edit takes that, or give values for all heads. To use these as they lie, pass `.values`."
        )


def at_layer[Value](values: ByLayer[Value], ctx: HookContext, what: str) -> Value:
    found = values.get(ctx.layer, values.get(None))
    if found is None:
        raise ValueError(f"The {what} has layers {list(values)}, and not layer {ctx.layer}.")
    return found


def as_array(values: ByLayer[Tensor]) -> xr.DataArray:
    """What `by_layer` takes apart."""
    array = xr.DataArray(np.stack([part.detach().cpu().double().numpy() for part in values.values()]))
    return array[0] if None in values else array.rename(dim_0="layer").assign_coords(layer=[*values])
