"""Path patching, as in Wang et al. (arXiv 2211.00593): how a rerun goes on once a sender has been patched."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.wiring import Wiring
from ..progress import Advance
from ..transfers import to_device
from ..variables.names import IN_BLOCKS
from ..variables.variable import Point
from .cells import Cells, exact
from .reruns import Baseline, Rerun

type Receivers = dict[Point, list[int] | None]  # in order of layer, each with its heads or with None for an MLP


@dataclass(frozen=True)
class Paths:
    frozen: Sites  # keep their corrupt values, so that no path leads through them
    receivers: Receivers | None  # None for the logits

    def scores(self, baseline: Baseline, cells: Cells, senders: Sites, advance: Advance) -> np.ndarray:
        """The cells of one layer's heads, or the cell of its MLP."""
        (sender,) = senders
        later = {point: heads for point, heads in (self.receivers or {}).items() if _order(point) > _order(sender)}
        if self.receivers is not None and not later:
            advance(1)
            return cells.blank(baseline)
        score = partial(self._score, baseline, sender, later)
        return exact(baseline, cells, senders, advance, score, stays_with_token=not later)

    def _score(self, baseline: Baseline, sender: Point, receivers: Receivers, rerun: Rerun, patch: Wiring) -> Tensor:
        end = max(map(_order, receivers), default=(len(baseline.engine.anatomy.blocks), 0))
        on_the_way = {p: site for p, site in self.frozen.items() if _order(sender) < _order(p) < end}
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
            if (listed := receivers[point]) is None:
                return arrived[point]
            heads = to_device(listed, x.device)
            return x.index_copy(1, heads, arrived[point][:, heads])

        return baseline.score(rerun, baseline.editing(sites, receive), next(iter(sites)))


def _order(point: Point) -> tuple[int, int]:
    """Points sort by it as a model reaches them. An MLP beside attention counts as later, and gets nothing from it."""
    assert point.layer is not None
    return point.layer, IN_BLOCKS.index(point.variable)
