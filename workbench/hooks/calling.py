"""Call one hook on one tensor. A user's function is shielded from the model, and from the layout of a packed batch."""

from dataclasses import replace

import torch
from torch import Tensor

from ..anatomy.internals import write_count
from ..variables.derived import Derived
from ..variables.variable import Point
from .context import HookContext, with_layer_entry
from .hook import Hook
from .state import isolated


def call_hook(hook: Hook, x: Tensor, ctx: HookContext, compare: bool = False) -> tuple[Tensor, bool]:
    """What goes on in place of `x` and, if `compare`, whether the hook changed anything."""
    if not isinstance(hook.variable, Derived):
        return call_on_values(hook, x, ctx, compare)
    value = ctx.derivations.value_of(hook.variable, x, ctx.tokens.mask)
    is_edit, told = True, replace(ctx, variable=hook.variable, like=value.like)
    if not hook.acts_on(value, told):
        edited, is_edit = call_on_values(hook, value.get(), told, compare)
        if edited is not value.get():
            value.set(edited)
    return ctx.derivations.keep(value, ctx.layer), is_edit


def call_on_values(hook: Hook, x: Tensor, ctx: HookContext, compare: bool = False) -> tuple[Tensor, bool]:
    """The same, where `x` has the axes of the hook's own variable."""
    if not hook.is_users:
        edited = hook(x, ctx)
        return (x, False) if edited is None else (edited, True)
    if ctx.tokens.packed_rows is None:
        return _call_users(hook, x, ctx, compare)
    return (_token_by_token if hook.tokenwise else _row_by_row)(hook, x, ctx), True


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
