"""From the arguments of a patching call to its pairs and cells, and from its scores to a labelled array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from ...anatomy import anatomy_of
from ...anatomy.places import sites_of
from ...anatomy.sites import Sites
from ...engine.cells import Cells
from ...engine.feature_cells import FeatureCells
from ...engine.pairs import Pair
from ...engine.scoring import Scorer
from ...execution.session import Session
from ...variables.names import V
from ...variables.selection import Selection, require_unit
from ...variables.variable import Variable
from ..metrics import AnyMetric
from .pairing import Align, Pairing
from .positions import PositionChoice, position_axis

_AXES = ("layer", "position", "head", "neuron", "feature")
_UNITS = _AXES[2:]
_TAKEN = (*_AXES[:-1], "token_id", "token_text", "corrupt_token_id", "corrupt_token_text")
_TAKEN_BY_FEATURES = ("feature", "error")


@dataclass(frozen=True)
class Grid:
    variable: Variable
    over: list[str]
    pairs: list[Pair]
    metric: AnyMetric
    scorer: Scorer
    cells: Cells
    layer_cells: list[Sites]  # the sites that are patched together
    layers: list[int | None]  # the label of each of those
    positions: list[Any]  # the label of each position cell
    labels: dict[str, Any]  # the clean prompts' labels, and both prompts' tokens
    attrs: dict[str, Any]

    @classmethod
    def plan(
        cls,
        session: Session,
        clean: Any,
        corrupt: Any,
        selection: Selection,
        positions: PositionChoice,
        over: list[str],
        metric: AnyMetric,
        align: Align,
        window: int = 1,
    ) -> Grid:
        model, variable = session.model, selection.variable
        sites = sites_of(model, variable, selection.layers)
        if variable == V.UNREDUCED_LOSS:
            raise ValueError(
                "Metrics read the logits, which come before unreduced_loss, so patching it changes nothing."
            )
        if len(set(over)) < len(over) or not set(over) <= set(_AXES):
            raise ValueError(f"`over` lists some of {', '.join(_AXES)}, each once; got {over}.")
        if "layer" in over and not variable.is_in_blocks:
            raise ValueError(f"{variable} is not a variable of each block. Leave 'layer' out: over=['position'].")
        taken = (*_TAKEN, *(_TAKEN_BY_FEATURES if variable.is_derived else ()))
        pairing = Pairing.of(session, clean, corrupt, metric, align, taken)
        pairs, scorer = pairing.pairs, pairing.scorer
        if variable.has_keys and (unequal := next((pair for pair in pairs if pair.shift), None)):
            raise ValueError(
                f"{variable} has a value for each key, and the prompts of pair {unequal.sample} differ in length, so "
                "their keys do not match. Patch 'query_states', 'key_states' or 'attn_weighted_values' instead."
            )
        axis = position_axis(positions, pairs, pairing.texts, "position" in over, from_end=align is not None)
        by_unit = any(unit in over for unit in _UNITS)
        layer_cells = _layer_cells(model, variable, sites, window, "layer" in over)
        layers = [point.layer for point in sites][: len(layer_cells)]
        sites = {point: site for cell in layer_cells for point, site in cell.items()}
        units = _units(model, sites, selection, over) if by_unit or selection.units or variable.is_derived else None
        kind = FeatureCells if variable.is_derived else Cells
        cells = kind(axis.targets, "position" in over, units, by_unit, variable.unit_axis)
        attrs: dict[str, Any] = {"variable": str(variable)}
        attrs |= ({"window": int(window)} if window > 1 else {}) | ({"align": align} if align else {})
        labels = pairing.labels | axis.coords
        grid = cls(variable, over, pairs, metric, scorer, cells, layer_cells, layers, axis.labels, labels, attrs)
        longest = max((row for pair in pairs for row in (pair.clean, pair.corrupt)), key=lambda row: len(row.ids))
        count = math.prod(grid.shape)
        remedy = "Narrow layers, positions, heads, neurons or features, or pass fewer or shorter pairs."
        session.require_pass(sites, longest, remedy, 4 * count, f"A sweep of {count:,} scores", copies=2)  # both runs
        return grid

    @property
    def sites(self) -> Sites:
        return dict(sorted({point: site for sites in self.layer_cells for point, site in sites.items()}.items()))

    @property
    def coords(self) -> dict[str, list[Any]]:
        return {"layer": self.layers, "position": self.positions, self.variable.unit: list(self.cells.units or ())}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the scores: (layer, position, unit, pair), with one cell along an axis that is not in `over`."""
        positions = len(self.positions) if self.cells.by_position else 1
        return len(self.layer_cells), positions, self.cells.unit_cells, len(self.pairs)

    def part(self, indices: Sequence[np.ndarray]) -> Grid:
        """The grid whose scores are those at `np.ix_(*indices)`."""
        layers, positions, units, pairs = indices
        cells = self.cells.part(positions, units)
        return replace(
            self,
            pairs=[self.pairs[i] for i in pairs],
            cells=cells,
            layer_cells=[self.layer_cells[i] for i in layers],
            layers=[self.layers[i] for i in layers],
            positions=[self.positions[i] for i in positions] if cells.by_position else [],
        )

    def labelled(self, scores: np.ndarray, unpatched: np.ndarray) -> xr.DataArray:
        """`unpatched` is (clean and corrupt, pair)."""
        coords, count = self.coords, len(self.pairs)
        array = xr.DataArray(scores, dims=[*coords, "sample"], name=self.scorer.name, attrs=self.attrs)
        unit, unswept = self.variable.unit, [dim for dim in coords if dim not in self.over]
        if self.variable.is_derived:  # the last cell is the error's
            array = array.isel({unit: slice(-1)}).assign_coords(error=array.isel({unit: -1}).variable)
        array = array.squeeze(unswept).transpose(*self.over, "sample")
        labels = {"sample": np.arange(count), "clean": ("sample", unpatched[0]), "corrupt": ("sample", unpatched[1])}
        return array.assign_coords({dim: coords[dim] for dim in self.over} | labels | self.labels)


