"""The form that makes a hook: capture, ablate or steer a variable of this model."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
import numpy as np

import workbench as wb

from .hook_list import Capture
from .numbers import parse_numbers
from .parts import ErrorBox, field, row, set_visible


class HookForm(ipywidgets.VBox):
    """Shows only the fields that the chosen action and variable have, and hands each new hook to `on_attach`.

    `description` is the model's `wb.describe`, and `vectors` names the directions to steer with.
    """

    def __init__(
        self, description: Any, vectors: Mapping[str, Any], on_attach: Callable[["wb.Hook | Capture"], None]
    ) -> None:
        self._description = description
        self._vectors = dict(vectors)
        self._on_attach = on_attach

        names = [str(name) for name in description.variables]
        self.action = field(ipywidgets.Dropdown(description="Action", options=["capture", "ablate", "steer"]), 95)
        self.variable = field(ipywidgets.Dropdown(description="Variable", options=names), 200)
        self.layers = field(ipywidgets.Text(description="Layers", placeholder="all, or 0-3, 7"), 110)
        self.heads = field(ipywidgets.Text(description="Heads", placeholder="all, or 6, 9"), 110)
        self.neurons = field(ipywidgets.Text(description="Neurons", placeholder="all, or 0-99"), 110)
        self.vector = field(ipywidgets.Dropdown(description="Vector", options=list(self._vectors)), 130)
        self.strength = field(ipywidgets.FloatText(1.0, description="Strength"), 75)
        self.attach_button = ipywidgets.Button(description="Attach")
        self.errors = ErrorBox()
        fields = [self.action, self.variable, self.layers, self.heads, self.neurons, self.vector, self.strength]
        super().__init__([row(*fields, self.attach_button), self.errors])
        self.add_class("wb-stack")

        if "post_mlp" in names:
            self.variable.value = "post_mlp"
        self._show_fields()
        self.action.observe(self._show_fields, "value")
        self.variable.observe(self._show_fields, "value")
        self.attach_button.on_click(self._attach)

    @property
    def _dims(self) -> Mapping[str, int]:
        return self._description.dims[self.variable.value]

    @property
    def _heads(self) -> int:
        return self._dims.get("head") or self._dims.get("kv_head") or 0

    def _show_fields(self, _: object = None) -> None:
        with self.errors.catching():
            action = self.action.value
            set_visible(self.layers, bool(self._description.layers[self.variable.value]))
            set_visible(self.heads, action == "ablate" and self._heads > 0)
            set_visible(self.neurons, action == "ablate" and "neuron" in self._dims)
            set_visible(self.vector, action == "steer")
            set_visible(self.strength, action == "steer")

    def _attach(self, _: object) -> None:
        with self.errors.catching():
            available = self._description.layers[self.variable.value]
            layers = parse_numbers(self.layers.value, "layer", available) if available else None
            makers: dict[str, Callable] = {"capture": Capture, "ablate": self._ablation, "steer": self._steering}
            self._on_attach(makers[self.action.value](self.variable.value, layers))

    def _ablation(self, variable: str, layers: tuple[int, ...] | None) -> "wb.Hook":
        heads = neurons = None
        if self._heads:
            heads = parse_numbers(self.heads.value, "head", range(self._heads))
        if "neuron" in self._dims:
            neurons = parse_numbers(self.neurons.value, "neuron", range(self._dims["neuron"]))
        return wb.ablate(variable, layers=layers, heads=heads, neurons=neurons)

    def _steering(self, variable: str, layers: tuple[int, ...] | None) -> "wb.Hook":
        if self.vector.value is None:
            raise ValueError('Steering needs a vector from the notebook: Workbench(model, vectors={"name": vector}).')
        vector = self._vectors[self.vector.value]
        shape, sizes = tuple(np.shape(vector)), tuple(self._dims.values())
        if shape[-1:] != sizes[-1:]:  # the hook checks the rest, but only once it runs
            dims = ", ".join(f"{dim} ({size})" if size else dim for dim, size in self._dims.items()) or "no features"
            raise ValueError(
                f"The vector {self.vector.value!r} has shape {shape}, but {variable} has {dims}. "
                "Choose a variable of the vector's size."
            )
        return wb.steer(variable, vector, layers=layers, strength=self.strength.value)
