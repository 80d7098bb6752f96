"""Tokens that are chosen by what they say, and so lie elsewhere in each sample: `span` and `role`."""

import hashlib
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from .wording import Offsets, Wording

Subscript = int | slice

_MOST_SHOWN = 16  # texts in a repr
_AROUND = 30  # characters that an error shows on each side of a text


class _NotFound(Exception):
    """Says what a sample lacks. `_naming` adds which sample that is."""


@contextmanager
def _naming(sample: int) -> Iterator[None]:
    try:
        yield
    except _NotFound as reason:
        raise ValueError(f"Sample {sample} {reason}") from None


@dataclass(frozen=True, repr=False)
class Span:
    """What `span` and `role` return. An index or a slice of it chooses among its tokens in each sample."""

    subscripts: tuple[Subscript, ...] = field(default=(), kw_only=True)
    __iter__ = None  # Python would otherwise go through span[0], span[1] and so on without end

    def __getitem__(self, subscript: Subscript) -> Self:
        if isinstance(subscript, slice):
            parts = (subscript.start, subscript.stop, subscript.step)
            subscript = slice(*(None if part is None else _integer(part, "A span's slice") for part in parts))
            if subscript.step is not None and subscript.step < 1:
                raise ValueError(f"A slice of a span must step forward, not by {subscript.step}.")
        else:
            subscript = _integer(subscript, "A span's index")
        return replace(self, subscripts=(*self.subscripts, subscript))

    @property
    def covers_new_tokens(self) -> bool:
        """Whether the tokens that follow the prompt belong to it."""
        return False

    def require_samples(self, count: int) -> None:
        """Refuse a span that was written for another number of samples."""

    def repeated(self, times: int) -> Self:
        """The span for inputs in which each sample comes so many times in a row."""
        return self

    def mask(self, wording: Wording | None, sample: int, prompt_length: int, length: int) -> np.ndarray:
        """Which of a sample's first `length` tokens it covers. Those from `prompt_length` on follow the prompt."""
        if wording is None or wording.tokenizer is None:
            lack = "these tokens have none" if wording is None else "the model has no tokenizer to read it with"
            raise ValueError(f"{self} is looked up in the text of a prompt, and {lack}. Give integer positions.")
        with _naming(sample):
            key: Any = type(self), self._key(sample), self.subscripts  # mypy does not know that slices hash
            if key not in wording.found:
                wording.found[key] = self._subscripted(self._whole(wording, sample))
            goes_on = wording.goes_on or length > prompt_length
            positions = self._within(wording.found[key], prompt_length, goes_on)
        chosen = (np.arange(length) >= prompt_length) & self.covers_new_tokens
        chosen[positions] = True
        return chosen

    def among_labels(self, labels: Iterable[str], sample: int) -> np.ndarray:
        """Its positions in a captured sample whose tokens have these texts."""
        raise ValueError(f"A capture does not record the turns of its chats. Pass tokens={self} to capture.")

    def _subscripted(self, positions: np.ndarray) -> np.ndarray:
        for subscript in self.subscripts:
            count = len(positions)
            positions = positions[
                subscript if isinstance(subscript, slice) else slice(subscript, subscript + 1 or None)
            ]
            if not len(positions):
                raise _NotFound(f"has no {_subscript_text(subscript)} among the {count} tokens of {self._call()}.")
        return positions

    def _within(self, positions: np.ndarray, length: int, goes_on: bool) -> np.ndarray:
        """Those of its positions that count in a prompt that is cut to this length."""
        if len(positions) and positions[-1] >= length:
            raise _NotFound(
                f"is cut to {length} tokens, and {self} ends at position {positions[-1]}. Raise max_length."
            )
        return positions

    def _key(self, sample: int) -> Hashable:
        """What is looked for in this sample."""
        raise NotImplementedError

    def _whole(self, wording: Wording, sample: int) -> np.ndarray:
        """Its positions before any subscript."""
        raise NotImplementedError

    def _arguments(self) -> dict[str, Any]:
        """The first is under the name of the function that makes it."""
        raise NotImplementedError

    def _call(self) -> str:
        (function, first), *options = self._arguments().items()
        shown = repr(first)
        if isinstance(first, list) and len(first) > _MOST_SHOWN:  # the digest keeps fingerprints apart
            shown = f"<{len(first)} texts, {hashlib.sha256(ascii(first).encode()).hexdigest()[:16]}>"
        return f"{function}({', '.join([shown, *(f'{name}={value!r}' for name, value in options)])})"

    def __repr__(self) -> str:
        return self._call() + "".join(map(_subscript_text, self.subscripts))

    @property
    def plain(self) -> dict[str, Any]:
        """Its form in JSON, where a slice is [start, stop, step]."""
        index = [[x.start, x.stop, x.step] if isinstance(x, slice) else x for x in self.subscripts]
        return self._arguments() | ({"index": index} if index else {})

    @staticmethod
    def from_plain(given: Mapping[str, Any]) -> Span:
        if given.keys() - {"index", "occurrence"} == {"span"}:
            made = span(given["span"], occurrence=given.get("occurrence"))
        elif given.keys() - {"index"} == {"role"}:
            made = role(given["role"])
        else:
            raise ValueError(
                'In JSON, a span is {"span": text or texts} or {"role": name}, and may have an "index". Only the first '
                f'may have an "occurrence". This one has the keys {list(given)}.'
            )
        index = given.get("index", [])
        for subscript in index if isinstance(index, list) else [index]:
            made = made[slice(*subscript) if isinstance(subscript, list) and len(subscript) in (2, 3) else subscript]
        return made


