"""Which values a resume abandons. Training that goes back to a checkpoint abandons some, and an evaluation none.

Both just log values at earlier steps, and a name does not say which it is. So a series loses its later values only if
it is logged again itself, and in a way that a few evaluations do not explain. In doubt, the values stay.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .log import Chunk

NEVER = int(np.iinfo(np.int64).max)
NON_FINITE = "non_finite"  # the series in which `watch` marks the first NaN have names that start with this
_IN_A_ROW = 3

Steps = dict[str, np.ndarray]  # the distinct steps of each series, sorted


def abandoned_from(chunks: Sequence[Chunk]) -> dict[tuple[int, str], int]:
    """For a session and a name, the first step that a later session has abandoned, if there is one."""
    if len({chunk.segment[0] for chunk in chunks}) < 2:
        return {}
    logged, shown, cuts = _steps(chunks), Steps(), {}
    for session, new in logged.items():
        cuts[session] = _cuts(shown, new)
        shown |= {name: shown[name][shown[name] < step] for name, step in cuts[session].items()}
        shown |= {name: _joined(shown.get(name, steps[:0]), steps) for name, steps in new.items()}
    ends, later = dict[tuple[int, str], int](), dict[str, int]()
    for session in reversed(logged):
        ends |= {(session, name): step for name, step in later.items()}
        later |= {name: min(step, later.get(name, NEVER)) for name, step in cuts[session].items()}
    return ends


def _cuts(shown: Steps, new: Steps) -> dict[str, int]:
    """The step from which each series is abandoned by a session that logs `new`."""
    marks = [name for name in shown if name.startswith(f"{NON_FINITE}/")]
    series = {name: steps for name, steps in shown.items() if len(steps) > 1 and name not in marks}
    cuts = {name: step for name in series if name in new and (step := _repeated_from(name, series, new)) is not None}
    if series and series.keys() <= new.keys():
        start = max(int(new[name][0]) for name in series)
        # After steps were repeated too, what was logged only once goes with the rest.
        cuts = {name: min(start, cuts.get(name, NEVER)) for name in (shown if cuts else series)}
    return cuts | dict.fromkeys(marks, min(cuts.values())) if cuts else {}


def _repeated_from(name: str, series: Steps, new: Steps) -> int | None:
    """The first of several steps in a row at which a series is logged again, along with all that was more frequent."""
    skipped = series[name].searchsorted(new[name][0])
    again = skipped + np.flatnonzero(np.isin(series[name][skipped:], new[name], assume_unique=True))
    starts = again[: 1 - _IN_A_ROW][again[_IN_A_ROW - 1 :] - again[: 1 - _IN_A_ROW] == _IN_A_ROW - 1]
    first, last = series[name][starts], series[name][starts + _IN_A_ROW - 1]
    for other, steps in series.items():
        is_again = last >= (new[other][0] if other in new else NEVER)
        if not is_again.all():
            kept = is_again | (steps.searchsorted(last, "right") - steps.searchsorted(first) <= _IN_A_ROW)
            first, last = first[kept], last[kept]
    return int(first[0]) if len(first) else None


def _steps(chunks: Sequence[Chunk]) -> dict[int, Steps]:
    found: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for chunk in sorted(chunks, key=lambda chunk: chunk.segment):
        found[chunk.segment[0]][chunk.name].append(chunk.steps)
    return {session: {name: _distinct(steps) for name, steps in own.items()} for session, own in found.items()}


def _joined(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    before = earlier.searchsorted(later[0])  # only the overlap is sorted, as a run may be resumed very often
    return np.concatenate([earlier[:before], _distinct([earlier[before:], later])])


def _distinct(pieces: list[np.ndarray]) -> np.ndarray:
    steps = np.sort(np.concatenate(pieces), kind="stable")  # this sort is quick on steps that are in order already
    is_new = np.append(True, steps[1:] != steps[:-1])
    return steps[is_new]
