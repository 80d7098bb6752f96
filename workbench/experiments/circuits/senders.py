"""The nodes that add to the stream. Each class is a group of nodes that a pass computes together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...anatomy.matrices import read_from
from ...anatomy.readout import plain_matrix, read_matrix
from ...anatomy.sites import HeadOutputs
from ...transfers import to_device
from ...variables.variable import Point
from .tapping import Tapping

type Keep = Callable[[Tensor], None]
type Units = Tensor | slice  # some nodes of a group


@dataclass(frozen=True)
class Senders:
    """A pass gives their *value*, with a row for each token. It may be smaller than their outputs, which are linear in
    it. `width` is its size for one token.
    """

    names: tuple[str, ...]
    width: int

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        """Have the pass call `keep` with their value, which nothing will write over."""
        raise NotImplementedError

    def write_outputs(self, model: nn.Module, value: Tensor, units: Units, out: Tensor) -> None:
        """Fill (unit, token, hidden) with what these nodes add to the stream for a value, or a difference of two."""
        out.copy_(value.view(len(value), len(self.names), -1)[:, on(value, units)].transpose(0, 1))


@dataclass(frozen=True)
class AtPoint(Senders):
    """Their outputs are a variable: the embedding, what a branch adds, or `head_output`."""

    point: Point

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        tapping.after(self.point, lambda x: keep(x.detach().clone(memory_format=torch.contiguous_format)))


@dataclass(frozen=True)
class Heads(Senders):
    """Their value is the input of attention's output projection, which is as large as one head's output."""

    site: HeadOutputs

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        def project(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            keep(x.detach().reshape(-1, self.site.heads, self.site.head_dim))
            return forward(x, *args, **kwargs)

        tapping.wrappers[self.site.path] = project

    def write_outputs(self, model: nn.Module, value: Tensor, units: Units, out: Tensor) -> None:
        matrix = matrix_of(model, self.site.path, self.width).unflatten(0, (self.site.heads, -1))
        value = value[:, on(value, units)] * self.site.scale
        value, matrix = (to_device(x, out.device, out.dtype) for x in (value, matrix[on(matrix, units)]))
        torch.bmm(value.transpose(0, 1), matrix, out=out)


@dataclass(frozen=True)
class EditsChange(Senders):
    """What the user's hooks at a point of the stream add to it."""

    point: Point

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        given: list[Tensor] = []
        tapping.before(self.point, lambda x: given.append(x.detach()))
        tapping.after(self.point, lambda x: keep(x.detach() - given.pop()))


def on(x: Tensor, units: Units) -> Units:
    """The units as an index of `x`, which costs its device no wait."""
    return units if isinstance(units, slice) else to_device(units, x.device)


def matrix_of(model: nn.Module, path: str, inputs: int) -> Tensor:
    """The matrix (input, output) of a projection."""
    module = model.get_submodule(path)
    return read_from(module, read_matrix, inputs) if plain_matrix(module) is None else read_matrix(module, inputs)
