"""Score a patching grid, in parts where there are several workers."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xarray as xr

from ...anatomy.sites import Sites
from ...engine.pairs import Pair
from ...engine.reruns import Baseline, FirstRuns, baselines, in_groups_of_pairs
from ...execution.session import Session, Work
from ...progress import Advance
from .grid import Grid

Scores = tuple[np.ndarray, np.ndarray]  # the patched ones, in a grid's `shape`, and the unpatched
Part = tuple[np.ndarray, ...]  # indices along each axis of the scores


@dataclass(frozen=True)
class Method:
    """`score_all(grid, baseline, advance)` gives each layer cell's scores, and advances by one for each."""

    score_all: Callable[[Grid, Baseline, Advance], list[np.ndarray]]
    apart: Sequence[str]  # the dims along which cells can be scored separately, with no other result or added cost
    also_corrupt: Sites = field(default_factory=dict)
    may_pack: bool = True
    backward: bool = False  # whether it takes gradients


def run(session: Session, grid: Grid, method: Method) -> xr.DataArray:
    without_pairs, (scores, unpatched) = replace(grid, pairs=[], labels={}), _blank(grid)

    def begin(session: Session) -> Work[tuple[Part, list[Pair]], Scores]:
        def work(item: tuple[Part, list[Pair]], advance: Advance) -> Scores:
            part, pairs = item
            own = replace(without_pairs, pairs=pairs).part([*part[:-1], np.arange(len(pairs))])
            return _scores(_first_runs(session, own, method), own, method, advance)

        return work

    parts = [tuple(map(np.arange, grid.shape))] if session.is_local else _parts(session, grid, method)
    items = ((part, [grid.pairs[i] for i in part[-1]]) for part in parts)
    with session.map("patch", begin, items, _count_scores, scores.size, grid.metric) as results:
        for part, (some, their_unpatched) in zip(parts, results, strict=True):
            scores[np.ix_(*part)], unpatched[:, part[-1]] = some, their_unpatched
    return session.marked(grid.labelled(scores, unpatched))


def _count_scores(item: tuple[Part, list[Pair]]) -> int:
    return math.prod(map(len, item[0]))


def _blank(grid: Grid) -> Scores:
    return np.empty(grid.shape, np.float32), np.empty((2, len(grid.pairs)), np.float32)


def _first_runs(session: Session, grid: Grid, method: Method) -> FirstRuns:
    """The session's own hooks are those that corrupt."""
    engines = session.engine, session.engine_without_own_hooks()
    return FirstRuns(*engines, grid.scorer, grid.sites, method.also_corrupt, method.may_pack)


def _scores(runs: FirstRuns, grid: Grid, method: Method, advance: Advance) -> Scores:
    scores, unpatched = _blank(grid)
    longest = max(pair.longest for pair in grid.pairs)
    runs.engine.size_batches(grid.sites | method.also_corrupt, longest, method.backward)
    column = {pair.sample: index for index, pair in enumerate(grid.pairs)}
    for baseline in baselines(runs, grid.pairs):
        columns = [column[pair.sample] for pair in baseline.pairs]
        size = scores[0, ..., 0].size * len(columns)
        scores[..., columns] = method.score_all(grid, baseline, partial(_advance, advance, size))
        unpatched[:, columns] = baseline.clean_scores, baseline.corrupt_scores
    return scores, unpatched


def _advance(advance: Advance, size: int, fraction: float) -> None:
    advance(fraction * size)


def _parts(session: Session, grid: Grid, method: Method) -> list[Part]:
    """Every part of a group of pairs repeats their first runs, so there are just enough to keep all workers busy."""
    threads = session.tasks_at_once
    pairs, _, end_of = in_groups_of_pairs(_first_runs(session, grid, method), grid.pairs)
    groups, start = [], 0
    while start < len(pairs):
        group = pairs[start : (start := end_of(start))]
        groups.append(np.array([pair.sample for pair in group]))
    count = 1 if len(groups) >= 4 * threads else threads // math.gcd(len(groups), threads)
    return [(*cells, group) for group in groups for cells in _shares_of_cells(grid, method.apart, count)]


def _shares_of_cells(grid: Grid, apart: Sequence[str], count: int) -> list[Part]:
    """Indices along each axis of cells, for about `count` parts of equal cost."""
    axes = []
    for dim, size in zip(grid.coords, grid.shape, strict=False):
        shares = min(count, size) if dim in apart else 1
        # Back and forth, because an earlier layer or position costs more.
        turn = np.arange(size) % (2 * shares)
        share_of = np.minimum(turn, 2 * shares - 1 - turn)
        axes.append([np.flatnonzero(share_of == share) for share in range(shares)])
        count = math.ceil(count / shares)
    return list(itertools.product(*axes))
