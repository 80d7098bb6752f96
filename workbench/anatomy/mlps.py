"""Each MLP as its matrices and its activation function, found by watching it and checked on its numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D
from transformers.activations import ACT2FN

from ..variables.names import V
from ..variables.variable import Point
from . import anatomy_of
from .models import transformer_in
from .readout import matrix_of
from .rounding import agree, tolerance
from .running import run_on
from .taps import Taps
from .trials import made_up_tokens, undisturbed

_ACTIVATIONS = ("relu", "relu2", "silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "mish", "leaky_relu")
_SPELLINGS = {"gelu_pytorch_tanh": ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"]}


@dataclass(frozen=True)
class Mlp:
    """Paths are inside the Hugging Face model. The results of `inputs`, end to end, are one or two *parts* of a value
    for each neuron. Part number `gate` goes through the activation, and the other one multiplies that."""

    layer: int
    inputs: tuple[str, ...]
    output: str
    activation: str
    gate: int

    def activate(self, parts: Tensor, spelling: str | None = None) -> Tensor:
        """(..., part, neuron) -> (..., neuron)"""
        active = _function(spelling or self.activation)(parts[..., self.gate, :])
        return active if parts.shape[-2] == 1 else active * parts[..., 1 - self.gate, :]

    def in_every_spelling(self, parts: Tensor) -> Tensor:
        """The same, with a first axis for the ways to write the activation, which round differently."""
        return torch.stack([self.activate(parts, name) for name in _SPELLINGS.get(self.activation, [self.activation])])


@cache
def _function(name: str) -> Callable[[Tensor], Tensor]:
    return ACT2FN[name]


def find_mlps(model: nn.Module) -> list[Mlp]:
    anatomy, root = anatomy_of(model), transformer_in(model)
    layers = sorted(set(anatomy.layers(V.PRE_MLP)) & set(anatomy.layers(V.POST_ACT)))
    if not layers:
        raise ValueError(f"This model has no MLP neurons to predict: {anatomy.why_missing(V.POST_ACT)}.")
    names = {module: path for path, module in root.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    paths = {path: module for path, module in model.named_modules() if module in names}
    values: dict[Point, Tensor] = {}
    calls: dict[str, tuple[Tensor, Tensor]] = {}

    def visit(point: Point, x: Tensor) -> Tensor:
        values[point] = x.flatten(0, -2).clone()
        return x

    def note(path: str, call: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result, module = call(x, *args, **kwargs), paths[path]
        if agree(result, F.linear(x, matrix_of(module), module.bias), tolerance(model)):
            calls[path] = x.flatten(0, -2).clone(), result.flatten(0, -2).clone()
        return result

    def trial() -> None:
        points = [Point(variable, layer) for variable in (V.PRE_MLP, V.POST_ACT) for layer in layers]
        taps = Taps(model, {point: anatomy.sites[point] for point in points}, (1, 7), visit)
        blocks = tuple(f"{anatomy.blocks[layer]}." for layer in layers)
        taps.wrappers = {path: partial(note, path) for path in paths if path.startswith(blocks)}
        with taps.installed():
            run_on(model, made_up_tokens(model, 1, 7))

    def explain(layer: int) -> Mlp:
        x, neurons = values[Point(V.PRE_MLP, layer)], values[Point(V.POST_ACT, layer)]
        inside = [path for path in calls if path.startswith(f"{anatomy.blocks[layer]}.")]
        own = [path for path in inside if anatomy.parts.get(path) == "MLP"]
        inputs, outputs = ([path for path in own if torch.equal(calls[path][0], seen)] for seen in (x, neurons))
        width = sum(calls[path][1].shape[1] for path in inputs)
        if len(outputs) == 1 and width in (neurons.shape[1], 2 * neurons.shape[1]):
            parts = torch.cat([calls[path][1] for path in inputs], 1).view(len(x), -1, neurons.shape[1])
            found = partial(Mlp, layer, tuple(names[paths[path]] for path in inputs), names[paths[outputs[0]]])
            options = [found(name, gate) for name in _ACTIVATIONS for gate in range(parts.shape[1])]
            best = min(options, key=lambda mlp: float((mlp.activate(parts) - neurons).float().norm()))
            if agree(best.activate(parts), neurons, tolerance(model)):
                return best
        raise ValueError(
            f"The MLP of layer {layer} is not one or two linear layers, a usual activation and another linear layer, "
            "so its neurons cannot be had one by one. If it has an adapter, merge that first."
        )

    undisturbed(model, trial)
    return [explain(layer) for layer in layers]
