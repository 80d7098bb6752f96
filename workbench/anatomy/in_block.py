"""Find the variables of one block."""

from functools import partial

from ..variables.names import IN_BLOCKS, PER_HEAD, V
from . import operations as ops
from .in_attention import attention_finders
from .locating import Finder, Found, absent, operand_of, returned_by, where_made, where_read
from .sites import ModuleInput, ModuleOutput, NotFoundError
from .stream import Branch, Stream
from .tracing import Call, Trace, Value

_OF_MIXER = (V.PRE_ATTN, *PER_HEAD, V.ATTN_RESIDUAL, V.POST_ATTN)
_OF_MLP = (V.PRE_MLP, V.POST_FC1, V.POST_ACT, V.ROUTER_LOGITS, V.MLP_RESIDUAL)
_ACTIVATIONS = {"gelu", "silu", "relu", "leaky_relu", "mish", "elu"}
_PARTS_OF_ACTIVATIONS = {"tanh", "sigmoid", "erf", "softplus", "expm1"}
_CHOOSING = {"topk", "argmax", "max", "sort", "argsort"}


def stream_ends(trace: Trace, block: Call) -> tuple[tuple[ModuleInput, Value], tuple[ModuleOutput, Value]] | None:
    """Where a (batch, position, hidden) stream enters and leaves a module, if one does."""
    entering = next((given for given in block.inputs if given[1].floating), None)
    item, leaving = next(iter(block.outputs), (None, None))
    if entering is None or leaving is None or not (trace.fits(entering[1]) and trace.fits(leaving)):
        return None
    return entering, (ModuleOutput(block.path, item), leaving)


def block_finders(trace: Trace, block: Call) -> tuple[dict[V, Finder], Stream | None]:
    """A finder for each variable of the block, and its residual stream if it has one."""
    ends = stream_ends(trace, block)
    if ends is None:
        return dict.fromkeys(IN_BLOCKS, absent("the block does not carry one vector for each token")), None
    (way_in, entering), (way_out, leaving) = ends
    finders: dict[V, Finder] = {
        V.PRE_BLOCK: partial(Found, way_in, entering),
        V.POST_MLP: partial(Found, way_out, leaving),
    }
    try:
        stream = Stream(trace, block, entering, leaving)
    except NotFoundError as reason:
        return dict.fromkeys(IN_BLOCKS, absent(str(reason))), None
    if len(stream.mixers) == 1:
        mixer = stream.mixers[0]
        finders |= attention_finders(trace, mixer) | {
            V.PRE_ATTN: partial(_branch_input, stream, mixer),
            V.ATTN_RESIDUAL: partial(operand_of, mixer.add, mixer.result),
            V.POST_ATTN: partial(_between, stream, mixer, finders[V.POST_MLP]),
        }
    else:
        finders |= dict.fromkeys(_OF_MIXER, absent(f"the block has {len(stream.mixers) or 'no'} attention layers"))
    if len(stream.mixers) > 1:
        finders |= dict.fromkeys(_OF_MLP, absent("the block holds several layers"))
    elif len(stream.mlps) == 1:
        mlp = stream.mlps[0]
        finders |= {
            V.PRE_MLP: partial(_branch_input, stream, mlp),
            V.POST_FC1: partial(_activation_input, stream, mlp),
            V.POST_ACT: lambda: where_read(trace, _neurons(stream, mlp), mlp.values, stream.used),
            V.ROUTER_LOGITS: partial(_router_logits, stream, mlp),
            V.MLP_RESIDUAL: partial(operand_of, mlp.add, mlp.result),
        }
    else:
        finders |= dict.fromkeys(_OF_MLP, absent(f"the block has {len(stream.mlps) or 'no'} MLPs"))
    return finders, stream


def _latest_first(values: set[Value]) -> list[Value]:
    return sorted(values, key=lambda value: -value.time)