@dataclass(frozen=True, repr=False)
class TextSpan(Span):
    texts: str | tuple[str, ...]  # one for all samples, or one for each
    occurrence: int | None = None

    def require_samples(self, count: int) -> None:
        if isinstance(self.texts, tuple) and len(self.texts) != count:
            raise ValueError(f"{self} has {len(self.texts)} texts, one for each sample, and there are {count} samples.")

    def repeated(self, times: int) -> Self:
        if isinstance(self.texts, str):
            return self
        return replace(self, texts=tuple(text for text in self.texts for _ in range(times)))

    def _text_for(self, sample: int) -> str:
        if isinstance(self.texts, str):
            return self.texts
        if sample >= len(self.texts):
            raise _NotFound(f"has no text in {self}, which lists one for each of the first {len(self.texts)} samples.")
        return self.texts[sample]

    def _key(self, sample: int) -> Hashable:
        return self._text_for(sample), self.occurrence

    def among_labels(self, labels: Iterable[str], sample: int) -> np.ndarray:
        with _naming(sample):
            return self._subscripted(self._covering(Offsets.of_labels(labels), self._text_for(sample)))

    def _whole(self, wording: Wording, sample: int) -> np.ndarray:
        offsets, wanted = wording.offsets, self._text_for(sample)
        if offsets.is_decoded and wanted not in offsets.text:
            decoded = wording.as_decoded(wanted)
            wanted = decoded if decoded and decoded in offsets.text else wanted
        return self._covering(offsets, wanted)

    def _covering(self, offsets: Offsets, wanted: str) -> np.ndarray:
        text = offsets.text
        starts = _starts_of(wanted, text)
        if not starts:
            shown = text if len(text) <= 8 * _AROUND else f"{text[: 4 * _AROUND]} ... {text[-4 * _AROUND :]}"
            raise _NotFound(f"does not contain the span {wanted!r}. Its text is {shown!r}.")
        if self.occurrence is None and len(starts) > 1:
            first, second = (text[max(0, at - _AROUND) : at + len(wanted) + _AROUND] for at in starts[:2])
            raise _NotFound(
                f"contains the span {wanted!r} {len(starts)} times, as in {first!r} and {second!r}. "
                "Give a longer text and a slice of it, or choose one with occurrence=."
            )
        if not -len(starts) <= (occurrence := self.occurrence or 0) < len(starts):
            raise _NotFound(f"has no occurrence {occurrence} of the span {wanted!r}: it has {len(starts)}, from 0.")
        positions = offsets.covering(starts[occurrence], starts[occurrence] + len(wanted))
        if not len(positions):
            raise _NotFound(f"has no token for the span {wanted!r}, which the tokenizer drops.")
        return positions

    def _arguments(self) -> dict[str, Any]:
        texts = self.texts if isinstance(self.texts, str) else list(self.texts)
        return {"span": texts} | ({} if self.occurrence is None else {"occurrence": self.occurrence})


