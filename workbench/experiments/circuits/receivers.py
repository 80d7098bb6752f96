"""The inputs that read the stream. Each class is a group of them, which can each be given a stream of their own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...anatomy.columns import Columns
from ...anatomy.readout import Norm, plain_matrix
from ...hooks.passes import differentiable
from ...transfers import to_device
from ...variables.variable import Point
from .senders import Keep, matrix_of
from .tapping import Tapping


@dataclass(frozen=True)
class Changes:
    """It is called when the pass has come so far, and gives (unit, token, hidden)."""

    make: Callable[[], Tensor]
    firsts: np.ndarray  # for each unit, the index of the first one whose change is known to be the same

    def __call__(self) -> Tensor:
        return self.make()


@dataclass
class Watched:
    """A pass fills it in: the `leaves` whose gradients are needed, and other values. All have their tokens first."""

    leaves: dict[Any, Tensor] = field(default_factory=dict)
    values: dict[Any, Tensor] = field(default_factory=dict)

    def leaf(self, x: Tensor, key: Any = None) -> Tensor:
        self.leaves[key] = differentiable(x)
        return self.leaves[key].clone()  # the model may write over it


@dataclass(frozen=True)
class Receivers:
    """The base class is the input of the logits, which is the stream itself."""

    names: tuple[str, ...]
    stream: Point

    def read(self, tapping: Tapping, keep: Keep) -> None:
        """Have the pass call `keep` with the stream that they read."""
        tapping.after(self.stream, lambda x: keep(x.clone()))

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        """Prepare the pass for a backward pass, without changing what it computes."""
        tapping.after(self.stream, watched.leaf)

    def gradients(self, model: nn.Module, values: dict[Any, Tensor], slopes: dict[Any, Tensor]) -> Tensor:
        """(unit, token, hidden): the gradient at each one's own copy of the stream, from those of the leaves.

        If the corrupt run is the only one with gradients, `values` also has the senders' changes, as "arriving".
        """
        return slopes[None][None]

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        """Have all of them read `base` in place of the stream, and these units `base` plus their change."""
        tapping.after(self.stream, lambda _: _changed(base, units, changes))


@dataclass(frozen=True)
class BranchInput(Receivers):
    """The one input of a branch. Its norm is run once more, since a parallel branch may share that module."""

    norm: str | None
    entry: Point

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        streams: list[Tensor] = []
        self.read(tapping, streams.append)
        self._enter(tapping, lambda: watched.leaf(streams.pop()))

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        self._enter(tapping, lambda: _changed(base, units, changes))

    def _enter(self, tapping: Tapping, stream: Callable[[], Tensor]) -> None:
        normed = self._norm_in(tapping.model)
        tapping.before(self.entry, lambda x: to_device(normed(stream()[None])[0], x.device, x.dtype))

    def _norm_in(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return torch.clone if self.norm is None else model.get_submodule(self.norm).forward


@dataclass(frozen=True)
class HeadInputs(BranchInput):
    """The queries, keys and values of a layer's heads. Each is some `columns` of a projection's output.

    The model runs once for all heads. A head's own gradient is made afterwards, from that of its columns.
    """

    columns: tuple[Columns, ...]
    linear_part: Norm | None  # of the norm
    epsilon: float

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        def project(path: str, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            output = forward(*args, **kwargs)
            return watched.leaf(output.flatten(0, -2), path).view_as(output)

        self.read(tapping, lambda x: watched.values.update(stream=x.detach()))
        tapping.wrappers |= {part.path: partial(project, part.path) for part in self.columns}

    def gradients(self, model: nn.Module, values: dict[Any, Tensor], slopes: dict[Any, Tensor]) -> Tensor:
        stream, norm = values["stream"], self.linear_part
        matrices = {path: to_device(matrix_of(model, path, stream.shape[1]), stream.device) for path in slopes}
        if norm is not None:
            stream = stream - stream.mean(-1, keepdim=True) if norm.centres else stream
            scales = (stream.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
            norm = Norm(to_device(norm.gain, stream.device, stream.dtype), norm.centres)
            matrices = {path: norm.before(matrix.to(stream.dtype)) for path, matrix in matrices.items()}
            slopes = {path: slope * scales for path, slope in slopes.items()}
        gradients = stream.new_empty(len(self.names), *stream.shape)
        for part, out in zip(self.columns, gradients.split([len(part.index) for part in self.columns]), strict=True):
            slope, matrix = (_by_head(x[part.path], part.index).to(stream.dtype) for x in (slopes, matrices))
            torch.bmm(slope, matrix.mT, out=out)
        if norm is not None:  # it undoes any change along the stream itself
            direction = stream * scales / stream.shape[1] ** 0.5
            along = torch.bmm(gradients.transpose(0, 1), direction[..., None])
            gradients.addcmul_(along.transpose(0, 1), direction, value=-1)
        return gradients

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        model, normed, differences = tapping.model, self._norm_in(tapping.model), list[Tensor]()

        def enter(x: Tensor) -> Tensor:
            shared = normed(base[None])
            if len(units):
                differences.append(normed(changes().add_(base).to(base.dtype)) - shared)
            return to_device(shared[0], x.device, x.dtype)

        def project(path: str, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            output, first = forward(x, *args, **kwargs), 0
            for part in self.columns:
                start, stop = units.searchsorted([first, first + len(part.index)]).tolist()
                if part.path == path and start < stop:
                    index = part.index[units[start:stop] - first]
                    own = to_device(differences[0][start:stop], output.device, output.dtype)
                    added = _projected(model.get_submodule(path), forward, own, index).transpose(0, 1)
                    output = output.index_add(
                        -1, to_device(index.flatten(), output.device), added.reshape(*output.shape[:-1], -1)
                    )
                first += len(part.index)
            return output

        tapping.before(self.entry, enter)
        tapping.wrappers |= {part.path: partial(project, part.path) for part in self.columns}


@dataclass(frozen=True)
class EditsInput(Receivers):
    """What the user's hooks at a point of the stream are given. The stream goes on with their change added."""

    def read(self, tapping: Tapping, keep: Keep) -> None:
        tapping.before(self.stream, lambda x: keep(x.clone()))

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        self._give(tapping, watched.leaf)

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        self._give(tapping, lambda _: _changed(base, units, changes))

    def _give(self, tapping: Tapping, make: Callable[[Tensor], Tensor]) -> None:
        offsets: list[Tensor] = []

        def give(x: Tensor) -> Tensor:
            offsets.append(x - (given := make(x)))
            return given

        tapping.before(self.stream, give)
        tapping.after(self.stream, lambda edited: edited + offsets.pop())


def _changed(base: Tensor, units: np.ndarray, changes: Changes) -> Tensor:
    return (base + changes()[0]).to(base.dtype) if len(units) else base.clone()


def _by_head(x: Tensor, index: Tensor) -> Tensor:
    """Of (row, output), the columns (head, head_dim), as (head, row, head_dim). It is a view if they lie in order."""
    first, count = int(index[0, 0]), index.numel()
    is_in_order = torch.equal(index.flatten(), torch.arange(first, first + count, device="cpu"))
    taken = x[:, first : first + count] if is_in_order else x[:, to_device(index.flatten(), x.device)]
    return taken.unflatten(1, index.shape).transpose(0, 1)


def _projected(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, index: Tensor) -> Tensor:
    """(head, token, head_dim): each head's columns of the projection of its own input, without the bias."""
    if (matrix := plain_matrix(module)) is not None:
        return x @ _by_head(matrix, index).to(x.dtype)
    bias, columns = forward(torch.zeros_like(x[:1, :1])), to_device(index, x.device)
    return torch.cat([(forward(own[None]) - bias)[..., at] for own, at in zip(x, columns, strict=True)])
