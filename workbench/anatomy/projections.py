"""Find in a trace the linear layers that read the stream and write to it, and the norms in between.

A *projection* is the outermost module that is an affine map of its one input. So a layer with an adapter is one
projection, and its matrix includes the adapter's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ..variables.names import V
from ..variables.variable import Point
from . import operations as ops
from .sites import Anatomy, Projections
from .tracing import Call, Trace, Value

_NORMALISING = {"layer_norm", "rms_norm", "rsqrt", "sqrt", "norm", "linalg_vector_norm", "mean"}
_SCALING = {"mul", "div"}
_UNCHANGED = ops.PLUMBING | {"getitem"}


def find_projections(trace: Trace, anatomy: Anatomy, values: dict[Point, Value]) -> dict[Point, Projections]:
    """By the point that they read (a branch's input, the unembedding's) or make (a residual)."""
    graph, found = _Graph(trace), {}
    streams = {value.source() for p, value in values.items() if p.variable in (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)}

    def is_stream(value: Value) -> bool:
        return value.source() in streams

    for point, value in values.items():
        if point.variable in (V.PRE_ATTN, V.PRE_MLP):
            paths = tuple(call.path for call in graph.readers[value.source()])
            found[point] = replace(graph.way_back(value, is_stream)[0], paths=paths)
        elif point.variable in (V.ATTN_RESIDUAL, V.MLP_RESIDUAL):
            way, start = graph.way_back(value, graph.writers.__contains__)
            found[point] = way if way.fault else replace(way, paths=(graph.writers[start].path,))
    for call in graph.writers.values():
        if anatomy.head is not None and f"{anatomy.head}.".startswith(f"{call.path}."):
            way, _ = graph.way_back(call.inputs[0][1], is_stream)
            found[Point(V.POST_FINAL_LAYER_NORM)] = replace(way, paths=(call.path,))
    return found


class _Graph:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.readers: dict[Value, list[Call]] = defaultdict(list)  # projections, by their input
        self.writers: dict[Value, Call] = {}  # by their output
        self._norms: dict[Value, Call] = {}  # by their output
        end = 0  # of the last projection. Calls are in the order of their start, so those inside it come next.
        for call in trace.calls[1:]:
            if call.start < end or not self._maps_one_tensor(call):
                continue
            given, result = call.inputs[0][1], call.outputs[0][1]
            if self._is_affine(call):
                self.readers[given.source()].append(call)
                self.writers[result], end = call, call.end
            elif given.shape == result.shape and _is_norm(self._made_by(call)):
                self._norms.setdefault(result, call)

    def _made_by(self, call: Call) -> list[Value]:
        return self._trace.values[call.start : call.end]

    def _maps_one_tensor(self, call: Call) -> bool:
        if not (len(call.inputs) == len(call.outputs) == 1 and call.returns is None and self._trace.ran_once(call)):
            return False
        (site, given), result = call.inputs[0], call.outputs[0][1]
        return site.position == 0 and self._trace.fits(given) and self._trace.fits(result) and call.made(result)

    def _is_affine(self, call: Call) -> bool:
        if hasattr(call.module, "in_features"):  # a quantised or split layer does much besides its product
            return True
        made = self._made_by(call)
        return all(map(_keeps_affine, made)) and any(value.op in ops.PRODUCTS for value in made)

    def way_back(self, value: Value, is_start: Callable[[Value], bool]) -> tuple[Projections, Value]:
        """What lies between `value` and the first of its sources that `is_start` picks, and that source."""
        way = Projections()
        while not is_start(value):
            has_own_weights = next(value.call.module.parameters(recurse=False), None) is not None
            if value in self._norms and way.norm is None:
                call = self._norms[value]
                way, value = replace(way, norm=call.path), call.inputs[0][1]
                continue
            if len(value.inputs) == 1 and value.op in _SCALING and not has_own_weights and way.norm is None:
                way = replace(way, is_scaled=True)
            elif len(value.inputs) != 1 or value.op not in _UNCHANGED | {"add"}:  # with one input, it adds a bias
                place = type(value.call.module).__name__
                return Projections(fault=f"`{value.op}` in {place} is no linear layer or norm module"), value
            value = value.inputs[0]
        return way, value


def _keeps_affine(value: Value) -> bool:
    is_with_constant = len(value.inputs) == 1 and value.op in ops.MATRIX_PRODUCTS | _SCALING | {ops.OPAQUE}
    return is_with_constant or value.op in ops.PLUMBING | {"add", "sub"}


def _is_norm(values: Iterable[Value]) -> bool:
    names = {value.op for value in values}
    return not names.isdisjoint(_NORMALISING) and names.isdisjoint(ops.PRODUCTS)
