"""Find the variables inside attention: at the attention function where there is one, else among the operations."""

from functools import partial

from ..variables.names import KEYS_AND_VALUES, PER_HEAD, SCORES, V
from . import operations as ops
from .locating import Finder, Found, absent, operand_of, operation
from .sites import AttentionFunction, CacheEntry, NotFoundError
from .stream import Branch, is_pattern
from .tracing import Trace, Value

# What may happen to cached keys and values before use, with each head's numbers kept as they are.
_REARRANGING = ops.PLUMBING | {"transpose", "permute", "expand", "getitem", "repeat_interleave", "get"}


def attention_finders(trace: Trace, branch: Branch) -> dict[V, Finder]:
    cores = [value for value in branch.values if value.op in (ops.ATTENTION, ops.SDPA) or is_pattern(trace, value)]
    if not cores:
        return dict.fromkeys(
            PER_HEAD, absent("the block mixes tokens without softmax attention, or in one opaque call")
        )
    if len(cores) > 1 or not trace.ran_once(cores[0].call):
        return dict.fromkeys(PER_HEAD, absent("the block computes attention more than once"))
    core = cores[0]
    return _spelled_out(branch, core) if core.op == "softmax" else _in_function(branch, core)


def _in_function(branch: Branch, core: Value) -> dict[V, Finder]:
    """Attention is one call: of the interface's function, or of torch's fused kernel."""
    if [key for key, _ in core.operands[:3]] != [0, 1, 2]:
        return dict.fromkeys(PER_HEAD, absent("attention does not read queries, keys and values made from the tokens"))
    query, key, value = core.inputs[:3]
    site = AttentionFunction(core.call.path) if core.op == ops.ATTENTION else operation(core)
    shapes = dict.fromkeys(SCORES, (*query.shape[:-1], key.shape[-2]))
    shapes |= {V.QUERY_STATES: query.shape, V.ATTN_WEIGHTED_VALUES: (*query.shape[:-1], value.shape[-1])}
    finders: dict[V, Finder] = {variable: partial(Found, site, query, shape) for variable, shape in shapes.items()}

    def find_states(variable: V, states: Value) -> Found:
        if states.source(_REARRANGING) not in branch.values:
            raise NotFoundError("the layer reuses the keys and values of an earlier one")
        if core.op == ops.SDPA:
            return _cache_entry(variable, states, lambda: Found(site, states))
        # A cache that holds something else (a latent, keys before their rotation) cannot keep an edit.
        stored = states.source()
        is_cached = _holds(stored, variable) and stored.call is core.call and stored.shape == states.shape
        stand_in = core.call.cache_argument if max(len(states.users), len(stored.users)) > 1 else None
        return Found(CacheEntry(core.call.path, stand_in) if is_cached else site, states)

    return finders | {
        name: partial(find_states, name, x) for name, x in zip(KEYS_AND_VALUES, (key, value), strict=True)
    }


def _spelled_out(branch: Branch, softmax: Value) -> dict[V, Finder]:
    """Attention is written in the module itself: a product, a mask, a softmax and another product."""
    products = sorted((v for v in branch.values if v.op in ops.MATRIX_PRODUCTS and len(v.inputs) == 2), key=_time)
    before = [value for value in products if value.time < softmax.time]
    after = [value for value in products if value.inputs[0].source() is softmax]
    if len(before) != 1 or len(after) != 1:
        return dict.fromkeys(PER_HEAD, absent("attention is not one product of queries and keys, then one with values"))
    scores, weighted = before[0], after[0]
    steps = softmax.ancestors(stop=lambda value: value.time <= scores.time)
    if "einsum" in (scores.op, weighted.op) or any(step.op in ("transpose", "permute", "get") for step in steps):
        return dict.fromkeys(PER_HEAD, absent("it cannot be told which axes of the scores are queries, and which keys"))

    def find_keys() -> Found:
        turned = scores.inputs[1]
        if turned.op != "transpose":
            raise NotFoundError("the keys never have a position axis before their last")
        return operand_of(turned, turned.inputs[0])

    def find_unmasked() -> Found:
        masking = min((value for value in steps if value.masked), key=_time, default=None)
        if masking is None:
            raise NotFoundError("no mask is applied to the scores")
        return operand_of(masking, max(masking.inputs, key=lambda value: value.floating))

    return {
        V.QUERY_STATES: partial(operand_of, scores, scores.inputs[0]),
        V.KEY_STATES: partial(_cache_entry, V.KEY_STATES, scores.inputs[1], find_keys),
        V.VALUE_STATES: partial(
            _cache_entry, V.VALUE_STATES, weighted.inputs[1], partial(operand_of, weighted, weighted.inputs[1])
        ),
        V.PRE_MASK_ATTN_WEIGHTS: find_unmasked,
        V.POST_MASK_ATTN_WEIGHTS: partial(operand_of, softmax, softmax.inputs[0]),
        V.ATTN_PROBS: lambda: Found(operation(softmax), softmax),
        V.ATTN_WEIGHTED_VALUES: lambda: Found(operation(weighted), weighted),
    }


def _cache_entry(variable: V, states: Value, uncached: Finder) -> Found:
    stored = states.source(_REARRANGING)
    if stored.op != ops.CACHE and states.call.cache_argument is None:
        return uncached()
    if not _holds(stored, variable) or stored.call.cache_argument is None:
        raise NotFoundError("they are changed again after they leave the KV cache")
    return Found(CacheEntry(stored.call.path, stored.call.cache_argument), stored)


def _holds(stored: Value, variable: V) -> bool:
    return stored.op == ops.CACHE and [key for key, _ in stored.operands] == [KEYS_AND_VALUES.index(variable)]


def _time(value: Value) -> int:
    return value.time
