"""Which steps a resume abandons. Training that goes back to a checkpoint abandons some, and an evaluation none.

Both just log values at earlier steps, so they are told apart by what they log: only training logs the training series.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .log import Chunk

NEVER = int(np.iinfo(np.int64).max)

_OF_EVALUATION = re.compile(r"(?<![a-z])(eval|val(id\w*)?(?![a-z])|test|dev(?![a-z])|held)", re.IGNORECASE)
_OF_TRAINING = re.compile(r"loss|train", re.IGNORECASE)


def abandoned_from(chunks: Sequence[Chunk]) -> dict[int, int]:
    """For each session, the first of its steps that a later session has abandoned, or `NEVER`."""
    ends = dict.fromkeys(sorted({chunk.segment[0] for chunk in chunks}), NEVER)
    if len(ends) < 2:
        return ends
    logged, counts, training = _steps(chunks), dict[str, int](), {}
    for session, series in logged.items():
        counts |= {name: max(len(steps), counts.get(name, 0)) for name, steps in series.items()}
        training[session] = _training_series(counts)
    restarts: dict[str, int] = {}  # the lowest step at which the sessions after this one logged each name
    for session, series in reversed(logged.items()):
        main = training[session]
        ends[session] = restarts.get(main, NEVER)
        # After the training series ends, a second phase of training may have a loss of its own.
        beyond = int(series[main][-1]) + 1 if main in series else -NEVER
        for name, steps in series.items():
            if name in restarts and _rank(name) > 0 and len(steps) > 1 and steps[-2] >= beyond:
                ends[session] = min(ends[session], max(restarts[name], beyond))
        restarts |= {name: min(int(steps[0]), restarts.get(name, NEVER)) for name, steps in series.items()}
    return ends


def _steps(chunks: Sequence[Chunk]) -> dict[int, dict[str, np.ndarray]]:
    """The distinct steps of each name in each session, sorted. Names are in the order of their first values."""
    found: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for chunk in sorted(chunks, key=lambda chunk: (chunk.segment, chunk.lines[0])):
        found[chunk.segment[0]][chunk.name].append(chunk.steps)
    return {session: {name: _distinct(steps) for name, steps in own.items()} for session, own in found.items()}


def _distinct(pieces: list[np.ndarray]) -> np.ndarray:
    steps = np.sort(np.concatenate(pieces), kind="stable")  # this sort is quick on steps that are in order already
    return steps[np.append(True, steps[1:] != steps[:-1])]


def _training_series(counts: dict[str, int]) -> str:
    """The series with the most steps. Among those with at least half as many, the name decides first."""
    most = max(counts.values())
    return max((name for name in counts if 2 * counts[name] >= most), key=lambda name: (_rank(name), counts[name]))


def _rank(name: str) -> int:
    """1 for a name such as `loss`, -1 for one such as `val_loss`, and 0 for one that says neither."""
    return -1 if _OF_EVALUATION.search(name) else 1 if _OF_TRAINING.search(name) else 0
