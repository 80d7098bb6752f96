"""From an answer to its tokens, and from a prompt to the position at which the model gives its answer."""

import functools
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.models import text_config, transformer_in, vocabulary_size
from .rows import Row


@dataclass(frozen=True)
class AnyOf:
    """Answers that all count as the one that is asked for. `any_of` makes it."""

    members: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"any_of({list(self.members)!r})"


Answers = str | int | AnyOf | Iterable[str | int | AnyOf | Iterable[int]]
type Spelling = tuple[int, ...]  # the tokens of an answer

# Texts to put an answer after. A tokenizer may join an answer to one kind of character, but hardly to all of them.
_BEGINNINGS = (".", "0", "a", "\n")


def spellings(
    model: nn.Module, answers: Answers, count: int | None, if_long: str | None = None
) -> list[tuple[Spelling, ...]]:
    """The runs of tokens that count as the answer: one entry for all samples, or one for each.

    The runs of an entry exclude one another, so their probabilities add up. With `if_long`, an answer of several tokens
    is refused, and that text ends the message.
    """
    given = listed(answers)
    if count is not None and len(given) not in (1, count):
        raise ValueError(f"There are {len(given)} answers for {count} samples. Give one for all, or one for each.")
    of_text = functools.cache(functools.partial(_tokens_of_text, model))

    def spelling(answer: Any) -> Spelling:
        ids = of_text(answer) if isinstance(answer, str) else _checked_ids(model, answer)
        if if_long is not None and len(ids) > 1:
            tokenizer: Any = getattr(model, "tokenizer", None)
            pieces = [tokenizer.decode([token]) for token in ids] if isinstance(answer, str) else list(ids)
            raise ValueError(f"The answer {answer!r} is {len(ids)} tokens, {pieces}, and must be one. {if_long}")
        return ids

    def of_one(answer: Any) -> tuple[Spelling, ...]:
        runs = dict.fromkeys(map(spelling, answer.members if isinstance(answer, AnyOf) else [answer]))
        # A reply that begins with the longer run also begins with the shorter, and must not count twice.
        return tuple(run for run in runs if not any(run[:stop] in runs for stop in range(1, len(run))))

    return list(map(of_one, given))


def answer_ids(model: nn.Module, answers: Answers, count: int | None) -> Tensor:
    """For a call that reads one token: one id for all samples, as a scalar in a tensor of one, or one for each."""
    found = spellings(model, answers, count, "Mind its leading space.")
    if any(len(runs) > 1 for runs in found):
        raise ValueError("One token is needed here, and any_of gives several. It is for metrics such as wb.prob.")
    return torch.tensor([token for ((token,),) in found], device="cpu")


def for_samples(ids: Tensor, samples: Tensor) -> Tensor:
    require_answer_for(int(samples.max()), len(ids))
    return ids.expand(len(samples)) if len(ids) == 1 else ids[samples]


def require_answer_for(sample: int, answers: int) -> None:
    """The samples of a stream cannot be counted beforehand."""
    if answers != 1 and answers <= sample:
        raise ValueError(f"There are {answers} answers, and more samples than that.")


def listed(answers: Any) -> tuple[Any, ...]:
    """One entry for each answer. A list inside the list becomes a tuple, so that no later change to it counts."""
    if isinstance(answers, Set):
        raise ValueError(
            "A set has no order, so it cannot give each sample its answer. Pass a list, or wb.any_of(...)."
        )
    if isinstance(answers, pd.Series) and answers.dtype.kind in "biu":  # a file's answer 7 is read as a number
        raise ValueError(
            f"The column {answers.name!r} holds {answers.dtype} values, which could be words or token ids. Pass "
            "column.astype(str) for words, minding their case and leading space, or column.to_numpy() for ids."
        )
    answers = answers.tolist() if isinstance(answers, Tensor | np.ndarray | np.generic) else answers
    return tuple(listed(x) if is_list(x) else x for x in answers) if is_list(answers) else (answers,)


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", None) != 0


def answer_position(model: nn.Module) -> Callable[[Row], int]:
    """A model that sees only earlier tokens answers at the last one, and a masked model at its mask token."""
    if text_config(model) is None or anatomy_of(model).causal:
        return lambda row: row.prompt_length - 1
    sources = (getattr(model, "tokenizer", None), text_config(model))
    mask = next((token for source in sources if (token := getattr(source, "mask_token_id", None)) is not None), None)
    continues_text = transformer_in(model).can_generate()
    if mask is None and not continues_text:
        raise ValueError(
            "This model predicts masked tokens, and its mask token is not known. Give it its tokenizer with "
            "wb.load(model, tokenizer=...), or give the metric a position=."
        )

    def position(row: Row) -> int:
        places = np.flatnonzero(row.ids == mask)
        if len(places) > 1 or not (len(places) or continues_text):
            raise ValueError(
                f"Sample {row.sample} has {len(places)} mask tokens. This model's answer is read at the mask token, "
                "so a prompt needs exactly one. To read elsewhere, give the metric a position=."
            )
        return int(places[0]) if len(places) else row.prompt_length - 1

    return position


def _tokens_of_text(model: nn.Module, answer: str) -> Spelling:
    tokenizer: Any = getattr(model, "tokenizer", None)
    if tokenizer is None:
        raise ValueError(f"The model has no tokenizer, so give the answer {answer!r} as a token id.")
    ids = _tokens_after_text(tokenizer, answer)
    if not ids:
        raise ValueError(f"The answer {answer!r} has no tokens.")
    if tokenizer.unk_token_id in ids and tokenizer.unk_token not in answer:
        raise ValueError(f"The answer {answer!r} is not in the tokenizer's vocabulary.")
    return tuple(ids)


def _tokens_after_text(tokenizer: Any, answer: str) -> list[int]:
    """The answer's tokens where it follows other text. At the start of a text, SentencePiece would add a space."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    if answer.startswith("##") and answer in (vocabulary := tokenizer.get_vocab()):  # WordPiece's mark for a word's end
        return [vocabulary[answer]]
    found = []
    for beginning in _BEGINNINGS:
        before, both = encode(beginning), encode(beginning + answer)
        if before and both[: len(before)] == before and len(both) > len(before):
            found.append(both[len(before) :])
    return min(found, key=len) if found else encode(answer)


def _checked_ids(model: nn.Module, answer: Any) -> Spelling:
    ids, size = answer if isinstance(answer, tuple) else (answer,), vocabulary_size(model)
    if not ids or any(isinstance(token, bool) or not hasattr(token, "__index__") for token in ids):
        hint = " For any one of several answers, use wb.any_of." * isinstance(answer, tuple)
        raise ValueError(f"An answer is a text, an id or a list of ids, and not {answer!r}.{hint}")
    for token in ids:
        if token < 0 or (size is not None and token >= size):
            raise ValueError(f"The answer {token} is outside the model's vocabulary of {size}.")
    return tuple(map(int, ids))
