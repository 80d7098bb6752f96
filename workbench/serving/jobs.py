"""One request while it is served: its texts, and the pieces of them that go from the model's thread to the client's."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..decoding.continuation import Continuation
from .errors import Refusal
from .protocol import Generating
from .transcript import Transcript


@dataclass(frozen=True)
class Piece:
    """More of a choice's text, and which of its new tokens go with that. Only the last piece has an `end`."""

    choice: Choice
    text: str
    tokens: range
    end: str | None


@dataclass(eq=False)
class Choice:
    """One text of a request. `prompt` is the text or the ids that it goes on from, as they were sent."""

    index: int
    prompt: str | list[int]
    continuation: Continuation
    transcript: Transcript

    def next_piece(self) -> Piece:
        """What the continuation has gained since the last call."""
        text, transcript = self.continuation, self.transcript
        parts, start = [], transcript.settled
        while len(transcript.offsets) < len(text.new) and not transcript.is_stopped:
            parts.append(transcript.add(text.new[len(transcript.offsets)]))
        if text.is_finished:
            parts.append(transcript.finish())
        end = ("stop" if transcript.is_stopped else text.end) if text.is_finished else None
        return Piece(self, "".join(parts), range(start, transcript.settled), end)


@dataclass(eq=False)
class Job:
    """`size` is the most bytes that its activations and log-probabilities may take. Any thread may call `deliver`."""

    request: Generating
    choices: list[Choice]
    size: int
    deliver: Callable[[list[Piece] | Refusal], object] = lambda _: None
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def texts(self) -> list[Continuation]:
        return [choice.continuation for choice in self.choices]
