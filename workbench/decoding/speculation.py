"""Guess some tokens ahead, for the model to read in one pass.

The loop still picks each token from the true logits, so sampling, processors, stopping and streaming are as without a
draft, and so is a seed's text.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import RepetitionPenaltyLogitsProcessor

from ..anatomy.models import context_length, transformer_in, vocabulary_size
from ..anatomy.running import evaluating
from ..engine.engine import Engine
from ..hooks.wiring import Wiring
from ..inputs.rows import common_prefix
from ..weights.drafts import drafting
from .choosing import picked, rule_out_ends
from .continuation import Continuation, Piece
from .passes import OwnCache

_FEWEST, _AT_FIRST, _MOST = 3, 12, 32  # guesses for one pass; the number follows how many were right, not the clock


@dataclass
class Drafted:
    """`passes` of the true model checked `guessed` tokens, and `accepted` were used. `seconds` went on guessing."""

    by: str
    guessed: int = 0
    accepted: int = 0
    passes: int = 0
    seconds: float = 0.0

    @classmethod
    def total(cls, parts: Sequence[Drafted]) -> Drafted | None:
        counts = zip(*(astuple(part)[1:] for part in parts), strict=True)
        return cls(parts[0].by, *map(sum, counts)) if parts else None


class Speculation:
    """Without another `draft`, the model guesses with its low-bit weights, on its own KV cache."""

    def __init__(self, model: nn.Module, draft: nn.Module | None, name: str) -> None:
        self.tally, self._count = Drafted(name), _AT_FIRST
        self._other = None if draft is None else _OtherModel(draft, model)

    def guesses(self, text: Continuation, run: Callable[[Piece], Tensor]) -> list[int]:
        """What may follow a text's newest token. `run` gives the model's logits for a piece of that text."""
        longest = min(text.longest - (text.layout is None), self._other.context if self._other else text.longest)
        started, ids = time.perf_counter(), list(text.ids)
        while text.end is None and len(ids) < min(longest, len(text.ids) + self._count):
            logits = self._other.logits(text, ids) if self._other else _low_bit_logits(text, ids, run)
            if (token := _guess(text, ids, logits.float())) is None:
                break
            ids.append(token)
            if token in text.rules.ends:
                break
        self.tally.seconds += time.perf_counter() - started
        return ids[len(text.ids) :]

    def note(self, guessed: int, accepted: int) -> None:
        """Count one pass of the true model."""
        tally = self.tally
        tally.guessed, tally.accepted, tally.passes = (
            tally.guessed + guessed,
            tally.accepted + accepted,
            tally.passes + 1,
        )
        if guessed:
            self._count = (
                min(_MOST, 2 * self._count) if accepted == guessed else max(_FEWEST, (self._count + accepted) // 2)
            )


def _low_bit_logits(text: Continuation, ids: list[int], run: Callable[[Piece], Tensor]) -> Tensor:
    flag = drafting.set(True)
    try:
        return run(Piece(text, len(ids) - 1, ids[-1:]))
    finally:
        drafting.reset(flag)


def _guess(text: Continuation, ids: list[int], scores: Tensor) -> int | None:
    """Picked as the loop would, with its random numbers, but without the processors that might keep a state."""
    if len(ids) - len(text.prompt.ids) < text.least:
        rule_out_ends(scores, text.rules)
    for processor in text.cohort.processors if text.cohort is not None else ():
        if type(processor) is RepetitionPenaltyLogitsProcessor:
            scores = processor(torch.tensor([ids], device=scores.device), scores)
    token, is_sound = picked(scores, text.rules, [(text.stream, len(ids) - len(text.prompt.ids))])
    return int(token) if is_sound else None


class _OtherModel:
    """It guesses without hooks. Its cache keeps what it has read that still stands."""

    def __init__(self, draft: nn.Module, model: nn.Module) -> None:
        self._draft, self._cache, self._read = draft, OwnCache(Engine(draft, ())), list[int]()
        self._size, self.context = vocabulary_size(draft) or 0, context_length(draft) or 1 << 62
        self._vocabulary = transformer_in(model).get_output_embeddings().weight.shape[0]

    def logits(self, text: Continuation, ids: list[int]) -> Tensor:
        """Over the true model's vocabulary."""
        known, self._read = common_prefix(np.array(self._read), np.array(ids[:-1])), list(ids)
        self._cache.cut(known)
        unread = [min(token, self._size - 1) for token in ids[known:]]
        with evaluating(self._draft):
            logits, _ = self._cache.run(Piece(replace(text, wiring=Wiring()), known, unread), records=False)
        return F.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)
