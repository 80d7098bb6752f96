"""Run pairs of prompts once, then run the corrupt one again many times, computing only what an edit can reach.

A rerun starts at the edited layer, from the stream of the first run. In a packed batch it also starts at the first
edited token: the keys and values of those before it come from the first run's bank.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..anatomy.sites import DerivedSite, Sites
from ..hooks.context import HookContext
from ..hooks.derived import DerivedValue
from ..hooks.wiring import Wiring, internal_wiring
from ..inputs.rows import Row
from ..transfers import to_device, wide
from ..variables.names import V
from ..variables.variable import Point
from .batches import Batch, plain_batch
from .engine import Engine
from .packing import Bank
from .pairs import Pair, first_difference, sharing_repeats
from .products import KeptProducts
from .scoring import Scorer

type Active = dict[Point, tuple[Tensor, Tensor]]  # the numbers and values of each token's active features

_WHOLE_LOGITS_TOKENS = 4096  # a user's function gets all samples of one length at once, up to this many tokens


@dataclass(frozen=True)
class FirstRuns:
    """What a job asks of the two first runs of its pairs. `engine` makes the corrupt run and all reruns."""

    engine: Engine
    clean_engine: Engine  # has the same hooks, less those that corrupt
    scorer: Scorer
    sites: Sites  # are kept from both runs
    also_corrupt: Sites  # are kept from the corrupt run
    may_pack: bool


@dataclass(frozen=True)
class Rerun:
    """One batch of reruns. For each token: which rerun it is in, and which token of the first run it stands for."""

    batch: Batch
    which: slice  # of the reruns asked for
    pairs: np.ndarray
    rerun_of: Tensor
    token_of: Tensor


class Baseline:
    """The clean and the corrupt run of a group of pairs.

    Values have one row for each corrupt token, pair after pair. Those of `clean` come from each token's counterpart.
    For a dictionary they hold the variable that it writes, and `feature_changes` has clean less corrupt features.
    """

    def __init__(self, runs: FirstRuns, pairs: Sequence[Pair], packed: bool) -> None:
        engine, scorer, sites = runs.engine, runs.scorer, runs.sites
        self.engine, self.pairs, self.scorer, self.packed = engine, pairs, scorer, packed
        self._clean_engine = runs.clean_engine.plain() if engine.is_plain else runs.clean_engine
        self.lengths = np.array([len(pair.corrupt.ids) for pair in pairs])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.clean: dict[Point, Tensor] = {}
        self.corrupt: dict[Point, Tensor] = {}
        self._streams: dict[Point, Tensor] = {}  # as they enter each block, before any hook

        self.starts_late = engine.takes("late_start")
        entries = engine.anatomy.sites_of(V.PRE_BLOCK) if self.starts_late else {}
        clean_rows = [pair.clean for pair in pairs]
        if packed:
            clean_rows = sharing_repeats(clean_rows, self._clean_engine.wiring, scorer.reads)
        clean, corrupt = self._batch(clean_rows), self._batch([pair.corrupt for pair in pairs])
        if corrupt.packing is not None:
            corrupt.packing.keep = np.arange(self.lengths.sum())
        written = self.written(sites)
        dictionaries = {point: site for point, site in sites.items() if point not in written}
        in_clean: Active = {}
        in_corrupt: Active = {}
        first = self.reading(entries, self._streams)
        last = _reading_active(dictionaries, in_corrupt) + self.reading(written | runs.also_corrupt, self.corrupt)
        clean_last = _reading_active(dictionaries, in_clean) + self.reading(written, self.clean)
        self._products = KeptProducts(engine, [point.source for point in sites if packed and point.source in written])
        keeping = self._products.keeping(self.corrupt)
        clean_logits, corrupt_logits = engine.together(
            [
                partial(scorer.logits, self._clean_engine, clean, last=clean_last, last_mlp=True),
                partial(scorer.logits, engine, corrupt, first, last, last_mlp=True, wrappers=keeping),
            ]
        )
        donors = np.concatenate([slots[pair.donors] for pair, slots in zip(pairs, clean.slots, strict=True)])
        if not np.array_equal(donors, np.arange(clean.tokens.mask.numel())):
            self.clean = {point: rows[to_device(donors, rows.device)] for point, rows in self.clean.items()}
        for values in (self.corrupt, self._streams):
            values.update({point: corrupt.once_each(rows) for point, rows in values.items()})
        own, self.feature_changes = np.concatenate(corrupt.slots), dict[Point, sparse.csr_array]()
        for point in dictionaries:
            (width,) = point.variable.shape or ()
            of_clean, of_corrupt = (_matrix(*side[point], width) for side in (in_clean, in_corrupt))
            self.feature_changes[point] = of_clean[donors] - of_corrupt[own]
        clean_outcome = scorer.outcome(clean_logits, clean)
        self._clean_outcome = clean_outcome if scorer.needs_clean else None
        self._corrupt_outcome = scorer.outcome(corrupt_logits, corrupt, self._clean_outcome)
        self.clean_scores = clean_outcome.scores.cpu().numpy()
        self.corrupt_scores = self._corrupt_outcome.scores.cpu().numpy()
        self._bank = Bank() if corrupt.packing is None else corrupt.packing.kept

    def _batch(self, rows: list[Row]) -> Batch:
        return self.engine.pack(rows, Bank()) if self.packed else plain_batch(rows, self.engine.device)

    @staticmethod
    def written(sites: Sites) -> Sites:
        """The sites of the model's own that an edit of these changes."""
        own = sites | dict(part for site in sites.values() if isinstance(site, DerivedSite) for part in site.parts)
        return {point.written: own[point.written] for point in sites}

    def reading(self, sites: Sites, into: dict[Point, Tensor]) -> Wiring:
        def keep(x: Tensor, ctx: HookContext) -> None:
            rows = ctx.variable.to_rows(x, ctx.tokens.shape, self.engine.anatomy.token_axes)
            into[Point(ctx.variable, ctx.layer)] = rows.clone(memory_format=torch.contiguous_format)

        return internal_wiring(sites, keep)

    def editing(self, sites: Sites, edit: Callable[[Point, Tensor], Tensor]) -> Wiring:
        """`edit(point, values)` takes and returns one row for each token of the batch."""

        def edit_rows(x: Tensor, ctx: HookContext) -> Tensor:
            layout = x, ctx.tokens.shape, self.engine.anatomy.token_axes
            return ctx.variable.from_rows(edit(Point(ctx.variable, ctx.layer), ctx.variable.to_rows(*layout)), *layout)

        return internal_wiring(sites, edit_rows)

    def restoring(self, sites: Sites, rerun: Rerun, values: dict[Point, Tensor]) -> Wiring:
        """Put back values of the first run."""
        return self.editing(sites, lambda point, _: values[point][to_device(rerun.token_of, values[point].device)])

    @cached_property
    def is_read(self) -> np.ndarray:
        """For each token, whether the metric reads its logits."""
        reads = [start + self.scorer.reads(pair.corrupt) for start, pair in zip(self.starts, self.pairs, strict=True)]
        return np.isin(np.arange(self.lengths.sum()), np.concatenate(reads))

    @cached_property
    def may_matter(self) -> np.ndarray:
        """Which tokens can differ between the two runs, and reach the metric.

        Only if the runs were packed is it sure that no token sees a later one. Then they start where the runs part.
        """
        if not self.packed:
            return np.ones(self.lengths.sum(), bool)
        wirings = self._clean_engine.wiring, self.engine.wiring
        firsts = self.starts + [first_difference(pair, *wirings) for pair in self.pairs]
        lasts = self.starts + [self.scorer.reads(pair.corrupt)[-1] for pair in self.pairs]
        tokens = np.arange(self.lengths.sum())
        return (tokens >= firsts.repeat(self.lengths)) & (tokens <= lasts.repeat(self.lengths))

    def rerun(
        self, pairs: np.ndarray, firsts: np.ndarray, work: Callable[[Rerun], Tensor]
    ) -> Iterator[tuple[slice, Tensor]]:
        """`work` over batches of reruns: of these pairs (by index), each unchanged before its first position."""
        firsts = firsts if self.packed else np.zeros_like(firsts)
        rows = [
            replace(self.pairs[pair].corrupt, known=self.starts[pair] + np.arange(first))
            for pair, first in zip(pairs, firsts, strict=True)
        ]

        def run(batch: Batch, which: slice) -> tuple[slice, Tensor]:
            row_of, place = batch.origins
            rerun_of = which.start + row_of
            token_of = torch.from_numpy(self.starts[pairs[rerun_of]] + place)
            return which, work(Rerun(batch, which, pairs[which], torch.from_numpy(rerun_of), token_of))

        if self.packed:
            return self.engine.in_packed_batches(rows, self._bank, run)
        return self.engine.in_plain_batches(rows, run, len(self.pairs) if self.scorer.reads_all_positions else None)

    def entry(self, rerun: Rerun, point: Point) -> tuple[int, Wiring]:
        """The layer where a rerun can start if its first edit is at `point`, and the hook that puts the stream in."""
        anatomy, point = self.engine.anatomy, point.source
        if not self.starts_late or (point.layer is None and not point.variable.is_after_blocks):
            return 0, Wiring()
        layer = anatomy.layers(V.PRE_BLOCK)[-1] if point.layer is None else point.layer
        if point.variable == V.POST_MLP:
            return layer + 1, self.restoring({point: anatomy.sites[point]}, rerun, self.corrupt)
        entrance = Point(V.PRE_BLOCK, layer)
        return layer, self.restoring({entrance: anatomy.sites[entrance]}, rerun, self._streams)

    def _logits(self, rerun: Rerun, edits: Wiring, first_edit: Point) -> Tensor:
        (start, entry), kept = self.entry(rerun, first_edit), self._products.giving(first_edit.source, rerun.token_of)
        return self.scorer.logits(self.engine, rerun.batch, entry, edits, last_mlp=True, start=start, wrappers=kept)

    def score(self, rerun: Rerun, edits: Wiring, first_edit: Point) -> Tensor:
        logits = self._logits(rerun, edits, first_edit)
        return self.scorer.outcome(logits, rerun.batch, self._clean_outcome, self._corrupt_outcome).scores

    def confirm(self, first_edit: Point) -> bool:
        """Whether a pair's first run, and a rerun of it without an edit, give what the plain way does."""
        engine, index = self.engine, len(self.pairs) // 2
        row = self.pairs[index].corrupt

        def again(rerun: Rerun) -> Tensor:
            return self._logits(rerun, Wiring(), first_edit)

        def rerun_in_company() -> Tensor:
            firsts = np.maximum(self.scorer.reads(row)[0] - np.array([0, 1, 0] if self.packed else [0]), 0)
            return torch.cat([logits for _, logits in self.rerun(np.full(len(firsts), index), firsts, again)])

        def plainly() -> Tensor:
            return self.scorer.logits(engine.plain(), plain_batch([row], engine.device))

        plain, found = engine.together([plainly, rerun_in_company])
        if not self.scorer.reads_all_positions:
            found = torch.cat([found, self._corrupt_outcome.logits_of(row.sample)])
        return engine.confirm([(found, torch.cat([plain] * (len(found) // len(plain))))])


def _reading_active(dictionaries: Sites, into: Active) -> Wiring:
    def keep(value: DerivedValue, ctx: HookContext) -> None:
        indices, values = value.sparse()
        into[Point(ctx.variable, ctx.layer)] = indices.flatten(0, 1), values.flatten(0, 1)

    return internal_wiring(dictionaries, keep, lazy=True)


def _matrix(indices: Tensor, values: Tensor, width: int) -> sparse.csr_array:
    data = wide(values).cpu().numpy()
    rows = np.arange(len(data)).repeat(data.shape[1])
    return sparse.csr_array((data.ravel(), (rows, indices.cpu().numpy().ravel())), (len(data), width))


def in_groups_of_pairs(runs: FirstRuns, pairs: Sequence[Pair]) -> tuple[list[Pair], list[bool], Callable[[int], int]]:
    """The pairs in order, whether each is packed, and a function from the start of a group to its end.

    A group is about one batch. A user's metric of whole rows gets all pairs of one length together, as far as they fit.
    """
    engine, scorer, edited = runs.engine, runs.scorer, runs.sites | runs.also_corrupt
    pairs = sorted(pairs, key=lambda pair: (pair.corrupt.form, pair.clean.form))
    may_pack = runs.may_pack and not scorer.reads_all_positions and not engine.demands.sees_every_pass
    sides = ([pair.clean for pair in pairs], [pair.corrupt for pair in pairs])
    packs = (
        np.all([engine.packs(rows, edited=edited) for rows in sides], 0).tolist() if may_pack else [False] * len(pairs)
    )
    kinds = [is_packed or (pair.corrupt.form, pair.clean.form) for pair, is_packed in zip(pairs, packs, strict=True)]

    def end_of(start: int) -> int:
        room = engine.packed_tokens if packs[start] else engine.batch_tokens
        room = max(room, _WHOLE_LOGITS_TOKENS) if scorer.reads_all_positions and not engine.has_shrunk else room
        stop, room = start + 1, room - pairs[start].longest
        while stop < len(pairs) and kinds[stop] == kinds[start] and (room := room - pairs[stop].longest) >= 0:
            stop += 1
        return stop

    return pairs, packs, end_of


def baselines(runs: FirstRuns, pairs: Sequence[Pair]) -> Iterator[Baseline]:
    """The first runs of each group of pairs. Taking them a group at a time bounds the memory of a job."""
    engine, (pairs, packs, end_of) = runs.engine, in_groups_of_pairs(runs, pairs)

    def step(start: int) -> tuple[int, Callable[[], Baseline]]:
        stop = end_of(start)
        return stop, lambda: Baseline(runs, pairs[start:stop], packs[start])

    for baseline in engine.in_batches([pair.corrupt for pair in pairs], step):
        is_settled = engine.is_confirmed or engine.is_plain or engine.demands.sees_every_pass
        if not is_settled and not baseline.confirm(next(iter(runs.sites))):
            yield from baselines(runs, pairs)
            return
        yield baseline
