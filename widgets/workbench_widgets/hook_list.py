"""The hooks that a panel runs with, each shown with a button that removes it."""

import textwrap
from dataclasses import dataclass

import ipywidgets

import workbench as wb

from .parts import PlainText, close_all, set_visible


@dataclass(frozen=True)
class Capture:
    """A variable to record, in these layers (None: all that have it)."""

    variable: str
    layers: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return f"capture({self.variable!r}" + (")" if self.layers is None else f", layers={list(self.layers)})")


class HookList(ipywidgets.HBox):
    """Edits in the order in which they apply, and captures."""

    def __init__(self) -> None:
        super().__init__()
        self._chips: list[tuple[wb.Hook | Capture, ipywidgets.HBox]] = []
        self._none = PlainText("No hooks are attached, so the model runs as it is.", "wb-muted")
        self.add_class("wb-row")
        self._show()

    @property
    def edits(self) -> list["wb.Hook"]:
        return [entry for entry, _ in self._chips if not isinstance(entry, Capture)]

    @property
    def captures(self) -> list[Capture]:
        return [entry for entry, _ in self._chips if isinstance(entry, Capture)]

    def add(self, entry: "wb.Hook | Capture") -> None:
        """List `entry`, once. A capture replaces an earlier one of its variable."""
        if isinstance(entry, Capture):
            for earlier in self.captures:
                if earlier.variable == entry.variable:
                    self.remove(earlier)
        elif any(entry is edit for edit in self.edits):
            return
        label = textwrap.shorten(repr(entry), 120, placeholder=" …")  # it may list thousands of neurons
        button = ipywidgets.Button(description="✕", tooltip=f"Remove {label}")
        button.on_click(lambda _: self.remove(entry))
        self._chips.append((entry, ipywidgets.HBox([PlainText(label), button]).add_class("wb-hook")))
        self._show()

    def remove(self, entry: "wb.Hook | Capture") -> None:
        removed = [chip for listed, chip in self._chips if listed is entry]
        self._chips = [(listed, chip) for listed, chip in self._chips if listed is not entry]
        self._show()
        close_all(*removed)

    def _show(self) -> None:
        set_visible(self._none, not self._chips)
        self.children = [self._none, *(chip for _, chip in self._chips)]
