"""The one data layout: which variables are wanted, and the Dataset that their values go into."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from .. import store
from ..anatomy import anatomy_of
from ..anatomy.models import float_size
from ..anatomy.places import sites_of
from ..anatomy.sites import Site
from ..hooks.edits import Edit
from ..hooks.wiring import Wiring
from ..inputs.rows import Row
from ..inputs.samples import Sample
from ..inputs.token_text import TokenTexts
from ..store.selection import LENGTH
from ..transfers import Arrivals, to_device
from ..variables.names import V, as_variable
from ..variables.selection import Indices, Positions, integers
from ..variables.variable import Point, Variable
from .labels import check_label_names, label_values

GRADIENT = "_grad"
EDITED = "edited"
_NUMBERED = ("head", "kv_head", "neuron", "expert")  # so that a selection keeps their numbers
_COORDINATES = {"layer", "token", "sample", "position", "token_id", "token_text", "generated", "prompt", LENGTH}


class Layout:
    """`layers` applies to the variables inside the blocks; None means all that have each."""

    def __init__(self, model: nn.Module, variables: str | Iterable[str], layers: Indices) -> None:
        names = variables if isinstance(variables, Iterable) and not isinstance(variables, str) else [variables]
        self.variables = list(dict.fromkeys(map(as_variable, names)))
        if not self.variables:
            raise ValueError("No variable is named. Ask for one, such as 'post_mlp'.")
        chosen, any_in_blocks = integers(layers, "layers"), any(v.is_in_blocks for v in self.variables)
        self.sites: dict[Point, Site] = {}
        for variable in self.variables:
            self.sites |= sites_of(model, variable, chosen if variable.is_in_blocks or not any_in_blocks else None)
        self.layers = sorted({point.layer for point in self.sites if point.layer is not None})
        self.anatomy = anatomy_of(model)
        self.token_texts = TokenTexts(getattr(model, "tokenizer", None))
        self.is_float64 = float_size(model) == 8
        self.has_lengths = True  # a store of format 1 has none, and goes on without
        self.edited: list[Positions] = []  # of each edit that holds
        # A dim has one size in a Dataset, so each is as wide as its widest use.
        self.sizes: dict[str, int] = {}
        for point in self.sites:
            for dim, size in zip(point.variable.dims or (), self.anatomy.widths_of(point) or (), strict=True):
                self.sizes[dim] = max(self.sizes.get(dim, 0), size)

    @property
    def has_keys(self) -> bool:
        return "key" in self.sizes

    def mark_edits(self, wiring: Wiring) -> None:
        """Have the result say which tokens these edits select. What a user's function changes is not known."""
        self.edited = list(
            dict.fromkeys(hook.selection.positions for _, hook in wiring.hooks() if isinstance(hook, Edit))
        )

    def check_labels(self, names: Collection[Any]) -> None:
        taken = _COORDINATES | {dim for variable in V for dim in variable.dims}
        taken |= {f"{variable}{suffix}" for variable in self.variables for suffix in ("", GRADIENT)}
        dims = {name for name in names for variable in self.variables if str(name).startswith(f"{variable}_dim")}
        check_label_names(names, taken | dims)

    def values_per_token(self, keys: int) -> int:
        """How many numbers one row of the result holds. A module path counts as one stream."""
        sizes = self.sizes | {"key": keys}
        stream = self.anatomy.widths.get(Point(V.POST_POS_EMBEDDINGS), (1024,))[0]
        widths = [
            stream if name.dims is None else math.prod(sizes[dim] for dim in name.dims) for name in self.variables
        ]
        return sum(
            width * (len(self.layers) if name.is_in_blocks else 1)
            for name, width in zip(self.variables, widths, strict=True)
        )


