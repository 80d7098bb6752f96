"""Several tokens for one pass of the model, underneath transformers' own decoding loop.

When the loop asks for one step, a draft guesses the next few tokens, and the model reads them all at once. If the loop
then picks the guessed token, its logits are already there. The loop sees only true logits, one step at a time, so
sampling, processors, stopping and streaming are as without a draft, and so is a seed's text.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..anatomy.attention import cache_among
from ..anatomy.caches import PlainCache
from ..anatomy.models import input_device, transformer_in
from ..anatomy.operations import items_of
from ..anatomy.overrides import wrapped
from ..anatomy.running import evaluating
from ..hooks.state import isolated
from ..inputs.rows import common_prefix
from ..weights.drafts import drafting

_FEWEST, _AT_FIRST, _MOST = 3, 12, 32  # guesses for one pass; the number follows how many were right, not the clock
_POSITIONS = ("position_ids", "cache_position")

Choose = Callable[[Tensor, Tensor], Tensor]  # the tokens so far and the logits, to the next token


@dataclass
class Drafted:
    """`passes` of the true model checked `guessed` tokens, and `accepted` were used. `seconds` went on guessing."""

    by: str
    guessed: int = 0
    accepted: int = 0
    passes: int = 0
    seconds: float = 0.0

    @classmethod
    def total(cls, parts: Sequence["Drafted"]) -> "Drafted | None":
        counts = zip(*(astuple(part)[1:] for part in parts), strict=True)
        return cls(parts[0].by, *map(sum, counts)) if parts else None


class Speculation:
    """For one prompt. Without another `draft`, the model drafts with its low-bit weights, on its own KV cache.

    `choice` is called before each run of guesses, for the way to pick them.
    """

    def __init__(
        self,
        model: nn.Module,
        draft: nn.Module | None,
        choice: Callable[[], Choose],
        ends: Sequence[int],
        tally: Drafted,
    ) -> None:
        self._model, self._draft, self._choice, self._ends, self.tally = model, draft, choice, set(ends), tally
        self._ahead: deque[int] = deque()  # guesses that the model has read
        self._count = _AT_FIRST
        self._loops_cache: Any = None
        self._draft_cache: Any = None
        self._cache_name = ""  # of the argument, which is that of the output's field
        self._drafts_tokens: list[int] = []

    @contextmanager
    def running(self, prompt: Sequence[int], longest: int) -> Iterator["Speculation"]:
        """The model reads no guess past `longest` tokens."""
        self._tokens, self._longest, self._thread = list(prompt), longest, threading.get_ident()
        self._guessed = 0
        with wrapped(transformer_in(self._model), "forward", self._step, outermost=True):
            yield self

    def stop_guessing(self) -> None:
        """A later step still gets what the model has read ahead."""
        self._longest = 0

    def _step(self, forward: Callable[..., Any], /, *args: Any, **call: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **call)
        if self._loops_cache is None:  # the prefill; a logits processor may call the model later, with another cache
            output = forward(*args, **call)
            self._loops_cache = cache_among((), dict(items_of(output)))
            return output
        cache = PlainCache.of(self._loops_cache) if cache_among(args, call) is self._loops_cache else None
        if args or cache is None or cache.length != len(self._tokens) or not _is_one_step(call):
            return forward(*args, **call)
        token, start = int(call["input_ids"]), len(self._tokens)
        self._tokens.append(token)
        if self._ahead and self._ahead[0] == token:
            self._ahead.popleft()
            self.tally.accepted += 1
        else:
            if self._guessed:
                right = self._guessed - len(self._ahead)
                self._count = max(_FEWEST, (self._count + right) // 2) if self._ahead else min(_MOST, 2 * self._count)
            started = time.perf_counter()
            guesses = self._guesses(forward, call, min(self._count, self._longest - start - 1))
            self.tally.seconds += time.perf_counter() - started
            cache.cut(start)
            self._output = forward(**_for_tokens(call, [token, *guesses], 0))
            self._logits, self._states, self._start = self._output.logits, cache.states(), start
            self._ahead, self._guessed = deque(guesses), len(guesses)
            self.tally.guessed, self.tally.passes = self.tally.guessed + len(guesses), self.tally.passes + 1
        cache.cut(start + 1, self._states)
        self._output.logits = self._logits[:, start - self._start, None]
        return self._output

    def _guesses(self, forward: Callable[..., Any], call: dict[str, Any], count: int) -> list[int]:
        tokens, choose = list(self._tokens), self._choice()
        for offset in range(count):
            logits = self._own_logits(forward, call, tokens, offset) if self._draft is None else self._others(tokens)
            so_far = torch.tensor([tokens], device=call["input_ids"].device)
            if not logits.isfinite().any() or logits.isnan().any():
                break
            tokens.append(int(choose(so_far, logits.to(so_far.device, torch.float32))))
            if tokens[-1] in self._ends:
                break
        return tokens[len(self._tokens) :]

    def _own_logits(self, forward: Callable[..., Any], call: dict[str, Any], tokens: list[int], offset: int) -> Tensor:
        flag = drafting.set(True)
        try:
            return forward(**_for_tokens(call, tokens[-1:], offset)).logits[:, -1]
        finally:
            drafting.reset(flag)

    def _others(self, tokens: list[int]) -> Tensor:
        """The other model's logits, over this one's vocabulary. Its cache keeps what it read that still stands."""
        draft: Any = self._draft
        known = common_prefix(np.array(self._drafts_tokens), np.array(tokens[:-1]))
        if (cache := PlainCache.of(self._draft_cache)) is not None:
            cache.cut(known)
        size = draft.get_input_embeddings().weight.shape[0]
        new = torch.tensor([tokens[known:]], device=input_device(draft)).clamp(max=size - 1)
        mask = torch.ones(1, len(tokens), dtype=torch.long, device=new.device)
        with isolated(), evaluating(draft):
            inputs = {} if self._draft_cache is None else {self._cache_name: self._draft_cache}
            output = draft(input_ids=new, attention_mask=mask, use_cache=True, **inputs)
        self._cache_name, self._draft_cache = next(item for item in items_of(output) if PlainCache.of(item[1]))
        self._drafts_tokens, logits = list(tokens), output.logits[:, -1]
        vocabulary = transformer_in(self._model).get_output_embeddings().weight.shape[0]
        return F.pad(logits, (0, vocabulary - logits.shape[1]), value=-torch.inf)


def _is_one_step(call: dict[str, Any]) -> bool:
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    ids, mask = tensors.pop("input_ids", None), tensors.pop("attention_mask", None)
    is_plain = (mask is None or mask.ndim == 2) and not isinstance(call.get("attention_mask"), dict)
    return ids is not None and ids.shape == (1, 1) and is_plain and tensors.keys() <= set(_POSITIONS)


def _for_tokens(call: dict[str, Any], tokens: list[int], offset: int) -> dict[str, Any]:
    """The arguments of a step, for these tokens, `offset` places later."""
    ids = call["input_ids"].new_tensor([tokens])
    changed = {"input_ids": ids} | ({"logits_to_keep": len(tokens)} if "logits_to_keep" in call else {})
    if call.get("attention_mask") is not None:
        changed["attention_mask"] = F.pad(call["attention_mask"], (0, offset + len(tokens) - 1), value=1)
    for name in _POSITIONS:
        if call.get(name) is not None:
            changed[name] = call[name] + torch.arange(offset, offset + len(tokens), device=ids.device)
    return call | changed