def _branch_input(stream: Stream, branch: Branch) -> Found:
    """The output of the branch's norm, or the stream itself where there is no norm first."""
    assert branch.read is not None
    result = branch.result.source()
    if result.op == "mul" and len(result.inputs) == 2 and all(x.shape != result.shape for x in result.inputs):
        raise NotFoundError("the branch reads a learned mix of several streams, and is spread over them again")
    trace = stream.trace
    steps = [step for step in _latest_first(branch.values & stream.unmixed) if trace.fits(step)]
    norms = [
        step
        for step in steps
        if returned_by(trace, step) or (step.call is stream.block and step.op not in ops.PLUMBING)
    ]
    norms += [step for step in steps if step.op not in ops.PLUMBING]  # a function, called inside the branch's module
    value = next(filter(branch.is_passed_through, norms), None)
    if value is None and any(step.op not in ops.PLUMBING and returned_by(trace, step) for step in steps):
        raise NotFoundError("the branch reads the stream through several norms")
    return where_read(stream.trace, value or branch.read, branch.values, stream.used)


def _between(stream: Stream, mixer: Branch, block_output: Finder) -> Found:
    others = [branch for branch in stream.branches if branch is not mixer]
    if not others:
        return block_output()
    read = (stream.mlps or others)[0].read
    if read is None or read.time < mixer.add.time:
        raise NotFoundError("the MLP does not read what attention adds: they run in parallel, or it runs first")
    return where_made(stream.trace, read)


def _routing(mlp: Branch) -> Value | None:
    """The first choice among experts."""
    choices = [value for value in mlp.values if value.op in _CHOOSING and not value.floating]
    return min(choices, key=lambda value: value.time, default=None)


def _neurons(stream: Stream, mlp: Branch) -> Value:
    """The input of the output projection: the last value that everything passes through before the last product."""
    if _routing(mlp) is not None:
        raise NotFoundError("a mixture of experts has no one layer of neurons")
    last_product = max(value.time for value in mlp.values if value.op in ops.PRODUCTS)
    earlier = {value for value in mlp.values - stream.unmixed if value.time < last_product and stream.trace.fits(value)}
    neurons = next(filter(mlp.is_passed_through, _latest_first(earlier)), None)
    if neurons is None:
        raise NotFoundError("the MLP has no one layer of neurons")
    # A projection may reshape or cast its input first; take the input as it was handed over.
    while neurons.op in ops.PLUMBING and not returned_by(stream.trace, neurons):
        neurons = neurons.inputs[0]
    call = neurons.call
    is_adapter = len(call.callees) == 1 and len(call.inputs) == 1 and call.inputs[0][1] in earlier
    return call.inputs[0][1] if is_adapter and call.end > last_product else neurons


def _activation_input(stream: Stream, mlp: Branch) -> Found:
    neurons = _neurons(stream, mlp)
    steps = neurons.ancestors(stop=lambda value: value not in mlp.values or value.op in ops.PRODUCTS)
    for value in reversed(_latest_first(steps)):
        call = value.call
        if value.op in _ACTIVATIONS | _PARTS_OF_ACTIVATIONS and value.shape[-1] == neurons.shape[-1]:
            is_function = not call.callees and all(weight.numel() == 1 for weight in call.module.parameters())
            if is_function and stream.trace.ran_once(call) and call.inputs[0][1].shape[-1] == neurons.shape[-1]:
                return Found(*call.inputs[0])
            if value.op in _ACTIVATIONS:
                return operand_of(value, value.inputs[0])
    raise NotFoundError("the MLP has no activation function with a single input")


def _router_logits(stream: Stream, mlp: Branch) -> Found:
    choice = _routing(mlp)
    if choice is None:
        raise NotFoundError("the MLP is not a mixture of experts")
    steps = choice.ancestors(stop=lambda value: value not in mlp.values or value.op in ops.PRODUCTS)
    products = {value for step in steps for value in step.inputs if value.op in ops.PRODUCTS and value in mlp.values}
    if len(products) != 1:
        raise NotFoundError("the experts are not chosen by one product")
    return where_made(stream.trace, products.pop())
