"""Choosing tokens: a span, which is typed or picked by dragging over a prompt, and the tokens that an edit changes."""

import re
from collections.abc import Callable
from typing import Any

import ipywidgets

import workbench as wb

from .calls import Given
from .markup import Markup, Node, node
from .pairs import token_names
from .parts import ErrorBox, Part, field, row, set_visible

_MOST_TOKENS = 2000  # of a longer prompt, only the end is shown
_SPAN, _SPANS_END, _LISTED = "a span", "a span's last token", "positions"
_PARTS = {"all": None, "the prompt": "prompt", "the prompt's last": -1, "the response": "response"}


class SpanPicker(Part):
    """`text` and `occurrence`, which counts from 1, hold the span. The owner lays them out, and this shows the tokens.

    `on_pick` hears of each drag. Tokens are marked only while `is_marked`.
    """

    def __init__(self, errors: ErrorBox, tokenizer: Any, name: str, on_pick: Callable[[], None] = lambda: None) -> None:
        self.text = field(ipywidgets.Text(description=name, placeholder="type it, or drag over tokens"), 190)
        self.occurrence = field(ipywidgets.BoundedIntText(0, max=10**6, description="Occurrence"), 75)
        self.occurrence.tooltip = "Which one is meant, from 1. At 0 the text must occur only once."
        self.strip = Markup(errors, pick=self._pick)
        super().__init__([self.strip])
        self.add_class("wb-picker")
        self._tokenizer, self._on_pick, self._name = tokenizer, on_pick, name.lower()
        self._prompt, self._is_used = "", True
        self._tokens: list[tuple[str, int, int]] = []  # each one's name, and where its characters start and stop
        self.text.observe(lambda _: setattr(self.occurrence, "value", 0), "value")
        for control in (self.text, self.occurrence):
            control.observe(lambda _: self._show(), "value")

    @property
    def span(self) -> Any:
        if not self.text.value:
            raise ValueError(f"There is no {self._name} yet. Drag over the prompt's tokens, or type it.")
        return wb.span(self.text.value, occurrence=self.occurrence.value - 1 if self.occurrence.value else None)

    def show(self, prompt: str, is_used: bool = True) -> None:
        """Offer this prompt's tokens. While the span is not used, its fields are hidden and no token is marked."""
        if prompt != self._prompt:
            encoded = self._tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            places = encoded.get("offset_mapping", [])[-_MOST_TOKENS:]
            names = token_names(self._tokenizer, encoded["input_ids"][-_MOST_TOKENS:])
            self._prompt = prompt
            self._tokens = [(name, start, stop) for name, (start, stop) in zip(names, places, strict=False)]
        self._is_used = is_used
        self._show()

    def _starts(self, text: str) -> list[int]:
        return [found.start() for found in re.finditer(f"(?={re.escape(text)})", self._prompt)] if text else []

    def _pick(self, first: int, last: int) -> None:
        if not (chosen := self._tokens[first : last + 1]):  # the prompt has changed under the pointer
            return
        start, stop = chosen[0][1], chosen[-1][2]
        if (word := self._prompt[start : chosen[0][2]].lstrip()) and len(self._starts(self._prompt[start:stop])) == 1:
            shorter = chosen[0][2] - len(word)  # without its space, the span is also found at the start of a text
            start = shorter if len(self._starts(self._prompt[shorter:stop])) == 1 else start
        starts = self._starts(text := self._prompt[start:stop])
        self.text.value = text
        self.occurrence.value = starts.index(start) + 1 if len(starts) > 1 else 0
        self._on_pick()

    def _show(self) -> None:
        text, number = self.text.value * self._is_used, self.occurrence.value
        starts = self._starts(text)
        set_visible(self.text, self._is_used)
        set_visible(self.occurrence, self._is_used and (number > 0 or len(starts) > 1))
        meant = starts[number - 1 : number] if number else starts

        def token(name: str, start: int, stop: int) -> Node:
            return node("span" + ".wb-picked" * any(start < at + len(text) and at < stop for at in meant), name)

        hint = node("div.wb-label", f"Drag over the prompt's tokens to pick the {self._name}")
        tokens = node("div.wb-pickable.wb-scroll", *(token(*each) for each in self._tokens), drag=["pick"])
        fault = (
            "This prompt does not hold it." if not meant else "It occurs more than once. Drag over the one you mean."
        )
        warning = node("div.wb-warning", fault) if text and len(meant) != 1 else None
        self.strip.show(node("div", hint, tokens, warning) if self._tokens else None)


class EditedTokens(Part):
    """The fields for an edit's `positions`. `controls` has them by name, and `prompt` gives the text to drag over."""

    def __init__(self, errors: ErrorBox, tokenizer: Any, prompt: Callable[[], str]) -> None:
        self.kind = field(ipywidgets.Dropdown(description="Tokens", options=[*_PARTS, _SPAN, _SPANS_END, _LISTED]), 165)
        self.listed = field(ipywidgets.Text(description="Positions", placeholder="0, 3, -1"), 110)
        self.picker = picker = SpanPicker(errors, tokenizer, "Span", self._picked)
        self.controls = {"tokens": self.kind, "positions": self.listed}
        self.controls |= {"span": picker.text, "occurrence": picker.occurrence}
        super().__init__([row(*self.controls.values()), picker])
        self.add_class("wb-picker")
        self._prompt = prompt
        self.kind.observe(lambda _: self.refresh(), "value")

    def refresh(self) -> None:
        set_visible(self.listed, self.kind.value == _LISTED)
        self.picker.show(self._prompt(), self.kind.value in (_SPAN, _SPANS_END))

    def positions(self) -> tuple[Any, str]:
        """The argument, and a phrase for it."""
        if (kind := self.kind.value) in _PARTS:
            return _PARTS[kind], "" if kind == "all" else f"at {kind}" + " token" * (_PARTS[kind] == -1)
        if kind == _LISTED:
            parts = self.listed.value.replace(",", " ").split()
            if not parts or not all(re.fullmatch("-?[0-9]+", part) for part in parts):
                raise ValueError(
                    f"Write positions as numbers, such as 0, 3, -1. {self.listed.value!r} is no such list."
                )
            return list(map(int, parts)), f"at position{'s' * (len(parts) > 1)} {', '.join(parts)}"
        span, number = self.picker.span, self.picker.occurrence.value
        phrase = repr(self.picker.text.value) + f" (occurrence {number})" * bool(number)
        return (as_given(span), f"at {phrase}") if kind == _SPAN else (as_given(span[-1]), f"at the end of {phrase}")

    def _picked(self) -> None:
        if self.kind.value != _SPANS_END:
            self.kind.value = _SPAN


def as_given(span: Any) -> Given:
    return Given(span, f"wb.{span!r}")
