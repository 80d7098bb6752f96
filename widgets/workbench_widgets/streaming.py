"""`wb.generate` for one prompt, reporting its text token by token and stopping on request."""

import threading
from collections.abc import Callable
from typing import Any

import workbench as wb

from .calls import Call


def stream(call: Call, on_text: Callable[[str, int], None], stop: threading.Event) -> wb.Generation:
    """`on_text` gets the new text and its count of tokens. After `stop` is set, it ends at the next one."""

    def stopped(token_ids: Any, scores: Any, **_: Any) -> Any:
        return token_ids.new_full((len(token_ids),), stop.is_set()).bool()

    return call.run(streamer=_TextSoFar(call.args[0].value.tokenizer, on_text), stopping_criteria=[stopped])


class _TextSoFar:
    """A streamer for transformers. Its own TextStreamer holds text back until a word ends."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str, int], None]) -> None:
        self._tokenizer = tokenizer
        self._on_text = on_text
        self._ids: list[int] = []
        self._prompt: tuple[int, int] | None = None  # its characters and tokens

    def put(self, token_ids: Any) -> None:
        # Decode everything each time: a character can span tokens, and a first token can lose its leading space.
        self._ids += token_ids.flatten().tolist()
        text = self._tokenizer.decode(self._ids, skip_special_tokens=True)
        if self._prompt is None:  # the first call brings it
            self._prompt = len(text), len(self._ids)
        else:  # half a character is held back
            self._on_text(text[self._prompt[0] :].rstrip("\ufffd"), len(self._ids) - self._prompt[1])

    def end(self) -> None:
        """Part of the protocol. The caller has the final text in the result."""
