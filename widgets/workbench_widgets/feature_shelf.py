"""The dictionaries that a Workbench was given, their labels, and a feature panel that opens below its tabs."""

from __future__ import annotations  # evaluating those of a class would import torch

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import workbench as wb

from .calls import Given
from .definitions import free_name
from .feature_browser import FeatureBrowser
from .feature_cards import summary
from .inputs import Input, name_in_notebook
from .markup import Markup, Node, button, node
from .parts import ErrorBox, Part, set_visible


@dataclass(frozen=True)
class _Shelved:
    """`acts` are the activations from which its examples come, or None."""

    input: Input
    acts: Any
    labels: Mapping[int, str]


def dictionaries_in(features: Any) -> dict[wb.Features, Any]:
    """Each dictionary with its activations, for `features` as the Workbench takes it."""
    listed = list(features) if isinstance(features, Iterable) and not isinstance(features, str) else [features]
    if wrong := [each for each in listed if not isinstance(each, wb.Features)]:
        raise TypeError(
            "features= takes a wb.Features, a list of them, or a mapping from each to its store. "
            f"It got a {type(wrong[0]).__name__}."
        )
    if len({each.name for each in listed}) < len(listed):
        raise ValueError("Two of these dictionaries have the same name. Give each a name of its own.")
    return dict(features) if isinstance(features, Mapping) else dict.fromkeys(listed)


class FeatureShelf(Part):
    """It is hidden until `show` is called. Each of `on_summary` hears that what `summary` gives may have changed.

    `on_steer` and `on_ablate` get the dictionary and the number of the feature on show, and the first a strength too.
    """

    def __init__(self, model: Given, features: Any, labels: str | os.PathLike[str]) -> None:
        self._model, self._folder = model, Path(labels).expanduser().absolute()
        self._shelved: dict[wb.Features, _Shelved] = {}
        for dictionary, acts in dictionaries_in(features).items():
            name = free_name(name_in_notebook(dictionary) or "sae", self.inputs())
            labelled = wb.feature_labels(dictionary, self._folder)
            self._shelved[dictionary] = _Shelved(Input(name, _constant(dictionary)), acts, labelled)
        self.on_summary: list[Callable[[], None]] = []
        self.on_steer: Callable[[wb.Features, int, float], None] = lambda *_: None
        self.on_ablate: Callable[[wb.Features, int], None] = lambda *_: None
        self.on_hide: Callable[[], None] = lambda: None
        self.browser: FeatureBrowser | None = None
        self._browsers: dict[wb.Features, FeatureBrowser] = {}
        self._errors = ErrorBox()
        self.tools = Markup(self._errors, steer=self._steer, ablate=self._ablate, hide=self._hide)
        super().__init__([self.tools, self._errors])
        self.add_class("wb-section").add_class("wb-shelf")
        set_visible(self, False)
        for dictionary, shelved in self._shelved.items():
            if shelved.acts is not None:  # they are checked now, and read in the background
                self._browser_of(dictionary)

    @property
    def dictionaries(self) -> list[wb.Features]:
        return list(self._shelved)

    def input(self, dictionary: wb.Features) -> Input:
        """For a call that makes a hook."""
        return self._shelved[dictionary].input

    def given(self, dictionary: wb.Features) -> Given:
        """For a call that is run as it is."""
        return Given(self.input(dictionary).read(), self.input(dictionary).name)

    def inputs(self) -> dict[str, wb.Features]:
        """The dictionaries, by their names in code."""
        return {shelved.input.name: dictionary for dictionary, shelved in self._shelved.items()}

    def label(self, dictionary: wb.Features, number: int) -> str:
        return self._shelved[dictionary].labels.get(number, "")

    def summary(self, dictionary: wb.Features, number: int) -> Node:
        """Its label, or else the tokens of its examples."""
        browser = self._browsers.get(dictionary)
        return summary(None if browser is None else browser.index, self._shelved[dictionary].labels, number)

    def show(self, dictionary: wb.Features, number: int) -> None:
        """Show the page of this feature. A dictionary's name can stand for it."""
        self.browser = self._browser_of(dictionary, number)
        self.browser.show(number)
        self.children = [self.tools, self._errors, self.browser]
        edits = button("Steer by this feature", "steer", name := str(dictionary)), button("Ablate it", "ablate", name)
        self.tools.show(node("div.wb-wrap", *edits, node("span.wb-spacer"), button("Close the feature", "hide")))
        set_visible(self, True)
        self.tools.reveal()

    def _hide(self) -> None:
        set_visible(self, False)
        self.on_hide()

    def _steer(self, dictionary: wb.Features) -> None:
        """The strength is the feature's largest value, where that is known."""
        browser = self._browsers[dictionary]
        largest = 0.0 if (examples := browser.examples) is None else float(examples["maximum"])
        self.on_steer(dictionary, browser.feature, largest or 1.0)

    def _ablate(self, dictionary: wb.Features) -> None:
        self.on_ablate(dictionary, self._browsers[dictionary].feature)

    def _tell_of_summaries(self) -> None:
        for listener in self.on_summary:
            listener()

    def _browser_of(self, dictionary: wb.Features, first: int | None = None) -> FeatureBrowser:
        if dictionary not in self._browsers:
            shelved = self._shelved[dictionary]
            arguments = shelved.acts, shelved.input.read(), self._model.value
            self._browsers[dictionary] = FeatureBrowser(*arguments, feature=first, labels=self._folder)
            self._browsers[dictionary].on_summary = self._tell_of_summaries
        return self._browsers[dictionary]

    def close(self) -> None:
        for browser in getattr(self, "_browsers", {}).values():
            browser.close()
        super().close()
        self._browsers, self._shelved, self.browser = {}, {}, None


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value
