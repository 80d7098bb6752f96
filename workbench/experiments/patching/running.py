"""Score a patching sweep: here, or cut into parts for the workers of a cluster."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from ... import cluster
from ...anatomy.running import evaluating
from ...engine.cells import Advance
from ...engine.engine import Engine
from ...engine.reruns import WHOLE_LOGITS_TOKENS, Baseline, Pair, Sites, baselines
from ...hooks.scope import Hooks, for_this_call
from ...progress import Progress, reporting
from ...results.origin import approximation
from .grid import Sweep

if TYPE_CHECKING:
    from distributed import Client

Scores = tuple[np.ndarray, np.ndarray]  # the patched ones, in a sweep's `shape`, and the unpatched


@dataclass(frozen=True)
class Method:
    """`score_all(sweep, baseline, advance)` gives each layer cell's scores, and advances by one for each."""

    score_all: Callable[[Sweep, Baseline, Advance], list[np.ndarray]]
    apart: Sequence[str]  # the dims along which cells can be scored separately, with no other result or added cost
    also_corrupt: Sites = field(default_factory=dict)
    may_pack: bool = True


def run(
    model: nn.Module,
    sweep: Sweep,
    method: Method,
    hooks: Hooks,
    client: "Client | None",
    batch_tokens: int | None,
    progress: Progress,
) -> xr.DataArray:
    bar = reporting(progress, "patch", 1.0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
    with for_this_call(hooks, model), evaluating(model), bar as advance:
        if client is None:
            scores = _scores(model, sweep, method, batch_tokens, advance)
        else:
            scores = _scores_from_workers(client, model, sweep, method, batch_tokens, advance)
    return sweep.labelled(*scores).assign_attrs(approximation(model))


def _engine(model: nn.Module, sweep: Sweep, method: Method, batch_tokens: int | None) -> Engine:
    return Engine(model, sweep.sites | method.also_corrupt, batch_tokens)


def _blank(sweep: Sweep) -> Scores:
    return np.empty(sweep.shape, np.float32), np.empty((2, len(sweep.pairs)), np.float32)


def _scores(model: nn.Module, sweep: Sweep, method: Method, batch_tokens: int | None, advance: Advance) -> Scores:
    scores, unpatched = _blank(sweep)
    column = {pair.sample: index for index, pair in enumerate(sweep.pairs)}
    with torch.inference_mode(False), torch.no_grad():
        engine = _engine(model, sweep, method, batch_tokens)
        for baseline in baselines(engine, sweep.pairs, sweep.scorer, sweep.sites, method.also_corrupt, method.may_pack):
            columns = [column[pair.sample] for pair in baseline.pairs]
            share = len(columns) / len(column) / len(sweep.layer_cells)
            scores[..., columns] = method.score_all(sweep, baseline, partial(_advance, advance, share))
            unpatched[:, columns] = baseline.clean_scores, baseline.corrupt_scores
    return scores, unpatched


def _advance(advance: Advance, share: float, done: float) -> None:
    advance(done * share)


def _scores_from_workers(
    client: "Client", model: nn.Module, sweep: Sweep, method: Method, batch_tokens: int | None, advance: Advance
) -> Scores:
    workers = cluster.Workers(client, model)
    groups = _groups(sweep, _engine(model, sweep, method, batch_tokens).batch_tokens)
    # Every part of a group repeats its clean and corrupt run, so there are just enough to keep all threads busy.
    count = 1 if len(groups) >= 4 * workers.threads else workers.threads // math.gcd(len(groups), workers.threads)
    parts = [(*cells, group) for group in groups for cells in _dealt_cells(sweep, method.apart, count)]
    without_pairs = replace(sweep, pairs=[])

    def work(item: tuple[Sequence[np.ndarray], list[Pair]], check: Callable[..., None]) -> Scores:
        cells, pairs = item
        part = replace(without_pairs, pairs=pairs).part([*cells, np.arange(len(pairs))])
        return _scores(model, part, method, batch_tokens, check)

    scores, unpatched = _blank(sweep)
    items: Any = ((part[:-1], [sweep.pairs[i] for i in part[-1]]) for part in parts)
    with workers.map("patch", work, items, sweep.metric) as results:
        for part, (some, their_unpatched) in zip(parts, results, strict=True):
            scores[np.ix_(*part)], unpatched[:, part[-1]] = some, their_unpatched
            advance(some.size / scores.size)
    return scores, unpatched


def _groups(sweep: Sweep, batch_tokens: int) -> list[np.ndarray]:
    """The pairs' indices in groups of about a batch. A user's metric gets the same rows together as in one process."""
    lengths = [len(pair.corrupt.ids) for pair in sweep.pairs]
    is_users = sweep.scorer.reads_all_positions
    room = max(batch_tokens, WHOLE_LOGITS_TOKENS) if is_users else batch_tokens
    groups: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        tokens += lengths[index]
        if not groups or tokens > room or (is_users and lengths[index] != lengths[groups[-1][0]]):
            groups.append([])
            tokens = lengths[index]
        groups[-1].append(index)
    return list(map(np.array, groups))


def _dealt_cells(sweep: Sweep, apart: Sequence[str], count: int) -> list[tuple[np.ndarray, ...]]:
    """Indices along each axis of cells, for about `count` parts of equal cost."""
    axes = []
    for dim, size in zip(sweep.coords, sweep.shape, strict=False):
        hands = min(count, size) if dim in apart else 1
        # Back and forth, because an earlier layer or position costs more.
        turn = np.arange(size) % (2 * hands)
        hand_of = np.minimum(turn, 2 * hands - 1 - turn)
        axes.append([np.flatnonzero(hand_of == hand) for hand in range(hands)])
        count = math.ceil(count / hands)
    return list(itertools.product(*axes))
