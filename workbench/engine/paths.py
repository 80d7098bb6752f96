"""Path patching, as in Wang et al. (arXiv 2211.00593): how a rerun goes on once a sender head has been patched."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.wiring import Wiring
from ..progress import Advance
from ..transfers import to_device
from ..variables.variable import Point
from .cells import Cells, exact
from .reruns import Baseline, Rerun


@dataclass(frozen=True)
class Paths:
    frozen: Sites  # keep their corrupt values, so that no path leads through them
    receivers: dict[Point, list[int]] | None  # heads, in order of layer; None for the logits

    def scores(self, baseline: Baseline, cells: Cells, senders: Sites, advance: Advance) -> np.ndarray:
        """The cells of the heads of one layer."""
        (sender,) = senders
        later = {point: heads for point, heads in (self.receivers or {}).items() if _layer(point) > _layer(sender)}
        if self.receivers is not None and not later:
            advance(1)
            return cells.blank(baseline)
        score = partial(self._score, baseline, sender, later)
        return exact(baseline, cells, senders, advance, score, stays_with_token=not later)

    def _score(
        self, baseline: Baseline, sender: Point, receivers: dict[Point, list[int]], rerun: Rerun, patch: Wiring
    ) -> Tensor:
        end = max(map(_layer, receivers), default=len(baseline.engine.anatomy.blocks))
        on_the_way = {p: site for p, site in self.frozen.items() if p != sender and _layer(sender) <= _layer(p) < end}
        edits = patch + baseline.restoring(on_the_way, rerun, baseline.corrupt)
        if not receivers:
            return baseline.score(rerun, edits, sender)

        sites = {point: baseline.engine.anatomy.sites[point] for point in receivers}
        arrived: dict[Point, Tensor] = {}
        start, entry = baseline.entry(rerun, sender)
        baseline.engine.run(
            rerun.batch, first=entry, last=edits + baseline.reading(sites, arrived), start=start, stop_early=True
        )

        def receive(point: Point, x: Tensor) -> Tensor:
            heads = to_device(receivers[point], x.device)
            return x.index_copy(1, heads, arrived[point][:, heads])

        return baseline.score(rerun, baseline.editing(sites, receive), next(iter(sites)))


def _layer(point: Point) -> int:
    assert point.layer is not None
    return point.layer
