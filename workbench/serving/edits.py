"""Edits that arrive as JSON from anyone: their size is bounded, and they are tried before they join a batch.

`Edit.from_json` runs no code, but numpy and xarray can make a large array of a few bytes: from a wide dtype, from one
long string in a list, or from a scalar with long coordinates. So only full arrays of numbers get that far.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ..anatomy import anatomy_of
from ..hooks.context import HookContext
from ..hooks.edits import Edit, Steering
from ..hooks.tokens import tokens_of_call
from ..hooks.wiring import Wiring
from ..inputs.samples import Sample
from ..results.layout import Layout
from ..variables.names import as_variable
from ..variables.variable import Point

_DTYPES = ("float16", "float32", "float64", "int32", "int64")
_ARRAY_KEYS = {"data", "dims", "coords", "dtype", "name", "attrs"}
# For all edits of a request. They go through these lists at every layer of every step, in time that all requests share.
_MOST_LISTED = {"layers": 4096, "positions": 4096, "heads": 4096, "neurons": 32_768}


def read_edits(sent: Sequence[Any], model: nn.Module) -> list[Edit]:
    """Each is what `Edit.to_json` wrote, as that text or as the object in it."""
    edits, listed = [json.loads(given) if isinstance(given, str) else given for given in sent], Counter[str]()
    for given in (given for given in edits if isinstance(given, dict)):
        for name, value in given.items():
            if isinstance(value, dict):
                _require_full_array(name, value)
                listed[name] += np.array(value["data"], object).size
            elif isinstance(value, list):
                listed[name] += _shape_of(name, value)[0]
            if listed[name] > _MOST_LISTED.get(name, math.inf):
                raise ValueError(f"The edits list {listed[name]:,} {name}, and may list {_MOST_LISTED[name]:,}.")
        if given.get("reference") is not None:
            _require_fitting_reference(given, model)
    return [Edit.from_json(json.dumps(given)) for given in edits]


def require_effect(wiring: Wiring, prompts: int, model: nn.Module) -> None:
    """Refuse those edits of a request with so many prompts of which some part would go unused."""
    for point, edit in wiring.hooks():
        if point.variable.dims is None and point.variable not in anatomy_of(model).token_axes:
            raise ValueError(f"{point} was not seen to give a value for each token, so a request cannot edit it.")
        if isinstance(edit, Steering) and edit.strength.shape not in ((), (prompts,)):
            raise ValueError(f"`strength` has {edit.strength.numel()} values, and there are {prompts} prompts.")


def _shape_of(name: str, values: Any, allows_null: bool = False) -> tuple[int, ...]:
    array = np.array(values, object)
    if not set(map(type, array.ravel())) <= ({int, float, type(None)} if allows_null else {int, float}):
        raise ValueError(f"`{name}` must hold only numbers, in rows of equal length.")
    return array.shape


def _require_full_array(name: str, given: dict[str, Any]) -> None:
    if not {"data", "dims"} <= given.keys() <= _ARRAY_KEYS or given.get("dtype", "float64") not in _DTYPES:
        raise ValueError(
            f"`{name}` must have `data` and `dims`, and may have `coords` and a `dtype` from {', '.join(_DTYPES)}."
        )
    if len(shape := _shape_of(name, given["data"], allows_null=True)) != len(given["dims"]):
        raise ValueError(f"The `data` of `{name}` must have one axis for each of its `dims`.")
    for label, coordinate in given.get("coords", {}).items():
        _shape_of(label, coordinate["data"])
    if "layer" in given["dims"]:
        count = shape[list(given["dims"]).index("layer")]
        layers = given.get("coords", {}).get("layer", {}).get("data", range(count))
        if count > _MOST_LISTED["layers"] or len(set(layers)) < count:
            raise ValueError(f"`{name}` has more layers than a model, or has one twice.")


def _require_fitting_reference(given: dict[str, Any], model: nn.Module) -> None:
    """One token's worth of a reference is copied for every token of a prompt, so it must fit the variable."""
    variable, reference = as_variable(given.get("variable")), given["reference"]
    if not isinstance(reference, dict):
        raise ValueError("`reference` must be a captured variable, with `data`, `dims` and `coords`.")
    if variable.dims is None:
        if given.get("method") == "resample":
            raise ValueError("A request can resample only named variables. For a module, give the edit to wb.serve.")
        return
    shape = np.array(reference["data"], object).shape
    found = [size for dim, size in zip(reference["dims"], shape, strict=True) if dim not in ("layer", "token")]
    widest = [Layout(model, variable, None).sizes[dim] for dim in variable.dims]
    if len(found) != len(widest) or any(size > most for size, most in zip(found, widest, strict=True)):
        raise ValueError(f"One token of the reference has shape {tuple(found)}, and of {variable} {tuple(widest)}.")


def try_edits(wiring: Wiring, samples: Sequence[Sample], most: int, model: nn.Module) -> None:
    """Raise now what an edit would raise in its batch, by calling it on zeros for one token.

    The width of a module's output is not known beforehand, so an edit of one may still fail when it runs.
    """
    edits = [(point, edit, shared) for point, chain in wiring.chains.items() for edit, shared in chain]
    edits = [link for link in edits if isinstance(link[1], Edit)]
    if not edits:
        return
    widths, lengths = anatomy_of(model).widths, [len(sample.ids) for sample in samples]
    shortest = samples[int(np.argmin(lengths))]
    tokens, _ = tokens_of_call((torch.tensor(shortest.ids)[None],), {}, None)
    tokens.samples[:] = len(samples) - 1  # an edit with a value for each prompt must have one for the last
    tokens = tokens.row_at(slice(-1, None))
    for point, edit, shared in edits:
        if edit.first_position >= (reach := max(lengths) + most):
            raise ValueError(f"{edit} would change nothing: no text has more than {reach} tokens.")
        if point in widths and point.variable.dims is not None:
            x = _one_token(point, widths[point])
            with torch.no_grad():
                edit(x, HookContext(shared, {}, point.variable, point.layer, tokens, x))


def _one_token(point: Point, widths: Sequence[int]) -> torch.Tensor:
    """Zeros in the shape that a hook gets."""
    return torch.zeros(1, *widths).unsqueeze(point.variable.token_axis)