@dataclass(frozen=True, repr=False)
class RoleSpan(Span):
    name: str

    @property
    def covers_new_tokens(self) -> bool:
        return self.name == "assistant" and not self.subscripts

    def _key(self, sample: int) -> Hashable:
        return self.name

    def _whole(self, wording: Wording, sample: int) -> np.ndarray:
        if wording.chat is None:
            raise _NotFound(f"is no chat whose turns can be told apart, as {self._call()} needs. Pass messages.")
        turns = [wording.offsets.covering(*turn) for turn in wording.chat.contents(self.name, wording.tokenizer)]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *turns]))

    def _within(self, positions: np.ndarray, length: int, goes_on: bool) -> np.ndarray:
        """A chat that is cut short keeps what is left of its turns."""
        if self.subscripts:
            return super()._within(positions, length, goes_on)
        kept = positions[positions < length]
        if not len(kept) and not (self.covers_new_tokens and goes_on):
            raise _NotFound(f"has no words in a turn of {self} among its {length} tokens.")
        return kept

    def _arguments(self) -> dict[str, Any]:
        return {"role": self.name}


def span(text: str | Iterable[str], *, occurrence: int | None = None) -> Span:
    """Select the tokens that cover a text, wherever it stands in each sample's prompt.

    A sample that lacks the text, or has it more than once, is an error. An index or a slice of the result chooses among
    the tokens, so `span(name)[-1]` is the last token of a name.

    Parameters
    ----------
    text : str, list of str or column
        One text for all samples, or one for each in their order. A token counts if it covers any of its characters.
    occurrence : int, optional
        Which one is meant where the text stands several times: 0 for the first, and -1 for the last.

    Returns
    -------
    Span
        A selection for any `positions=`, `tokens=` or `position=` (docs/selections.md).

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The Space Needle is in", "post_mlp", tokens=wb.span("Space Needle"))
    >>> acts.token_text.values.tolist()
    [' Space', ' Need', 'le']
    >>> wb.span(["Paris", "Kuala Lumpur"])[-1]
    span(['Paris', 'Kuala Lumpur'])[-1]
    """
    is_many = isinstance(text, Iterable) and not isinstance(text, str | bytes | Mapping | set | frozenset)
    texts = list[Any](text) if is_many else [text]
    if not texts:
        raise ValueError("The list of a span's texts is empty. Give one text, or one for each sample.")
    for sample, each in enumerate(texts):
        which = f"that of sample {sample}" if is_many else "this one"
        if not isinstance(each, str):
            raise TypeError(f"A span is a text, or a list with a text for each sample, and {which} is {each!r}.")
        if not each:
            raise ValueError(f"A span's text must not be empty, as {which} is.")
    occurrence = None if occurrence is None else _integer(occurrence, "`occurrence`")
    return TextSpan(tuple(map(str, texts)) if is_many else str(text), occurrence)


def role(name: str) -> Span:
    """Select the content of a chat's turns with one role, without the markers that the template puts around them.

    The tokens that the model generates count as the assistant's. An index or a slice of the result chooses among the
    tokens of all these turns in the prompt, so `role("user")[-1]` is the last that the user wrote.

    Parameters
    ----------
    name : str
        The role, such as "system", "user" or "assistant". A sample that has no such turn is an error.

    Returns
    -------
    Span
        A selection for any `positions=`, `tokens=` or `position=` (docs/selections.md).

    Examples
    --------
    >>> wb.ablate("mlp_residual", layers=3, positions=wb.role("user"))
    ablate('mlp_residual', layers=[3], positions=role('user'))
    """
    if not isinstance(name, str):
        raise TypeError(f"A role is a name such as 'user' or 'assistant', not {name!r}.")
    return RoleSpan(str(name))


def _starts_of(sought: str, text: str) -> list[int]:
    """Also of occurrences that overlap."""
    starts = [text.find(sought)]
    while starts[-1] >= 0:
        starts.append(text.find(sought, starts[-1] + 1))
    return starts[:-1]


def _integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} takes an integer, not {value!r}.")
    return operator.index(value)


def _subscript_text(subscript: Subscript) -> str:
    if not isinstance(subscript, slice):
        return f"[{subscript}]"
    parts = [subscript.start, subscript.stop, *[subscript.step] * (subscript.step is not None)]
    return f"[{':'.join('' if part is None else str(part) for part in parts)}]"
