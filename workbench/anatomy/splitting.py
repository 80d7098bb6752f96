"""Which variables and module outputs of a tensor-parallel model are slices, and along which axis.

A slice is whatever descends from a linear layer that returned only some of its features, short of the next layer with
a split matrix, which sums over ranks.
"""

from dataclasses import replace

import torch.distributed as dist
from torch.distributed.tensor import Shard

from ..variables.names import PER_HEAD, V
from ..variables.variable import ModulePath, Point
from .parallel import from_all, split_matrix
from .sites import Anatomy
from .slices import Slices
from .tracing import Call, Trace, Value

_NO_AXIS = "each rank computes a part of it, and the parts do not lie side by side along one axis"

# What one rank holds: the axis that is cut (None if it is whole) and its size there. Or why that is of no use.
Part = tuple[int | None, int] | str
_WHOLE = None, 0


def mark_slices(anatomy: Anatomy, trace: Trace, values: dict[Point, Value]) -> None:
    """Give each site its `slices`, and the widths of the whole. All ranks end with the same sites."""
    own: dict[Point, Part] = {
        Point(ModulePath(path)): _of_module(trace, calls) for path, calls in trace.calls_of.items() if calls
    }
    modules = set(own)
    own |= {point: _of_variable(point, value, anatomy.widths[point]) for point, value in values.items()}
    everyone = from_all(own)
    for point in own:
        slices = _together([parts.get(point, "it is not found on every rank") for parts in everyone])
        if point in modules:
            anatomy.module_slices[point.variable] = slices
        elif isinstance(slices, str):
            anatomy.refuse(point, slices)
        else:
            anatomy.sites[point] = replace(anatomy.sites[point], slices=slices)
            if slices.axis is not None:
                anatomy.widths[point] = (sum(slices.sizes), *anatomy.widths[point][1:])


def _together(parts: list[Part]) -> Slices | str:
    if faults := [part for part in parts if isinstance(part, str)]:
        return faults[0]
    axes, sizes = zip(*parts, strict=True)
    return Slices(axes[0], sizes) if len(set(axes)) == 1 else _NO_AXIS  # type: ignore[arg-type]


def _of_variable(point: Point, value: Value, widths: tuple[int, ...]) -> Part:
    if value.sliced_by is None or point.variable == V.UNREDUCED_LOSS:
        return _WHOLE
    if point.variable not in (*PER_HEAD, V.POST_FC1, V.POST_ACT):
        return _NO_AXIS
    return _fault(value.sliced_by, value) or (point.variable.unit_axis, widths[0])


def _of_module(trace: Trace, calls: list[Call]) -> Part:
    caller = calls[0].caller
    while caller is not None and caller is not trace.root:
        if split_matrix(caller.module) is not None:
            return f"it runs inside {caller.path}, where each rank does a share of the work"
        caller = caller.caller
    outputs = [call.outputs[0][1] for call in calls if call.outputs]
    if not any(value.sliced_by for value in outputs):
        return _WHOLE
    value = outputs[0]
    if value.sliced_by is None or len(calls) > 1:
        return _NO_AXIS
    if fault := _fault(value.sliced_by, value):
        return fault
    features = value.sliced_by.outputs[0][1].shape
    if value.shape == features or trace.fits(value):
        return -1, value.shape[-1]
    # A norm over each head, before or after the heads change places with the positions.
    if len(value.shape) == 4 and value.shape[0] == trace.batch and value.shape[1:3].count(trace.length) == 1:
        axis = 2 if value.shape[1] == trace.length else 1
        if features[-1] % (value.shape[axis] * value.shape[-1]) == 0:
            return axis, value.shape[axis]
    return _NO_AXIS


def _fault(layer: Call, value: Value) -> str | None:
    matrix = split_matrix(layer.module)
    if matrix.device_mesh.size(0) < dist.get_world_size():
        return f"several ranks hold copies of the same heads of {layer.path}"
    if type(matrix.placements[0]) is not Shard and value.shape[-1] == layer.outputs[0][1].shape[-1]:
        return f"{layer.path} packs several projections into each rank's slice"
    # As in an adapter that is not split itself: it makes a partial sum of the features that this rank has.
    steps = value.ancestors(stop=lambda step: step.sliced_by is None)
    return _NO_AXIS if any(step.op in ("linear", "addmm") and len(step.shape) < 4 for step in steps) else None
