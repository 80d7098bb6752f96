"""One text in the making: its prompt, the rules for its tokens, and what has come of it so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from ..digests.simple import digest
from ..hooks.passes import LOSS
from ..hooks.wiring import Wiring
from ..inputs.samples import Sample
from ..results.layout import Layout

Processor = Callable[[Any, Tensor], Tensor]  # as in transformers: the tokens so far and the scores, to other scores


@dataclass(frozen=True, eq=False)
class Rules:
    """How tokens are picked and where a text ends. Texts that have the same object are handled together."""

    ends: frozenset[int] = frozenset()
    samples: bool = False
    warpers: tuple[Processor, ...] = ()  # they read the scores alone, and get None for the tokens
    at_string: Any = None  # a StopStringCriteria


class Score(NamedTuple):
    """The model's own log-probability of a token, and the likeliest tokens in its place with theirs."""

    log_prob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Continuation:
    """At most `most` tokens after `prompt`. The loop fills in the fields from `new` on."""

    prompt: Sample
    most: int
    rules: Rules
    stream: int = 0  # of random numbers
    wiring: Wiring = field(default_factory=Wiring)  # hooks of this text alone, which run after those of the call
    layout: Layout | None = None  # what is captured
    alternatives: int | None = None  # how many tokens `Score.top` lists; None for no scores at all
    scores_prompt: bool = False
    least: int = 0  # new tokens that come before any of `rules.ends`

    new: list[int] = field(default_factory=list, init=False)
    scores: list[Score] = field(default_factory=list, init=False)
    prompt_scores: list[Score] = field(default_factory=list, init=False)  # from the second token on
    end: Literal["stop", "length"] | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
    read: int = field(default=0, init=False)  # tokens that the model has read
    cohort: Any = field(default=None, init=False, repr=False)
    # For each token that was read: the recording of its pass, its place there, and how many keys it had.
    records: list[tuple[Any, int, int]] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        self.ids: list[int] = self.prompt.ids.tolist()
        self.scores_prompt |= self.layout is not None and LOSS in self.layout.sites
        if self.scores_prompt and self.alternatives is None:
            self.alternatives = 0

    @property
    def longest(self) -> int:
        return len(self.prompt.ids) + self.most

    @property
    def is_finished(self) -> bool:
        """A capture covers the last token too, so the model must read it."""
        is_covered = self.layout is None or self.read >= len(self.ids)
        is_scored = self.alternatives is None or len(self.scores) == len(self.new)  # Ctrl-C may come in between
        return self.error is not None or (self.end is not None and is_covered and is_scored)

    def append(self, token: int) -> None:
        self.new.append(token)
        self.ids.append(token)
        if token in self.rules.ends:
            self.end = "stop"
        elif len(self.new) >= self.most:
            self.end = "length"


class Piece(NamedTuple):
    """Tokens of a text that one pass reads, from position `start` on. The last `wanted` of them need logits."""

    text: Continuation
    start: int
    ids: list[int]
    wanted: int = 1

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


def stream_of(seed: int, prompt: np.ndarray, repeat: int = 0) -> int:
    """The stream of random numbers for a prompt's `repeat`-th text. Other prompts play no part in it."""
    return int(digest(f"{seed} {repeat}".encode(), prompt.astype("<i8").tobytes()), 16) >> 1
