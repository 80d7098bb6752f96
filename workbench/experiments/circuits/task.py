"""A call's pairs and metric on a model's graph, and the way to measure something on all pairs, a group at a time."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...anatomy import anatomy_with
from ...anatomy.sites import Sites
from ...engine.pairs import Pair
from ...engine.reruns import FirstRuns, in_groups_of_pairs
from ...engine.scoring import Scorer
from ...execution.session import Session, Work
from ...progress import Advance
from ...transfers import to_host
from ...variables.names import V
from ..metrics import AnyMetric
from ..patching.pairing import Pairing
from .graph import Graph
from .runs import Runs


@dataclass(frozen=True)
class Measure:
    """`take(runs, advance)` makes the unpatched run of a group of pairs, and any others. It advances by 1 in all.

    It gives scores (..., pair) under the key "scores", and under any other key a tensor to sum over the groups.
    """

    name: str
    take: Callable[[Runs, Advance], dict[Hashable, Tensor]]
    kept: int = 0  # values for each token, beside those of the senders
    backward: bool = False
    whole_rows: bool = False
    on_clean: bool = False  # whether its runs have the clean prompts' tokens


@dataclass
class Measured:
    sums: dict[Hashable, np.ndarray] = field(default_factory=dict)
    samples: list[int] = field(default_factory=list)
    columns: list[np.ndarray] = field(default_factory=list)  # of each sample: clean, corrupt, and any other scores

    @classmethod
    def joining(cls, parts: Iterable[Measured]) -> Measured:
        whole = cls()
        for part in parts:
            whole.sums |= {key: x + whole.sums.get(key, 0) for key, x in part.sums.items()}
            whole.samples += part.samples
            whole.columns += part.columns
        return whole

    @property
    def scores(self) -> np.ndarray:
        """(clean and corrupt and any others, sample)."""
        return np.stack(self.columns, 1)[:, np.argsort(self.samples)].astype(np.float32)


@dataclass(frozen=True)
class Task:
    session: Session
    metric: AnyMetric
    pairing: Pairing
    graph: Graph
    part: tuple[float, float] = (0, 1)  # of the call's progress

    def halves(self) -> tuple[Task, Task]:
        """For a call with two rounds of passes."""
        return replace(self, part=(0, 0.5)), replace(self, part=(0.5, 1))

    def measure(self, measure: Measure, result_bytes: int = 0) -> Measured:
        session, graph, scorer, pairs = self.session, self.graph, self.pairing.scorer, self.pairing.pairs
        sites = session.engine.anatomy.sites_of(V.PRE_BLOCK)
        kept = measure.kept + 2 * sum(senders.width for senders in graph.senders.values())
        longest = max((row for pair in pairs for row in (pair.clean, pair.corrupt)), key=lambda row: len(row.ids))
        needed = result_bytes + 4 * kept * len(longest.ids)
        remedy = "Pass shorter pairs, or ask for fewer positions or edges."
        session.require_pass(sites, longest, remedy, needed, "What the edges carry", backward=measure.backward)

        def begin(session: Session) -> Work[Sequence[Pair], Measured]:
            first = _first_runs(session, scorer, sites, measure, kept)
            return lambda some, advance: _measured(first, graph, measure, some, advance)

        count = 1 if session.is_local else min(len(pairs), 4 * session.tasks_at_once)
        shares = [pairs[part[0] : part[-1] + 1] for part in np.array_split(np.arange(len(pairs)), count)]
        with session.map(measure.name, begin, shares, len, len(pairs), self.metric, part=self.part) as results:
            return Measured.joining(results)


def _first_runs(session: Session, scorer: Scorer, sites: Sites, measure: Measure, kept: int) -> FirstRuns:
    """The session's own hooks are those that corrupt."""
    anatomy_with(session.model, [V.HEAD_OUTPUT])  # a worker has not checked it yet
    session.engine.size_batches(sites, backward=measure.backward)
    session.engine.limit_batches(kept)
    return FirstRuns(session.engine, session.engine_without_own_hooks(), scorer, sites, {}, may_pack=True)


def _measured(first: FirstRuns, graph: Graph, measure: Measure, pairs: Sequence[Pair], advance: Advance) -> Measured:
    return Measured.joining(_by_group(first, graph, measure, pairs, advance))


def _by_group(
    first: FirstRuns, graph: Graph, measure: Measure, pairs: Sequence[Pair], advance: Advance
) -> Iterator[Measured]:
    engine, (pairs, packs, end_of) = first.engine, in_groups_of_pairs(first, pairs)

    def take(start: int, stop: int) -> Measured | None:
        """None, if the shortcuts turn out wrong for these pairs."""
        runs = Runs(first, graph, pairs[start:stop], packs[start], measure.whole_rows, measure.on_clean)
        found = measure.take(runs, lambda fraction: advance(fraction * (stop - start)))
        if not (engine.is_confirmed or engine.is_plain or runs.confirm()):
            return None
        scores = [runs.unpatched_scores, *([found["scores"].view(-1, stop - start)] if "scores" in found else [])]
        sums = {key: x.double().numpy() for key, x in to_host(found | {"scores": torch.cat(scores)}).items()}
        return Measured(sums, [pair.sample for pair in runs.pairs], list(sums.pop("scores").T.copy()))

    def step(start: int) -> tuple[int, Callable[[], Measured | None]]:
        return (stop := end_of(start)), partial(take, start, stop)

    done = 0
    for measured in engine.in_batches([pair.corrupt for pair in pairs], step, alone=True):
        if measured is None:
            yield from _by_group(first, graph, measure, pairs[done:], advance)
            return
        done += len(measured.samples)
        yield measured
