"""Lists of layers, heads or neurons, as people type them: "0-3, 7"."""

import itertools
import re
from collections.abc import Sequence


def parse_numbers(text: str, what: str, available: Sequence[int]) -> tuple[int, ...] | None:
    """The numbers in `text`, sorted; None for an empty text or "all". `what` is "layer", "head" and so on."""
    if text.strip().lower() in ("", "all"):
        return None
    numbers: set[int] = set()
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text).strip(" ,")):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise ValueError(f"Write {what}s as numbers and ranges, such as 0-3, 7. {text!r} is not such a list.")
        for number in (first, last):
            if number not in available:
                raise ValueError(f"There is no {what} {number} here. Choose from {format_numbers(available)}.")
        numbers.update(number for number in available if first <= number <= last)
    return tuple(sorted(numbers))


def format_numbers(numbers: Sequence[int]) -> str:
    """Ascending numbers in the form that `parse_numbers` reads."""
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
