"""Make the graph of a model under the hooks of a call.

The graph is as fine as the model and the hooks allow. Where attention cannot be taken apart into heads, it is one
node, a *mixer*. Hooks on the stream are a node too, so that the stream stays the sum of all senders.
"""

from collections.abc import Collection

from torch import nn

from ...anatomy import anatomy_with
from ...anatomy.matrices import read_from
from ...anatomy.readout import plain_matrix, read_whole_norm
from ...anatomy.sites import Anatomy, HeadOutputs, NotFoundError
from ...anatomy.sums import Summand, summands_of
from ...execution.session import Session
from ...variables.names import V
from ...variables.variable import Point
from .graph import Graph, Stage
from .receivers import BranchInput, EditsInput, HeadInputs, Receivers
from .senders import AtPoint, EditsChange, Heads, Senders

EMBEDDING = Point(V.PRE_BLOCK, 0)


def graph_of(session: Session, left_out: Collection[Point] = ()) -> Graph:
    """The hooks at the points `left_out` get no node, since a dictionary's nodes will account for them."""
    model = session.model
    try:
        summands = summands_of(model)
    except NotFoundError as reason:
        raise ValueError(f"This model has no graph of edges: {reason}. wb.patch works without one.") from None
    anatomy = anatomy_with(model, [V.HEAD_OUTPUT])
    (hidden,), hooked = anatomy.widths[EMBEDDING], _hooked(session, anatomy, summands) - set(left_out)
    stages, layers = [Stage(None, AtPoint(("embed",), hidden, EMBEDDING))], range(len(anatomy.blocks))
    heads, group_sizes = [0 for _ in layers], [1 for _ in layers]
    for layer in layers:
        for point in (Point(variable, layer) for variable in (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)):
            if point in hooked and point != EMBEDDING:
                names = (f"edit {point.variable} {layer}",)
                stages.append(Stage(EditsInput(names, point), EditsChange(names, hidden, point), _all(stages)))
            reads = _all(stages)  # parallel branches do not read one another
            for summand in (each for each in summands if each.stream == point):
                receivers, senders = _nodes(model, anatomy, summand, hooked)
                stages.append(Stage(receivers, senders, reads))
                heads[layer] += sum(name.startswith("head ") for name in senders.names)
                if isinstance(receivers, HeadInputs):
                    group_sizes[layer] = len(summand.columns[0].index) // len(summand.columns[1].index)
    stages.append(Stage(Receivers(("logits",), Point(V.POST_MLP, layers[-1])), None, _all(stages)))
    return Graph(tuple(stages), hidden, {"heads": heads, "group_size": group_sizes})


def _all(stages: list[Stage]) -> tuple[int, ...]:
    return tuple(range(len(stages)))


def _nodes(
    model: nn.Module, anatomy: Anatomy, summand: Summand, hooked: Collection[Point]
) -> tuple[Receivers, Senders]:
    (hidden,), layer = anatomy.widths[summand.residual], summand.entry.layer
    is_mlp, point = summand.entry.variable == V.PRE_MLP, Point(V.HEAD_OUTPUT, layer)
    whole = BranchInput((f"{'mlp' if is_mlp else 'mixer'} {layer}",), summand.stream, summand.norm, summand.entry)
    if is_mlp or summand.residual in hooked or not isinstance(site := anatomy.sites.get(point), HeadOutputs):
        return whole, AtPoint(whole.names, hidden, summand.residual)
    names = tuple(f"head {layer}.{head}" for head in range(site.heads))
    senders: Senders = Heads(names, site.heads * site.head_dim, site)
    if site.norm is not None or point in hooked or plain_matrix(model.get_submodule(site.path)) is None:
        senders = AtPoint(names, site.heads * hidden, point)
    is_split = summand.columns and summand.entry not in hooked
    return (is_split and _head_inputs(model, summand, hidden)) or whole, senders


def _head_inputs(model: nn.Module, summand: Summand, hidden: int) -> HeadInputs | None:
    norm, epsilon = None, 0.0
    if summand.norm is not None:
        try:
            norm, epsilon = read_from(model.get_submodule(summand.norm), read_whole_norm, hidden)
        except NotFoundError:
            return None
    counts = zip("qkv", (len(part.index) for part in summand.columns), strict=True)
    names = tuple(f"head {summand.entry.layer}.{head} {kind}" for kind, count in counts for head in range(count))
    return HeadInputs(names, summand.stream, summand.norm, summand.entry, summand.columns, norm, epsilon)


def _hooked(session: Session, anatomy: Anatomy, summands: Collection[Summand]) -> set[Point]:
    """The points that have hooks. One on a module of attention counts as one on what attention adds."""
    if session.engine.demands.has_torch_hooks:
        raise ValueError(
            "This model has torch hooks, which could change the stream unseen. Remove them, or give them as wb.Hook."
        )
    hooked = set()
    for point, hook in session.engine.wiring.hooks():
        is_embedding = point == EMBEDDING or point.variable in (V.POST_TOK_EMBEDDINGS, V.POST_POS_EMBEDDINGS)
        if not is_embedding and any(hook is own for own in session.own_hooks):
            raise ValueError(
                f"`corrupt_hooks` acts on {point}. Edges carry the difference between two inputs, so corrupt "
                "'post_tok_embeddings' or 'post_pos_embeddings', or give the hook as `hooks` to have it in every run."
            )
        hooked |= {point, written := Point(hook.variable.written, point.layer)}
        is_in_branch = any(each.residual == written and _is_inside(point, each) for each in summands)
        if written != point and not is_in_branch:
            raise ValueError(
                f"{hook} reads {point} and changes {written}, which is a path that no edge stands for. A transcoder "
                "can be edited here only if it reads and writes one branch, as from 'pre_mlp' to 'mlp_residual'."
            )
        if point.variable.dims is None:
            hooked |= _around_module(str(point.variable), anatomy, summands)
    return hooked


def _is_inside(point: Point, summand: Summand) -> bool:
    order: list[str] = list(V)
    return order.index(summand.entry.variable) <= order.index(point.variable) < order.index(summand.residual.variable)


def _around_module(path: str, anatomy: Anatomy, summands: Collection[Summand]) -> set[Point]:
    found = set()
    for summand in summands:
        if not _is_in(path, anatomy.blocks[summand.entry.layer or 0]):
            continue
        if _is_in(anatomy.sites[summand.residual].path, path) or (summand.norm and _is_in(path, summand.norm)):
            raise ValueError(
                f"A hook on the module {path!r} lies between the nodes of the graph. Name the variable instead, such "
                "as 'post_mlp' or 'pre_mlp'."
            )
        if not any(part == "MLP" and _is_in(inner, path) for inner, part in anatomy.parts.items()):
            found.add(summand.residual)
    return found


def _is_in(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")
