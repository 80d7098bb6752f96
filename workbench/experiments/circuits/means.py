"""The mean of each sender and each stream over the corrupt prompts, position by position."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...progress import Advance
from ...transfers import to_device, wide
from .positions import positions_in
from .runs import Runs, Values
from .task import Measure, Task


@dataclass(frozen=True)
class Means:
    """Rows are positions. If prompts are matched from the end, all of them end at the row `end`."""

    end: int | None
    values: Values

    @classmethod
    def of(cls, task: Task, from_end: bool) -> Means:
        rows = [pair.corrupt for pair in task.pairing.pairs]
        longest = max(row.prompt_length for row in rows)
        end, size = longest if from_end else None, longest + max(row.appended for row in rows)
        streams = len(task.graph.receivers) * task.graph.hidden
        sums = task.measure(Measure("means", partial(_sums, end, size), streams, whole_rows=True)).sums
        counts, values = sums.pop("counts").clip(min=1), Values()
        for side, own in vars(values).items():
            for stage in (stage for stage in range(len(task.graph.stages)) if (side, stage) in sums):
                own[stage] = torch.from_numpy((sums[side, stage].T / counts).T)
        return cls(end, values)

    def at(self, runs: Runs, like: Tensor) -> Values:
        """For each token of a batch that has a counterpart in its corrupt prompt."""
        rows = torch.from_numpy(_rows(runs, self.end).clip(min=0))
        sides = (self.values.sent, self.values.read)
        return Values(*({at: to_device(x[rows], like.device, like.dtype) for at, x in own.items()} for own in sides))


def _sums(end: int | None, size: int, runs: Runs, advance: Advance) -> dict[Hashable, Tensor]:
    values, _ = runs.unpatched(streams=True)
    # A plain batch has a copy of the prompt for each long answer, and only one may count.
    tokens = np.concatenate(runs.batch.slots)
    rows = _rows(runs, end)[tokens]
    sums: dict[Hashable, Tensor] = {"counts": torch.from_numpy(np.bincount(rows, minlength=size))}
    for side, own in vars(values).items():
        for stage, x in own.items():
            x = wide(x[to_device(tokens, x.device)])
            sums[side, stage] = x.new_zeros(size, *x.shape[1:]).index_add_(0, to_device(rows, x.device), x)
    advance(1)
    return sums


def _rows(runs: Runs, end: int | None) -> np.ndarray:
    """The row of the means for each token of the batch."""
    return runs.by_token([positions_in(row, end is not None) + (end or 0) for row in runs.rows])
