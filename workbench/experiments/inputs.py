"""From whatever users pass as prompts to samples: token ids without padding, and labels."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..anatomy.probing import vocabulary_size
from ..engine.shortcuts import context_length
from ..prompts.labels import from_values
from ..prompts.table import PAIR_NAMES

T = TypeVar("T")
Labels = Mapping[str, Iterable[Any]] | Sequence[str] | str | None

_TEXTS_AT_ONCE = 128  # for the tokenizer's threads
_END = object()


@dataclass(frozen=True)
class Sample:
    number: int
    ids: np.ndarray
    labels: dict[str, Any]


class Inputs:
    """The samples in `source`: a text, a chat, token ids, a tokenizer's output, a table, or any iterable of these.

    The other columns of a DataFrame are labels too, unless `labels` lists the ones to take.
    """

    def __init__(
        self,
        model: nn.Module,
        source: Any,
        *,
        column: str = "text",
        labels: Labels = None,
        max_length: int | None = None,
    ) -> None:
        if max_length is not None and max_length < 1:
            raise ValueError(f"max_length must be at least 1, not {max_length}.")
        self.tokenizer: Any = getattr(model, "tokenizer", None)
        self.source, self.column, self.max_length = source, column, max_length
        self.context, self.vocabulary = context_length(model), vocabulary_size(model)
        self.given_labels = dict(labels) if isinstance(labels, Mapping) else {}
        self.label_columns = [] if self.given_labels else [labels] if isinstance(labels, str) else list(labels or ())
        if isinstance(source, pd.DataFrame):
            if column == "text" and set(PAIR_NAMES) <= set(source) and {"text", "input_ids"}.isdisjoint(source):
                source = source.rename(columns={"clean": "text"})
            self.source, of_table = _split(source, column, None if isinstance(labels, Mapping) else labels)
            self.given_labels, self.label_columns = of_table | self.given_labels, []
        for name, values in self.given_labels.items():
            if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
                raise TypeError(f"The label {name!r} needs a list with one value for each sample, not {values!r}.")

    @property
    def label_names(self) -> list[str]:
        return [*self.given_labels, *self.label_columns]

    @property
    def can_be_read_twice(self) -> bool:
        return all(
            isinstance(x, Sized) and not isinstance(x, Iterator) for x in (self.source, *self.given_labels.values())
        ) and not (isinstance(self.source, list | tuple) and any(isinstance(item, Iterator) for item in self.source))

    def __iter__(self) -> Iterator[Sample]:
        given, number = {name: iter(values) for name, values in self.given_labels.items()}, 0
        for chunk in in_groups(self._entries(self.source, {}), lambda chunk: len(chunk) == _TEXTS_AT_ONCE):
            texts = [prompt for prompt, _ in chunk if isinstance(prompt, str)]
            tokenized = iter(self._needed_tokenizer()(texts, verbose=False)["input_ids"] if texts else ())
            for prompt, labels in chunk:
                for name, values in given.items():
                    if (value := next(values, _END)) is _END:
                        raise ValueError(f"The label {name!r} has {number} values, and there are more samples.")
                    labels[name] = _scalar(name, value)
                ids = self._with_one_bos(prompt, next(tokenized)) if isinstance(prompt, str) else prompt
                yield Sample(number, self._checked(number, ids), labels)
                number += 1
        if not number:
            raise ValueError("There are no prompts: the input is empty, or an iterator that was used up.")
        for name, values in given.items():
            if isinstance(self.given_labels[name], Sized) and next(values, _END) is not _END:
                raise ValueError(f"The label {name!r} has more values than there are samples ({number}).")

    def _entries(self, source: Any, labels: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each prompt, as text or ids, with the labels from its row of a table."""
        if isinstance(source, Tensor):
            source = source.cpu().numpy()
        if isinstance(source, Dataset) and not hasattr(source, "__iter__") and isinstance(source, Sized):
            source = map(source.__getitem__, range(len(source)))
        if isinstance(source, pd.DataFrame):
            source = source.to_dict("records")
        if isinstance(source, Mapping):
            yield from self._row_entries(source)
        elif isinstance(source, bytes) or not hasattr(source, "__iter__"):
            raise TypeError(f"A prompt is a text, a list of chat messages or a list of token ids, not {source!r}.")
        elif not (
            isinstance(source, str)
            or _is_chat(source)
            or (_is_ids(source) and (len(source) or source is not self.source))
        ):
            for index, item in enumerate(source):
                if item is None or isinstance(item, float):
                    raise TypeError(f"Prompt {index} is {item!r}. Drop the missing rows first.")
                yield from self._entries(item, labels)
        elif self.label_columns and not labels:
            raise ValueError(
                f"labels={self.label_columns} names columns, but the input is no table. Pass {{name: values}}."
            )
        else:
            prompt = (
                source if isinstance(source, str) else self._chat_ids(source) if _is_chat(source) else _array(source)
            )
            yield prompt, {name: _scalar(name, value) for name, value in labels.items()}

    def _row_entries(self, row: Mapping[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """One row of a table, or a batch of them such as a tokenizer returns."""
        has_text = "text" in row and self.tokenizer is not None
        column = "input_ids" if self.column == "text" and "input_ids" in row and not has_text else self.column
        for name in (column, *self.label_columns):
            if name not in row:
                raise _no_column(name, row)
        prompts, mask = row[column], row.get("attention_mask") if column == "input_ids" else None
        labels = {name: row[name] for name in self.label_columns}
        if not isinstance(prompts, Sized):
            raise TypeError(
                f"The column {column!r} holds {prompts!r} in place of a prompt. Drop the missing rows first."
            )
        if not (isinstance(prompts, str) or _is_chat(prompts) or _is_ids(prompts)):
            names = [column, *labels, *["attention_mask"] * (mask is not None)]
            for values in zip(*(row[name] for name in names), strict=True):
                yield from self._row_entries(dict(zip(names, values, strict=True)))
        elif mask is None:
            yield from self._entries(prompts, labels)
        else:
            yield from self._entries(_array(prompts)[_array(mask).astype(bool)], labels)

    def _needed_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Pass token ids, or add one: wb.load(model, tokenizer=...).")
        return self.tokenizer

    def _chat_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self._needed_tokenizer().chat_template:
            raise ValueError("The model's tokenizer has no chat template. Pass plain text, or use a chat model.")
        return self.tokenizer.apply_chat_template(list(messages), return_dict=True, **self._chat_ending(messages))[
            "input_ids"
        ]

    def _chat_ending(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
        return {"add_generation_prompt": messages[-1]["role"] != "assistant"}

    def _with_one_bos(self, text: str, ids: list[int]) -> list[int]:
        """A chat that was rendered to text has its BOS already. An empty text stays empty, to be refused."""
        bos = self.tokenizer.bos_token
        if (
            self.tokenizer.chat_template
            and bos
            and text.startswith(bos)
            and ids[:2] == [self.tokenizer.bos_token_id] * 2
        ):
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids if text else []

    def _checked(self, number: int, tokens: Any) -> np.ndarray:
        ids = _array(tokens)[: self.max_length]
        if not len(ids):
            raise ValueError(f"Sample {number} is empty: a prompt needs at least one token. Leave empty prompts out.")
        if ids.dtype.kind not in "iu":
            raise TypeError(f"Sample {number} is neither text nor whole numbers: {tokens[:5]}...")
        if self.context is not None and len(ids) > self.context:
            raise ValueError(
                f"Sample {number} has {len(ids)} tokens, and the model's context holds {self.context}. "
                f"Split it, or cut it with max_length={self.context}."
            )
        if ids.min() < 0 or (self.vocabulary is not None and ids.max() >= self.vocabulary):
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise ValueError(
                f"Sample {number} has token id {wrong}, outside the model's vocabulary of {self.vocabulary}."
            )
        return ids.astype(np.int64)


class Prompts(Inputs):
    """Inputs to go on from: a chat that ends with the assistant's words leaves that turn open."""

    def _chat_ending(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
        return {"continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt": True}


def in_groups(items: Iterable[T], is_full: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """`is_full` is asked after each item. A stream cannot be reread, so what precedes a fault is yielded first."""
    group: list[T] = []
    try:
        for item in items:
            group.append(item)
            if is_full(group):
                yield group
                group = []
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def _split(
    table: pd.DataFrame, column: str, chosen: Sequence[str] | str | None
) -> tuple[pd.DataFrame, dict[str, Sequence[Any]]]:
    """The columns that can hold prompts, and the labels: those `chosen`, or else each other column of single values."""
    if table.columns.has_duplicates:
        raise ValueError(f"The table has two columns {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    own = [name for name in table if name in (column, "input_ids", "attention_mask")]
    if column not in own and (column != "text" or "input_ids" not in own):
        raise _no_column(column, table)
    if chosen is None:
        others = (name for name in table if isinstance(name, str) and name not in own)
        chosen = [name for name in others if table[name].dtype != object or all(map(is_scalar, table[name]))]
    labels = {}
    for name in [chosen] if isinstance(chosen, str) else chosen:
        if name not in table:
            raise _no_column(name, table)
        labels[name] = from_values([x.item() if isinstance(x, np.number | np.bool_) else x for x in table[name]])
    return table[own], labels


def _no_column(name: str, columns: Iterable[Any]) -> ValueError:
    return ValueError(f"The input has no column {name!r}, only {list(columns)}. Name the prompts' with column=.")


def _array(values: Any) -> np.ndarray:
    """A copy: a stream may use its buffer again for the next sample."""
    return values.cpu().numpy().copy() if isinstance(values, Tensor) else np.array(values)


def _is_ids(source: Any) -> bool:
    if isinstance(source, Tensor):
        return source.ndim == 1
    if isinstance(source, np.ndarray):
        return source.ndim == 1 and source.dtype.kind in "iuf"
    return isinstance(source, list | tuple | range) and (
        not source
        or isinstance(source[0], int)
        or (getattr(source[0], "shape", None) == () and not isinstance(source[0], str))
    )


def _is_chat(source: Any) -> bool:
    is_list = isinstance(source, list | tuple | np.ndarray) and len(source) > 0
    return is_list and isinstance(source[0], Mapping) and {"role", "content"} <= source[0].keys()


def _scalar(name: str, value: Any) -> bool | int | float | str:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, bool | int | float | str):
        raise TypeError(f"The label {name!r} holds {value!r}. A label is one text, number or boolean for each sample.")
    return value
