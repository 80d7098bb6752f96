"""A dictionary's nodes as senders and as receivers. With the error among them, they leave a plain pass as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...engine.scoring import gradients_of
from ...features.dictionary import block_rows
from ...transfers import to_device, wide
from ...variables.variable import Point
from .feature_split import Split
from .receivers import BranchInput, Changes, Receivers, Watched
from .senders import AtPoint, Keep, Senders, Units, on
from .tapping import Tapping


@dataclass(frozen=True)
class BeforeHooks(AtPoint):
    """For a variable whose features the hooks ablate."""

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        tapping.before(self.point, lambda x: keep(x.detach().clone()))


@dataclass(frozen=True)
class FeatureOutputs(Senders):
    """`point` is the dictionary's."""

    split: Split
    point: Point

    def watch(self, tapping: Tapping, keep: Keep) -> None:
        if self.names in tapping.listeners:  # each node has an input of its own, which the variable does not show
            tapping.listeners[self.names].append(keep)
            return
        read: list[Tensor] = []
        tap = tapping.before if self.split.is_ablated else tapping.after
        tap(self.point.source, lambda x: read.append(wide(x.detach()).clone()))
        tapping.after(self.point.written, lambda y: keep(torch.no_grad()(self.split.value)(read.pop(), y)))

    def write_outputs(self, model: nn.Module, value: Tensor, units: Units, out: Tensor) -> None:
        out.copy_(self.split.outputs(to_device(value, out.device, out.dtype))[on(out, units)])


@dataclass(frozen=True)
class FeatureInputs(Receivers):
    """An autoencoder's nodes, whose `stream` is the variable that it reads and writes."""

    split: Split

    def read(self, tapping: Tapping, keep: Keep) -> None:
        is_edited = self.split.is_ablated and self._written == self.stream
        (tapping.before if is_edited else tapping.after)(self.stream, lambda x: keep(x.clone()))

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        self.read(tapping, lambda x: watched.values.update(stream=x.detach()))
        tapping.after(self._written, lambda y: watched.leaf(y, "written"))

    @torch.enable_grad()
    def gradients(self, model: nn.Module, values: dict[Any, Tensor], slopes: dict[Any, Tensor]) -> Tensor:
        x, slope = values["stream"].detach().requires_grad_(), slopes["written"]
        through = self.split.gradients(x, slope, _clean_input(values, torch.clone))
        return _with_error(through, *gradients_of(self.split.left_of(x) * slope, [x]))

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        self._respond(tapping, base, units, changes, lambda x, _: self.split.value(x, self.split.left_of(x)))

    @property
    def _written(self) -> Point:
        return self.stream

    def _respond(
        self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes, value: Callable[..., Tensor]
    ) -> None:
        """Put the sum of the nodes in the written variable's place. `value(inputs, y)` is theirs for each input.

        A feature's activation can depend on all others, as under top-k, so each distinct input is encoded whole.
        """
        listeners = tapping.listeners[self.names] = []
        input_of = np.full(len(self.names), -1)
        input_of[units] = changes.firsts
        distinct, input_of = np.unique(input_of, return_inverse=True)
        by_column = input_of.repeat(self.split.sizes)

        def respond(y: Tensor) -> Tensor:
            moved = changes()[to_device(distinct[distinct >= 0], base.device)] + base if len(units) else base[None][:0]
            inputs = wide(torch.cat([base[None][: int(distinct[0] < 0)], moved.to(base.dtype)]))
            at_once = max(1, block_rows(self.split.sae.width, base.device) // len(base))
            values = torch.cat([value(some, y) for some in inputs.split(at_once)])
            own = values.gather(0, to_device(by_column, values.device).expand_as(values[:1]))[0]
            for keep in listeners:
                keep(own)
            return to_device(self.split.total(own), y.device, y.dtype)

        tapping.after(self._written, respond)


@dataclass(frozen=True)
class TranscoderInputs(FeatureInputs):
    """The features read the stream, through the MLP's `norm` if one is given. The error is the MLP less them."""

    mlp: BranchInput
    norm: str | None

    def watch(self, tapping: Tapping, watched: Watched) -> None:
        self.mlp.watch(tapping, watched)
        super().watch(tapping, watched)

    @torch.enable_grad()
    def gradients(self, model: nn.Module, values: dict[Any, Tensor], slopes: dict[Any, Tensor]) -> Tensor:
        normed = self._norm_in(model)
        copies = values["stream"].repeat(len(self.names) - 1, 1, 1).requires_grad_()
        entering = normed(copies)
        through = self.split.gradients(entering[0], slopes["written"], _clean_input(values, normed))
        (at_stream,) = gradients_of(entering * through, [copies])
        return _with_error(at_stream, self.mlp.gradients(model, values, slopes)[0])

    def feed(self, tapping: Tapping, base: Tensor, units: np.ndarray, changes: Changes) -> None:
        normed, changes = self._norm_in(tapping.model), Changes(cache(changes.make), changes.firsts)
        errors = np.flatnonzero(units == len(self.names) - 1) * 0
        self.mlp.feed(tapping, base, errors, Changes(lambda: changes()[-1:], errors))
        self._respond(tapping, base, units, changes, lambda inputs, y: self.split.value(normed(inputs), y))

    @property
    def _written(self) -> Point:
        return Point(self.split.sae.written, self.stream.layer)

    def _norm_in(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        if self.norm is None:
            return torch.clone
        forward = (module := model.get_submodule(self.norm)).forward
        like = next((weight for weight in module.parameters() if not weight.is_meta), None)
        return forward if like is None else lambda x: to_device(forward(x.to(like)), x.device, x.dtype)


@torch.no_grad()
def _clean_input(values: dict[Any, Tensor], normed: Callable[[Tensor], Tensor]) -> Tensor | None:
    return normed(values["stream"] + values["arriving"].sum(0, keepdim=True))[0] if "arriving" in values else None


def _with_error(through_features: Tensor, whole: Tensor) -> Tensor:
    return torch.cat([through_features, whole - through_features.sum(0, keepdim=True)])
