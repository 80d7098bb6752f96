"""Run a model with some edges patched: each one alone, or all those of a circuit together."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...engine.pairs import Pair
from ...engine.terms import ScoredRow
from ...progress import Advance
from ...transfers import to_device
from .graph import Edges, Graph
from .means import Means
from .receivers import Changes
from .runs import Runs, Values


@dataclass(frozen=True)
class OneByOne:
    """In the corrupt run, one receiver gets one sender's clean output. All that follows responds."""

    edges: Edges

    def __call__(self, runs: Runs, advance: Advance) -> dict[Hashable, Tensor]:
        graph, (corrupt, before) = runs.graph, runs.unpatched(runs.keeping_entries(), streams=True)

        def effect(stage: int, receiver: int, sender: int) -> Tensor:
            source, receivers, tapping = int(graph.stage_of[sender]), graph.receivers[stage], runs.tapping()
            change, base, unit = _table(corrupt, 1), corrupt.read[stage], sender - graph.sent_by(source).start
            value = runs.counterpart(source, corrupt.sent[source]) - corrupt.sent[source]
            graph.senders[source].write_outputs(tapping.model, value, slice(unit, unit + 1), change)
            changes = Changes(lambda: to_device(change, base.device), np.zeros(1, int))
            receivers.feed(tapping, base, np.array([receiver]), changes)
            scores = runs.scores(tapping, start=receivers.stream.layer or 0)
            advance(1 / len(self.edges))
            return (scores - before).sum()

        ends = (x.tolist() for x in (self.edges.stages, self.edges.receivers, self.edges.senders))
        effects = runs.engine.together([partial(effect, *edge) for edge in zip(*ends, strict=True)])
        return {"effects": torch.stack(effects) if effects else before[:0]}


@dataclass(frozen=True)
class Circuits:
    """A receiver reads the corrupt run's stream, or the mean one. Each of its edges in the circuit then swaps a
    sender's share of that for what the sender gives in this very run, which is one of the clean prompts.
    """

    circuits: Sequence[Edges]
    means: Means | None

    def __call__(self, runs: Runs, advance: Advance) -> dict[Hashable, Tensor]:
        rest, scores = self._rest(runs), []
        for circuit in self.circuits:
            scores.append(_scores(runs, _with_effect(runs.graph, circuit), rest))
            advance(1 / len(self.circuits))
        return {"scores": torch.stack(scores)}

    def _rest(self, runs: Runs) -> Values:
        """What the edges outside a circuit carry."""
        clean, _ = runs.unpatched(streams=True)
        rest = runs.other if self.means is None else self.means.at(runs, clean.sent[0])
        sides = (rest.sent, clean.sent), (rest.read, clean.read)
        return Values(*({at: runs.matched(x, own[at]) for at, x in others.items()} for others, own in sides))


def require_one_question(pairs: Sequence[Pair], metric: str) -> None:
    """A circuit's logits lie between the corrupt and the clean ones, so one measure must serve for both."""
    for pair in pairs:
        for clean, corrupt in zip(*(cast(ScoredRow, row).questions for row in (pair.clean, pair.corrupt)), strict=True):
            if not np.array_equal([clean.places, clean.targets], [corrupt.places + pair.shift, corrupt.targets]):
                raise ValueError(
                    f"In pair {pair.sample}, {metric} reads other positions or predicts other tokens in the clean "
                    "prompt than in the corrupt one, so no circuit leads from one score to the other. Score what both "
                    "prompts share, as with wb.loss(positions=wb.span(...)) or wb.log_prob(answer)."
                )


def _scores(runs: Runs, circuit: Edges, rest: Values) -> Tensor:
    # A function that named the tapping would make a cycle with it, and keep the pass's tensors alive.
    graph, model, tapping = runs.graph, runs.engine.model, runs.tapping()
    senders, rows = np.unique(circuit.senders, return_inverse=True)
    changes = _table(rest, len(senders))  # of these senders' outputs, filled in as the pass reaches them

    def note(stage: int, own: slice, value: Tensor) -> None:
        units = torch.from_numpy(senders[own] - graph.sent_by(stage).start)
        change = value - to_device(rest.sent[stage], value.device)
        graph.senders[stage].write_outputs(model, change, units, changes[own])

    def arriving(is_edge: np.ndarray, device: torch.device) -> Tensor:
        used = slice(is_edge.any(0).argmax(), is_edge.shape[1])  # a parallel branch may have filled in no row yet
        sums = to_device(is_edge[:, used], changes.device, changes.dtype) @ changes[used].flatten(1)
        return to_device(sums.view(-1, *changes.shape[1:]), device)

    for at, stage in enumerate(graph.stages):
        own = slice(*graph.stage_of[senders].searchsorted([at, at + 1]).tolist())
        is_heard = stage.senders is None or own.start < own.stop
        if stage.receivers is not None and is_heard:
            units, targets = np.unique(circuit.receivers[is_here := circuit.stages == at], return_inverse=True)
            is_edge = np.zeros((len(units), rows[is_here].max(initial=-1) + 1), bool)
            is_edge[targets, rows[is_here]] = True
            seen: dict[bytes, int] = {}
            firsts = np.array([seen.setdefault(row.tobytes(), unit) for unit, row in enumerate(is_edge)], int)
            base = rest.read[at]
            stage.receivers.feed(tapping, base, units, Changes(partial(arriving, is_edge, base.device), firsts))
        if stage.senders is not None and is_heard:
            stage.senders.watch(tapping, partial(note, at, own))
    return runs.scores(tapping)


def _with_effect(graph: Graph, circuit: Edges) -> Edges:
    """Less the edges into a stage that the logits never hear from.

    It goes by stages and not by heads, since a norm around attention lets each head's input reach the others' outputs.
    """
    links = np.zeros((len(graph.stages),) * 2, bool)
    links[circuit.stages, graph.stage_of[circuit.senders]] = True
    is_heard = np.arange(len(links)) == len(links) - 1
    for stage in reversed(range(len(links))):
        is_heard[stage] |= (links[:, stage] & is_heard).any()
    return circuit[is_heard[circuit.stages]]


def _table(values: Values, senders: int) -> Tensor:
    """Room for so many senders' outputs."""
    embedding = values.sent[0]
    return embedding.new_empty(senders, *embedding.shape, dtype=torch.promote_types(embedding.dtype, torch.float32))
