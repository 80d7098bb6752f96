"""The cells of a patching grid at one layer, scored exactly or estimated from gradients.

A cell copies the clean values of some positions and some units (heads or neurons) into the corrupt run. Results are
(position cell, unit cell, pair); an axis that is not in `over` has one cell, which patches all that was chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.passes import differentiable
from ..hooks.wiring import Wiring
from ..progress import Advance
from ..transfers import to_device
from ..variables.names import KEYS_AND_VALUES, V
from ..variables.selection import in_range
from ..variables.variable import Point
from .reruns import Baseline, Rerun
from .scoring import gradients_of

_CELLS_AT_ONCE = 512  # whose reruns are laid out as Python objects
# In the last layer, an edit of any other variable stays with its own token.
_READ_BY_LATER_TOKENS = (V.PRE_BLOCK, V.PRE_ATTN, *KEYS_AND_VALUES)


@dataclass(frozen=True)
class Cells:
    # (position cell, sample, token): the ascending positions in the corrupt prompt that it patches, padded with -1
    positions: np.ndarray
    by_position: bool
    units: tuple[int, ...] | None  # None: the whole of each token's value
    by_unit: bool
    unit_axis: int  # of a variable's token rows

    @property
    def unit_cells(self) -> int:
        return len(self.units or ()) if self.by_unit else 1

    def part(self, positions: np.ndarray, unit_cells: np.ndarray) -> Self:
        """The cells at these indices along the two axes."""
        units = tuple(self.units[i] for i in unit_cells) if self.by_unit and self.units is not None else self.units
        return replace(self, positions=self.positions[positions], units=units)

    def tokens(self, baseline: Baseline) -> np.ndarray:
        """(position cell, pair, token): `positions` as indices among the baseline's tokens."""
        positions = self.positions[:, [pair.sample for pair in baseline.pairs]]
        return np.where(positions >= 0, baseline.starts[:, None] + positions, -1)

    def chosen_tokens(self, baseline: Baseline) -> Tensor:
        return torch.from_numpy(np.isin(np.arange(baseline.lengths.sum()), self.tokens(baseline)))

    def by_token_and_unit(self, values: Tensor) -> np.ndarray:
        """Sums of a variable's token rows: (token, unit cell)."""
        if self.units is None:
            return values.reshape(len(values), -1).sum(1, keepdim=True).cpu().numpy()
        chosen = values.movedim(self.unit_axis, 1)[:, in_range(self.units, values.shape[self.unit_axis], "neuron")]
        sums = chosen.reshape(*chosen.shape[:2], -1).sum(2)
        return (sums if self.by_unit else sums.sum(1, keepdim=True)).cpu().numpy()

    def mask(self, like: Tensor, tokens: Tensor, unit_cells: Tensor | None = None) -> Tensor:
        """Broadcasts against token rows: true at these tokens, in each one's own unit (or in all chosen units)."""
        mask = tokens[:, None]
        if self.units is not None:
            every, units = (
                torch.arange(like.shape[self.unit_axis], device="cpu"),
                torch.tensor(self.units, device="cpu"),
            )
            mask = mask & (
                every == units[unit_cells, None]
                if self.by_unit and unit_cells is not None
                else torch.isin(every, units)
            )
        return to_device(mask, like.device).view(*mask.shape, *[1] * (like.ndim - 2)).movedim(1, self.unit_axis)

    def blank(self, baseline: Baseline) -> np.ndarray:
        """The scores where a patch changes nothing, and NaN at positions that a pair lacks."""
        exists = (self.tokens(baseline) >= 0).any(-1) if self.by_position else np.ones((1, 1), bool)
        scores = np.where(exists, baseline.corrupt_scores, np.nan)
        return np.repeat(scores[:, None], self.unit_cells, axis=1)

    def differing(self, baseline: Baseline, sites: Sites) -> np.ndarray:
        """(token, unit cell): where a patch is worth a run. A user's function that sees every pass gets them all."""
        counts = [self.by_token_and_unit(baseline.clean[point] != baseline.corrupt[point]) for point in sites]
        return np.any(counts, 0) | baseline.engine.demands.sees_every_pass

    def patch(self, baseline: Baseline, sites: Sites, rerun: Rerun, here: Tensor, unit_cells: Tensor) -> Wiring:
        """The hooks that patch the tokens of a rerun that are `here`, each in its own unit cell."""

        def copy_clean(point: Point, x: Tensor) -> Tensor:
            return baseline.clean[point][to_device(rerun.token_of, x.device)].where(self.mask(x, here, unit_cells), x)

        return baseline.editing(sites, copy_clean)

    def effects(self, baseline: Baseline, sites: Sites, steps: int | None) -> dict[Point, Any]:
        """The gradient times the change at each site, as a matrix (token, unit cell). See `to_first_order`."""
        if steps is None:
            gradients = self._gradients(baseline, sites, 0)
        else:
            gradients = {
                point: sum(self._gradients(baseline, {point: site}, (i + 0.5) / steps)[point] for i in range(steps))
                / torch.tensor(steps, device="cpu")
                for point, site in sites.items()
            }
        return {
            point: self.by_token_and_unit(
                gradient.float() * _change(baseline.corrupt[point].float(), baseline.clean[point].float())
            )
            for point, gradient in gradients.items()
        }

    def _gradients(self, baseline: Baseline, sites: Sites, fraction: float) -> dict[Point, Tensor]:
        """The score's gradient at each site, with the chosen values moved this fraction of the way to the clean."""
        chosen = self.chosen_tokens(baseline)

        def watch(rerun: Rerun, leaves: dict[Point, Tensor], point: Point, x: Tensor) -> Tensor:
            if fraction:
                clean = baseline.clean[point][to_device(rerun.token_of, x.device)]
                x = (x + fraction * _change(x, clean)).where(self.mask(x, chosen[rerun.token_of]), x)
            leaves[point] = differentiable(x)
            return leaves[point].clone()

        return gradients_in_reruns(baseline, list(sites), lambda *run: baseline.editing(sites, partial(watch, *run)))


