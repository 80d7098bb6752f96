"""Runs' settings as text in which whatever differs reads differently, and short names for runs made of them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_MOST_CHARACTERS = 40
_ALWAYS_NAMED = 3  # a name has this many of the settings that differ, and more only where it needs them
Settings = Mapping[str, Any]


def differing(rows: Sequence[Settings]) -> list[str]:
    """The keys that some rows lack, or whose values are not all alike. NaN is like NaN, and True is not like 1."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if len({key in row and repr(row[key]) for row in rows}) > 1]


def column(rows: Sequence[Settings], key: str, digits: int = 17) -> list[str]:
    """Each row's value as a short text, which is empty only where the row has none.

    Floats are rounded to `digits`, or to as many more as it takes to tell them apart.
    """
    values = {repr(row[key]): row[key] for row in rows if key in row}
    for precision in range(digits, 18):
        texts = [_spelled(value, precision) for value in values.values()]
        if len(set(texts)) == len(values):
            break
    else:  # such as the number 1 and the text "1"
        texts = list(values)
    short = dict(zip(values, _shortened(texts), strict=True))
    return [short[repr(row[key])] if key in row else "" for row in rows]


def run_names(rows: Sequence[Settings], labels: Sequence[str]) -> list[str]:
    """A different name for each run, by its settings. Where those are alike, its label `name/attempt` helps."""
    parts: list[list[str]] = [[] for _ in rows]
    for number, key in enumerate(differing(rows)):
        groups = [range(len(rows))] if number < _ALWAYS_NAMED else _alike(map(tuple, parts))
        if not groups:
            break
        texts = column(rows, key)
        for group in groups:
            if len({texts[at] for at in group}) > 1:
                for at in group:
                    parts[at] += [f"{key}={texts[at]}"] * (key in rows[at])
    names = [", ".join(own) or label for own, label in zip(parts, labels, strict=True)]
    for group in _alike(names):
        attempts = [labels[at].rpartition("/")[2] for at in group]
        for number, at in enumerate(group):
            names[at] += f", attempt {attempts[number]}" if len(set(attempts)) == len(group) else f" ({number + 1})"
    return names


def _alike(values: Iterable[Any]) -> list[Sequence[int]]:
    """The indices of each value that occurs more than once."""
    groups = defaultdict(list)
    for at, value in enumerate(values):
        groups[value].append(at)
    return [group for group in groups.values() if len(group) > 1]


def _spelled(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return "NaN" if value != value else repr(float(f"{value:.{digits}g}"))
    return repr(value) if isinstance(value, str) and not value.strip() else str(value)


def _shortened(texts: Sequence[str]) -> list[str]:
    """Long texts are cut. Those that would then read alike lose the middle of what they share instead."""
    short = [text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…" for text in texts]
    for group in _alike(short):
        own = [texts[at] for at in group]
        start = len(os.path.commonprefix(own)) - 10  # noqa: RUF071, RUF100 (texts, not paths)
        for at, rest in zip(group, _shortened([text[start:] for text in own]), strict=True):
            short[at] = f"{texts[at][:10]}…{rest}"
    return short
