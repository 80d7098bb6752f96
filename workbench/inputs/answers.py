"""From an answer to its token, and from a prompt to the position at which the model gives its answer."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.models import text_config, transformer_in, vocabulary_size
from .rows import Row

Answers = str | int | Iterable[str | int]

# Texts to put an answer after. A tokenizer may join an answer to one kind of character, but hardly to all of them.
_BEGINNINGS = (".", "0", "a", "\n")


def answer_ids(model: nn.Module, answers: Answers, count: int | None) -> Tensor:
    """One id for all samples, as a scalar in a tensor of one, or one for each."""
    given = listed(answers)
    if count is not None and len(given) not in (1, count):
        raise ValueError(f"There are {len(given)} answers for {count} samples. Give one for all, or one for each.")
    texts = {answer: _token_of_text(model, answer) for answer in dict.fromkeys(x for x in given if isinstance(x, str))}
    return torch.tensor([texts[answer] if isinstance(answer, str) else _checked_id(model, answer) for answer in given])


def for_samples(ids: Tensor, samples: Tensor) -> Tensor:
    if 1 < len(ids) <= samples.max():
        raise ValueError(f"There are {len(ids)} answers, and more samples than that.")
    return ids.expand(len(samples)) if len(ids) == 1 else ids[samples]


def listed(answers: Any) -> tuple[Any, ...]:
    if isinstance(answers, pd.Series) and answers.dtype.kind in "biu":  # a file's answer 7 is read as a number
        raise ValueError(
            f"The column {answers.name!r} holds {answers.dtype} values, which could be words or token ids. Pass "
            "column.astype(str) for words, minding their case and leading space, or column.to_numpy() for ids."
        )
    answers = answers.tolist() if isinstance(answers, Tensor | np.ndarray | np.generic) else answers
    return (answers,) if isinstance(answers, str) or not isinstance(answers, Iterable) else tuple(answers)


def answer_position(model: nn.Module) -> Callable[[Row], int]:
    """A model that sees only earlier tokens answers at the last one, and a masked model at its mask token."""
    if text_config(model) is None or anatomy_of(model).causal:
        return lambda row: len(row.ids) - 1
    sources = (getattr(model, "tokenizer", None), text_config(model))
    mask = next((token for source in sources if (token := getattr(source, "mask_token_id", None)) is not None), None)
    continues_text = transformer_in(model).can_generate()
    if mask is None and not continues_text:
        raise ValueError(
            "This model predicts masked tokens, and its mask token is not known. Give it its tokenizer with "
            "wb.load(model, tokenizer=...), or pass a function of the logits as the metric."
        )

    def position(row: Row) -> int:
        places = np.flatnonzero(row.ids == mask)
        if len(places) > 1 or not (len(places) or continues_text):
            raise ValueError(
                f"Sample {row.sample} has {len(places)} mask tokens. This model's answer is read at the mask token, "
                "so a prompt needs exactly one. To read elsewhere, pass a function of the logits as the metric."
            )
        return int(places[0]) if len(places) else len(row.ids) - 1

    return position


def _token_of_text(model: nn.Module, answer: str) -> int:
    tokenizer: Any = getattr(model, "tokenizer", None)
    if tokenizer is None:
        raise ValueError(f"The model has no tokenizer, so give the answer {answer!r} as a token id.")
    ids = _tokens_after_text(tokenizer, answer)
    if len(ids) != 1:
        pieces = [tokenizer.decode([token]) for token in ids]
        raise ValueError(
            f"The answer {answer!r} is {len(ids)} tokens, {pieces}, and must be one. Mind its leading space."
        )
    if ids[0] == tokenizer.unk_token_id and answer.strip() != tokenizer.unk_token:
        raise ValueError(f"The answer {answer!r} is not in the tokenizer's vocabulary.")
    return ids[0]


def _tokens_after_text(tokenizer: Any, answer: str) -> list[int]:
    """The answer's tokens where it follows other text. At the start of a text, SentencePiece would add a space."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    if answer.startswith("##") and answer in (vocabulary := tokenizer.get_vocab()):  # WordPiece's mark for a word's end
        return [vocabulary[answer]]
    spellings = []
    for beginning in _BEGINNINGS:
        before, both = encode(beginning), encode(beginning + answer)
        if before and both[: len(before)] == before and len(both) > len(before):
            spellings.append(both[len(before) :])
    return min(spellings, key=len) if spellings else encode(answer)


def _checked_id(model: nn.Module, answer: Any) -> int:
    if isinstance(answer, bool) or np.ndim(answer) != 0 or not hasattr(answer, "__index__"):
        raise ValueError(f"An answer is one token, as a text or an id, and not {answer!r}.")
    size = vocabulary_size(model)
    if answer < 0 or (size is not None and answer >= size):
        raise ValueError(f"The answer {answer} is outside the model's vocabulary of {size}.")
    return int(answer)
