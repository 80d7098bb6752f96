"""What is done to a file's table before the model gets it. Each step can be run, and can be shown as code."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .calls import Call, Given


@dataclass(frozen=True)
class Step:
    """`code` follows the table's name in an expression, and may need the function `helper`."""

    code: str
    apply: Callable[[pd.DataFrame], pd.DataFrame]
    helper: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Reading:
    """How to get a table of prompts, which code calls `name`. Where a step does not apply, it is None."""

    name: str
    call: Call
    steps: Sequence[Step | None] = ()

    @property
    def lines(self) -> list[str]:
        steps = [step for step in self.steps if step is not None]
        helpers = [inspect.getsource(step.helper) for step in steps if step.helper is not None]
        return [*helpers, f"{self.name} = {self.call}", *(f"{self.name} = {self.name}{step.code}" for step in steps)]

    def prepared(self, table: pd.DataFrame) -> pd.DataFrame:
        for step in filter(None, self.steps):
            table = step.apply(table)
        return table


def first_rows(count: int) -> Step | None:
    return Step(f".head({count})", lambda table: table.head(count)) if count else None


def renamed(names: dict[str, str] | None) -> Step | None:
    def rename(table: pd.DataFrame) -> pd.DataFrame:
        if unknown := [name for name in names or () if name not in table.columns[1:]]:
            raise ValueError(f"There is no label {unknown[0]!r} to rename, only {list(table.columns[1:])[:30]}.")
        return table.rename(columns=names)

    return Step(f".rename(columns={names!r})", rename) if names else None


def piped(helper: Callable[..., pd.DataFrame], *arguments: Any) -> Step:
    values = [each.value if isinstance(each, Given) else each for each in arguments]
    code = f".pipe({', '.join([helper.__name__, *map(repr, arguments)])})"
    return Step(code, lambda table: helper(table, *values), helper)


# Code shows the source of the functions below. Their annotations are quoted, so that it needs no import for them.


def as_chats(table: pd.DataFrame) -> pd.DataFrame:
    """Each text as a user's message."""
    return table.assign(text=[[{"role": "user", "content": x}] if isinstance(x, str) else x for x in table["text"]])


def repeated(table: pd.DataFrame, times: int) -> pd.DataFrame:
    """The whole table so many times, since each sample draws its own noise."""
    return table.iloc[list(range(len(table))) * times].reset_index(drop=True)


def shortened(table: pd.DataFrame, model: Any, count: int, columns: list[str]) -> pd.DataFrame:
    """Each prompt of more than `count` tokens as the ids of the first so many."""

    def first_tokens(prompt: Any) -> Any:
        ids = model.tokenizer.encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
        if isinstance(ids[0], dict):
            ids = model.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        return ids[:count] if len(ids) > count else prompt

    return table.assign(**{name: table[name].astype(object).map(first_tokens) for name in columns})