def _layer_cells(model: nn.Module, variable: Variable, sites: Sites, window: int, is_swept: bool) -> list[Sites]:
    """A window lies around its layer as in Meng et al. (arXiv 2202.05262): an even one has one more layer below."""
    if isinstance(window, bool) or not isinstance(window, int | np.integer) or window < 1:
        raise ValueError(f"`window` is a number of layers, from 1, and not {window!r}.")
    if window == 1:
        return [{point: site} for point, site in sites.items()] if is_swept else [sites]
    if not is_swept:
        raise ValueError("`window` widens each cell of a sweep over layers. Put 'layer' in `over`, or list `layers`.")
    if variable.is_derived:
        raise ValueError(f"{variable} is a dictionary of one layer, so there is no `window` of layers to patch.")
    every = sites_of(model, variable)
    firsts = [(centre.layer or 0) - window // 2 for centre in sites]
    return [{p: site for p, site in every.items() if p.layer in range(first, first + window)} for first in firsts]


def _units(model: nn.Module, sites: Sites, selection: Selection, over: Sequence[str]) -> tuple[int, ...]:
    """The heads, neurons or features to patch, which are the same in every layer."""
    variable, chosen = selection.variable, [index for _, index in selection.units]
    for unit in set(_UNITS) & set(over):
        require_unit(variable, unit)
    if any(layer is not None for layer, _ in selection.units):
        raise ValueError(
            f"A grid has the same {variable.unit}s in each layer. Give `layers` and plain numbers, not pairs."
        )
    widths = {shape[0] for shape in map(anatomy_of(model).widths_of, sites) if shape}
    if len(widths) != 1 and min(chosen, default=-1) < 0:
        raise ValueError(
            f"The layers have different numbers of {variable.unit}s ({sorted(widths)}). Narrow `layers` to equal ones."
            if widths
            else "For a module path, name the entries of its last axis: neurons=range(width)."
        )
    return tuple(selection.units_at(None, min(widths)) if widths else chosen)
