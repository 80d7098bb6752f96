"""A prompt and what was generated from it, as a page shows them: running text, or the turns of a chat.

A chat's template and the start of a long text are folded away, so that the new text is in sight.
"""

from __future__ import annotations  # evaluating those of a class would import torch

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import workbench as wb

from . import drawing
from .markup import Node, button, node

Chat = list[dict[str, str]]

_LAST_CHARACTERS, _LAST_LINES = 240, 4  # of a long prompt
_MARK = "\ue000"  # a character for private use, which no template holds


@dataclass(frozen=True)
class _Piece:
    """A token or, where no tokens were captured, a character. `at` is None for a character."""

    at: int | None
    text: str
    shown: Node | str


@dataclass
class Transcript:
    prompt: str | Chat
    tokenizer: Any
    result: wb.Generation | None = None
    baseline: wb.Generation | None = None
    is_unfolded: bool = False

    def nodes(self, token: int | None) -> list[Node | None]:
        """`token` is the one to outline. A click on a token has the action "token", and one on the fold "fold"."""
        read, written = self._pieces(token)
        if isinstance(self.prompt, str):
            return [] if self.result is None else self._running_text(read, written)
        if self.is_unfolded:
            turns = [_labelled("As the model reads it", _box(read))]
        else:
            turns = [self._turn(number, turn, read) for number, turn in enumerate(self.prompt)]
            if self.result is not None:
                ids: dict[int | None, int] = dict(enumerate(self.result.token_ids[0], self._first_new))
                written = [piece for piece in written if ids.get(piece.at) not in self.tokenizer.all_special_ids]
        link = button("Hide the template" if self.is_unfolded else "Show the template", "fold")
        fold = None if self.result is None else node("div.wb-wrap", link)
        return [node("div.wb-turns", *turns), self._sides([], written, "Assistant"), fold]

    @property
    def _tokens(self) -> Any:
        acts = None if self.result is None else self.result.activations
        return None if acts is None else acts["token_id"]

    @property
    def _first_new(self) -> int:
        return 0 if self._tokens is None else int((~self._tokens["generated"]).sum())

    def _pieces(self, token: int | None) -> tuple[list[_Piece], list[_Piece]]:
        """Those of the prompt, and those of the new text."""
        if self._tokens is None:
            text = self.prompt if isinstance(self.prompt, str) else self._rendered(self.prompt)
            new = "" if self.result is None else self.result.texts[0]
            return [_Piece(None, each, each) for each in text], [_Piece(None, new, node("span.wb-generated", new))]
        spans, first = drawing.strip(self._tokens, token)["children"], self._first_new
        pieces = [(span["action"][1], _Piece(span["action"][1], "".join(span["children"]), span)) for span in spans]
        return [piece for at, piece in pieces if at < first], [piece for at, piece in pieces if at >= first]

    def _running_text(self, read: list[_Piece], written: list[_Piece]) -> list[Node | None]:
        kept = characters = lines = 0
        while kept < len(read) and characters < _LAST_CHARACTERS and lines < _LAST_LINES:
            kept += 1
            characters, lines = characters + len(read[-kept].text), lines + read[-kept].text.count("\n")
        if kept == len(read):
            return [self._sides(read, written)]
        fold = button("Hide the start of the prompt" if self.is_unfolded else "Show the whole prompt", "fold")
        shown = read if self.is_unfolded else [_Piece(None, "…", "…"), *read[-kept:]]
        return [self._sides(shown, written), node("div.wb-wrap", fold)]

    def _sides(self, read: list[_Piece], written: list[_Piece], speaker: str = "") -> Node | None:
        if self.result is None:
            return None
        own = _box(read + written)
        if self.baseline is None:
            return node("div.wb-sides", _labelled(speaker, own))
        new = self.baseline.texts[0] if self._tokens is None else self.baseline.texts[0].replace("\n", "↵\n")
        other = node("div.wb-output.wb-scroll", "".join(piece.text for piece in read), node("span.wb-baseline", new))
        same = " (the same text)" * (self.baseline.token_ids == self.result.token_ids)
        labels = (f"{speaker}, {how}" if speaker else how.capitalize() for how in (f"with the hooks{same}", "without"))
        return node("div.wb-sides", *map(_labelled, labels, (own, other), strict=True))

    def _turn(self, number: int, turn: dict[str, str], read: list[_Piece]) -> Node:
        places = () if self._tokens is None else self._places[number]
        pieces = [piece for piece in read if piece.at in places] or [_Piece(None, turn["content"], turn["content"])]
        return _labelled(turn["role"].capitalize(), _box(pieces), ".wb-user" * (turn["role"] == "user"))

    def _rendered(self, chat: Any) -> str:
        return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    @cached_property
    def _places(self) -> list[set[int]]:
        """The tokens of each turn's content. It has none where the template or the tokenizer does not let us tell."""
        chat: Any = self.prompt
        whole, places = self._rendered(chat), []
        encoded = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=self.tokenizer.is_fast)
        is_same = encoded["input_ids"] == self._tokens.values[: self._first_new].tolist()
        offsets = encoded.get("offset_mapping", []) if is_same else []
        for number, turn in enumerate(chat):
            marked = self._rendered([*chat[:number], turn | {"content": _MARK}, *chat[number + 1 :]])
            before, mark, after = marked.partition(_MARK)
            is_found = mark and whole.startswith(before) and whole.endswith(after)
            first, last = (len(before), len(whole) - len(after)) if is_found else (0, 0)
            places.append({at for at, (start, stop) in enumerate(offsets) if start < last and stop > first})
        return places


def _box(pieces: list[_Piece]) -> Node:
    children: list[Node | str] = []
    for piece in pieces:
        if children and isinstance(children[-1], str) and isinstance(piece.shown, str):
            children[-1] += piece.shown
        else:
            children.append(piece.shown)
    return node("div.wb-output.wb-scroll" + ".wb-tokens" * any(piece.at is not None for piece in pieces), *children)


def _labelled(label: str, box: Node, style: str = "") -> Node:
    return node(f"div{style}", node("div.wb-label", label) if label else None, box)
