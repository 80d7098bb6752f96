"""The cells of a patching grid over a dictionary's features, and over its error.

The error is all of the change in the written variable that the features do not carry. So every patch adds some amounts
of some features, and some share of the written variable's whole change: the error is that whole change, less each
feature's. Changes of features are sparse matrices on the host, and no rerun encodes or decodes all features.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.context import HookContext
from ..hooks.derived import DerivedValue
from ..hooks.passes import differentiable
from ..hooks.wiring import Wiring, internal_wiring
from ..transfers import to_device, wide
from ..variables.variable import Point
from .cells import Cells, gradients_in_reruns
from .reruns import Baseline, Rerun


@dataclass(frozen=True)
class FeatureCells(Cells):
    """`units` are the chosen features. After their cells comes one for the error, unless a `part` leaves it out."""

    with_error: bool = True

    @property
    def unit_cells(self) -> int:
        return super().unit_cells + self.with_error

    def part(self, positions: np.ndarray, unit_cells: np.ndarray) -> Self:
        of_features = unit_cells[unit_cells < super().unit_cells]
        return replace(super().part(positions, of_features), with_error=len(of_features) < len(unit_cells))

    def differing(self, baseline: Baseline, sites: Sites) -> np.ndarray:
        (point,) = sites
        changes = abs(baseline.feature_changes[point])
        is_moved = _written_change(baseline, point).flatten(1).any(1).cpu().numpy() | (changes.sum(1) > 0)
        return (self._by_cell(changes, is_moved) > 0).toarray()

    def patch(self, baseline: Baseline, sites: Sites, rerun: Rerun, here: Tensor, unit_cells: Tensor) -> Wiring:
        (point,) = sites
        changes, cell = baseline.feature_changes[point][rerun.token_of.numpy()].tocoo(), unit_cells.numpy()
        is_error = here.numpy() & (cell == super().unit_cells)
        is_own = here.numpy()[changes.row] & (self._cell_of(changes.col) == cell[changes.row])
        changes.data *= np.where(is_error[changes.row], -1, is_own)
        changes.eliminate_zeros()
        return _adding(baseline, sites, rerun, *_padded(changes.tocsr()), is_error)

    def effects(self, baseline: Baseline, sites: Sites, steps: int | None) -> dict[Point, sparse.csr_array]:
        """With `steps`, the chosen features and the error move to their clean values together."""
        (point,) = sites
        changes, is_chosen = baseline.feature_changes[point], self.chosen_tokens(baseline).numpy()
        features, amounts = _padded(changes)
        held_back = amounts * (self._cell_of(features) < 0)  # the whole change has those of the other features too

        def gradients(fraction: float) -> dict[Point, Tensor]:
            def watching(rerun: Rerun, leaves: dict[Point, Tensor]) -> Wiring:
                tokens = rerun.token_of.numpy()
                shares = fraction * is_chosen[tokens].astype(amounts.dtype)
                moves = features[tokens], -shares[:, None] * held_back[tokens], shares
                return _adding(baseline, sites, rerun, *moves, leaves)

            return gradients_in_reruns(baseline, [point, point.written], watching)

        fractions = [0.0] if steps is None else [(i + 0.5) / steps for i in range(steps)]
        of_features, of_all = np.zeros_like(amounts), np.zeros(len(amounts), amounts.dtype)
        whole = _written_change(baseline, point)
        for found in map(gradients, fractions):
            of_features += found[point].float().cpu().numpy() * amounts / len(fractions)
            of_all += (found[point.written].float() * whole).flatten(1).sum(1).cpu().numpy() / len(fractions)
        effects = sparse.csr_array((of_features[amounts != 0], changes.indices, changes.indptr), changes.shape)
        return {point: self._by_cell(effects, of_all - of_features.sum(1))}

    @cached_property
    def _cells_by_feature(self) -> np.ndarray:
        """It ends with one entry for all features after the last chosen one."""
        chosen = np.array(self.units, int)
        cells = np.full(chosen.max(initial=-1) + 2, -1)
        cells[chosen] = np.arange(len(chosen)) if self.by_unit else 0
        return cells

    def _cell_of(self, features: np.ndarray) -> np.ndarray:
        """The unit cell that patches each feature, or -1 for one that is not chosen."""
        return self._cells_by_feature.take(features, mode="clip")

    def _by_cell(self, of_features: sparse.csr_array, of_error: np.ndarray) -> sparse.csr_array:
        """Sums of (token, feature) values as (token, unit cell), with the error's values in its own."""
        entries = of_features.tocoo()
        own = (cells := self._cell_of(entries.col)) >= 0
        shape = len(of_error), super().unit_cells
        sums = sparse.coo_array((entries.data[own], (entries.row[own], cells[own])), shape)
        return sparse.hstack([sums, *[sparse.coo_array(of_error[:, None])] * self.with_error], "csr")


def _written_change(baseline: Baseline, point: Point) -> Tensor:
    return wide(baseline.clean[point.written]) - wide(baseline.corrupt[point.written])


def _padded(changes: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each token's features and their amounts, both (token, place), with the amount 0 in spare places."""
    counts = np.diff(changes.indptr)
    is_used = np.arange(counts.max(initial=1)) < counts[:, None]
    features, amounts = np.zeros(is_used.shape, np.int64), np.zeros(is_used.shape, changes.dtype)
    features[is_used], amounts[is_used] = changes.indices, changes.data
    return features, amounts


def _adding(
    baseline: Baseline,
    sites: Sites,
    rerun: Rerun,
    features: np.ndarray,
    amounts: np.ndarray,
    shares: np.ndarray,
    leaves: dict[Point, Tensor] | None = None,
) -> Wiring:
    """Add `amounts` of `features` to each token, and then its share of the written variable's whole change.

    `leaves` gets the amounts and the written variable, so that their gradients can be taken.
    """
    (point,) = sites

    def add_features(value: DerivedValue, ctx: HookContext) -> None:
        units, moves = (to_device(rows, value.source.device) for rows in (features, amounts))
        if leaves is not None:
            moves = leaves[point] = differentiable(moves)
        value.shift(*(rows.unflatten(0, ctx.tokens.shape) for rows in (units, moves)))

    def add_share(written: Point, x: Tensor) -> Tensor:
        if shares.any():
            tokens, weights = to_device(rerun.token_of, x.device), to_device(shares, x.device, x.dtype)
            change = baseline.clean[written][tokens] - baseline.corrupt[written][tokens]
            x = x + change * weights.view(-1, *[1] * (x.ndim - 1))
        if leaves is None:
            return x
        leaves[written] = differentiable(x)
        return leaves[written].clone()

    return internal_wiring(sites, add_features, lazy=True) + baseline.editing(baseline.written(sites), add_share)
