"""Find a model's blocks, and every variable, in the trace of one small forward pass."""

from collections import defaultdict
from functools import partial

from torch import nn

from ..variables.names import IN_BLOCKS, V
from ..variables.variable import Point
from . import operations as ops
from .in_block import block_finders, stream_ends
from .locating import Finder, Found, absent, returned_by, where_made
from .models import input_embedding
from .projections import find_projections
from .sites import Anatomy, Loss, ModuleOutput, NotFoundError, hook_shape
from .splitting import mark_slices
from .stream import is_scan
from .tracing import Call, Trace, Value


def discover(model: nn.Module, trace: Trace) -> Anatomy:
    """What the trace shows. Nothing in it has been checked yet."""
    anatomy = Anatomy(token_axes=_token_axes(trace))
    for call in (call for call in trace.calls if call.path in anatomy.token_axes):
        sizes, axis = call.outputs[0][1].shape, anatomy.token_axes[call.path]
        anatomy.token_shapes[call.path] = *sizes[1:axis], *sizes[axis + 1 :]
    finders: dict[Point, Finder] = {Point(V.POST_TOK_EMBEDDINGS): partial(_token_embeddings, trace, model)}
    finders |= _block_finders(model, trace, anatomy) | _head_finders(trace, anatomy)
    values: dict[Point, Value] = {}
    for point, find in finders.items():
        try:
            found = find()
            shape = hook_shape(point.variable, found.shape, trace.batch, trace.length)
            if shape is None:
                raise NotFoundError("it does not have one entry for each token")
        except NotFoundError as reason:
            anatomy.refuse(point, str(reason))
        else:
            anatomy.sites[point], values[point] = found.site, found.value
            anatomy.widths[point] = (shape[1], shape[3]) if point.variable.has_heads else shape[2:]
    anatomy.widths[Point(V.UNREDUCED_LOSS)] = ()
    anatomy.projections = find_projections(trace, anatomy, values)
    if trace.is_split:
        mark_slices(anatomy, trace, values)
    return anatomy


def _block_finders(model: nn.Module, trace: Trace, anatomy: Anatomy) -> dict[Point, Finder]:
    stack = _stack(model, trace)
    if stack is None:
        reason = absent("the model has no list of blocks that each run once on a (batch, position, hidden) stream")
        return {Point(variable): reason for variable in (V.POST_POS_EMBEDDINGS, *IN_BLOCKS)}
    anatomy.blocks = tuple(f"{stack}.{name}" for name, _ in model.get_submodule(stack).named_children())
    finders: dict[Point, Finder] = {}
    for layer, path in enumerate(anatomy.blocks):
        in_block: dict[V, Finder] = dict.fromkeys(IN_BLOCKS, absent("the block does not run on text alone"))
        if trace.calls_of[path]:
            in_block, stream = block_finders(trace, trace.calls_of[path][0])
            finders.setdefault(Point(V.POST_POS_EMBEDDINGS), in_block[V.PRE_BLOCK])
            anatomy.has_scans |= stream is not None and any(map(is_scan, stream.used))
            anatomy.has_unnamed_branches |= stream is None or not stream.has_named_branches or stream.has_mixed_mixers
            if stream is not None:
                anatomy.plain_layers |= {layer} if stream.is_plain else set()
                for part, branches in (("attention", stream.mixers), ("MLP", stream.mlps)):
                    anatomy.parts |= {
                        v.call.path: part for b in branches for v in b.values if v.call is not stream.block
                    }
        finders |= {Point(variable, layer): find for variable, find in in_block.items()}
    calls = {layer: trace.calls_of[path][0] for layer, path in enumerate(anatomy.blocks) if trace.calls_of[path]}
    anatomy.shares_state = any(_shares_state(trace, call, list(calls.values())) for call in calls.values())
    anatomy.block_returns = {layer: call.returns for layer, call in calls.items()}
    return finders


def _shares_state(trace: Trace, block: Call, blocks: list[Call]) -> bool:
    """Whether a later block reads more of this one than its output, as where layers share keys and values."""
    users = [
        user
        for value in trace.values[block.start : block.end]
        if value is not block.outputs[0][1]
        for user in value.users
    ]
    return any(user.time >= block.end and user.time < blocks[-1].end for user in users)


def _stack(model: nn.Module, trace: Trace) -> str | None:
    """The path of the list of blocks: of the lists whose members run in turn, the one that does the most work."""
    members = defaultdict(list)
    for call in trace.calls[1:]:
        members[call.path.rpartition(".")[0]].append(call)

    def is_stack(path: str, calls: list[Call]) -> bool:
        container = model.get_submodule(path)
        if not isinstance(container, nn.ModuleList | nn.Sequential) or not all(map(trace.ran_once, calls)):
            return False
        work = sum(call.end - call.start for call in calls)
        return 2 * work > len(trace.values) - 40 and all(call.callees and stream_ends(trace, call) for call in calls)

    stacks = {
        path: sum(call.end - call.start for call in calls) for path, calls in members.items() if is_stack(path, calls)
    }
    return max(stacks, key=stacks.__getitem__, default=None)


def _token_embeddings(trace: Trace, model: nn.Module) -> Found:
    calls = [call for call in trace.calls if call.module is input_embedding(model)]
    if len(calls) != 1 or not calls[0].outputs:
        raise NotFoundError("no one call of an embedding module reads the tokens")
    return Found(ModuleOutput(calls[0].path), calls[0].outputs[0][1])


def _head_finders(trace: Trace, anatomy: Anatomy) -> dict[Point, Finder]:
    outputs = dict(trace.root.outputs)
    logits = outputs.get("logits", outputs.get(None, outputs.get(0)))
    if logits is None or not trace.fits(logits):
        finders = {
            Point(variable): absent("the model returns no logits for each token")
            for variable in V
            if variable.is_after_blocks
        }
        if (last := outputs.get("last_hidden_state")) is not None:
            finders[Point(V.POST_FINAL_LAYER_NORM)] = partial(where_made, trace, last)
        return finders
    unembedding = logits
    while unembedding.op not in ops.PRODUCTS and len(unembedding.inputs) == 1:  # a scale, a soft cap
        unembedding = unembedding.inputs[0]
    head = _head(trace, unembedding)
    anatomy.head = None if head is None else head.path
    return {
        Point(V.POST_FINAL_LAYER_NORM): partial(_head_input, trace, head),
        Point(V.LOGITS): partial(where_made, trace, logits),
        Point(V.UNREDUCED_LOSS): partial(Found, Loss(), logits),
    }


def _head(trace: Trace, unembedding: Value) -> Call | None:
    call = unembedding.call.with_its_wrappers()
    return call if len(call.inputs) == 1 and call.inputs[0][1].floating and trace.ran_once(call) else None


def _head_input(trace: Trace, head: Call | None) -> Found:
    if head is None:
        raise NotFoundError("the unembedding is not a module of its own")
    site, value = head.inputs[0]
    # Prefer the final norm's output, so that an edit shows in `hidden_states[-1]` too.
    return returned_by(trace, value.source(ops.PLUMBING | {"getitem"})) or Found(site, value)


def _token_axes(trace: Trace) -> dict[str, int]:
    axes = {}
    for call in trace.calls:
        if trace.ran_once(call) and call.outputs:
            shape = call.outputs[0][1].shape
            if shape[:1] == (trace.batch,) and shape[1:].count(trace.length) == 1:
                axes[call.path] = shape.index(trace.length, 1)
    return axes
