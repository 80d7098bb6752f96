"""All that a result was made with, to compare with the controls and to save as its config."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

_MOST_CHARACTERS = 60


@dataclass(frozen=True)
class Request:
    """`settings` come from a tab's controls, and `hooks` has a full description of each edit.

    `inputs` has a digest of the model's weights, and one of each object of the notebook that the edits depend on.
    `file_version` changes whenever the file that the tab reads is written, and is empty without one.
    """

    settings: dict[str, Any]
    hooks: list[str]
    inputs: dict[str, str]
    file_version: str

    @property
    def config(self) -> dict[str, Any]:
        file = {"file_version": self.file_version} if self.file_version else {}
        return self.settings | file | {"hooks": self.hooks, "inputs": self.inputs}

    def without(self, names: Collection[str]) -> Request:
        """The same request, but independent of these inputs."""
        return replace(self, inputs={name: value for name, value in self.inputs.items() if name not in names})

    def changes(self, now: Request) -> list[str]:
        """A phrase for each way in which this request differs from `now`."""
        changed = [name for name, value in self.settings.items() if now.settings.get(name) != value]
        phrases = [f"{name.replace('_', ' ')} was {_short(self.settings[name])}" for name in changed]
        if not changed and now.settings != self.settings:
            phrases.append("the settings have changed")
        if now.file_version != self.file_version and now.settings.get("file") == self.settings.get("file"):
            phrases.append("the file has changed")
        if now.hooks != self.hooks:
            phrases.append(f"it ran with {' and '.join(map(_cut, self.hooks)) or 'no edits'}")
        elif inputs := self.changed_inputs(now):
            phrases.append(f"{', '.join(inputs)} {'have' if len(inputs) > 1 else 'has'} changed in the notebook")
        return phrases

    def changed_inputs(self, now: Request) -> list[str]:
        return [name for name, value in self.inputs.items() if now.inputs.get(name) != value]


def _short(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value in (None, "", []) else _cut(repr(value))


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
