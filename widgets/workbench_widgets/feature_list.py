"""The list beside a feature's page: all features in some order, or those that a search finds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import feature_cards as cards
from .feature_source import FeatureSet
from .markup import Markup, button, node
from .parts import ErrorBox

_ORDERS = ("Number", "Density", "Max", "Labelled")
_PAGE = 36


class FeatureList(Markup):
    """It calls `on_change` when it needs to be drawn again, and `on_open` with the number of a clicked feature."""

    def __init__(self, errors: ErrorBox, on_change: Callable[[], None], on_open: Callable[[int], None]) -> None:
        super().__init__(errors, order=self._sort, page=self._turn, open=on_open)
        self.add_class("wb-feature-list")
        self.query, self._order, self._on_change = "", _ORDERS[0], on_change
        self._page: int | None = None  # None follows the chosen feature
        self._page_shown = 0
        self._listed: tuple[Any, list[int]] = None, []

    def search(self, query: str) -> None:
        self.query, self._page = query, 0 if query else None
        self._on_change()

    def follow(self) -> None:
        """Turn to the page of the chosen feature, if it is listed."""
        self._page = None

    def numbers(self, features: FeatureSet) -> list[int]:
        key = features, features.index, self.query, self._order, features.labels_now()
        if (listed := self._listed)[0] != key:
            self._listed = listed = key, _listed(features, *key[2:])
        return listed[1]

    def draw(self, features: FeatureSet, chosen: int) -> None:
        numbers, labels, page = self.numbers(features), features.labels_now(), self._page
        if page is None:
            page = numbers.index(chosen) // _PAGE if chosen in numbers else self._page_shown
        self._page_shown = page = max(0, min(page, (len(numbers) - 1) // _PAGE))
        shown, first = numbers[page * _PAGE : (page + 1) * _PAGE], page * _PAGE
        rows = (
            cards.feature_row(
                each, cards.summary(features.index, labels, each), self._figure(features, each), each == chosen
            )
            for each in shown
        )
        orders = (button(each, "order", each, aria_pressed=each == self._order and not self.query) for each in _ORDERS)
        foot = [node("span.wb-muted", "No feature matches." if self.query else "No feature has a label yet.")]
        if shown:
            last = first + len(shown)
            foot = [
                cards.key_button("\u2039", "Previous page", "PageUp", "page", -1, disabled=first == 0),
                node("span.wb-muted", f"{len(numbers):,} · page {page + 1:,} of {(len(numbers) - 1) // _PAGE + 1:,}"),
                cards.key_button("\u203a", "Next page", "PageDown", "page", 1, disabled=last == len(numbers)),
            ]
        self.show(node("div.wb-orders", *orders), node("div", *rows), node("div.wb-ends", *foot))

    def _figure(self, features: FeatureSet, number: int) -> str:
        if (index := features.index) is None:
            return ""
        row = index.row_of(number)
        return f"{index.maximum[row]:.3g}" if self._order == "Max" else cards.share(index.density[row])

    def _sort(self, order: str) -> None:
        self._order, self.query, self._page = order, "", 0
        self._on_change()

    def _turn(self, steps: int) -> None:
        self._page = self._page_shown = self._page_shown + steps
        self._on_change()

    def close(self) -> None:
        super().close()
        self._listed = None, []


def _listed(features: FeatureSet, query: str, order: str, labels: dict[int, str]) -> list[int]:
    """A search finds the feature of that number, then those with it in their label, then those that fire on it."""
    numbers, index = features.numbers, features.index
    labelled = [number for number in labels if number in numbers]
    if query:
        word = query.strip().casefold()
        found = [int(word)] if word.isdecimal() and len(word) < 19 and int(word) in numbers else []
        found += [number for number in labelled if word and word in labels[number].casefold()]
        return list(dict.fromkeys(found + ([] if index is None else index.firing_on(query))))
    if order == "Labelled":
        return labelled
    if order == "Number" or index is None:
        return numbers.tolist()
    return numbers[np.argsort(-(index.density if order == "Density" else index.maximum), kind="stable")].tolist()
