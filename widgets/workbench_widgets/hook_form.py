"""Making a hook: a map of the model's layers and variables, and the fields that the chosen action needs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets

from .calls import Call, Given
from .hook_list import Entry, HookList
from .inputs import Input, array_kind, is_notebook_function, notebook_names
from .markup import Markup, Node, button, table
from .numbers import format_numbers, parse_numbers
from .parts import ErrorBox, Part, field, offer, row, sendable, set_visible
from .strengths import Strength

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
        self._on_change, self._is_open = on_change, False
        self._inputs: dict[str, Input] = {}
        self._followed = {name for name, value in self._vectors.items() if notebook_names().get(name) is value}
        self.sliders: dict[Entry, Strength] = {}  # of the steering hooks in the list
        self._sliders_row = ipywidgets.HBox().add_class("wb-strengths")
        self.errors = ErrorBox()
        self.list = HookList(self.errors, self._list_changed, self.edit)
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
        self._strength = Strength()
        self.strength = self._strength.number
        self.function = field(ipywidgets.Dropdown(description="Function"), 175)
        self.attach_button = ipywidgets.Button(description="Attach", button_style="primary")
        self.cancel_button = ipywidgets.Button(description="Cancel")
        self._fields = {name: getattr(self, name) for name in _FIELDS} | {"strength": self._strength}
        fields = row(*self._fields.values(), self.attach_button, self.cancel_button)
        self._form = ipywidgets.HBox([self.map, fields]).add_class("wb-form")
        super().__init__([self.list, self._sliders_row, self._form, self.errors])
        self.add_class("wb-section")

        if "post_mlp" in names:
            self.variable.value = "post_mlp"
        self._blank = {name: getattr(self, name).value for name in _FIELDS if name not in ("vector", "function")}
        for control in (self.action, self.variable, self.vector, self.layers):
            control.observe(self._update, "value")
        self.attach_button.on_click(self._attach)
        self.cancel_button.on_click(lambda _: self._cancel())
        self._set_open(False)

    def edit(self, entry: Entry | None = None) -> None:
        """Open the form: blank for a new hook, or with the values of one to change."""
        self._editing, values = entry, self._blank
        if entry is not None and entry.variable in self.variable.options:
            form = {"action": entry.action, "variable": entry.variable, "layers": format_numbers(entry.layers or ())}
            values = values | form | (entry.form or {})
        for name in self._blank:
            getattr(self, name).value = values[name]
        self._offer(values.get("vector"), values.get("function"))
        self._update()
        self.attach_button.description = "Attach" if entry is None else "Apply"
        self._set_open(True)

    def notebook_changed(self) -> None:
        """An open form offers what the last cell has defined."""
        if self._is_open:
            self._update()

    def _set_open(self, is_open: bool) -> None:
        self._is_open, self._editing = is_open, self._editing if is_open else None
        set_visible(self._form, is_open)

    def _list_changed(self) -> None:
        if self._editing is not None and self._editing not in self.list.entries:
            self._cancel()
        steering = [entry for entry in self.list.entries if entry.strength is not None]
        old, self.sliders = self.sliders, {entry: self.sliders.get(entry) or self._slider(entry) for entry in steering}
        self._sliders_row.children = list(self.sliders.values())
        for entry in old.keys() - self.sliders.keys():
            old[entry].close()
        self._on_change()

    def _slider(self, entry: Entry) -> Strength:
        def changed(change: Any) -> None:
            if entry is self._editing:
                self.strength.value = change.new
            self.list.set_strength(entry, change.new)

        strength = Strength(entry.strength or 0.0)
        where = f", layer {format_numbers(entry.layers)}" if entry.layers else ""
        name = sendable(entry.detail).replace("$", "\uff04")  # a label typesets $...$
        strength.slider.description = f"Strength of {name if len(name) <= 28 else name[:27] + '…'}{where}"
        strength.slider.layout.width = "270px"
        strength.number.observe(changed, "value")
        return strength

    @property
    def _offered(self) -> dict[str, Any]:
        """A vector that was given under its name in the notebook follows that name."""
        return notebook_names() | {name: x for name, x in self._vectors.items() if name not in self._followed}

    def _input(self, name: str, what: str) -> Input:
        return self._inputs.setdefault(f"{what} {name}", Input(name, partial(self._read, name, what)))

    def _read(self, name: str, what: str) -> Any:
        value = self._offered.get(name)
        if not (callable(value) if what == "function" else array_kind(value) or isinstance(value, list | tuple)):
            raise ValueError(
                f"The notebook has no {what} {name} any more. Define it again, or untick the hook that uses it."
            )
        return value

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
            action = self.action.value
            self._offer(self.vector.value, self.function.value)
            is_shown = {
                "layers": bool(self._description.layers[self.variable.value]),
                "heads": action == "ablate" and self._heads > 0,
                "neurons": action == "ablate" and "neuron" in self._dims,
                "function": action == "function",
                **dict.fromkeys(("vector", "strength"), action == "steer"),
                **dict.fromkeys(("toward", "away"), action == "steer" and self.vector.value == _TEXTS),
            }
            for name, visible in is_shown.items():
                set_visible(self._fields[name], visible)
            self.map.show(self._map())

    def _offer(self, vector: str | None, function: str | None) -> None:
        """Fill both lists, and select these names. That of the hook being edited stays, even if it has gone."""
        offered, width, entry = self._offered, tuple(self._dims.values())[-1:], self._editing
        vectors = [name for name, x in offered.items() if name in self._vectors or _is_vector(x, width)]
        functions = [name for name, x in offered.items() if _is_hook(x)]
        for action, key, names in (("steer", "vector", vectors), ("function", "function", functions)):
            if entry is not None and entry.action == action and (own := (entry.form or {}).get(key)):
                names += [own] * (own not in names)
        offer(self.vector, [*((name, name) for name in vectors), ("between two texts", _TEXTS)], vector)
        offer(self.function, [(name, name) for name in functions], function)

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

    def _cancel(self) -> None:
        self.errors.clear()
        self._set_open(False)

    def _attach(self, _: object) -> None:
        if not self._is_open:  # the second click of a double click
            return
        with self.errors.catching():
            action, variable, layers = self.action.value, self.variable.value, self._chosen_layers()
            listed = None if layers is None else list(layers)
            makers = {"ablate": self._ablation, "steer": self._steering, "function": self._function}
            call, detail = makers[action](variable, listed) if action in makers else (None, "")
            form = {name: getattr(self, name).value for name in _FIELDS}
            self.list.add(Entry(action, variable, layers, call, detail, form), self._editing)
            self._set_open(False)

    def _ablation(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        units, sizes = {}, {"head": self._heads, "neuron": self._dims.get("neuron")}
        for unit, size in sizes.items():
            if size and (chosen := parse_numbers(getattr(self, f"{unit}s").value, unit, range(size))):
                units[f"{unit}s"] = list(chosen)
        detail = ", ".join(f"{unit} {format_numbers(chosen)}" for unit, chosen in units.items())
        return Call("ablate", variable, layers=layers, **units), detail

    def _steering(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        name, strength = self.vector.value, self.strength.value
        vector: Call | Input
        if name == _TEXTS:
            texts = [self.toward.value, self.away.value]
            if not all(texts):
                raise ValueError("Write both texts. The vector is the difference between their last tokens.")
            options = {"layers": layers, "tokens": "last", "labels": {"toward": [True, False]}, "progress": False}
            acts = Call("capture", self._model, texts, variable, **options)
            vector, name = Call("difference_of_means", acts, "toward"), f"{texts[0]!r} - {texts[1]!r}"
        else:
            vector = self._input(name, "vector")
            value, sizes = vector.read(), tuple(self._dims.values())
            shape = tuple(getattr(value, "shape", None) or [len(value)])
            if shape[-1:] != sizes[-1:]:  # the hook checks the rest, but only once it runs
                dims = (
                    ", ".join(f"{dim} ({size})" if size else dim for dim, size in self._dims.items()) or "no features"
                )
                raise ValueError(
                    f"The vector {name!r} has shape {shape}, but {variable} has {dims}. "
                    "Choose a variable of the vector's size."
                )
        return Call("steer", variable, vector, layers=layers, strength=strength), name

    def _function(self, variable: str, layers: list[int] | None) -> tuple[Call, str]:
        if (name := self.function.value) is None:
            raise ValueError(
                "The notebook has no function of two arguments. Run a cell with `def my_hook(x, ctx): ...`."
            )
        return Call("Hook", variable, self._input(name, "function"), layers=layers), name

    def close(self) -> None:
        self._vectors, self._inputs = {}, {}
        super().close()


def _is_vector(value: Any, width: tuple[int, ...]) -> bool:
    return (
        array_kind(value) is not None
        and value.shape[-1:] == width
        and (value.ndim == 1 or (getattr(value, "dims", "?")[0] == "layer" and value.ndim == 2))
    )


def _is_hook(value: Any) -> bool:
    if not is_notebook_function(value):
        return False
    try:
        inspect.signature(value).bind(None, None)
    except TypeError:
        return False
    return True
