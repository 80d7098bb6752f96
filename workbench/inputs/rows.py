"""One sample as the engine runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..variables.wording import Wording
from .extras import continued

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
    wording: Wording | None = field(default=None, repr=False)  # where spans are looked up; None for made-up tokens
    appended: int = 0  # how many of its last tokens follow the prompt, as those of an answer do

    @property
    def form(self) -> tuple[int, list[tuple[str, tuple[int, ...]]]]:
        """Rows of one form can be stacked."""
        return len(self.ids), sorted((name, values.shape) for name, values in self.extras.items())

    @property
    def prompt_length(self) -> int:
        return len(self.ids) - self.appended

    @property
    def reply(self) -> int:
        return self.prompt_length if self.reply_start is None else self.reply_start

    def followed_by(self, ids: Sequence[int] | np.ndarray) -> Row:
        """The row with more tokens after its prompt. They get the extras that `generate` would give them."""
        extras = {name: continued(name, values, len(self.ids), len(ids)) for name, values in self.extras.items()}
        longer = np.concatenate([self.ids, np.asarray(ids, self.ids.dtype)])
        return replace(self, ids=longer, extras=extras, appended=self.appended + len(ids))


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
