"""Making a hook: a map of the model's layers and variables, and the fields that the chosen action needs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from .calls import Call, Given, notebook_names
from .hook_list import Entry, HookList
from .markup import Markup, Node, button, table
from .numbers import format_numbers, parse_numbers
from .parts import ErrorBox, Part, field, offer, row, set_visible

_TEXTS = ""  # in place of a vector's name
_HEADS = "attn_weighted_values"
_FIELDS = ("action", "variable", "layers", "heads", "neurons", "vector", "toward", "away", "strength", "function")


def ablation_of(heads: list[list[int]]) -> Entry:
    """For (layer, head) pairs."""
    pairs, layers = sorted(map(tuple, heads)), sorted({layer for layer, _ in heads})
    form = (
        {"layers": str(layers[0]), "heads": format_numbers([head for _, head in pairs])} if len(layers) == 1 else None
    )
    named = (f"{layer}.{head}" if len(layers) > 1 else str(head) for layer, head in pairs)
    detail = f"head{'s' * (len(pairs) > 1)} {', '.join(named)}"
    return Entry("ablate", _HEADS, tuple(layers), Call("ablate", _HEADS, heads=pairs), detail, form)


class HookForm(Part):
    """`description` is the model's `wb.describe`. `vectors` join those of the notebook."""

    def __init__(
        self, model: Given, description: Any, vectors: Mapping[str, Any], on_change: Callable[[], None]
    ) -> None:
        self._model, self._description, self._vectors = model, description, dict(vectors)
        self._editing: Entry | None = None
        self._offered: dict[str, Any] = {}
        self.errors = ErrorBox()
        self.list = HookList(self.errors, on_change, self.edit)
        self.map = Markup(self.errors, place=self._place)
        names = [str(name) for name in description.variables]
        actions = ["capture", "ablate", "steer", "function"]
        self.action = field(ipywidgets.Dropdown(description="Action", options=actions), 95)
        self.variable = field(ipywidgets.Dropdown(description="Variable", options=names), 190)
        self.layers = field(ipywidgets.Text(description="Layers", placeholder="all, or 0-3, 7"), 110)
        self.heads = field(ipywidgets.Text(description="Heads", placeholder="all, or 6, 9"), 110)
        self.neurons = field(ipywidgets.Text(description="Neurons", placeholder="all, or 0-99"), 110)
        self.vector = field(ipywidgets.Dropdown(description="Vector"), 175)
        self.toward = field(ipywidgets.Text("I love it", description="Toward"), 140)
        self.away = field(ipywidgets.Text("I hate it", description="Away from"), 140)
        self.strength = field(ipywidgets.FloatText(1.0, description="Strength"), 75)
        self.function = field(ipywidgets.Dropdown(description="Function"), 175)
        self.attach_button = ipywidgets.Button(description="Attach", button_style="primary")
        self.cancel_button = ipywidgets.Button(description="Cancel")
        fields = row(*(getattr(self, name) for name in _FIELDS), self.attach_button, self.cancel_button)
        self._form = ipywidgets.HBox([self.map, fields]).add_class("wb-form")
        super().__init__([self.list, self._form, self.errors])
        self.add_class("wb-section")

        if "post_mlp" in names:
            self.variable.value = "post_mlp"
        for control in (self.action, self.variable, self.vector, self.layers):
            control.observe(self._update, "value")
        self.attach_button.on_click(self._attach)
        self.cancel_button.on_click(self._cancel)
        set_visible(self._form, False)

    def edit(self, entry: Entry | None = None) -> None:
        """For a new hook, or to change one."""
        self._editing, self._offered = entry, notebook_names() | self._vectors
        self._update()
        if entry is not None and entry.variable in self.variable.options:
            form = {"action": entry.action, "variable": entry.variable, "layers": format_numbers(entry.layers or ())}
            for name, value in (form | (entry.form or {})).items():
                control = getattr(self, name)
                if name not in ("vector", "function") or value in dict(control.options).values():
                    control.value = value
        self.attach_button.description = "Attach" if entry is None else "Apply"
        set_visible(self._form, True)

    @property
    def _dims(self) -> Mapping[str, int]:
        return self._description.dims[self.variable.value]

    @property
    def _heads(self) -> int:
        return self._dims.get("head") or self._dims.get("kv_head") or 0

    def _chosen_layers(self) -> tuple[int, ...] | None:
        available = self._description.layers[self.variable.value]
        return parse_numbers(self.layers.value, "layer", available) if available else None

    def _place(self, variable: str, layer: int | None) -> None:
        """A click on the map: a name means all its layers, and a cell joins or leaves those chosen in its row."""
        try:
            chosen = set(self._chosen_layers() or ()) if variable == self.variable.value else set()
        except ValueError:
            chosen = set()
        self.variable.value = variable
        self.layers.value = "" if layer is None else format_numbers(sorted(chosen ^ {layer}))

    def _update(self, _: object = None) -> None:
        with self.errors.catching():
            action, width = self.action.value, tuple(self._dims.values())[-1:]
            fitting = [name for name, x in self._offered.items() if name in self._vectors or _is_vector(x, width)]
            offer(self.vector, [*((name, name) for name in fitting), ("between two texts", _TEXTS)], self.vector.value)
            offer(
                self.function, [(name, name) for name, x in self._offered.items() if _is_hook(x)], self.function.value
            )
            is_shown = {
                "layers": bool(self._description.layers[self.variable.value]),
                "heads": action == "ablate" and self._heads > 0,
                "neurons": action == "ablate" and "neuron" in self._dims,
                "function": action == "function",
                **dict.fromkeys(("vector", "strength"), action == "steer"),
                **dict.fromkeys(("toward", "away"), action == "steer" and self.vector.value == _TEXTS),
            }
            for name, visible in is_shown.items():
                set_visible(getattr(self, name), visible)
            self.map.show(self._map())

    def _map(self) -> Node:
        layers_of = {str(name): layers for name, layers in self._description.layers.items()}
        every = sorted({layer for layers in layers_of.values() for layer in layers})
        try:
            chosen = self._chosen_layers() or every
        except ValueError:  # still being typed
            chosen = []

        def cell(variable: str, layer: int) -> Node | None:
            if layer not in layers_of[variable]:
                return None
            hooked = [e for e in self.list.entries if e.variable == variable and layer in (e.layers or every)]
            name, is_chosen = f"{variable}, layer {layer}", variable == self.variable.value and layer in chosen
            tip = "\n".join([name, *(entry.label for entry in hooked)])
            options = {"aria_label": name, "aria_pressed": is_chosen, "tip": tip}
            return button("•" * bool(hooked), "place", variable, layer, style="wb-place", **options)

        def name(variable: str) -> Node:
            sizes = ", ".join(f"{dim} {size or ''}".strip() for dim, size in self._description.dims[variable].items())
            return button(variable, "place", variable, None, aria_pressed=variable == self.variable.value, tip=sizes)

        rows = ([name(variable), *(cell(variable, layer) for layer in every)] for variable in layers_of)
        return table(["layer", *every], rows, "wb-map")

    def _cancel(self, _: object) -> None:
        self.errors.clear()
        set_visible(self._form, False)

    def _attach(self, _: object) -> None:
        with self.errors.catching():
            action, variable, layers = self.action.value, self.variable.value, self._chosen_layers()
            listed = None if layers is None else list(layers)
            makers = {"ablate": self._ablation, "steer": self._steering, "function": self._function}
            call, detail = makers[action](variable, listed) if action in makers else (None, "")
            form = {name: getattr(self, name).value for name in _FIELDS}
            self.list.add(Entry(action, variable, layers, call, detail, form), self._editing)
            self._editing = None
            set_visible(self._form, False)

    def _ablation(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        units, sizes = {}, {"head": self._heads, "neuron": self._dims.get("neuron")}
        for unit, size in sizes.items():
            if size and (chosen := parse_numbers(getattr(self, f"{unit}s").value, unit, range(size))):
                units[f"{unit}s"] = list(chosen)
        detail = ", ".join(f"{unit} {format_numbers(chosen)}" for unit, chosen in units.items())
        return Call("ablate", variable, layers=layers, **units), detail

    def _steering(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        name, strength = self.vector.value, self.strength.value
        vector: Call | Given
        if name == _TEXTS:
            texts = [self.toward.value, self.away.value]
            if not all(texts):
                raise ValueError("Write both texts. The vector is the difference between their last tokens.")
            acts = Call(
                "capture", self._model, texts, variable, layers=layers, tokens="last", labels={"toward": [True, False]}
            )
            vector, name = Call("difference_of_means", acts, "toward"), f"{texts[0]!r} - {texts[1]!r}"
        else:
            vector = Given(self._offered[name])
            shape, sizes = (
                tuple(getattr(vector.value, "shape", None) or [len(vector.value)]),
                tuple(self._dims.values()),
            )
            if shape[-1:] != sizes[-1:]:  # the hook checks the rest, but only once it runs
                dims = (
                    ", ".join(f"{dim} ({size})" if size else dim for dim, size in self._dims.items()) or "no features"
                )
                raise ValueError(
                    f"The vector {name!r} has shape {shape}, but {variable} has {dims}. "
                    "Choose a variable of the vector's size."
                )
        return Call("steer", variable, vector, layers=layers, strength=strength), f"{strength:g} \u00d7 {name}"

    def _function(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        if (name := self.function.value) is None:
            raise ValueError(
                "The notebook has no function of two arguments. Run a cell with `def my_hook(x, ctx): ...`."
            )
        return Call("Hook", variable, Given(self._offered[name], latest=name), layers=layers), name

    def close(self) -> None:
        self._offered, self._vectors = {}, {}
        super().close()


def _is_vector(value: Any, width: tuple[int, ...]) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__} & {"Tensor", "ndarray", "DataArray"}
    return (
        bool(kinds)
        and value.shape[-1:] == width
        and (value.ndim == 1 or (getattr(value, "dims", "?")[0] == "layer" and value.ndim == 2))
    )


def _is_hook(value: Any) -> bool:
    if not inspect.isfunction(value) or value.__module__ != "__main__":
        return False
    try:
        inspect.signature(value).bind(None, None)
    except TypeError:
        return False
    return True
