"""The position of each token of a row, in which the tokens of a long answer count on from the prompt's end."""

from collections.abc import Sequence

import numpy as np

from ...engine.forks import paths_of
from ...engine.pairs import Pair
from ...inputs.rows import Row
from ..patching.positions import PositionAxis


def positions_in(row: Row, from_end: bool) -> np.ndarray:
    """Several answers have the same positions. `from_end` puts the prompt's last token at -1."""
    positions = np.empty(len(row.ids), int)
    for path in paths_of(row):
        positions[path] = np.arange(len(path))
    return positions - from_end * row.prompt_length


def with_answers(axis: PositionAxis, pairs: Sequence[Pair], from_end: bool) -> PositionAxis:
    """Add the answers' tokens to an axis of all the prompts' positions, so that its cells sum to the whole."""
    if not any(pair.corrupt.appended for pair in pairs):
        return axis
    each, first = [positions_in(pair.corrupt, from_end) for pair in pairs], axis.labels[0]
    labels = list(range(first, max(map(np.max, each)) + 1))
    targets = np.full((len(labels), len(pairs), max(len(paths_of(pair.corrupt)) for pair in pairs)), -1)
    for pair, positions in zip(pairs, each, strict=True):
        for answer, path in enumerate(paths_of(pair.corrupt)):
            tokens = path[positions[path] >= first]
            targets[positions[tokens] - first, pair.sample, answer] = tokens
    return PositionAxis(labels, targets, {})