class Table:
    """The values of some samples, filled in as they are computed. Without `positions`, a sample has one row."""

    def __init__(self, layout: Layout, samples: Sequence[Sample], positions: Sequence[np.ndarray] | None) -> None:
        self.layout, self.samples, self.positions = layout, samples, positions
        self.counts = [1] * len(samples) if positions is None else list(map(len, positions))
        self.starts = np.cumsum([0, *self.counts])
        self._row_dim = "sample" if positions is None else "token"
        self._sizes = layout.sizes | {"key": max(len(sample.ids) for sample in samples)}
        self._lengths = np.repeat([len(sample.ids) for sample in samples], self.counts)
        self._arrays: dict[str, xr.Variable] = {}
        self._arrivals = Arrivals()

    def put(self, point: Point, rows: np.ndarray, values: Tensor, suffix: str = "") -> None:
        """Set these rows to (rows, ...) values."""
        if point.variable == V.POST_MASK_ATTN_WEIGHTS and not suffix:
            values = values.where(values > torch.finfo(values.dtype).min / 2, -torch.inf)
        name = f"{point.variable}{suffix}"
        if name not in self._arrays:
            self._arrays[name] = self._blank(point.variable, values, suffix)
        array = torch.from_numpy(self._arrays[name].values)
        if point.layer is not None:
            array = array[self.layout.layers.index(point.layer)]
        if point.variable.dims is None and array.shape[1:] != values.shape[1:]:
            raise ValueError(
                f"The shape of {point} changes with the sample, so it cannot be captured. Read it with a Hook."
            )
        if point.variable.has_keys:  # a batch may be wider than a row, and hold anything there
            lengths = to_device(self._lengths[rows], values.device)
            is_past_end = torch.arange(values.shape[-1], device=values.device) >= lengths[:, None, None]
            values = values.masked_fill(is_past_end, self._arrays[name].attrs["past_end"])[..., : array.shape[-1]]
        corner = array[(slice(None), *map(slice, values.shape[1:]))]
        # A GPU widens its values sooner than the host would.
        self._arrivals.add(values.to(array.dtype), partial(corner.index_copy_, 0, torch.from_numpy(rows)))

    def _blank(self, variable: Variable, values: Tensor, suffix: str) -> xr.Variable:
        layout, dims, shape = self.layout, variable.dims, tuple(values.shape[1:])
        shape = shape if dims is None else tuple(self._sizes[dim] for dim in dims)
        leading = {"layer": len(layout.layers)} if variable.is_in_blocks else {}
        leading[self._row_dim] = self.starts[-1]
        array = np.empty((*leading.values(), *shape), np.float64 if values.dtype == torch.float64 else np.float32)
        past_end = np.nan if suffix else variable.past_end
        for layer, part in zip(layout.layers, array, strict=True) if variable.is_in_blocks else [(None, array)]:
            point = Point(variable, layer)
            width = (layout.anatomy.widths_of(point) or shape) if point in layout.sites else None
            if variable.has_keys and width is not None:
                part[:, : width[0]], part[:, width[0] :] = past_end, np.nan
            elif width != shape:
                part[...] = np.nan
        dims = tuple(f"{variable}_dim{axis}" for axis in range(len(shape))) if dims is None else dims
        return xr.Variable((*leading, *dims), array, {"past_end": past_end} if variable.has_keys else None)

    def dataset(self, rows: Iterable[Row] | None = None, **token_coordinates: np.ndarray) -> xr.Dataset:
        """`rows` are the samples as edits saw them, if only their first tokens were the prompt."""
        self._arrivals.finish()
        columns = {"sample": np.repeat([sample.number for sample in self.samples], self.counts)}
        if self.layout.has_lengths:
            columns[LENGTH] = self._lengths
        if self.positions is not None:
            ids = np.concatenate([sample.ids[at] for sample, at in zip(self.samples, self.positions, strict=True)])
            columns |= {
                "position": np.concatenate(self.positions),
                "token_id": ids,
                "token_text": self.layout.token_texts(ids),
            }
            if self.layout.edited:  # a label of this name takes its place
                rows = (sample.row for sample in self.samples) if rows is None else rows
                chosen = (np.any([each.in_row(row) for each in self.layout.edited], 0) for row in rows)
                columns[EDITED] = np.concatenate([own[at] for own, at in zip(chosen, self.positions, strict=True)])
        for name in self.samples[0].labels:
            columns[name] = np.repeat(label_values(name, self.samples), self.counts)
        coords = {name: store.label_variable(self._row_dim, x) for name, x in (columns | token_coordinates).items()}
        numbered: dict[str, Any] = {"layer": self.layout.layers} if self.layout.layers else {}
        numbered |= {dim: np.arange(size) for dim, size in self.layout.sizes.items() if dim in _NUMBERED}
        names = [f"{variable}{suffix}" for suffix in ("", GRADIENT) for variable in self.layout.variables]
        return xr.Dataset({name: self._arrays[name] for name in names if name in self._arrays}, numbered | coords)
