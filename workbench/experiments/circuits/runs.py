"""The passes over one group of pairs: the clean run, and any number of runs of the corrupt prompts.

Before a pair's first difference every run has the clean run's values. So in a packed batch the corrupt rows start
there, with the earlier keys and values of the clean run, and those tokens have no backward pass either.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...engine.batches import Batch, plain_batch
from ...engine.engine import Engine
from ...engine.packing import Bank
from ...engine.pairs import Pair, first_difference, sharing_repeats
from ...engine.reruns import FirstRuns
from ...engine.scoring import Outcome
from ...inputs.rows import Row, common_prefix
from ...transfers import to_device
from ...variables.names import V
from ...variables.variable import Point
from .building import EMBEDDING
from .graph import Graph
from .tapping import Tapping


@dataclass
class Values:
    """Of one run, by stage: its senders' value, and the stream that its receivers read."""

    sent: dict[int, Tensor] = field(default_factory=dict)
    read: dict[int, Tensor] = field(default_factory=dict)


class Runs:
    """Values have a row for each token of `batch`, which holds the corrupt prompts.

    With `whole_rows` it has all their tokens, for a job in which even the shared ones change.
    """

    def __init__(self, first: FirstRuns, graph: Graph, pairs: Sequence[Pair], packed: bool, whole_rows: bool) -> None:
        pairs = sorted(pairs, key=lambda pair: pair.clean.ids.tolist())  # neighbours then share most
        self.engine, self.scorer, self.graph, self.pairs = first.engine, first.scorer, graph, pairs
        # The last MLP has an edge to nothing but the logits.
        self._trimming = {"last_mlp": packed and not whole_rows, "needs_read_only": True}
        clean_engine, device = first.clean_engine.plain() if self.engine.is_plain else first.clean_engine, self.device
        clean_rows, rows = [pair.clean for pair in pairs], [pair.corrupt for pair in pairs]
        if packed:
            clean = self.engine.pack(self._sharing(clean_rows, clean_engine), Bank())
            counts = [0 if whole_rows else self._shared(pair, clean_engine) for pair in pairs]
            known = [slots[:count] for slots, count in zip(clean.slots, counts, strict=True)]
            assert clean.packing is not None
            clean.packing.keep = kept = np.unique(np.concatenate(known))
            rows = [replace(row, known=kept.searchsorted(slots)) for row, slots in zip(rows, known, strict=True)]
            self.batch = self.engine.pack(rows, clean.packing.kept)  # the clean run fills that bank
        else:
            clean, self.batch = plain_batch(clean_rows, device), plain_batch(rows, device)

        self.pair_of, self.places = self.batch.origins
        donors = [slots[pair.donors] for pair, slots in zip(pairs, clean.slots, strict=True)]
        donor_of = np.concatenate(donors)[np.cumsum([0, *map(len, donors)])[self.pair_of] + self.places]
        self._is_matched = self.places + np.array([pair.shift for pair in pairs])[self.pair_of] >= 0
        self._clean: dict[int, Tensor] = {}

        def keep(stage: int, value: Tensor) -> None:
            self._clean[stage] = value[to_device(donor_of, value.device)]

        tapping = self.tapping()
        for stage, senders in graph.senders.items():
            senders.watch(tapping, partial(keep, stage))
        logits = self._run(clean_engine, clean, tapping)
        self._clean_outcome = self.scorer.outcome(logits, clean)
        self._corrupt_outcome: Outcome | None = None
        self._entering: dict[int, Tensor] = {}  # the corrupt stream at each block, before any hook

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def _sharing(self, rows: list[Row], engine: Engine) -> list[Row]:
        """Each row leaves out the beginning that it has in common with the one before it, as a chat's template is."""
        if not engine.demands.allows_shared_tokens:
            return sharing_repeats(rows, engine.wiring, self.scorer.reads)
        shared, slots, size = rows[:1], np.arange(len(rows[0].ids)), len(rows[0].ids)
        for before, row in itertools.pairwise(rows):
            count = min(common_prefix(before.ids[: before.prompt_length], row.ids), self.scorer.reads(row)[0])
            shared.append(replace(row, known=slots[:count]))
            slots = np.concatenate([slots[:count], size + np.arange(len(row.ids) - count)])
            size += len(row.ids) - count
        return shared

    def _shared(self, pair: Pair, clean_engine: Engine) -> int:
        """A token that the metric reads is never left out, since it may be asked for another answer in each run."""
        first_read = self.scorer.reads(pair.corrupt)[0]
        return min(first_difference(pair, clean_engine.wiring, self.engine.wiring), first_read)

    def tapping(self) -> Tapping:
        return Tapping(self.engine.model, self.engine.anatomy)

    def clean(self, stage: int, corrupt: Tensor) -> Tensor:
        """The clean value of a stage's senders. A token without a counterpart keeps its `corrupt` one."""
        if self._is_matched.all():
            return self._clean[stage]
        is_matched = to_device(self._is_matched, corrupt.device).view(-1, *[1] * (corrupt.ndim - 1))
        return self._clean[stage].where(is_matched, corrupt)

    def from_embedding(self, fraction: float) -> Tapping:
        """For a pass whose embedding is moved this fraction of the way to the clean one."""
        tapping = self.tapping()
        tapping.after(EMBEDDING, lambda x: x.lerp(self.clean(0, x), fraction))
        return tapping

    def corrupt(self, tapping: Tapping | None = None, streams: bool = False) -> tuple[Values, Tensor]:
        """Make the corrupt run, for its values and its scores. `streams` are for runs that feed receivers."""
        tapping, values = tapping or self.tapping(), Values()
        for at, stage in enumerate(self.graph.stages):
            if streams and stage.receivers is not None:
                stage.receivers.read(tapping, partial(values.read.__setitem__, at))
            if stage.senders is not None:
                stage.senders.watch(tapping, partial(values.sent.__setitem__, at))
        outcome = self._outcome(tapping)
        logits = None if outcome.logits is None else outcome.logits.detach()
        self._corrupt_outcome = replace(outcome, scores=outcome.scores.detach(), values=[], logits=logits)
        return values, outcome.scores

    def keeping_entries(self) -> Tapping:
        """For a corrupt run after which others may start late."""
        tapping = self.tapping()
        for layer in self.engine.anatomy.layers(V.PRE_BLOCK) if self.engine.takes("late_start") else ():
            tapping.before(Point(V.PRE_BLOCK, layer), partial(self._keep_entry, layer))
        return tapping

    def _keep_entry(self, layer: int, x: Tensor) -> None:
        self._entering[layer] = x.clone()

    def scores(self, tapping: Tapping, start: int = 0) -> Tensor:
        """The metric of each pair, in a pass that is the corrupt run up to the layer `start`."""
        return self._outcome(tapping, start).scores

    def _outcome(self, tapping: Tapping, start: int = 0) -> Outcome:
        clean = self._clean_outcome if self.scorer.needs_clean else None
        return self.scorer.outcome(self._logits(tapping, start), self.batch, clean)

    def _logits(self, tapping: Tapping, start: int) -> Tensor:
        if start := start * (start in self._entering):
            tapping.before(Point(V.PRE_BLOCK, start), lambda _: self._entering[start].clone())
        return self._run(self.engine, self.batch, tapping, start)

    def _run(self, engine: Engine, batch: Batch, tapping: Tapping, start: int = 0) -> Tensor:
        first, last = tapping.wirings()
        return self.scorer.logits(engine, batch, first, last, wrappers=tapping.wrappers, start=start, **self._trimming)

    @property
    def unpatched(self) -> Tensor:
        """(clean and corrupt, pair)."""
        assert self._corrupt_outcome is not None
        return torch.stack([self._clean_outcome.scores, self._corrupt_outcome.scores])

    def confirm(self) -> bool:
        """Whether the shortcuts that were taken give what the plain way does, for one of the pairs."""
        engine, row, outcome = self.engine, self.pairs[len(self.pairs) // 2].corrupt, self._corrupt_outcome
        assert outcome is not None
        results = []
        if self.batch.packing is not None:
            plainly = self.scorer.logits(engine.plain(), plain_batch([row], self.device))
            results.append((outcome.logits_of(row.sample), plainly))
        if self._entering:
            results.append((self._logits(self.tapping(), max(self._entering)), self._logits(self.tapping(), 0)))
        return not results or engine.confirm(results)
