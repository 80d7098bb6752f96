"""Fit an edit's values to the tensor that it is called on, whose axes depend on the variable and on the batch."""

import numpy as np
import torch
from torch import Tensor

from ...transfers import to_device
from ...variables.names import V
from ...variables.selection import Positions
from ..context import HookContext


def precise(values: Tensor, x: Tensor) -> Tensor:
    """On the device of `x`, in float32 or wider. An edit of a 16-bit model is then rounded only once."""
    return to_device(values, x.device, torch.promote_types(x.dtype, torch.float32))


def token_shape(x: Tensor, ctx: HookContext) -> tuple[int, ...]:
    if ctx.variable.has_heads:
        return x.shape[1], x.shape[3]
    return () if ctx.variable.dims == () else tuple(x.shape[2:] or x.shape[-1:])


def for_one_token(values: Tensor, x: Tensor, ctx: HookContext) -> Tensor:
    """One token's worth of a variable, with its axes placed to broadcast against `x`."""
    variable, expected = ctx.variable, token_shape(x, ctx)
    while values.ndim > len(expected) and values.shape[0] == 1:
        values = values[0]
    if values.shape not in (expected, expected[-1:]):
        raise ValueError(f"The vector has shape {tuple(values.shape)}, but one token of {variable} has {expected}.")
    return values[:, None] if variable.has_heads and values.ndim == 2 else values


def along_tokens(values: Tensor, x: Tensor, ctx: HookContext) -> Tensor:
    """(batch, position, ...) values, placed to broadcast against `x`. A module may have joined those two axes."""
    if ctx.variable.has_token_axes(x, ctx.tokens.shape):
        return ctx.along_tokens(values)
    if x.shape[:1] != (ctx.tokens.mask.numel(),):
        raise ValueError(f"This edit needs a value for each token, and {ctx.variable} has shape {tuple(x.shape)}.")
    values = to_device(values, x.device).expand(*ctx.tokens.shape, *values.shape[2:]).flatten(0, 1)
    return values.view(len(values), *[1] * (x.ndim - values.ndim), *values.shape[1:])


def samples_of(ctx: HookContext) -> Tensor:
    """The number of each token's sample. It broadcasts against `ctx.positions`."""
    samples = ctx.tokens.samples.to(ctx.like.device)
    return samples[:, : ctx.tokens.shape[1] - ctx.variable.looks_ahead]


def places_of(ctx: HookContext) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the host, as (batch, position): each token's sample, its position, and the length of its prompt."""
    known, width = ctx.tokens.on_host, ctx.tokens.shape[1] - ctx.variable.looks_ahead
    samples, positions, lengths = np.broadcast_arrays(known.samples, known.positions, known.prompt_lengths)
    return samples[:, :width], positions[:, :width], lengths[:, :width]


def chosen_on_host(positions: Positions, ctx: HookContext) -> np.ndarray:
    """(batch, position), like `places_of`."""
    return ctx.tokens.chosen_on_host(positions)[:, : ctx.tokens.shape[1] - ctx.variable.looks_ahead]


def for_each_token(rows: Tensor, index: np.ndarray | None, x: Tensor, ctx: HookContext, what: str) -> Tensor:
    """`rows[index]` for a (batch, position) index, or else the one row for all, placed to broadcast against `x`."""
    has_keys, rows = ctx.variable.has_keys and rows.ndim > 1, _fitted(rows, x, ctx, what)
    if has_keys:
        rows = rows[..., : ctx.tokens.key_positions.shape[1]]
    if index is None and not ctx.variable.has_heads:
        return to_device(rows[0], x.device, x.dtype)
    chosen = rows[None] if index is None else rows[to_device(index, rows.device)]
    values = along_tokens(to_device(chosen, x.device, x.dtype), x, ctx)
    return _at_keys(values, ctx) if has_keys else values


def _fitted(rows: Tensor, x: Tensor, ctx: HookContext, what: str) -> Tensor:
    """(row, ...) values with the axes of one token of `x`. A row may be one number, or one head's worth for all."""
    expected, given = token_shape(x, ctx), tuple(rows.shape[1:])
    if given and ctx.variable.has_keys:  # there may be any number of them
        expected = *expected[:-1], given[-1]
    # A capture is as wide as its widest layer, and holds NaN beyond the others.
    for axis, size in enumerate(reversed(expected[len(expected) - len(given) :]), 1):
        if (spare := rows.shape[-axis] - size) > 0 and rows.narrow(-axis, size, spare).isnan().all():
            rows = rows.narrow(-axis, 0, size)
    if rows.shape[1:] not in (expected, expected[-1:], ()):
        raise ValueError(f"One token of {what} has shape {given}, but one of {ctx.variable} has {expected}.")
    return rows.reshape(len(rows), *[1] * (len(expected) - len(given)), *rows.shape[1:])


def _at_keys(values: Tensor, ctx: HookContext) -> Tensor:
    """From keys by position to the keys of this batch. Padding, and keys that the values lack, get no attention."""
    keys = ctx.key_positions[:, None, None]
    is_held = (keys >= 0) & (keys < values.shape[-1])
    values = values.take_along_dim(keys.where(is_held, 0), -1)
    unseen = 0 if ctx.variable == V.ATTN_PROBS else torch.finfo(values.dtype).min
    return values.where(is_held & (values > -torch.inf), unseen)
