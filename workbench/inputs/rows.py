"""One sample as the engine runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

NO_SLOTS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Row:
    """One sample's tokens. `extras` are the model's other inputs for it, such as `token_type_ids`."""

    sample: int
    ids: np.ndarray
    known: np.ndarray = field(default_factory=lambda: NO_SLOTS)  # the slots of its first tokens
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    reply_start: int | None = None  # where it ends with the assistant's turn: that turn's first position
    is_check: bool = False  # it is run only to confirm the shortcuts, so users' functions do not get it

    @property
    def form(self) -> tuple[int, list[tuple[str, tuple[int, ...]]]]:
        """Rows of one form can be stacked."""
        return len(self.ids), sorted((name, values.shape) for name, values in self.extras.items())

    @property
    def reply(self) -> int:
        return len(self.ids) if self.reply_start is None else self.reply_start


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