def exact(
    baseline: Baseline,
    cells: Cells,
    sites: Sites,
    advance: Advance,
    score: Callable[[Rerun, Wiring], Tensor] | None = None,
    stays_with_token: bool = False,
) -> np.ndarray:
    """Patch all of `sites` together, once for each cell and pair. `advance` is told each fraction of the work.

    `score(rerun, patch)` replaces the plain way to finish a rerun; `stays_with_token` promises that with it a patch
    reaches no other token.
    """
    first_edit = next(iter(sites))
    results, tokens = cells.blank(baseline), cells.tokens(baseline)
    matters = _matters(baseline, cells, sites, stays_with_token)[tokens] & (tokens >= 0)[..., None]
    todo = np.argwhere(matters.any(2).transpose(0, 2, 1))
    if not len(todo):
        advance(1)

    for begin in range(0, len(todo), step := _CELLS_AT_ONCE * len(baseline.pairs)):
        position_cells, unit_cells, pairs = index = tuple(todo[begin : begin + step].T)
        patched = tokens[position_cells, pairs]
        firsts = patched[np.arange(len(pairs)), matters[position_cells, pairs, :, unit_cells].argmax(1)]

        def work(rerun: Rerun, patched: np.ndarray = patched, unit_cells: np.ndarray = unit_cells) -> Tensor:
            here = (torch.from_numpy(patched)[rerun.rerun_of] == rerun.token_of[:, None]).any(1)
            patch = cells.patch(baseline, sites, rerun, here, torch.tensor(unit_cells, device="cpu")[rerun.rerun_of])
            return baseline.score(rerun, patch, first_edit) if score is None else score(rerun, patch)

        for which, scores in baseline.rerun(pairs, firsts - baseline.starts[pairs], work):
            results[tuple(axis[which] for axis in index)] = scores.cpu().numpy()
            advance(len(scores) / len(todo))
    return results


def _matters(baseline: Baseline, cells: Cells, sites: Sites, stays_with_token: bool) -> np.ndarray:
    """(token, unit cell): whether patching there can change the score."""
    differs = cells.differing(baseline, sites) & baseline.may_matter[:, None]
    if baseline.scorer.reads_all_positions:
        # A user's function is always given all the samples together, and they have one length.
        return np.tile(differs.reshape(len(baseline.pairs), -1, differs.shape[1]).any(0), (len(baseline.pairs), 1))
    variable, layer = next(iter(sites)).written
    is_last = layer == len(baseline.engine.anatomy.blocks) - 1
    if baseline.packed and (
        stays_with_token or variable.is_after_blocks or (is_last and variable not in _READ_BY_LATER_TOKENS)
    ):
        differs &= baseline.is_read[:, None]
    return differs


def to_first_order(baseline: Baseline, cells: Cells, sites: Sites, steps: int | None) -> dict[Point, np.ndarray]:
    """Each site's cells to first order: the corrupt score, plus the gradient times the change.

    Without `steps`, one backward pass at the corrupt run serves every site. With them, each site's gradient is averaged
    along the way from its corrupt to its clean values, so that its cells sum to the effect of patching them all.
    """
    tokens, results = cells.tokens(baseline), {}
    position_cells, pairs, _ = counted = np.nonzero((tokens >= 0) & baseline.may_matter[tokens])
    entries = np.ones(len(pairs), np.float32), (position_cells * tokens.shape[1] + pairs, tokens[counted])
    summing = sparse.csr_array(entries, (tokens[..., 0].size, baseline.lengths.sum()))  # over each cell's tokens
    for point, effects in cells.effects(baseline, sites, steps).items():
        sums = summing @ effects
        by_cell = (sums.toarray() if sparse.issparse(sums) else sums).reshape(*tokens.shape[:2], -1)
        results[point] = cells.blank(baseline) + by_cell.transpose(0, 2, 1)
    return results


def gradients_in_reruns(
    baseline: Baseline, points: list[Point], watching: Callable[[Rerun, dict[Point, Tensor]], Wiring]
) -> dict[Point, Tensor]:
    """The score's gradient at each token. The hooks of `watching(rerun, leaves)` put each point's rows in `leaves`."""
    found = []

    def work(rerun: Rerun) -> Tensor:
        leaves: dict[Point, Tensor] = {}
        with torch.enable_grad():
            scores = baseline.score(rerun, watching(rerun, leaves), points[0])
            found.append(list(map(rerun.batch.summed, gradients_of(scores, [leaves[point] for point in points]))))
        return scores.detach()

    pairs = np.arange(len(baseline.pairs))
    for _ in baseline.rerun(pairs, np.zeros_like(pairs), work):
        pass
    return {point: torch.cat(parts) for point, parts in zip(points, zip(*found, strict=True), strict=True)}


def _change(corrupt: Tensor, clean: Tensor) -> Tensor:
    return (clean - corrupt).where(clean != corrupt, 0)  # a masked score may be -inf in both
