"""The hooks that a panel runs with. Each can be switched off, edited and removed."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .calls import Call, Given, fixed, inputs_in
from .definitions import free_name
from .inputs import Input, array_kind, digest, with_what_they_read
from .markup import Markup, Node, button, node
from .numbers import format_numbers
from .parts import ErrorBox

_LONGEST_LABEL = 120


@dataclass(eq=False)
class Entry:
    """`call` makes the hook, and is None for a capture. `form` has the values of the form that made it.

    `on_strength` hears that its strength was set.
    """

    action: str
    variable: str
    layers: tuple[int, ...] | None
    call: Call | Input | None = None
    detail: str = ""
    form: dict[str, Any] | None = field(default_factory=dict)
    is_on: bool = True
    on_strength: Callable[[], None] | None = None

    @property
    def strength(self) -> float | None:
        """None unless the panel made it to steer."""
        return self.call.kwargs.get("strength") if isinstance(self.call, Call) else None

    @strength.setter
    def strength(self, strength: float) -> None:
        assert isinstance(self.call, Call)
        self.call.kwargs["strength"] = strength
        self.form = None if self.form is None else self.form | {"strength": strength}

    @property
    def description(self) -> str:
        layers = f"layer{'s' * (len(self.layers) > 1)} {format_numbers(sorted(self.layers))}" if self.layers else ""
        detail = self.detail if self.strength is None else f"{self.strength:.12g} \u00d7 {self.detail}"
        return ", ".join(filter(None, [f"{self.action} {self.variable}", layers, detail]))

    @property
    def label(self) -> str:
        whole, half = self.description, _LONGEST_LABEL // 2
        return whole if len(whole) <= _LONGEST_LABEL else f"{whole[:half]} … {whole[-half:]}"


class HookList(Markup):
    """Edits in the order in which they apply, and captures."""

    def __init__(
        self, errors: ErrorBox, on_change: Callable[[], None], on_edit: Callable[[Entry | None], None]
    ) -> None:
        super().__init__(errors, switch=self._switch, remove=self._remove, edit=self._edit, add=lambda: on_edit(None))
        self.entries: list[Entry] = []
        self._on_change, self._on_edit = on_change, on_edit
        self._show()

    @property
    def edits(self) -> list[Call | Given]:
        """The calls that make the edits, with vectors and functions as they stand now."""
        names = self._names()
        return fixed(self._calls, lambda each: Given(_copied(each.read()), names[each]))

    def inputs(self) -> dict[str, Any]:
        """What the edits take from the user, by its name in code. What has left the notebook is None."""
        found: dict[str, Any] = {}
        for each, name in self._names().items():
            found[name] = None
            with contextlib.suppress(ValueError):
                found[name] = each.read()
        return found

    def digests(self) -> dict[str, str]:
        """Of the inputs, and of the notebook's variables that they read."""
        return {name: digest(value) for name, value in with_what_they_read(self.inputs()).items()}

    @property
    def _calls(self) -> list[Call | Input]:
        return [entry.call for entry in self.entries if entry.is_on and entry.call is not None]

    def _names(self) -> dict[Input, str]:
        names: dict[Input, str] = {}
        for each in inputs_in(self._calls):
            names[each] = names.get(each) or free_name(each.name, names.values())
        return names

    @property
    def edit_labels(self) -> list[str]:
        return [entry.description for entry in self.entries if entry.is_on and entry.call is not None]

    @property
    def captures(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_on and entry.call is None]

    def add(self, entry: Entry, replacing: Entry | None = None) -> None:
        """List it once. A capture replaces an earlier one of its variable. An edited hook stays on or off."""
        entry.is_on = replacing is None or replacing.is_on
        for other in self.entries:
            if other is not replacing and (_identity(other) == _identity(entry)):
                self.entries, replacing = [each for each in self.entries if each is not replacing], other
        if replacing in self.entries:
            self.entries[self.entries.index(replacing)] = entry
        else:
            self.entries.append(entry)
        self._changed()

    def set_strength(self, entry: Entry, strength: float) -> None:
        entry.strength = strength
        self._changed()
        if entry.is_on and entry.on_strength is not None:
            entry.on_strength()

    def _find(self, key: str) -> list[Entry]:
        """A second click may come before the browser has seen the first."""
        return [entry for entry in self.entries if str(id(entry)) == key]

    def _switch(self, key: str) -> None:
        for entry in self._find(key):
            entry.is_on = not entry.is_on
        self._changed()

    def _remove(self, key: str) -> None:
        self.entries = [entry for entry in self.entries if entry not in self._find(key)]
        self._changed()

    def _edit(self, key: str) -> None:
        for entry in self._find(key):
            self._on_edit(entry)

    def _changed(self) -> None:
        self._show()
        self._on_change()

    def _show(self) -> None:
        none = None if self.entries else node("span.wb-muted", "None, so the model runs as it is.")
        adding = button("+ Add a hook", "add")
        self.show(node("div.wb-wrap", node("span.wb-strong", "Hooks"), none, *map(_chip, self.entries), adding))


def _identity(entry: Entry) -> Any:
    if entry.call is None:
        return entry.variable
    return id(entry.call.read()) if isinstance(entry.call, Input) else repr(entry.call)


def _copied(value: Any) -> Any:
    """A vector that a cell changes in place must not change under a run."""
    kind = array_kind(value)
    return value if kind is None else value.detach().clone() if kind == "Tensor" else value.copy()


def _chip(entry: Entry) -> Node:
    key, label = str(id(entry)), entry.label
    switch = node("input", type="checkbox", checked=entry.is_on, action=["switch", key], aria_label=label)
    edit = None if entry.form is None else button("✎", "edit", key, aria_label=f"Edit {label}", tip="Edit")
    remove = button("✕", "remove", key, aria_label=f"Remove {label}", tip="Remove")
    kind = "span.wb-hook" + ".wb-edit" * (entry.call is not None) + ".wb-off" * (not entry.is_on)
    return node(kind, switch, node("span", label), edit, remove)
