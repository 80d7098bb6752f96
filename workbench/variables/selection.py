"""Which layers, positions, heads and neurons of a variable are meant."""

import operator
from collections.abc import Iterable
from typing import Any

Indices = int | Iterable[int] | None


def integers(values: Indices, what: str) -> tuple[int, ...] | None:
    """One integer or several, as a tuple without repeats."""
    if values is None:
        return None
    try:
        is_one = not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0
        many: Any = [values] if is_one else values
        plain = [value.item() if hasattr(value, "item") else value for value in many]
        found = tuple(dict.fromkeys(map(operator.index, plain)))
    except TypeError:
        raise TypeError(f"`{what}` takes an integer or a list of integers, not {values!r}.") from None
    if any(isinstance(value, bool) for value in plain):
        raise TypeError(f"`{what}` takes numbers, not a mask of booleans. Pass np.flatnonzero(mask).")
    if not found:
        raise ValueError(f"`{what}` is empty, so it would select nothing. Pass None for all.")
    return found


def in_range(indices: Iterable[int], size: int, what: str) -> list[int]:
    """Indices into `size` things, with negative ones counted from the end."""
    for index in indices:
        if not -size <= index < size:
            raise ValueError(f"There is no {what} {index}: there are {size}, numbered 0 to {size - 1}.")
    return list(dict.fromkeys(index % size for index in indices))
