"""Which tokens a forward pass is about: their ids, their positions, and which of them are padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ..anatomy.attention import cache_among
from ..anatomy.signatures import parameters_of
from ..transfers import to_device, to_host
from ..variables.selection import Positions
from ..variables.spans import Span
from ..variables.wording import Wording

NO_LOSS = -100  # transformers' label for a token that is not scored


@dataclass(frozen=True)
class HostTokens:
    """The fields of `Tokens` that Python code reads, as arrays."""

    samples: np.ndarray
    prompt_lengths: np.ndarray
    positions: np.ndarray
    reply_starts: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class Prompt:
    """A sample's prompt, in the form that `Positions.in_row` takes."""

    sample: int
    ids: np.ndarray
    reply: int
    wording: Wording | None

    @property
    def prompt_length(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Wordings:
    """Where spans are looked up. `rows` has the shape of `Tokens.samples`, and `of_row` takes its entries."""

    rows: np.ndarray
    of_row: Callable[[int], Wording | None]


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
    wordings: Wordings | None = None
    is_past_prompts: bool = False  # known of a step of generation, which then has no need to look at any text

    @cached_property
    def on_host(self) -> HostTokens:
        """Fetched at most once in a pass, however many layers ask."""
        if self.made_from is not None:
            return self.made_from
        moved = to_host({field.name: getattr(self, field.name) for field in fields(HostTokens)})
        return HostTokens(**{name: values.numpy() for name, values in moved.items()})

    @property
    def shape(self) -> tuple[int, int]:
        return self.mask.shape[0], self.mask.shape[1]

    def chosen(self, positions: Positions) -> Tensor:
        """(batch, position): which tokens are among these. Padding never is. It is worked out once in a pass."""
        if positions.given is None:
            return self.mask
        if id(positions) not in self._chosen:
            self._chosen[id(positions)] = positions, self.mask & self._among(positions)
        return self._chosen[id(positions)][1]

    def chosen_on_host(self, positions: Positions) -> np.ndarray:
        """What `chosen` gives, as an array."""
        host = self.on_host
        if not isinstance(span := positions.given, Span):
            return host.mask & positions.mask(host.positions, host.prompt_lengths, host.reply_starts)
        return host.mask & (span.covers_new_tokens if self.is_past_prompts else self._in_span(span))

    def row_of(self, sample: int) -> Prompt | None:
        """The whole prompt of a sample that has tokens in this pass, if its ids are known."""
        host, ids = self.on_host, self.prompt_of(sample)
        if ids is None:
            return None
        own = host.samples == sample
        wording = None if self.wordings is None else self.wordings.of_row(int(self.wordings.rows[own][0]))
        return Prompt(sample, ids, int(host.reply_starts[own][0]), wording)

    @cached_property
    def _chosen(self) -> dict[int, tuple[Positions, Tensor]]:
        """By id, since a span may list too many texts to hash at every layer."""
        return {}

    def _among(self, positions: Positions) -> Tensor:
        if isinstance(span := positions.given, Span):
            if self.is_past_prompts:
                return torch.full_like(self.mask, span.covers_new_tokens)
            return to_device(self._in_span(span), self.mask.device)
        first = min(positions.listed, default=0)
        if first < 0 and first < -(shortest := self.on_host.prompt_lengths.min()):
            raise ValueError(f"There is no position {first} in a prompt of {shortest} tokens.")
        return positions.mask(self.positions, self.prompt_lengths, self.reply_starts)

    def _in_span(self, span: Span) -> np.ndarray:
        host, wordings = self.on_host, self.wordings or Wordings(np.zeros((1, 1), int), lambda _: None)
        rows, samples, lengths, positions = (
            values.ravel()
            for values in np.broadcast_arrays(wordings.rows, host.samples, host.prompt_lengths, host.positions)
        )
        # The rows' masks are laid end to end, and each token is looked up in its own row's.
        distinct, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        sizes = lengths[firsts]
        np.maximum.at(sizes, inverse, positions + 1)
        each = zip(*(values.tolist() for values in (distinct, samples[firsts], lengths[firsts], sizes)), strict=True)
        masks = [span.mask(wordings.of_row(row), sample, length, size) for row, sample, length, size in each]
        return np.concatenate(masks)[(np.cumsum(sizes) - sizes)[inverse] + positions].reshape(self.shape)

    def row_at(self, columns: slice) -> Tokens:
        """One sample of a packed batch."""
        return self._rearranged(lambda values: values[:, columns])

    def one_a_row(self) -> Tokens:
        """A packed batch with each token as a row."""
        return self._rearranged(lambda values: values.T)

    def _rearranged(self, change: Callable[[Any], Any]) -> Tokens:
        tensors: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        known = self.made_from and HostTokens(**{name: change(x) for name, x in vars(self.made_from).items()})
        wordings = self.wordings and replace(self.wordings, rows=change(self.wordings.rows))
        return replace(self, packed_rows=None, made_from=known, wordings=wordings, **tensors)


@dataclass
class History:
    """What the passes of one generation have in common."""

    prompt_mask: Tensor  # prompts, columns; a pass that comes with a mask of its own goes by that
    prompt_ids: Tensor | None = None
    samples: list[int] | None = None  # the number of each prompt, where it is not its row
    reply_starts: list[int] | None = None  # of each prompt, where it is not the prompt's end
    wordings: list[Wording | None] | None = None  # of each prompt, where more is known of it than its ids
    columns: int = 0  # read so far
    decoder: History | None = None  # of an encoder-decoder model, where the rest is about the encoder

    def prompt_of(self, sample: int) -> np.ndarray | None:
        numbers, ids = self.samples or range(len(self.prompt_mask)), self.prompt_ids
        if ids is None or ids.shape != self.prompt_mask.shape or sample not in numbers:
            return None
        row, prompts = numbers.index(sample), self._prompts_on_host
        return prompts["ids"][row].numpy()[prompts["mask"][row].numpy()]

    def wording_of(self, tokenizer: Any, row: int) -> Wording | None:
        if self.wordings is not None:
            return self.wordings[row]
        ids = self.prompt_of(self.samples[row] if self.samples else row)
        return None if ids is None else Wording(ids, None, tokenizer)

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
    return kwargs | dict(zip(parameters_of(forward), args, strict=False)) if args[1:] else kwargs


def tokens_of_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], history: History | None, tokenizer: Any = None
) -> tuple[Tokens, History]:
    """Work out the tokens from the arguments of `forward`. Spans need the `tokenizer`."""
    given = first_input(args, kwargs)
    given = torch.zeros(1, 1, device="cpu") if given is None else torch.atleast_2d(given)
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
    is_past_prompts = history is not None and cached >= history.prompt_mask.shape[1]
    # One token after a cache that was filled without hooks is a step past the prompt.
    history = history or History(real[:, :cached] if cached and length == 1 else real, token_ids(given))
    history.columns = cached + length

    width = history.prompt_mask.shape[1]
    prompts = real[:, :width] if width <= real.shape[1] else for_each_row(history.prompt_mask, real)
    samples = torch.tensor(history.samples or range(len(history.prompt_mask)), device="cpu")[:, None]
    counted, lengths = real.cumsum(1) - 1, prompts.sum(1, keepdim=True)
    replies = lengths if history.reply_starts is None else torch.tensor(history.reply_starts, device="cpu")[:, None]
    repeats, rest = divmod(batch, len(history.prompt_mask))
    prompt_rows = None if rest else np.arange(batch)[:, None] // repeats
    tokens = Tokens(
        ids=token_ids(given),
        mask=real[:, cached:],
        positions=counted[:, cached:].clamp(min=0),
        samples=for_each_row(samples, torch.arange(batch, device=given.device)[:, None]),
        prompt_lengths=lengths,
        reply_starts=for_each_row(replies, lengths),
        key_positions=counted.where(real, -1),
        prompt_of=history.prompt_of,
        wordings=None if prompt_rows is None else Wordings(prompt_rows, partial(history.wording_of, tokenizer)),
        is_past_prompts=is_past_prompts,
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
