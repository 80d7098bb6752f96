"""What every format is read into, and which of its columns holds the prompts."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

PROMPT_NAMES = ("text", "texts", "prompt", "prompts", "messages")
PAIR_NAMES = ("clean", "corrupt")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    """`places` has the number of each row in the file, where rows are counted in `unit`s."""

    prompts: Sequence[Any]
    labels: dict[str, Sequence[Any]]
    places: Sequence[int]
    unit: str = "line"
    corrupt: Sequence[Any] | None = None

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Sequence[Any]],
        name: str,
        as_label: Callable[[Sequence[Any]], Sequence[Any]],
        places: Sequence[int],
        unit: str = "line",
    ) -> "Table":
        """With the prompts in the column `name`. Beside `clean`, the column `corrupt` holds prompts too."""
        others = {own: values for own, values in columns.items() if own != name}
        twins = matches(list(others), "corrupt") if matches([name], "clean") else []
        corrupt = others.pop(twins[0]) if twins else None
        return cls(columns[name], {own: as_label(values) for own, values in others.items()}, places, unit, corrupt)

    def to_frame(self) -> pd.DataFrame:
        if not self.prompts:
            raise ValueError("There are no prompts in it.")
        columns: dict[str, Sequence[Any]] = {"text": list(map(self._checked, self.prompts, self.places))}
        if self.corrupt is not None:
            columns["corrupt"] = list(map(self._checked, self.corrupt, self.places))
        for name, values in self.labels.items():
            own = name
            while own in columns or (own != name and own in self.labels):
                own = f"file_{own}"
            columns[own] = values
        # pandas' own type for text cannot hold every Python string.
        kinds = {name: object if isinstance(values[0], str | list) else None for name, values in columns.items()}
        return pd.DataFrame({name: pd.Series(values, dtype=kinds[name]) for name, values in columns.items()})

    def _checked(self, prompt: Any, place: int) -> Any:
        if isinstance(prompt, str) and prompt:
            if not prompt.isascii() and (half := _SURROGATE.search(prompt)):
                raise ValueError(f"The prompt of {self.unit} {place} holds {half[0]!r}, half a character. Remove it.")
            return prompt
        if prompt in (None, "", []):
            raise ValueError(
                f"There is no prompt in {self.unit} {place}. Fill it in or delete that {self.unit}, "
                "or name another column with column=."
            )
        if isinstance(prompt, list) and all(type(token) is int for token in prompt):
            return prompt
        if isinstance(prompt, list) and all(isinstance(turn, dict) and turn.get("role") for turn in prompt):
            # Parquet gives each message the fields of all, and a chat template would take an empty one for present.
            return [{"content": ""} | {key: x for key, x in turn.items() if x is not None} for turn in prompt]
        raise ValueError(
            f"The prompt of {self.unit} {place} is {reprlib.repr(prompt)}. A prompt is a text, a list of messages with "
            "'role' and 'content', or a list of token ids. Write it as one, or name another column with column=."
        )


def matches(names: Sequence[str], column: str | None) -> list[str]:
    """The names that can stand for the prompts. Case counts only where it tells two apart."""
    if column is not None and column in names:
        return [column]
    wanted = PROMPT_NAMES if column is None else (column.strip().casefold(),)
    found = [name for name in names if name.strip().casefold() in wanted]
    is_pairs = column is None and not found and all(matches(names, side) for side in PAIR_NAMES)
    return matches(names, "clean") if is_pairs else found


def prompt_column(names: Sequence[str], column: str | None, where: str) -> str:
    """`where` says where the names stand in the file."""
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()][0]
        raise ValueError(f"Two columns are named {twice!r} in {where}. Rename or delete one.")
    found = matches(names, column) or (list(names) if column is None and len(names) == 1 else [])
    if len(found) > 1:
        raise ValueError(f"The prompts could be any of {found} in {where}. Choose one, as in column={found[0]!r}.")
    if not found:
        raise ValueError(
            f"No column is named {column or 'text'!r} in {where}, only {list(names)[:30]}. "
            "Name the one with the prompts with column=."
        )
    return found[0]
