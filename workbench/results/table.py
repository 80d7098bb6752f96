"""The values of some samples on their way into a Dataset."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from .. import store
from ..inputs.rows import Row
from ..inputs.samples import Sample
from ..store.selection import LENGTH
from ..store.sparse import SparseArray
from ..store.sparse.captured import background_of
from ..transfers import Arrivals, to_device
from ..variables.derived import Derived
from ..variables.names import V
from ..variables.variable import Point, Variable
from .labels import label_values
from .layout import EDITED, GRADIENT, Layout
from .sparse_rows import SparseRows

_NUMBERED = ("head", "kv_head", "neuron", "expert", "feature")  # so that a selection keeps their numbers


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
        self.sparse = {
            point: SparseRows(cast(Derived, point.variable), self.starts[-1], self._arrivals) for point in layout.sparse
        }

    def put(self, point: Point, rows: np.ndarray, values: Tensor) -> None:
        """Set these rows from the (rows, ...) values that a pass read at one of the layout's `sites`."""
        self.put_sparse(point, rows, values, np.arange(len(rows)))
        if self.is_dense(point, ""):
            self.put_dense(point, rows, values, "")

    def put_sparse(
        self, read: Point, rows: np.ndarray, values: Tensor, tokens: np.ndarray, runs: Sequence[int] | None = None
    ) -> None:
        """Set these rows of each sparse variable that comes from this point, as `SparseRows.put` does."""
        for point, own in self.sparse.items():
            if read == (point if point in self.layout.sites else point.source):
                own.put(rows, values, read != point, tokens, runs)

    def is_dense(self, read: Point, suffix: str) -> bool:
        """Whether the result holds these values as they are. A gradient is not zero where a feature is."""
        return read in self.layout.points and (bool(suffix) or read not in self.sparse)

    def put_dense(self, point: Point, rows: np.ndarray, values: Tensor, suffix: str) -> None:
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
            width = (layout.anatomy.widths_of(point) or shape) if point in layout.points else None
            if variable.has_keys and width is not None:
                part[:, : width[0]], part[:, width[0] :] = past_end, np.nan
            elif width != shape:
                part[...] = np.nan
        dims = tuple(f"{variable}_dim{axis}" for axis in range(len(shape))) if dims is None else dims
        attrs = {"past_end": past_end} if variable.has_keys else layout.attrs.get(variable)
        return xr.Variable((*leading, *dims), array, attrs)

    def _finished(self, point: Point) -> xr.Variable:
        """A sparse variable, which is NaN at the layers and in the features that only others have."""
        layout, count, (dim,) = self.layout, int(self.starts[-1]), point.variable.dims or ()
        layers: Sequence[int | None] = [None] if point.layer is None else layout.layers
        before, width = layers.index(point.layer), layout.sizes[dim]
        matrix = self.sparse[point].matrix(before * count, (len(layers) - 1 - before) * count, width)
        sizes = {"layer": len(layers)} if point.layer is not None else {}
        attrs = layout.attrs[point.variable]
        widths = np.reshape([attrs["width"] * (layer == point.layer) for layer in layers], tuple(sizes.values()))
        sizes |= {self._row_dim: count, dim: width}
        return xr.Variable(sizes, SparseArray(matrix, [*sizes.values()], background_of(widths, width)), attrs)

    def dataset(self, rows: Iterable[Row] | None = None, **token_coordinates: np.ndarray) -> xr.Dataset:
        """`rows` are the samples as edits saw them, if only their first tokens were the prompt."""
        self._arrivals.finish()
        self._arrays |= {str(point.variable): self._finished(point) for point in self.sparse}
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
