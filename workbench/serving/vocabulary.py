"""Texts to token ids and back, on a tokenizer that is the server's own.

A fast tokenizer keeps the padding and truncation of its last call, so a notebook and a server that shared one could cut
each other's prompts. The server's copy is always called with the same settings, and so any thread may use it.
"""

import copy
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..anatomy.models import vocabulary_size
from ..inputs.samples import Prompts, Sample
from ..inputs.token_text import TokenTexts
from .errors import Refusal, blaming
from .protocol import Message

_CHARACTERS, _CHARACTERS_A_TOKEN = 1_000_000, 16
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class Vocabulary:
    """`longest` is the most tokens that a prompt and its reply may have."""

    def __init__(self, model: Any, longest: int) -> None:
        self._model, self.tokenizer = model, copy.deepcopy(model.tokenizer)
        self.tokenizer("")  # takes off any padding and truncation
        self.size = vocabulary_size(model) or len(self.tokenizer)
        self.most_characters = max(_CHARACTERS, _CHARACTERS_A_TOKEN * longest)
        self.token_texts = TokenTexts(self.tokenizer)
        added = self.tokenizer.added_tokens_decoder.items()
        self.special = {token.content: number for number, token in added if token.special}
        self.special_ids = frozenset(self.special.values())
        self._bytes: dict[int, bytes] = {}

    def samples(self, prompts: Sequence[Any], param: str) -> list[Sample]:
        """Each prompt is a text, a list of token ids or a chat."""
        self.require_short([prompt for prompt in prompts if isinstance(prompt, str)], param)
        with blaming(param):
            source = Prompts(self._model, prompts)
            source.tokenizer, source.context = self.tokenizer, None  # the caller knows how many tokens will follow
            return list(source)

    def of_chat(self, messages: Sequence[Message]) -> Sample:
        self.require_short([message.content for message in messages], "messages")
        chat = [message.for_template() for message in messages]
        (sample,) = self.samples([chat], "messages")
        if any("name" in turn for turn in chat):
            nameless = [{"role": turn["role"], "content": turn["content"]} for turn in chat]
            if np.array_equal(self.samples([nameless], "messages")[0].ids, sample.ids):
                raise Refusal("This model's chat template does not read a message's `name`. Leave it out.", "messages")
        return sample

    def require_short(self, texts: Sequence[str], param: str) -> None:
        """Tokenizing a whole body only to refuse it would take many seconds."""
        if (count := sum(map(len, texts))) > self.most_characters:
            raise Refusal(
                f"`{param}` has {count:,} characters, and a request may have {self.most_characters:,}.",
                param,
                code="context_length_exceeded",
            )

    def require_known(self, ids: Collection[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.size:
                raise Refusal(f"`{param}` has token id {token}, outside the model's vocabulary of {self.size}.", param)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """With special tokens, these are the ids that the text has as a prompt."""
        if text and add_special_tokens:
            return self.samples([text], "prompt")[0].ids.tolist()
        self.require_short([text], "prompt")
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def bytes_of(self, token: int) -> bytes:
        """A token's own bytes, which may be only a part of a character."""
        if token not in self._bytes:
            label, text = self.token_texts(np.array([token]))[0], self.decode([token])
            # A label shows a null as a symbol, and escapes the bytes that make no whole character.
            found = (label.replace("␀", "\0") if "\0" in text else label).encode()
            is_partial = "\ufffd" in text
            self._bytes[token] = _ESCAPED_BYTE.sub(_unescaped, found) if is_partial else found
        return self._bytes[token]

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)])
