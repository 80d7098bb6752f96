"""Call one hook on one tensor. A user's function is shielded from the model, and from the layout of a packed batch."""

from dataclasses import replace

import torch
from torch import Tensor

from ..anatomy.internals import write_count
from ..variables.variable import Point
from .context import HookContext, with_layer_entry
from .hook import Hook
from .state import isolated


def call_hook(hook: Hook, x: Tensor, ctx: HookContext, compare: bool = False) -> tuple[Tensor, bool]:
    """What goes on in place of `x` and, if `compare`, whether the hook changed anything."""
    value = hook.variable.read(x)
    ctx = ctx if value is x else replace(ctx, variable=hook.variable, like=value)
    if not hook.is_users:
        edited = hook(value, ctx)
        return (x, False) if edited is None else (hook.variable.write(x, edited), True)
    if ctx.tokens.packed_rows is None:
        edited, is_edit = _call_users(hook, value, ctx, compare)
    else:
        edited, is_edit = (_token_by_token if hook.tokenwise else _row_by_row)(hook, value, ctx), True
    return hook.variable.write(x, edited), is_edit


def _token_by_token(hook: Hook, x: Tensor, ctx: HookContext) -> Tensor:
    """Each token is a row, so that `ctx.samples` has its meaning."""
    apart = x.transpose(0, ctx.variable.token_axis)
    result, _ = _call_users(hook, apart, replace(ctx, tokens=ctx.tokens.one_a_row(), like=apart))
    return result.transpose(0, ctx.variable.token_axis)


def _row_by_row(hook: Hook, x: Tensor, ctx: HookContext) -> Tensor:
    axis, result = ctx.variable.token_axis, x.clone()
    for span in ctx.tokens.packed_rows or ():
        where = (*[slice(None)] * axis, span)
        told = replace(ctx, tokens=ctx.tokens.row_at(span), like=x[where])
        result[where] = _checked_result(hook, x[where].clone(), told)
    return result


def _call_users(hook: Hook, x: Tensor, ctx: HookContext, compare: bool = False) -> tuple[Tensor, bool]:
    """The function gets a copy, and the model a copy of its result.

    So no write in place, by either of them, reaches the weights, another branch, or a tensor that someone has kept.
    """
    given = x.clone()
    result = _checked_result(hook, given, ctx)
    # Without a graph, equal values do not rule out an edit: the hook may hold a vector that is still zero.
    is_edit = compare and (result is not given or write_count(given) > 0 or not torch.equal(given, x))
    return torch.empty_like(x).copy_(result), is_edit


def _checked_result(hook: Hook, given: Tensor, ctx: HookContext) -> Tensor:
    with isolated(), with_layer_entry(ctx) as told:
        result = hook(given, told)
    result, shape, where = given if result is None else result, ctx.like.shape, Point(ctx.variable, ctx.layer)
    if not isinstance(result, Tensor):
        raise TypeError(
            f"{hook} returned a {type(result).__name__} for {where}. Return a tensor, or None to pass x on."
        )
    if result.shape != shape:
        raise ValueError(
            f"{hook} returned shape {tuple(result.shape)} for {where}, which has shape {tuple(shape)}. "
            "Return a tensor of that shape, or None to pass x on."
        )
    return result
