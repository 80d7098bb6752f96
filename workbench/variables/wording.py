"""What a sample's tokens say: its text, the characters that each token covers, and the turns of its chat.

All of it is worked out when a span first asks, so a call without spans pays nothing.
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .chats import Chat

_SPACE_MARKS = ("Ġ", "▁")  # how byte-level BPE and SentencePiece write a space in a token
_BROKEN = "\ufffd"  # what a part of a character decodes to
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")  # and how a token's label shows it

_workers_tokenizer: ContextVar[Any] = ContextVar("workers_tokenizer", default=None)


@dataclass(frozen=True)
class Offsets:
    """Token `i` covers `text[starts[i]:stops[i]]`. One that the tokenizer added of its own accord covers nothing."""

    text: str
    starts: np.ndarray
    stops: np.ndarray
    is_decoded: bool = False  # so the text may have lost its capitals or accents

    @staticmethod
    def of_labels(labels: Iterable[str]) -> Offsets:
        """From the `token_text` of all of a sample's tokens."""
        tokens = [_ESCAPED_BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), label.encode()) for label in labels]
        text = b"".join(tokens).decode(errors="surrogateescape")
        character_ends = np.cumsum([len(character.encode(errors="surrogateescape")) for character in text])
        edges = np.cumsum([0, *map(len, tokens)])
        starts, stops = np.searchsorted(character_ends, edges[:-1], "right"), np.searchsorted(character_ends, edges[1:])
        return Offsets(text, starts, np.where(np.diff(edges), stops + 1, starts))

    def covering(self, start: int, stop: int) -> np.ndarray:
        """The positions of the tokens that cover any of these characters."""
        return np.flatnonzero(np.maximum(self.starts, start) < np.minimum(self.stops, stop))


@dataclass(eq=False)
class Wording:
    """The `ids` of a prompt before any cut, and the text or chat that they were made from, if that is known."""

    ids: np.ndarray
    given: str | Chat | None = None
    own_tokenizer: Any = field(default=None, repr=False)
    goes_on: bool = True  # whether tokens may follow the prompt
    found: dict[Hashable, np.ndarray] = field(default_factory=dict, init=False, repr=False)  # by the spans that asked

    def __getstate__(self) -> dict[str, Any]:
        """A tokenizer has megabytes, so it does not go along with every task. See `read_with`."""
        return vars(self) | {"own_tokenizer": None}

    @property
    def tokenizer(self) -> Any:
        return _workers_tokenizer.get() if self.own_tokenizer is None else self.own_tokenizer

    @cached_property
    def offsets(self) -> Offsets:
        text = self.given.text(self.tokenizer) if isinstance(self.given, Chat) else self.given
        if text is not None and (offsets := self._by_encoding(text, is_decoded=False)) is not None:
            return offsets
        text = self._decoded(self.ids)
        return self._by_encoding(text, is_decoded=True) or self._by_decoding(text)

    @cached_property
    def chat(self) -> Chat | None:
        """The chat whose rendering is `offsets.text`."""
        if isinstance(self.given, Chat) and self.given.text(self.tokenizer) == self.offsets.text:
            return self.given
        return Chat.parsed(self.offsets.text, self.tokenizer)

    def as_decoded(self, text: str) -> str:
        """What is left of a text once it has been through the tokenizer."""
        return self._decoded(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _decoded(self, ids: Any) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _by_encoding(self, text: str, is_decoded: bool) -> Offsets | None:
        """The tokenizer's own offsets, if it has any and makes just these tokens of the text."""
        for adds in (False, True) if getattr(self.tokenizer, "is_fast", False) else ():
            encoded = self.tokenizer(text, add_special_tokens=adds, return_offsets_mapping=True, verbose=False)
            if np.array_equal(encoded["input_ids"], self.ids):
                starts, stops = np.array(encoded["offset_mapping"]).T
                # Some tokenizers leave a token's leading spaces out of its offsets.
                has_space = np.array([token.startswith(_SPACE_MARKS) for token in encoded.tokens()])
                before = np.maximum.accumulate(np.append(0, stops[:-1]))
                return Offsets(text, np.where(has_space, np.minimum(starts, before), starts), stops, is_decoded)
        return None

    def _by_decoding(self, text: str) -> Offsets:
        """Each token covers what it adds to the text of those before it. It may end inside a character."""
        ids, ends, is_partial = self.ids.tolist(), [], []
        # Only the last few tokens are decoded each time: those from `first`, whose text begins at about `shift`.
        first = latest = shift = 0
        for count in range(1, len(ids) + 1):
            window = self._decoded(ids[first:count])
            whole_part = window.rstrip(_BROKEN)
            is_partial.append(not text.startswith(window[len(whole_part) :], shift + len(whole_part)))
            ends.append(shift + len(whole_part if is_partial[-1] else window))
            if window == whole_part:
                first, latest = latest, count
                shift = ends[-1] - len(self._decoded(ids[first:count]))
        whole = np.maximum.accumulate(ends)
        return Offsets(text, np.append(0, whole[:-1]), whole + is_partial, is_decoded=True)


@contextmanager
def read_with(tokenizer: Any) -> Iterator[None]:
    """On a worker, the wordings that came with a task use the tokenizer of its own copy of the model."""
    token = _workers_tokenizer.set(tokenizer)
    try:
        yield
    finally:
        _workers_tokenizer.reset(token)
