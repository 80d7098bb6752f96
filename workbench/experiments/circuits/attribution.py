"""Edge attribution patching (Syed et al., arXiv 2310.10348), with integrated gradients (Hanna et al., 2403.17806).

An edge's score is the change in its sender's output, times the metric's gradient at its receiver's own copy of the
stream. A pass keeps both in the heads' small space. They are as wide as the stream for only a few tokens at a time.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...engine.packing import as_index
from ...engine.scoring import gradients_of
from ...progress import Advance
from ...transfers import to_device
from .receivers import Watched
from .runs import Runs
from .tapping import Tapping

# Of all senders' outputs at once. An offloaded model brings its attention's weights again for each such part.
_MOST_VALUES, _MOST_VALUES_OFFLOADED = 1 << 24, 1 << 28

type Slopes = dict[int, tuple[dict[Hashable, Tensor], dict[Hashable, Tensor]]]  # by stage: kept values, gradients


@dataclass(frozen=True)
class Attribution:
    targets: np.ndarray  # (cell, sample, token): the positions that each cell sums over, padded with -1
    steps: int | None

    def __call__(self, runs: Runs, advance: Advance) -> dict[Hashable, Tensor]:
        """By stage, the scores (cell, receiver, sender) summed over the pairs."""
        sums: dict[Hashable, Tensor] = {}
        if self.steps is not None:
            corrupt, _ = runs.unpatched()
        for step in range(self.steps or 1):
            tapping = runs.tapping() if self.steps is None else runs.from_embedding((step + 0.5) / self.steps)
            with torch.enable_grad():
                watched = _watching(runs, tapping)
                if self.steps is None:
                    corrupt, scores = runs.unpatched(tapping)
                else:
                    scores = runs.scores(tapping)
                slopes = _slopes(scores, watched)
            del tapping, watched, scores  # they hold the graph of the pass
            self._add_scores(runs, corrupt.sent, slopes, sums)
            advance(1 / (self.steps or 1))
        return {stage: total / (self.steps or 1) for stage, total in sums.items()}

    def _add_scores(self, runs: Runs, corrupt: dict[int, Tensor], slopes: Slopes, sums: dict[Hashable, Tensor]) -> None:
        graph, model = runs.graph, runs.engine.model
        dtype, width = torch.promote_types(corrupt[0].dtype, torch.float32), len(graph.stage_of) * graph.hidden
        for stage, receivers in graph.receivers.items():
            shape = len(self.targets), len(receivers.names), len(graph.read_by(stage))
            sums.setdefault(stage, corrupt[0].new_zeros(shape, dtype=dtype))
        most = max(1, (_MOST_VALUES if runs.engine.streamer is None else _MOST_VALUES_OFFLOADED) // width)
        room: Tensor | None = None
        for tokens, cells in self._parts(runs, most):

            def taken(x: Tensor, tokens: np.ndarray = tokens) -> Tensor:
                return to_device(x[as_index(tokens, x.device)], runs.device, dtype)

            room = corrupt[0].new_empty(len(tokens) * width, dtype=dtype) if room is None else room
            changes = room[: len(tokens) * width].view(-1, len(tokens), graph.hidden)
            for stage, senders in graph.senders.items():
                change = taken(runs.counterpart(stage, corrupt[stage])) - taken(corrupt[stage])
                senders.write_outputs(model, change, slice(None), changes[graph.sent_by(stage)])
            for stage, receivers in graph.receivers.items():
                values, own = ({key: taken(x) for key, x in side.items()} for side in slopes[stage])
                arriving = changes[as_index(graph.read_by(stage), changes.device)]
                gradients = receivers.gradients(model, values | ({} if self.steps else {"arriving": arriving}), own)
                for cell, span in cells:
                    sums[stage][cell].addmm_(gradients[:, span].flatten(1), arriving[:, span].flatten(1).T)

    def _parts(self, runs: Runs, most: int) -> Iterator[tuple[np.ndarray, list[tuple[int, slice]]]]:
        """The batch's tokens that count, cell after cell, in equal parts. With each, where its cells lie in it."""
        targets = self.targets[:, [pair.sample for pair in runs.pairs]]
        is_chosen = np.zeros((*targets.shape[:2], max(targets.max(), runs.places.max()) + 2), bool)
        np.put_along_axis(is_chosen, targets, True, axis=2)  # the padding goes to the spare last place
        cells, tokens = np.nonzero(is_chosen[:, runs.pair_of, runs.places])
        for part in np.array_split(np.arange(len(tokens)), -(-len(tokens) // most)) if len(tokens) else ():
            own, starts, counts = np.unique(cells[part], return_index=True, return_counts=True)
            spans = map(slice, starts.tolist(), (starts + counts).tolist(), strict=True)
            yield tokens[part], list(zip(own.tolist(), spans, strict=True))


def _watching(runs: Runs, tapping: Tapping) -> dict[int, Watched]:
    watched = {stage: Watched() for stage in runs.graph.receivers}
    for stage, receivers in runs.graph.receivers.items():
        receivers.watch(tapping, watched[stage])
    return watched


def _slopes(scores: Tensor, watched: dict[int, Watched]) -> Slopes:
    found = iter(gradients_of(scores, [leaf for own in watched.values() for leaf in own.leaves.values()]))
    return {stage: (own.values, {key: next(found) for key in own.leaves}) for stage, own in watched.items()}
