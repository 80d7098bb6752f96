"""From whatever users pass as prompts to samples: token ids without padding, and labels."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..anatomy.models import context_length, vocabulary_size
from ..prompts.labels import from_values
from ..prompts.table import PAIR_NAMES
from ..variables.chats import Chat
from ..variables.wording import Wording
from .extras import Extras, as_array, is_along_tokens
from .rows import Row, common_prefix

Labels = Mapping[str, Iterable[Any]] | Sequence[str] | str | None

_TEXTS_AT_ONCE = 128  # for the tokenizer's threads
_END = object()


@dataclass(frozen=True)
class Sample:
    """One input. `extras`, `reply_start` and `wording` are as in the engine's `Row`."""

    number: int
    ids: np.ndarray
    labels: dict[str, Any]
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    reply_start: int | None = None
    is_twin: bool = False  # It is the prompt before it once more, to be sampled with the same random numbers.
    wording: Wording | None = field(default=None, repr=False)

    @property
    def row(self) -> Row:
        return Row(self.number, self.ids, extras=self.extras, reply_start=self.reply_start, wording=self.wording)


class Inputs:
    """The samples in `source`: a text, a chat, token ids, a tokenizer's output, a table, or any iterable of these.

    The other columns of a DataFrame are labels too, unless `labels` lists the ones to take.
    """

    goes_on = False  # whether the model will write after them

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
        self._extras = Extras(model)
        self.given_labels = dict(labels) if isinstance(labels, Mapping) else {}
        self.label_columns = [] if self.given_labels else [labels] if isinstance(labels, str) else list(labels or ())
        if isinstance(source, pd.DataFrame):
            if column == "text" and set(PAIR_NAMES) <= set(source) and {"text", "input_ids"}.isdisjoint(source):
                source = source.rename(columns={"clean": "text"})
            chosen = None if isinstance(labels, Mapping) else labels
            self.source, of_table = _split(source, column, chosen, self._extras)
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
            encoded, places = self._needed_tokenizer()(texts, verbose=False) if texts else {}, itertools.count()
            for prompt, labels in chunk:
                for name, values in given.items():
                    if (value := next(values, _END)) is _END:
                        raise ValueError(f"The label {name!r} has {number} values, and there are more samples.")
                    labels[name] = _scalar(name, value)
                sample = self._of_text(prompt, encoded, next(places)) if isinstance(prompt, str) else prompt
                yield self._checked(replace(sample, number=number, labels=sample.labels | labels))
                number += 1
        if not number:
            raise ValueError("There are no prompts: the input is empty, or an iterator that was used up.")
        for name, values in given.items():
            if isinstance(self.given_labels[name], Sized) and next(values, _END) is not _END:
                raise ValueError(f"The label {name!r} has more values than there are samples ({number}).")

    def _entries(self, source: Any, labels: dict[str, Any]) -> Iterator[tuple[str | Sample, dict[str, Any]]]:
        """Each prompt, as a text or as a sample yet to be numbered, with the labels from its row of a table."""
        if isinstance(source, Tensor):
            source = source.cpu().numpy()
        if isinstance(source, Dataset) and not hasattr(source, "__iter__") and isinstance(source, Sized):
            source = map(source.__getitem__, range(len(source)))
        if isinstance(source, pd.DataFrame):
            source = source.to_dict("records")
        if isinstance(source, Sample):
            yield source, {}
        elif isinstance(source, Mapping):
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
            is_ids = not (isinstance(source, str) or _is_chat(source))
            prompt = _of_ids(source) if is_ids else source if isinstance(source, str) else self._of_chat(source)
            yield prompt, {name: _scalar(name, value) for name, value in labels.items()}

    def _row_entries(
        self, row: Mapping[str, Any], extras: list[str] | None = None
    ) -> Iterator[tuple[str | Sample, dict[str, Any]]]:
        """One row of a table, or a batch of them such as a tokenizer returns. `extras` are its keys for the model."""
        has_text = "text" in row and self.tokenizer is not None
        column = "input_ids" if self.column == "text" and "input_ids" in row and not has_text else self.column
        for name in (column, *self.label_columns):
            if name not in row:
                raise _no_column(name, row)
        prompts, mask = row[column], row.get("attention_mask") if column == "input_ids" else None
        labels = {name: row[name] for name in self.label_columns}
        if extras is None:
            extras = self._extras.names_in(row, labels) if column == "input_ids" else []
        if not isinstance(prompts, Sized):
            raise TypeError(
                f"The column {column!r} holds {prompts!r} in place of a prompt. Drop the missing rows first."
            )
        if not (isinstance(prompts, str) or _is_chat(prompts) or _is_ids(prompts)):
            names = [column, *labels, *extras, *["attention_mask"] * (mask is not None)]
            for values in zip(*(_for_each_prompt(name, row[name], len(prompts)) for name in names), strict=True):
                yield from self._row_entries(dict(zip(names, values, strict=True)), extras)
        elif mask is None and not extras:
            yield from self._entries(prompts, labels)
        else:
            ids = as_array(prompts)
            real = np.ones(ids.shape, bool) if mask is None else as_array(mask)
            if real.shape != ids.shape or not np.isin(real, (0, 1)).all():
                raise ValueError("An attention_mask must hold one 0 or 1 for each token. Others cannot be followed.")
            sample = Sample(0, ids[real == 1], {}, self._extras.of_sample(row, extras, real == 1))
            yield sample, {name: _scalar(name, value) for name, value in labels.items()}

    def _needed_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("The model has no tokenizer. Pass token ids, or add one: wb.load(model, tokenizer=...).")
        return self.tokenizer

    def _of_chat(self, messages: Sequence[Mapping[str, Any]]) -> Sample:
        if not self._needed_tokenizer().chat_template:
            raise ValueError("The model's tokenizer has no chat template. Pass plain text, or use a chat model.")
        chat = Chat([dict(message) for message in messages], self._chat_ending(messages))
        ids = self._chat_ids(messages)
        sample = Sample(0, ids, {}, wording=self._wording(ids, chat))
        if messages[-1]["role"] != "assistant":
            return sample
        # The reply starts where the tokens begin to depend on it. A template may render earlier turns by what follows
        # them, so the chat is compared with one that has another reply, and not with one that has none.
        has_parts = isinstance(messages[-1].get("content"), list)
        others = ([{"type": "text", "text": text}] if has_parts else text for text in ("0", "a"))
        twins = (self._chat_ids([*messages[:-1], {"role": "assistant", "content": other}]) for other in others)
        return replace(sample, reply_start=min(common_prefix(ids, twin) for twin in twins))

    def _chat_ids(self, messages: Sequence[Mapping[str, Any]]) -> np.ndarray:
        ending = self._chat_ending(messages)
        return as_array(self.tokenizer.apply_chat_template(list(messages), return_dict=True, **ending)["input_ids"])

    def _chat_ending(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
        return {"add_generation_prompt": messages[-1]["role"] != "assistant"}

    def _of_text(self, text: str, encoded: Mapping[str, Any], index: int) -> Sample:
        """A chat that was rendered to text has its BOS already. An empty text stays empty, to be refused."""
        bos, begins = self.tokenizer.bos_token, encoded["input_ids"][index][:2]
        if (
            self.tokenizer.chat_template
            and bos
            and text.startswith(bos)
            and begins == [self.tokenizer.bos_token_id] * 2
        ):
            encoded, index = self.tokenizer([text], add_special_tokens=False, verbose=False), 0
        ids = as_array(encoded["input_ids"][index] if text else [])
        return Sample(0, ids, {}, self._extras.of_text(encoded, index), wording=self._wording(ids, text))

    def _wording(self, ids: np.ndarray, given: str | Chat | None = None) -> Wording:
        return Wording(ids, given, self.tokenizer, self.goes_on)

    def _checked(self, sample: Sample) -> Sample:
        number, ids = sample.number, sample.ids[: self.max_length]
        if not len(ids):
            raise ValueError(f"Sample {number} is empty: a prompt needs at least one token. Leave empty prompts out.")
        if ids.dtype.kind not in "iu":
            raise TypeError(f"Sample {number} is neither text nor whole numbers: {ids[:5].tolist()}...")
        if self.context is not None and len(ids) > self.context:
            raise ValueError(
                f"Sample {number} has {len(ids)} tokens, and the model's context holds {self.context}. "
                f"Split it, or have capture cut it with max_length={self.context}."
            )
        if ids.min() < 0 or (self.vocabulary is not None and ids.max() >= self.vocabulary):
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise ValueError(
                f"Sample {number} has token id {wrong}, outside the model's vocabulary of {self.vocabulary}."
            )
        extras = {
            name: values[: len(ids)] if is_along_tokens(name, values, len(sample.ids)) else values
            for name, values in sample.extras.items()
        }
        wording = sample.wording or self._wording(sample.ids)
        return replace(sample, ids=ids.astype(np.int64), extras=extras, wording=wording)


class Prompts(Inputs):
    """Inputs to go on from: a chat that ends with the assistant's words leaves that turn open."""

    goes_on = True

    def _chat_ending(self, messages: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
        return {"continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt": True}


def in_groups[T](items: Iterable[T], is_full: Callable[[list[T]], bool]) -> Iterator[list[T]]:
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
    table: pd.DataFrame, column: str, chosen: Sequence[str] | str | None, extras: Extras
) -> tuple[pd.DataFrame, dict[str, Sequence[Any]]]:
    """The columns that can hold prompts, and the labels: those `chosen`, or else each other column of single values."""
    if table.columns.has_duplicates:
        raise ValueError(f"The table has two columns {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    own = [name for name in table if name in (column, "input_ids", "attention_mask")]
    if column not in own and (column != "text" or "input_ids" not in own):
        raise _no_column(column, table)
    own += [name for name in table if "input_ids" in own and name not in own and extras.is_input(name)]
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


def _of_ids(ids: Any) -> Sample:
    return Sample(0, as_array(ids), {})


def _for_each_prompt(name: str, values: Any, count: int) -> Any:
    """One row of positions serves a whole batch, as it does in the model."""
    if name == "position_ids" and len(values) == 1:
        return [values[0]] * count
    if not isinstance(values, Sized) or len(values) != count:
        raise ValueError(f"The input has {count} prompts, and {name!r} does not hold one entry for each of them.")
    return values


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
