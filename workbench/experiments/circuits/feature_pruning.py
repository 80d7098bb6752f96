"""Attribute a metric to every feature of some dictionaries, in the passes that edge attribution would make."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...engine.scoring import gradients_of
from ...features.dictionary import block_rows
from ...features.variable import Features
from ...transfers import to_device, wide
from ...variables.variable import Point
from .attribution import Attribution, Slopes
from .feature_nodes import BeforeHooks
from .graph import Stage
from .receivers import Receivers
from .runs import Runs
from .senders import AtPoint
from .task import Measure, Task


def strongest_features(task: Task, ablated: dict[Point, list[int]], how: Attribution, count: int) -> list[list[int]]:
    """For each dictionary's point, up to `count` features by the magnitude of their mean attribution.

    Those whose attribution is zero are left out, and so are the `ablated` ones.
    """
    stages, dictionaries = [task.graph.stages[0]], [cast(Features, point.variable) for point in ablated]
    for sae, (point, own) in zip(dictionaries, ablated.items(), strict=True):
        source = (BeforeHooks if own else AtPoint)((sae,), sae.input_width, point.source)
        stages.append(Stage(Receivers((sae,), point.written), source))
    measure = Measure("features", _OfFeatures(how.targets, how.steps, dictionaries), backward=True)
    sums = replace(task, graph=replace(task.graph, stages=tuple(stages))).measure(measure).sums
    sizes = [np.abs(sums[stage]) for stage in range(1, len(stages))]
    for size, own in zip(sizes, ablated.values(), strict=True):
        size[own] = 0
    return [sorted(np.argsort(-own, kind="stable")[: min(count, np.count_nonzero(own))].tolist()) for own in sizes]


@dataclass(frozen=True)
class _OfFeatures(Attribution):
    """After the embedding, each stage sends what a dictionary reads, and has the gradient at what it writes."""

    dictionaries: Sequence[Features]

    def _add_scores(self, runs: Runs, corrupt: dict[int, Tensor], slopes: Slopes, sums: dict[Hashable, Tensor]) -> None:
        for stage, sae in enumerate(self.dictionaries, 1):
            slope, clean = wide(slopes[stage][1][None]), runs.counterpart(stage, corrupt[stage])
            total = sums.setdefault(stage, slope.new_zeros(sae.width))
            for tokens, _ in self._parts(runs, block_rows(sae.width, slope.device)):
                index = to_device(tokens, slope.device)
                for sign, read in ((1, clean), (-1, corrupt[stage])):
                    features, values = sae.encode_sparse(x := wide(to_device(read, slope.device)[index]))
                    with torch.enable_grad():
                        added = sae.added(x, features, amounts := values.clone().requires_grad_())
                        (per_unit,) = gradients_of(added * slope[index], [amounts])
                    total.index_add_(0, features.flatten(), (per_unit * values).flatten().to(total), alpha=sign)
