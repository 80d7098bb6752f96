"""Which columns of a file hold the prompts, the other side of a pair, and the answers."""

from collections.abc import Sequence

import pandas as pd

PROMPT_NAMES = ("text", "texts", "prompt", "prompts", "messages")
ANSWER_NAMES = ("correct", "wrong", "incorrect", "answer", "target")
_SPELLINGS = {
    "clean": ("clean", "clean_prompt"),
    "corrupt": ("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt"),
}


class ColumnError(ValueError):
    """The column of the prompts is missing, or could be one of several. `columns` has the names to choose from."""

    def __init__(self, message: str, columns: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.columns = list(columns)


def matches(names: Sequence[str], column: str | None) -> list[str]:
    """The names that can stand for the prompts. Case counts only where it tells two apart."""
    if column is not None:
        return _spelled(names, column, [_plain(column)])
    found = [name for name in names if _plain(name) in PROMPT_NAMES]
    return found or (in_role(names, "clean") if in_role(names, "corrupt") else [])


def in_role(names: Sequence[str], role: str) -> list[str]:
    """The names that spell this part of a pair: clean, corrupt, correct or wrong."""
    return _spelled(names, role, _SPELLINGS.get(role, [role]))


def is_answer(name: str) -> bool:
    """Whether a column of this name is likely to be scored as tokens, whose leading spaces count."""
    return not set(ANSWER_NAMES).isdisjoint(_plain(name).split("_"))


def pair_names(others: Sequence[str]) -> dict[str, str]:
    """The usual name for each column that is part of a pair. `others` are all but the column of the prompts."""
    if not in_role(others, "corrupt"):
        return {}
    renamed: dict[str, str] = {}
    for role in ("corrupt", "correct", "wrong"):
        if len(found := in_role(others, role)) > 1:
            raise ValueError(f"The column {role!r} could be any of {found}. Rename or delete all but one.")
        renamed |= dict.fromkeys(found, role)
    return renamed


def prompt_column(names: Sequence[str], column: str | None, where: str) -> str:
    """`where` says where the names stand in the file."""
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()][0]
        raise ValueError(f"Two columns are named {twice!r} in {where}. Rename or delete one.")
    found = matches(names, column) or (list(names) if column is None and len(names) == 1 else [])
    if len(found) > 1:
        raise ColumnError(
            f"The prompts could be any of {found} in {where}. Choose one, as in column={found[0]!r}.", found
        )
    if not found:
        refuse_half_a_pair(names, column, where)
        raise ColumnError(
            f"No column is named {column or 'text'!r} in {where}, only {list(names)[:30]}. "
            "Name the one with the prompts with column=.",
            names,
        )
    return found[0]


def refuse_half_a_pair(names: Sequence[str], column: str | None, where: str) -> None:
    """A file with only one side of its pairs lacks the other side, and not a column `text`."""
    for present, absent in (("clean", "corrupt"), ("corrupt", "clean")):
        if column is None and (found := in_role(names, present)):
            raise ColumnError(
                f"A file of pairs needs the column {absent} beside {found[0]!r}, and {where} has only "
                f"{list(names)[:30]}. Add or rename that column, or name the prompts' own with column=.",
                names,
            )


def _spelled(names: Sequence[str], exact: str, spellings: Sequence[str]) -> list[str]:
    return [exact] if exact in names else [name for name in names if _plain(name) in spellings]


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())
