"""A clean and a corrupt prompt: how their tokens match, and which of their work is known to be the same."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..hooks.wiring import Link, Wiring
from ..inputs.rows import Row, common_prefix


@dataclass(frozen=True)
class Pair:
    """A token's counterpart is equally far from the other prompt's end. Both rows have the same appended tokens."""

    clean: Row
    corrupt: Row

    @property
    def sample(self) -> int:
        return self.corrupt.sample

    @property
    def longest(self) -> int:
        return max(len(self.clean.ids), len(self.corrupt.ids))

    @property
    def shift(self) -> int:
        """How much later a token's counterpart comes in the clean prompt."""
        return self.clean.prompt_length - self.corrupt.prompt_length

    @property
    def donors(self) -> np.ndarray:
        """The position of each corrupt token's counterpart. A token that has none gets 0, and is never patched."""
        return np.maximum(np.arange(len(self.corrupt.ids)) + self.shift, 0)


def first_difference(pair: Pair, clean: Wiring, corrupt: Wiring) -> int:
    """The first corrupt token whose values may differ from its counterpart's, in a causal model under these hooks."""
    if pair.shift:
        return 0
    first, on_both = common_prefix(pair.clean.ids, pair.corrupt.ids), _links(clean)
    for key, (hook, _) in _links(corrupt).items():
        if key in on_both:
            (in_clean, how), (in_corrupt, other) = hook.effects([pair.clean, pair.corrupt])
            differs = in_clean != in_corrupt if how == other else in_clean | in_corrupt
        else:
            ((differs, _),) = hook.effects([pair.corrupt])
        first = min([first, *np.flatnonzero(differs)[:1]])
    return first


def sharing_repeats(rows: Sequence[Row], wiring: Wiring, reads: Callable[[Row], np.ndarray]) -> list[Row]:
    """Rows for a packed batch without a bank, in which a repeat of an earlier row starts where its metric reads.

    The clean prompts of a causal trace are such repeats: one for each draw of noise.
    """
    effects = [hook.effects(rows) for hook, _ in _links(wiring).values()]
    slots: dict[Hashable, np.ndarray] = {}
    shared, size = [], 0
    for row, *own in zip(rows, *effects, strict=True):
        key = (row.prompt_length, row.ids.tobytes(), *((changed.tobytes(), how) for changed, how in own))
        if key in slots:
            known = slots[key][: reads(row)[0]]
            row = replace(row, known=known)
        slots.setdefault(key, size + np.arange(len(row.ids)))
        size += len(row.ids) - len(row.known)
        shared.append(row)
    return shared


def _links(wiring: Wiring) -> dict[tuple[int, int], Link]:
    """Each hook once for each context that it holds through. Equal edits stay apart, since each of them acts."""
    return {(id(hook), id(state)): (hook, state) for chain in wiring.chains.values() for hook, state in chain}
