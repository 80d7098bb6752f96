"""Check that a model's stream is a sum of branches, each of which depends on nothing but the stream that it reads.

Only then is the model a graph, with an edge from each branch to every later one. The check costs two or three tiny
passes. The first keeps every branch's input and output. The others run on different tokens with those inputs put
back, and must give the same outputs.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..variables.names import KEYS_AND_VALUES, V
from ..variables.variable import Point
from . import anatomy_of
from .columns import Columns
from .matrices import Matrices
from .parallel import is_split
from .rounding import agree, tolerance
from .running import main_output, run_on
from .sites import Anatomy, NotFoundError
from .taps import Taps
from .trials import made_up_tokens, undisturbed

_ENDS = {V.PRE_ATTN: V.ATTN_RESIDUAL, V.PRE_MLP: V.MLP_RESIDUAL}
_STREAMS = (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)

type _Values = dict[Point | str, Tensor]  # by point, or by the path of a projection


@dataclass(frozen=True)
class Summand:
    """A branch. The `norm` module, if there is one, makes its `entry` of the `stream`, and it adds its `residual`."""

    stream: Point
    norm: str | None
    entry: Point
    residual: Point
    columns: tuple[Columns, ...] = ()  # of the queries, keys and values, if attention reads its entry through no others


_known: WeakKeyDictionary[Anatomy, tuple[Summand, ...]] = WeakKeyDictionary()


def summands_of(model: nn.Module) -> tuple[Summand, ...]:
    """The branches in the model's order. NotFoundError says why, if the stream is not their sum."""
    anatomy = anatomy_of(model)
    if anatomy not in _known:
        if is_split(model):
            raise NotFoundError("each rank holds only a part of its heads. Load it whole, or offloaded")
        _known[anatomy] = undisturbed(model, partial(_checked, model, anatomy, _proposed(model, anatomy)))
    return _known[anatomy]


def _proposed(model: nn.Module, anatomy: Anatomy) -> list[Summand]:
    for variable in (V.PRE_BLOCK, V.LOGITS):
        if not anatomy.has(variable):
            raise NotFoundError(anatomy.why_missing(variable))
    if anatomy.shares_state:
        raise NotFoundError("its blocks hand on more than the stream")
    columns: Mapping[Point, Columns] = {}
    with suppress(NotFoundError):
        columns = Matrices(model).columns()
    summands = []
    for layer in range(len(anatomy.blocks)):
        if layer not in anatomy.plain_layers:
            raise NotFoundError(
                f"block {layer} does more than add one attention and one MLP to its input, such as norming or scaling "
                "the stream itself"
            )
        stream = Point(V.PRE_BLOCK, layer)
        for entry, residual in ((Point(one, layer), Point(other, layer)) for one, other in _ENDS.items()):
            if residual not in anatomy.sites:
                continue
            if fault := anatomy.projections[entry].fault if entry in anatomy.sites else anatomy.reasons[entry]:
                raise NotFoundError(f"{entry} cannot be made of the stream: {fault}")
            points = [Point(each, layer) for each in (V.QUERY_STATES, *KEYS_AND_VALUES) if entry.variable == V.PRE_ATTN]
            own = tuple(columns[point] for point in points) if columns.keys() >= set(points) else ()
            summands.append(Summand(stream, anatomy.projections[entry].norm, entry, residual, own))
            stream = after if (after := Point(V.POST_ATTN, layer)) in anatomy.sites else stream
    return summands


def _checked(model: nn.Module, anatomy: Anatomy, summands: list[Summand]) -> tuple[Summand, ...]:
    (ids, others), limit = made_up_tokens(model, 4, 3).chunk(2), tolerance(model)
    seen = _run(model, anatomy, summands, ids, {})
    _require_sums(model, anatomy, summands, seen, limit)
    summands = [each if _covers(each.columns, seen) else replace(each, columns=()) for each in summands]
    end, logits = Point(V.POST_MLP, len(anatomy.blocks) - 1), Point(V.LOGITS)
    while True:
        inputs: list[Point | str] = [end, *(each.entry for each in summands if not each.columns)]
        inputs += [part.path for each in summands for part in each.columns]
        again = _run(model, anatomy, summands, others, {key: seen[key] for key in inputs})
        if not agree(again[logits], seen[logits], limit):
            raise NotFoundError("its logits depend on more than the last block's output")
        leaking = [each for each in summands if not agree(again[each.residual], seen[each.residual], limit)]
        if not leaking:
            return tuple(summands)
        for each in leaking:
            if not each.columns:
                raise NotFoundError(f"{each.residual} depends on more than {each.entry}")
        summands = [replace(each, columns=()) if any(each is one for one in leaking) else each for each in summands]


def _require_sums(model: nn.Module, anatomy: Anatomy, summands: list[Summand], seen: _Values, limit: float) -> None:
    total = seen[Point(V.PRE_BLOCK, 0)].cpu().double()
    for layer in range(len(anatomy.blocks)):
        for each in (each for each in summands if each.entry.layer == layer):
            stream = seen[each.stream]
            normed = stream if each.norm is None else model.get_submodule(each.norm).forward(stream)
            if not agree(normed, seen[each.entry], limit):
                raise NotFoundError(f"{each.entry} is not {'the norm of ' * bool(each.norm)}{each.stream}")
        parts = [total, *(seen[each.residual].cpu().double() for each in summands if each.entry.layer == layer)]
        total, found = seen[Point(V.POST_MLP, layer)].cpu().double(), torch.stack(parts)
        scale = found.abs().sum(0)  # a large residual may cancel a large stream, and leave the rounding of both
        if not agree(found.sum(0) - total + scale, scale, limit):
            raise NotFoundError(f"the stream after block {layer} is not the sum of what came before")


def _covers(columns: tuple[Columns, ...], seen: _Values) -> bool:
    """Whether each output of their projections belongs to exactly one head's query, key or value."""
    for path in {part.path for part in columns}:
        index = torch.cat([part.index.flatten() for part in columns if part.path == path])
        if index.sort().values.tolist() != list(range(seen[path].shape[-1])):
            return False
    return True


def _run(model: nn.Module, anatomy: Anatomy, summands: list[Summand], ids: Tensor, held: _Values) -> _Values:
    seen: _Values = {}

    def visit(key: Point | str, x: Tensor) -> Tensor:
        seen[key] = x.clone()
        return held[key].clone() if key in held else x

    def project(path: str, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return visit(path, forward(*args, **kwargs))

    taps = Taps(model, anatomy.sites_of(*_STREAMS, *_ENDS, *_ENDS.values()), (len(ids), ids.shape[1]), visit)
    taps.wrappers = {part.path: partial(project, part.path) for each in summands for part in each.columns}
    with taps.installed():
        seen[Point(V.LOGITS)] = main_output(run_on(model, ids))
    return seen
