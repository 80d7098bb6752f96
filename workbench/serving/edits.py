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
from ..engine.batches import plain_batch
from ..hooks.calling import call_hook
from ..hooks.context import HookContext
from ..hooks.edits import Edit, is_array
from ..hooks.wiring import Wiring
from ..inputs.samples import Sample
from ..results.layout import Layout
from ..variables.names import V, as_variable
from ..variables.variable import Point

_DTYPES = ("float16", "float32", "float64", "int32", "int64")
_WIDTHS = {variable.dims[-1] for variable in V if variable.dims}
_ARRAY_KEYS = {"data", "dims", "coords", "dtype", "name", "attrs"}
# For all edits of a request. They go through these lists at every layer of every step, in time that all requests share.
_MOST_LISTED = {"layers": 4096, "positions": 4096, "heads": 4096, "neurons": 32_768, "directions": 1024}


def read_edits(sent: Sequence[Any], model: nn.Module) -> list[Edit]:
    """Each is what `Edit.to_json` wrote, as that text or as the object in it."""
    edits, listed = [json.loads(given) if isinstance(given, str) else given for given in sent], Counter[str]()
    for given in (given for given in edits if isinstance(given, dict)):
        for name, value in given.items():
            what = "directions" if name == "direction" else name
            listed[what] += _entries_of(name, value, is_of_vectors=what == "directions")
            if listed[what] > _MOST_LISTED.get(what, math.inf):
                raise ValueError(f"The edits list {listed[what]:,} {what}, and may list {_MOST_LISTED[what]:,}.")
        if given.get("reference") is not None:
            _require_fitting_reference(given, model)
    return [Edit.from_json(json.dumps(given)) for given in edits]


def require_effect(wiring: Wiring, prompts: int, model: nn.Module) -> None:
    """Refuse those edits of a request with so many prompts of which some part would go unused."""
    for point, edit in wiring.hooks():
        if point.variable.dims is None and point.variable not in anatomy_of(model).token_axes:
            raise ValueError(f"{point} was not seen to give a value for each token, so a request cannot edit it.")
        for name, count in edit.counts_of_samples().items() if isinstance(edit, Edit) else ():
            if count != prompts:
                raise ValueError(f"`{name}` has {count} values, and there are {prompts} prompts.")


def _entries_of(name: str, value: Any, is_of_vectors: bool) -> int:
    """How many things an argument lists. An array of anything but numbers is refused."""
    if is_array(name, value):
        shape = _require_full_array(name, value)
        # Labelled axes are put in the variable's order, so the last need not be the one along the vectors.
        return math.prod(shape) // max(1, _width_of(value["dims"], shape) if is_of_vectors else 1)
    if isinstance(value, dict):  # a span, with its texts and subscripts
        return sum(len(part) for part in value.values() if isinstance(part, list))
    if isinstance(value, list):
        shape = _shape_of(name, value)
        return math.prod(shape[:-1]) if is_of_vectors else shape[0]
    return 0


def _width_of(dims: Sequence[str], shape: tuple[int, ...]) -> int:
    """The least that the vectors in an array can be long."""
    sizes = [(dim, size) for dim, size in zip(dims, shape, strict=True) if dim != "layer"]
    return min([size for dim, size in sizes if dim in _WIDTHS] + [size for _, size in sizes[-1:]], default=1)


def _shape_of(name: str, values: Any, allows_null: bool = False) -> tuple[int, ...]:
    array = np.array(values, object)
    if not set(map(type, array.ravel())) <= ({int, float, type(None)} if allows_null else {int, float}):
        raise ValueError(f"`{name}` must hold only numbers, in rows of equal length.")
    return array.shape


def _require_full_array(name: str, given: dict[str, Any]) -> tuple[int, ...]:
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
    return shape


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
    found = [size for dim, size in zip(reference["dims"], shape, strict=True) if dim not in ("layer", "token", "key")]
    widest = [Layout(model, variable, None).sizes[dim] for dim in variable.dims if dim != "key"]
    if len(found) != len(widest) or any(size > most for size, most in zip(found, widest, strict=True)):
        raise ValueError(f"One token of the reference has shape {tuple(found)}, and of {variable} {tuple(widest)}.")


def try_edits(wiring: Wiring, samples: Sequence[Sample], most: int, model: nn.Module) -> None:
    """Raise now what an edit would raise in its batch, by calling it on zeros for one token.

    The width of a module's output is not known beforehand, so an edit of one may still fail when it runs.
    """
    links = ((point, *link) for point, chain in wiring.chains.items() for link in chain)
    edits = [(point, edit, shared) for point, edit, shared in links if isinstance(edit, Edit)]
    if not edits:
        return
    widths, rows = anatomy_of(model).widths, [sample.row for sample in samples]
    shortest, reach = min(rows, key=lambda row: len(row.ids)), max(len(row.ids) for row in rows) + most
    for edit in {id(edit): edit for _, edit, _ in edits}.values():
        if edit.first_position >= reach:
            raise ValueError(f"{edit} would change nothing: no text has more than {reach} tokens.")
        edit.selection.positions.require_samples(len(rows))
        edit.effects(rows)  # it looks for the spans
    # An edit with a value for each prompt must have one for the last.
    for row in {row.sample: row for row in (shortest, rows[-1])}.values():
        tokens = plain_batch([row], torch.device("cpu")).tokens.row_at(slice(-1, None))
        for point, edit, shared in edits:
            if point in widths and point.variable.dims is not None:
                x = _one_token(point, widths[point])
                with torch.no_grad():
                    call_hook(edit, x, HookContext(shared, {}, point.variable, point.layer, tokens, x))


def _one_token(point: Point, widths: Sequence[int]) -> torch.Tensor:
    """Zeros in the shape that a hook gets."""
    return torch.zeros(1, *widths, device="cpu").unsqueeze(point.variable.token_axis)
