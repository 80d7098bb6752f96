"""`wb.generate` for one prompt, reporting its text token by token and stopping on request."""

import threading
from collections.abc import Callable
from typing import Any

import workbench as wb


def stream(
    model: Any, prompt: Any, on_text: Callable[[str], None], stop: threading.Event, **options: Any
) -> "wb.Generation":
    """Generate with no hooks but those in `options`. After `stop` is set, return what there is at the next token."""

    def stopped(token_ids: Any, scores: Any, **_: Any) -> Any:
        return token_ids.new_full((len(token_ids),), stop.is_set()).bool()

    streamer = _TextSoFar(model.tokenizer, on_text)
    with wb.isolated():
        return wb.generate(model, prompt, streamer=streamer, stopping_criteria=[stopped], **options)


class _TextSoFar:
    """A streamer for transformers. Its own TextStreamer holds text back until a word ends."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        self._tokenizer = tokenizer
        self._on_text = on_text
        self._ids: list[int] = []
        self._prompt_length: int | None = None

    def put(self, token_ids: Any) -> None:
        # Decode everything each time: a character can span tokens, and a first token can lose its leading space.
        self._ids += token_ids.flatten().tolist()
        text = self._tokenizer.decode(self._ids, skip_special_tokens=True)
        if self._prompt_length is None:  # the first call brings the prompt
            self._prompt_length = len(text)
        else:
            self._on_text(text[self._prompt_length :].rstrip("\ufffd"))  # hold back half a character

    def end(self) -> None:
        """Part of the protocol. The caller has the final text in the result."""
