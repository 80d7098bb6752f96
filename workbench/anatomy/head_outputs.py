"""What each head adds to the stream. No model computes this, so it is made from the output projection's input.

The model's own sum is left as it is, and an edit adds its difference to that. So reading changes no result.
"""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..transfers import wide
from ..variables.variable import Point
from .internals import torch_hooks_muted
from .readout import plain_matrix
from .running import evaluating
from .sites import HeadOutputs

if TYPE_CHECKING:
    from .taps import Taps


class HeadTap:
    """Shows one layer's `head_output` to the taps of a pass."""

    def __init__(self, taps: Taps, point: Point, site: HeadOutputs) -> None:
        self._taps, self._point, self._site = taps, point, site
        self._waiting: list[Tensor] = []  # the heads' shares, on their way to a norm

    def put_on(self, stack: ExitStack) -> None:
        """Its hooks come first, so that a hook on these modules by their paths sees what an edit of heads leaves."""
        for path, hook in ((self._site.path, self._after_projection), (self._site.norm, self._after_norm)):
            if path is not None:
                module = self._taps.model.get_submodule(path)
                stack.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))

    def _after_projection(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Tensor) -> Tensor | None:
        if not self._taps.is_running:
            return None
        shares = self._shares(module, args, kwargs)
        if self._site.norm is None:
            return self._visited(shares, output)
        self._waiting[:] = [shares]
        return None

    def _after_norm(self, norm: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Tensor) -> Tensor | None:
        """The norm divides every head's share by the size of their sum, and multiplies it by its gain."""
        if not self._taps.is_running:
            return None
        shares, given = self._waiting.pop().to(output.device), _first_argument(args, kwargs).to(output.device)
        with self._taps.aside():
            gain = wide(norm.forward(torch.ones_like(given[(slice(1),) * (given.ndim - 1)]))).flatten()
        gained, normed = (wide(x).reshape(len(shares), 1, shares.shape[2], -1) for x in (given * gain, output))
        size = gained.square().sum(-1, keepdim=True)
        ratio = (gained * normed).sum(-1, keepdim=True) / size.where(size > 0, 1)
        return self._visited((shares * gain * ratio).to(output.dtype), output)

    def _shares(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """(batch, head, position, hidden): the projection of each head's part of the input, without the bias."""
        x, site = _first_argument(args, kwargs), self._site
        if (matrix := plain_matrix(module)) is not None:
            by_head = x.to(matrix.device).reshape(-1, site.heads, site.head_dim).transpose(0, 1)
            shares = by_head @ matrix.unflatten(0, (site.heads, site.head_dim))
        else:  # an adapter, or weights that are quantised or elsewhere: the module runs once for each head
            owners = torch.arange(x.shape[-1], device=x.device) // site.head_dim + site.first_head
            options = kwargs if args else {key: value for key, value in kwargs.items() if value is not x}
            project = partial(_with_first_argument, module, args[1:], options)
            with self._taps.aside(), evaluating(module), torch_hooks_muted(module):
                bias = project(torch.zeros_like(x))
                shares = torch.stack([project(x.where(owners == head, 0)) - bias for head in range(site.heads)])
        return shares.reshape(site.heads, *self._taps.shape, -1).transpose(0, 1)

    def _visited(self, shares: Tensor, output: Tensor) -> Tensor | None:
        shown = shares if self._site.scale == 1 else shares * self._site.scale
        edited = self._taps.visit(self._point, shown)
        if edited is shown:
            return None
        change = (wide(edited) - wide(shown)).sum(1) / self._site.scale
        return (output + change.reshape(output.shape).to(output.device)).to(output.dtype)


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))


def _with_first_argument(module: nn.Module, rest: tuple[Any, ...], options: dict[str, Any], x: Tensor) -> Tensor:
    return module.forward(x, *rest, **options)
