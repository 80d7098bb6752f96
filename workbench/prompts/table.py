"""What every format is read into, and the check that its prompts are prompts."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .names import in_role, pair_names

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
    ) -> Table:
        """With the prompts in the column `name`. Beside `clean`, the column `corrupt` holds prompts too."""
        renamed = pair_names([own for own in columns if own != name])
        others = {renamed.get(own, own): values for own, values in columns.items() if own != name}
        corrupt = others.pop("corrupt", None) if in_role([name], "clean") else None
        return cls(columns[name], {own: as_label(values) for own, values in others.items()}, places, unit, corrupt)

    def to_frame(self) -> pd.DataFrame:
        if not self.prompts:
            raise ValueError("There are no prompts in it.")
        columns: dict[str, Sequence[Any]] = {"text": list(map(self._checked, self.prompts, self.places, strict=True))}
        if self.corrupt is not None:
            columns["corrupt"] = list(map(self._checked, self.corrupt, self.places, strict=True))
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
