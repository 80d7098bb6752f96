"""Which tokens a forward pass is about: their ids, their positions, and which of them are padding."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ..anatomy.attention import cache_among
from ..transfers import to_device, to_host

NO_LOSS = -100  # transformers' label for a token that is not scored


@dataclass(frozen=True)
class HostTokens:
    """The fields of `Tokens` that Python code reads, as arrays."""

    samples: np.ndarray
    prompt_lengths: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class Tokens:
    """The tokens of one pass. `samples`, `prompt_lengths` and `reply_starts` broadcast against (batch, position)."""

    ids: Tensor | None  # b n; None when the model was given embeddings
    mask: Tensor  # b n
    positions: Tensor  # b n
    samples: Tensor
    prompt_lengths: Tensor
    reply_starts: Tensor  # the position of the reply's first token, which may be yet to come
    key_positions: Tensor  # b (cached + n): -1 for padding
    prompt_of: Callable[[int], np.ndarray | None]  # all of a sample's ids, where they are known
    # In a packed batch, whose one row holds many samples: the columns of each that users' functions are called on,
    # and the token after each in its own sample, or `NO_LOSS`.
    packed_rows: Sequence[slice] | None = None
    next_ids: Tensor | None = None
    made_from: HostTokens | None = None  # where the host has these values already

    @cached_property
    def on_host(self) -> HostTokens:
        """Fetched at most once in a pass, however many layers ask."""
        if self.made_from is not None:
            return self.made_from
        fields = to_host({name: getattr(self, name) for name in ("samples", "prompt_lengths", "positions")})
        return HostTokens(**{name: values.numpy() for name, values in fields.items()})

    @property
    def shape(self) -> tuple[int, int]:
        return self.mask.shape[0], self.mask.shape[1]

    def row_at(self, columns: slice) -> Tokens:
        """One sample of a packed batch."""
        return self._rearranged(lambda values: values[:, columns])

    def one_a_row(self) -> Tokens:
        """A packed batch with each token as a row."""
        return self._rearranged(lambda values: values.T)

    def _rearranged(self, change: Callable[[Tensor], Tensor]) -> Tokens:
        tensors: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, packed_rows=None, made_from=None, **tensors)


@dataclass
class History:
    """What the passes of one generation have in common."""

    prompt_mask: Tensor  # prompts, columns; a pass that comes with a mask of its own goes by that
    prompt_ids: Tensor | None = None
    samples: list[int] | None = None  # the number of each prompt, where it is not its row
    reply_starts: list[int] | None = None  # of each prompt, where it is not the prompt's end
    columns: int = 0  # read so far
    decoder: History | None = None  # of an encoder-decoder model, where the rest is about the encoder

    def prompt_of(self, sample: int) -> np.ndarray | None:
        numbers, ids = self.samples or range(len(self.prompt_mask)), self.prompt_ids
        if ids is None or ids.shape != self.prompt_mask.shape or sample not in numbers:
            return None
        row, prompts = numbers.index(sample), self._prompts_on_host
        return prompts["ids"][row].numpy()[prompts["mask"][row].numpy()]

    @cached_property
    def _prompts_on_host(self) -> dict[str, Tensor]:
        assert self.prompt_ids is not None
        return to_host({"ids": self.prompt_ids, "mask": self.prompt_mask})


# A decoding loop written by hand carries nothing from call to call but the cache, which it may copy.
_ON_CACHE = "workbench_history"


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    candidates = (kwargs.get("input_ids"), kwargs.get("inputs"), kwargs.get("inputs_embeds"), *args, *kwargs.values())
    return next((x for x in candidates if isinstance(x, Tensor) and x.ndim > 0), None)


def token_ids(given: Tensor) -> Tensor | None:
    return None if given.is_floating_point() else given


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, where those after the first may have been passed by position."""
    return kwargs | dict(zip(inspect.signature(forward).parameters, args, strict=False)) if args[1:] else kwargs


def tokens_of_call(args: tuple[Any, ...], kwargs: dict[str, Any], history: History | None) -> tuple[Tokens, History]:
    """Work out the tokens from the arguments of `forward`."""
    given = first_input(args, kwargs)
    given = torch.zeros(1, 1) if given is None else torch.atleast_2d(given)
    batch, length = given.shape[:2]
    cache = cache_among(args, kwargs)
    cached = cached_length(cache)
    if history is None and cache is not None and cached != 0:
        history = getattr(cache, _ON_CACHE, None)
    if cached is None:  # a recurrent state has no length; a call on all tokens so far uses none
        cached = history.columns if history and (cache is not None or length <= history.columns) else 0

    real = kwargs.get("attention_mask")
    if isinstance(real, Tensor) and real.shape == (batch, cached + length):
        real = real.to(given.device, torch.bool)
    else:
        real = torch.ones(batch, cached + length, dtype=torch.bool, device=given.device)
        if history is not None:
            known = for_each_row(history.prompt_mask, real)[:, : cached + length]
            real[:, : known.shape[1]] = known
    # One token after a cache that was filled without hooks is a step past the prompt.
    history = history or History(real[:, :cached] if cached and length == 1 else real, token_ids(given))
    history.columns = cached + length

    width = history.prompt_mask.shape[1]
    prompts = real[:, :width] if width <= real.shape[1] else for_each_row(history.prompt_mask, real)
    samples = torch.tensor(history.samples or range(len(history.prompt_mask)))[:, None]
    counted, lengths = real.cumsum(1) - 1, prompts.sum(1, keepdim=True)
    replies = lengths if history.reply_starts is None else torch.tensor(history.reply_starts)[:, None]
    tokens = Tokens(
        ids=token_ids(given),
        mask=real[:, cached:],
        positions=counted[:, cached:].clamp(min=0),
        samples=for_each_row(samples, torch.arange(batch, device=given.device)[:, None]),
        prompt_lengths=lengths,
        reply_starts=for_each_row(replies, lengths),
        key_positions=counted.where(real, -1),
        prompt_of=history.prompt_of,
    )
    return tokens, history


def remember(history: History, outputs: tuple[Any, ...]) -> None:
    if (cache := cache_among(outputs, {})) is not None:
        setattr(cache, _ON_CACHE, history)


def for_each_row(of_prompts: Tensor, otherwise: Tensor) -> Tensor:
    """Beams, and several samples of one prompt, are neighbouring rows. A loop that drops rows loses track of them."""
    repeats, rest = divmod(len(otherwise), len(of_prompts))
    return otherwise if rest else to_device(of_prompts, otherwise.device).repeat_interleave(repeats, dim=0)


def cached_length(cache: Cache | None) -> int | None:
    try:
        return None if cache is None else int(cache.get_seq_length())
    except ValueError:  # it holds recurrent states only
        return None
