"""What `generate` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from .. import store
from ..decoding.jobs import Generated
from ..decoding.settings import Settings
from ..decoding.speculation import Drafted
from ..inputs.samples import Sample


@dataclass(frozen=True)
class Timing:
    """In seconds. `tokens` counts the new tokens of every sequence. `drafted` is None unless it speculated."""

    first_token: float
    total: float
    tokens: int
    drafted: Drafted | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.total


@dataclass(frozen=True)
class Generation:
    """What `generate` returns. Each list has an entry for each prompt, or for each of its returned sequences.

    Attributes
    ----------
    texts : list of str
        The new text, without special tokens.
    token_ids : list of list of int
        The new tokens, with the end-of-text token if one was generated.
    activations : Dataset or None
        What was captured, for the prompt and every new token.
    timing : Timing
        `first_token` and `total` in seconds, `tokens`, `tokens_per_second`, and `drafted` if it used a draft.
    prompts : list of str
        The prompts as the model read them, without special tokens.
    approximate : str or None
        How the model was approximated, if it was not run exactly.
    log_probs : list of list of float, or None
        With `log_probs=True`, each new token's log-probability under the hooked model, before temperature, penalties
        and other processors.
    numbers : list of int
        Each sequence's place among all that were asked for. There are gaps only after Ctrl-C.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.generate(model, "One, two, three,", max_new_tokens=1).texts
    [' four']
    """

    texts: list[str]
    token_ids: list[list[int]]
    activations: xr.Dataset | None
    timing: Timing
    prompts: list[str]
    approximate: str | None = None
    log_probs: list[list[float]] | None = None
    numbers: list[int] = field(default_factory=list)

    def to_xarray(self) -> xr.Dataset:
        """Put all of the result into one Dataset.

        Returns
        -------
        Dataset
            The activations, with `prompt_text`, `text` and `new_token_id` (padded with -1) along `sequence`, and
            `new_log_prob` (padded with NaN) if there are `log_probs`. Where `numbers` has gaps, it labels `sequence`.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> wb.generate(model, "Hello", max_new_tokens=3).to_xarray().new_token_id.shape
        (1, 3)
        """
        longest = max(map(len, self.token_ids))
        ids = np.array([ids + [-1] * (longest - len(ids)) for ids in self.token_ids], np.int64)
        dataset = (xr.Dataset() if self.activations is None else self.activations).assign(
            prompt_text=store.label_variable("sequence", np.array(self.prompts, object)),
            text=store.label_variable("sequence", np.array(self.texts, object)),
            new_token_id=(("sequence", "new_token"), ids),
        )
        if self.log_probs is not None:
            log_probs = np.array([own + [np.nan] * (longest - len(own)) for own in self.log_probs])
            dataset["new_log_prob"] = ("sequence", "new_token"), log_probs
        if self.numbers and self.numbers[-1] >= len(self.numbers):
            dataset.coords["sequence"] = self.numbers
        return dataset.assign_attrs(approximate=self.approximate) if self.approximate else dataset


def generation_of(
    parts: Sequence[Generated],
    samples: Sequence[Sample],
    settings: Settings,
    activations: xr.Dataset | None,
    seconds: float,
    approximate: str | None,
) -> Generation:
    replies = [reply for part in parts for reply in part.replies]
    tokenizer, nothing = getattr(settings.model, "tokenizer", None), np.empty(0, np.int64)
    read = [samples[reply.prompt].ids for reply in replies]
    drafted = Drafted.total([part.drafted for part in parts if part.drafted])
    return Generation(
        [
            _continuation(tokenizer, nothing if settings.has_encoder else ids, reply.ids)
            for ids, reply in zip(read, replies, strict=True)
        ],
        [reply.ids.tolist() for reply in replies],
        activations,
        Timing(parts[0].first_token, seconds, sum(len(reply.ids) for reply in replies), drafted),
        [_continuation(tokenizer, nothing, ids) for ids in read],
        approximate,
        [reply.log_probs or [np.nan] * len(reply.ids) for reply in replies] if settings.gives_log_probs else None,
        [reply.number for reply in replies],
    )


def _continuation(tokenizer: Any, prompt: np.ndarray, new: np.ndarray) -> str:
    if tokenizer is None:
        return " ".join(map(str, new))
    # Decoded on their own, the new tokens would lose their leading space with some tokenizers.
    before, whole = (
        tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in (prompt, np.concatenate([prompt, new]))
    )
    return (
        whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new.tolist(), skip_special_tokens=True)
    )
