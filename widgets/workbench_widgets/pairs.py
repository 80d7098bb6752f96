"""What a sweep in the panel is about: pairs of prompts and their answers, typed or from a file, and shown as tokens."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .calls import Call, Given
from .markup import Node, node
from .parts import visible

ANSWERS = ("correct", "wrong")
_MOST_BYTE_TOKENS = 8  # in a row; beyond that, the text itself holds replacement characters


@dataclass(frozen=True)
class Task:
    """Each is a text, or a part of a table of pairs."""

    clean: str | Given
    corrupt: str | Given
    correct: str | Given
    wrong: str | Given

    @classmethod
    def of_table(cls, pairs: pd.DataFrame, path: str, options: Mapping[str, Any], table: str = "pairs") -> Task:
        """`options` may name the column of each part, and say how to take answers that are numbers.

        `table` is what code calls the table.
        """
        columns = columns_of(options)
        for role, name in columns.items():
            if name not in pairs and (role != "wrong" or role in options):
                called = "" if name == role else f" called {name!r}"
                raise ValueError(
                    f"{path} has no column {role}{called}, only the prompts and {list(pairs.columns[1:])[:30]}. "
                    "A file of pairs needs the columns clean, corrupt and correct, and may have wrong."
                )
        unused = [name for name in pairs if "wrong" in name.lower() or "incorrect" in name.lower()]
        if unused and "wrong" not in pairs and "wrong" not in options:
            raise ValueError(
                f"{path} has the column {unused[0]!r}. If it holds the wrong answers, call it wrong, or name it here. "
                "If not, name none."
            )
        correct, wrong = (
            _answers(pairs[columns[role]], path, options.get("answers"), table) if columns.get(role) in pairs else ""
            for role in ANSWERS
        )
        corrupt = Given(pairs[columns["corrupt"]], f"{table}[{columns['corrupt']!r}]")
        return cls(Given(pairs, table), corrupt, correct, wrong)

    @property
    def table(self) -> pd.DataFrame:
        """That of pairs from a file."""
        assert isinstance(self.clean, Given)
        return self.clean.value

    def metric(self, tokenizer: Any, alone: str = "log_prob") -> Call | Given:
        """`alone` names the metric for a correct answer without a wrong one."""
        if not self.wrong:
            return Call(alone, self.correct)
        sides = self.correct, self.wrong
        answers = {each for side in sides for each in (side.value if isinstance(side, Given) else [side])}
        if all(len(_answer_ids(tokenizer, each)) == 1 for each in answers if isinstance(each, str)):
            return Call("logit_diff", *sides)
        correct, wrong = (Call("log_prob", side) for side in sides)
        return Given(correct.run() - wrong.run(), f"{correct} - {wrong}")

    def clean_prompts(self, rows: range) -> str | Given:
        if isinstance(self.clean, str):
            return self.clean
        prompts = self.table["text"].iloc[rows.start : rows.stop]
        return Given(prompts, f"{self.clean}['text'].iloc[{rows.start}:{rows.stop}]")

    @contextlib.contextmanager
    def naming_rows(self, path: str) -> Iterator[None]:
        """Where an error from the block quotes one of the file's answers, say in which row that first stands."""
        try:
            yield
        except ValueError as error:
            for role in ANSWERS:
                if isinstance(answers := getattr(self, role), Given):
                    for at, answer in enumerate(answers.value.tolist()):
                        if f"answer {answer!r} " in str(error) or str(error).endswith(f"and not {answer!r}."):
                            raise ValueError(f"{_row(at, path)} cannot be scored. {error}") from None
            raise


def columns_of(options: Mapping[str, Any]) -> dict[str, str]:
    """The name of the column for each part of a pair that is to be used."""
    named = {role: options.get(role, role) for role in ("corrupt", *ANSWERS)}
    return {role: name for role, name in named.items() if (role, name) != ("wrong", "none")}


def as_answers(column: pd.Series, numbers_are: str | None, table: str = "pairs") -> Given:
    code = f"{table}[{column.name!r}]"
    if column.dtype.kind not in "biu" or numbers_are is None:
        return Given(column, code)
    if numbers_are == "token ids":
        return Given(column.to_numpy(), f"{code}.to_numpy()")
    space = " " * (numbers_are == "words after a space")
    return Given(space + column.astype(str), "' ' + " * len(space) + f"{code}.astype(str)")


def _answers(column: pd.Series, path: str, numbers_are: str | None, table: str) -> Given:
    if (missing := column.isna() | column.eq("")).any():
        raise ValueError(f"{_row(int(missing.argmax()), path)} has no answer in the column {column.name!r}.")
    return as_answers(column, numbers_are, table)


def _row(at: int, path: str) -> str:
    return f"Row {at + 1} of {path} (sample {at})"


def aligned(tokenizer: Any, clean: str, corrupt: str) -> list[Node | None]:
    """The two prompts token by token, one above the other. If they differ in length, their ends are aligned."""
    sides = [tokenizer(text)["input_ids"] for text in (clean, corrupt)]
    first, second = map(len, sides)
    longest, gap = max(first, second), (None, "\u00a0")
    named = ([*[gap] * (longest - len(ids)), *zip(ids, token_names(tokenizer, ids), strict=True)] for ids in sides)
    columns = (
        node(
            "span.wb-pair" + ".wb-differs" * (pair[0][0] != pair[1][0]),
            *(node("span", name) for _, name in pair),
            tip=f"position {position}",
        )
        for position, pair in enumerate(zip(*named, strict=True), 0 if first == second else -longest)
    )
    uneven = f"The clean prompt has {first} tokens and the corrupt one {second}, so they are aligned at their ends."
    return [node("div.wb-aligned.wb-scroll", *columns), node("div.wb-muted", uneven) if first != second else None]


def answer_tokens(tokenizer: Any, answer: Any) -> Node:
    """A text as the tokens that it has after other text, or an id as its token."""
    if isinstance(answer, str):
        ids = _answer_ids(tokenizer, answer)
    elif isinstance(answer, int) and 0 <= answer < len(tokenizer):
        ids = [answer]
    else:
        return node("span.wb-warning", answer)
    chips = (
        node("span.wb-chip", name, tip=f"id {token}")
        for token, name in zip(ids, token_names(tokenizer, ids), strict=True)
    )
    return node("span.wb-answer", *chips)


def _answer_ids(tokenizer: Any, answer: str) -> list[int]:
    before, both, alone = (tokenizer.encode(x, add_special_tokens=False) for x in (".", f".{answer}", answer))
    return both[len(before) :] if both[: len(before)] == before else alone


def token_names(tokenizer: Any, ids: list[int]) -> list[str]:
    """Tokens that each hold only some bytes of a character all show that character, with their part."""
    before = tokenizer.encode(".", add_special_tokens=False)  # at the start of a text, decoding may drop a space
    names: list[str] = []
    for stop in range(1, len(ids) + 1):
        waiting = ids[len(names) : stop]
        text = tokenizer.decode(before + waiting, clean_up_tokenization_spaces=False)
        text = visible(text.removeprefix(tokenizer.decode(before)))
        if not text.endswith("\ufffd") or stop == len(ids) or len(waiting) == _MOST_BYTE_TOKENS:
            names += [text + f"({part}/{len(waiting)})" * (len(waiting) > 1) for part in range(1, len(waiting) + 1)]
    return names
