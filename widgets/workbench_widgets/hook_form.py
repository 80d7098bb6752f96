"""Making a hook: a map of the model's layers and variables, and the fields that the chosen action needs."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets

from .calls import Call, Given
from .hook_list import Entry, HookList
from .inputs import Input, array_kind, is_capture, is_notebook_function, notebook_names
from .markup import Markup
from .model_map import model_map
from .numbers import format_numbers, parse_numbers
from .parts import ErrorBox, Part, field, offer, row, sendable, set_visible
from .spans import EditedTokens
from .strengths import Strength

_TEXTS = ""  # in place of the name of a vector or a capture
_HEADS = "attn_weighted_values"
_DIRECTION = ("vector", "toward", "away")
# The fields that each action may need, besides its variable and layers.
_ACTIONS = {
    "capture": (),
    "ablate": ("heads", "neurons", "method", "source", "texts", "edited"),
    "steer": (*_DIRECTION, "strength", "edited"),
    "replace": ("heads", "neurons", "source", "text", "edited"),
    "noise": ("heads", "neurons", "std", "seed", "edited"),
    "project_out": ("heads", *_DIRECTION, "edited"),
    "clamp": ("heads", *_DIRECTION, "value", "edited"),
    "function": ("function",),
}
_FIELDS = "action variable layers heads neurons method source texts text vector toward away strength value std seed"
_ABLATIONS: dict[str, dict[str, str]] = {
    "zeros": {},
    "the mean": {"method": "mean"},
    "the mean by position": {"method": "mean", "by": "position"},
    "the paired sample": {"method": "paired"},
    "another sample": {"method": "resample"},
}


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
    """`description` is the model's `wb.describe`. `vectors` join those of the notebook.

    `prompt` gives the text over whose tokens a span is picked.
    """

    def __init__(
        self,
        model: Given,
        description: Any,
        vectors: Mapping[str, Any],
        on_change: Callable[[], None],
        prompt: Callable[[], str],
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
        self.action = field(ipywidgets.Dropdown(description="Action", options=list(_ACTIONS)), 110)
        self.variable = field(ipywidgets.Dropdown(description="Variable", options=names), 190)
        self.layers = field(ipywidgets.Text(description="Layers", placeholder="all, or 0-3, 7"), 110)
        self.heads = field(ipywidgets.Text(description="Heads", placeholder="all, or 6, 9"), 110)
        self.neurons = field(ipywidgets.Text(description="Neurons", placeholder="all, or 0-99"), 110)
        self.method = field(ipywidgets.Dropdown(description="With", options=list(_ABLATIONS)), 185)
        self.source = field(ipywidgets.Dropdown(description="From"), 150)
        self.texts = field(ipywidgets.Textarea(description="Reference texts, one on each line", rows=3), 330)
        self.text = field(ipywidgets.Text(description="Text whose last token is taken"), 230)
        self.value = field(ipywidgets.FloatText(0, step=None, description="Value"), 80)
        self.std = field(ipywidgets.FloatText(0.1, step=None, description="Std"), 80)
        self.seed = field(ipywidgets.BoundedIntText(0, max=2**31 - 1, description="Seed"), 75)
        self.edited = EditedTokens(self.errors, model.value.tokenizer, prompt)
        self.vector = field(ipywidgets.Dropdown(description="Vector"), 175)
        self.toward = field(ipywidgets.Text("I love it", description="Toward"), 140)
        self.away = field(ipywidgets.Text("I hate it", description="Away from"), 140)
        self._strength = Strength()
        self.strength = self._strength.number
        self.function = field(ipywidgets.Dropdown(description="Function"), 175)
        self.attach_button = ipywidgets.Button(description="Attach", button_style="primary")
        self.cancel_button = ipywidgets.Button(description="Cancel")
        own = {name: getattr(self, name) for name in [*_FIELDS.split(), "function"]}
        self.controls = own | self.edited.controls
        self._fields = own | {"strength": self._strength, "edited": self.edited}
        fields = row(*self._fields.values(), self.attach_button, self.cancel_button)
        self._form = ipywidgets.HBox([self.map, fields]).add_class("wb-form")
        super().__init__([self.list, self._sliders_row, self._form, self.errors])
        self.add_class("wb-section")

        if "post_mlp" in names:
            self.variable.value = "post_mlp"
        self._lists = {"vector": self.vector, "source": self.source, "function": self.function}
        self._blank = {name: control.value for name, control in self.controls.items() if name not in self._lists}
        for control in (self.action, self.variable, self.vector, self.layers, self.method, self.source):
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
            self.controls[name].value = values[name]
        self._offer(values)
        self._update()
        self.attach_button.description = "Attach" if entry is None else "Apply"
        self._set_open(True)

    def refresh(self) -> None:
        """An open form offers what the last cell has defined, and the tokens of the prompt on show."""
        if self._is_open:
            self._update()

    def _set_open(self, is_open: bool) -> None:
        self._is_open, self._editing = is_open, self._editing if is_open else None
        set_visible(self._form, is_open)
        if not is_open:
            self.edited.picker.show("")  # or the page would keep an old prompt's tokens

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
        strength.slider.continuous_update = entry.on_strength is None  # or a drag would start many runs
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
        is_array = array_kind(value) or isinstance(value, list | tuple) or (what == "source" and is_capture(value))
        if not (callable(value) if what == "function" else is_array):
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
            self._offer({name: control.value for name, control in self._lists.items()})
            action, variable = self.action.value, self.variable.value
            has_source = action == "replace" or bool(_ABLATIONS[self.method.value])
            applies = {
                "layers": bool(self._description.layers[variable]),
                "heads": self._heads > 0,
                "neurons": "neuron" in self._dims,
                "source": has_source,
                **dict.fromkeys(("texts", "text"), has_source and self.source.value == _TEXTS),
                **dict.fromkeys(("toward", "away"), self.vector.value == _TEXTS),
            }
            needed = ("action", "variable", "layers", *_ACTIONS[action])
            for name, shown in self._fields.items():
                set_visible(shown, name in needed and applies.get(name, True))
            try:
                layers = self._chosen_layers()
            except ValueError:  # still being typed
                layers = ()
            self.map.show(model_map(self._description, self.list.entries, variable, layers))
            if "edited" in needed:
                self.edited.refresh()

    def _offer(self, wanted: Mapping[str, Any]) -> None:
        """Fill the lists, and select the `wanted` name of each. That of the hook being edited stays if it has gone."""
        offered, width, entry = self._offered, tuple(self._dims.values())[-1:], self._editing
        action, variable = self.action.value, self.variable.value
        fits = _are_directions if action == "project_out" else _is_vector
        vectors = [name for name, x in offered.items() if name in self._vectors or fits(x, width)]
        captures = [name for name, x in offered.items() if _holds(x, variable)]
        lists = {
            "vector": (vectors, [("between two texts", _TEXTS)]),
            "source": (captures + vectors * (action == "replace"), [("typed text", _TEXTS)]),
            "function": ([name for name, x in offered.items() if _is_hook(x)], []),
        }
        for key, (names, typed) in lists.items():
            is_used = entry is not None and key in _ACTIONS.get(entry.action, ())
            own = (entry.form or {}).get(key) if entry is not None and is_used else None
            listed = dict.fromkeys(filter(None, [*names, own]))
            offer(self._lists[key], [*((name, name) for name in listed), *typed], wanted.get(key))

    def _cancel(self) -> None:
        self.errors.clear()
        self._set_open(False)

    def _attach(self, _: object) -> None:
        if not self._is_open:  # the second click of a double click
            return
        with self.errors.catching():
            action, variable, layers = self.action.value, self.variable.value, self._chosen_layers()
            call, detail = self._hook(action, variable, None if layers is None else list(layers))
            form = {name: control.value for name, control in self.controls.items()}
            self.list.add(Entry(action, variable, layers, call, detail, form), self._editing)
            self._set_open(False)

    def _hook(self, action: str, variable: str, layers: list[int] | None) -> tuple[Call | None, str]:
        """The call that makes the hook, and the words for it in the list."""
        if action in ("capture", "function"):
            return (None, "") if action == "capture" else self._function(variable, layers)
        arguments: list[Any] = []
        options = self._units(action)
        details = [f"{unit} {format_numbers(chosen)}" for unit, chosen in options.items()]
        if "vector" in _ACTIONS[action] or action == "replace":
            values, name = (self._replacement if action == "replace" else self._direction)(variable, layers)
            arguments, details = [values], [*details, name]
        if action == "steer":
            options["strength"] = self.strength.value
        elif action == "clamp":
            arguments.append(self.value.value)
            details[-1] += f" to {self.value.value:.12g}"
        elif action == "noise":
            options |= {"std": self.std.value, "seed": self.seed.value}
            details.append(f"std {self.std.value:.12g}, seed {self.seed.value}")
        elif action == "ablate" and (method := _ABLATIONS[self.method.value]):
            reference, name = self._reference(variable, layers)
            options |= method | {"reference": reference}
            details.append(f"with {self.method.value} of {name}")
        positions, where = self.edited.positions()
        call = Call(action, variable, *arguments, layers=layers, positions=positions, **options)
        if action == "noise":
            call.run()  # it is quick, and a bad number is then refused while the form is open
        return call, ", ".join(filter(None, [*details, where]))

    def _units(self, action: str) -> dict[str, Any]:
        units, sizes = {}, {"head": self._heads, "neuron": self._dims.get("neuron")}
        for unit, size in sizes.items():
            name = f"{unit}s"
            if (
                size
                and name in _ACTIONS[action]
                and (chosen := parse_numbers(self.controls[name].value, unit, range(size)))
            ):
                units[name] = list(chosen)
        return units

    def _captured(self, texts: Any, variable: str, layers: list[int] | None, **options: Any) -> Call:
        return Call("capture", self._model, texts, variable, layers=layers, **options, progress=False)

    def _reference(self, variable: str, layers: list[int] | None) -> tuple[Call | Input, str]:
        if (name := self.source.value) != _TEXTS:
            return self._input(name, "source"), name
        if not (texts := [line for line in self.texts.value.splitlines() if line.strip()]):
            raise ValueError("Write the reference texts, or capture some in a cell and choose that capture under From.")
        return self._captured(texts, variable, layers), repr(texts)

    def _replacement(self, variable: str, layers: list[int] | None) -> tuple[Call | Input, str]:
        if (name := self.source.value) != _TEXTS:
            return self._input(name, "source"), f"with {name}"
        if not (text := self.text.value):
            raise ValueError("Write the text whose last token is to be put in.")
        return self._captured(text, variable, layers, tokens="last"), f"with the last token of {text!r}"

    def _direction(self, variable: str, layers: list[int] | None) -> tuple[Call | Input, str]:
        if (name := self.vector.value) == _TEXTS:
            texts = [self.toward.value, self.away.value]
            if not all(texts):
                raise ValueError("Write both texts. The vector is the difference between their last tokens.")
            acts = self._captured(texts, variable, layers, tokens="last", labels={"toward": [True, False]})
            return Call("difference_of_means", acts, "toward"), f"{texts[0]!r} - {texts[1]!r}"
        vector = self._input(name, "vector")
        value, sizes = vector.read(), tuple(self._dims.values())
        shape = tuple(getattr(value, "shape", None) or [len(value)])
        if shape[-1:] != sizes[-1:]:  # the hook checks the rest, but only once it runs
            dims = ", ".join(f"{dim} ({size})" if size else dim for dim, size in self._dims.items()) or "no features"
            raise ValueError(
                f"The vector {name!r} has shape {shape}, but {variable} has {dims}. "
                "Choose a variable of the vector's size."
            )
        return vector, name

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


def _are_directions(value: Any, width: tuple[int, ...]) -> bool:
    """One vector or several, perhaps for each layer, such as the `directions` of `wb.pca`."""
    if array_kind(value) is None or is_capture(value) or value.shape[-1:] != width:
        return False
    return value.ndim <= 2 + ("layer" in getattr(value, "dims", ()))


def _holds(value: Any, variable: str) -> bool:
    """Whether it is a capture of this variable."""
    return is_capture(value) and variable in ([value.name] if array_kind(value) else value.data_vars)


def _is_hook(value: Any) -> bool:
    if not is_notebook_function(value):
        return False
    try:
        inspect.signature(value, annotation_format=Format.FORWARDREF).bind(None, None)
    except TypeError:
        return False
    return True
