"""From one row a token to one entry a sample: padding to (sample, position), and the mean over a sample's tokens."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from ..room import require_memory
from .lazy import OuterArray, is_in_memory, is_sparse, picks_all, unwrapped
from .samples import Samples, coordinate
from .selection import sample_lengths
from .sparse import SparseArray
from .sparse.captured import means as sparse_means
from .sparse.captured import widths_of

# These describe a token even where they happen not to change inside a sample, as in samples of one token.
_OF_A_TOKEN = ("position", "token_id", "token_text", "generated")
_SPARSE_ROWS = 1 << 15  # about so many are pooled at a time
_PADDING = {"f": np.nan, "c": np.nan, "i": -1, "u": 0, "b": False, "m": "NaT", "M": "NaT"}


def pad(acts: xr.Dataset, align: str = "start") -> xr.Dataset:
    samples = Samples.of(coordinate(acts, "sample").values)
    rows = samples.rows()
    own = coordinate(acts, "position").values[rows]
    if align == "end":
        own = own - np.repeat(sample_lengths(acts, samples, own), samples.counts)
    positions, columns = np.unique(own, return_inverse=True)
    in_memory = (each for each in acts.variables.values() if "token" in each.dims and is_in_memory(each))
    cell_bytes = 8 + sum(each.nbytes // max(1, len(rows)) for each in in_memory)  # 8 for the grid
    require_memory(
        len(samples.ids) * len(positions) * cell_bytes,
        f"Padding {len(samples.ids):,} samples to {len(positions):,} positions",
        "Select fewer first, as with wb.select(position=slice(64)).",
    )
    grid = np.full((len(samples.ids), len(positions)), -1)
    grid[samples.groups(), columns] = rows
    coords = _sample_coords(acts, samples) | {"position": xr.Variable("position", positions)}
    variables = {name: _pad(variable, grid) for name, variable in acts.variables.items() if name not in coords}
    coords |= {name: variables.pop(name) for name in acts.coords if name not in coords}
    return xr.Dataset(variables, coords, acts.attrs)


def mean(acts: xr.Dataset, step_bytes: int = 16 << 20) -> xr.Dataset:
    """Each variable is read about `step_bytes` at a time."""
    samples = Samples.of(coordinate(acts, "sample").values)
    sparse = {name: _sparse_mean(x, samples) for name, x in acts.data_vars.variables.items() if is_sparse(x)}
    dense = {name: x for name, x in acts.data_vars.variables.items() if sparse.get(name) is None}
    values = sum(x.size // max(1, x.sizes["token"]) for x in dense.values() if "token" in x.dims)
    require_memory(4 * values * len(samples.ids), f"Pooling {len(samples.ids):,} samples", "Select fewer layers first.")
    variables = {x: _mean(dense[x], samples, step_bytes) if x in dense else sparse[x] for x in acts.data_vars}
    return xr.Dataset(variables, _sample_coords(acts, samples), acts.attrs)


def _sample_coords(acts: xr.Dataset, samples: Samples) -> dict[Hashable, xr.Variable]:
    """The coordinates that do not lie along `token`, and those with one value a sample."""
    coords = {}
    for name, variable in acts.coords.variables.items():
        if "token" not in variable.dims:
            coords[name] = variable
        elif variable.ndim == 1 and name not in _OF_A_TOKEN:
            values = samples.constant(variable.values)
            if values is not None:
                coords[name] = _like(variable, ["sample"], values)
    return coords


def _like(variable: xr.Variable, new_dims: list[str], data: Any) -> xr.Variable:
    """`data` with the attributes of `variable`, and `new_dims` in the place of `token`."""
    dims = [new for dim in variable.dims for new in (new_dims if dim == "token" else [dim])]
    encoding = {name: value for name, value in variable.encoding.items() if name != "preferred_chunks"}
    return xr.Variable(dims, data, variable.attrs, encoding, fastpath=True)


def _pad(variable: xr.Variable, grid: np.ndarray) -> xr.Variable:
    if "token" not in variable.dims:
        return variable
    dims = ["sample", "position"]
    if variable.chunks is not None and grid.size:  # Dask arrays stay Dask arrays
        axis = variable.get_axis_num("token")
        flat = variable.isel(token=np.maximum(grid, 0).ravel())
        flat = flat.where(xr.Variable("token", grid.ravel() >= 0), _padding(variable.dtype)).transpose(*variable.dims)
        shape = variable.shape[:axis] + grid.shape + variable.shape[axis + 1 :]
        return _like(variable, dims, flat.data.astype(variable.dtype).reshape(shape))
    padded = _like(variable, dims, _PaddedArray(variable, grid).lazily())
    return padded.load() if is_in_memory(variable) or isinstance(unwrapped(variable), SparseArray) else padded


def _padding(dtype: np.dtype) -> np.ndarray:
    return np.array(_PADDING.get(dtype.kind, ""), dtype)


class _PaddedArray(OuterArray):
    """A variable seen through a (sample, position) grid of its rows, in which -1 is padding."""

    def __init__(self, variable: xr.Variable, grid: np.ndarray) -> None:
        self._variable, self._grid = variable, grid
        self._axis = axis = variable.get_axis_num("token")
        self.shape = variable.shape[:axis] + grid.shape + variable.shape[axis + 1 :]
        self.dtype, self.is_sparse = variable.dtype, is_sparse(variable)

    def read(self, picks: list[np.ndarray]) -> Any:
        axis = self._axis
        rows = self._grid[np.ix_(*picks[axis : axis + 2])]
        real = rows >= 0
        source_picks = [*picks[:axis], rows[real], *picks[axis + 2 :]]
        key = tuple(
            slice(None) if picks_all(pick, size) else pick  # a slice spares a copy
            for pick, size in zip(source_picks, self._variable.shape, strict=True)
        )
        lead = (slice(None),) * axis
        if self.is_sparse and real.any():
            spread = self._variable[key].data[(*lead, np.maximum(np.cumsum(real) - 1, 0).reshape(real.shape))]
            return np.where(real.reshape(*real.shape, *[1] * len(picks[axis + 2 :])), spread, _padding(self.dtype))
        out = np.empty([len(pick) for pick in picks], self.dtype)
        out[(*lead, ~real)] = _padding(self.dtype)
        out[(*lead, real)] = self._variable[key].values
        return out


def _sparse_mean(variable: xr.Variable, samples: Samples) -> xr.Variable | None:
    """The same as `_mean`, but held sparse. It is None unless the variable is laid out like a capture."""
    if variable.dims[-2:-1] != ("token",) or not variable.size:
        return None
    parts, dtype = [], np.promote_types(variable.dtype, np.float32)
    cuts = np.flatnonzero(np.diff(samples.starts // _SPARSE_ROWS)) + 1
    for groups in np.split(np.arange(len(samples.ids)), cuts):
        some = samples.take(groups)
        if widths_of(block := variable.isel(token=some.rows()).data) is None:
            return None
        parts.append(sparse_means(block, some.counts, dtype))
    return _like(variable, ["sample"], np.concatenate(parts, -2))


def _mean(variable: xr.Variable, samples: Samples, step_bytes: int) -> xr.Variable:
    """Each sample's mean, summed in float64, and skipping NaN as xarray's `mean` does."""
    if "token" not in variable.dims:
        return variable
    axis = variable.get_axis_num("token")
    row_shape = variable.shape[:axis] + variable.shape[axis + 1 :]
    shape = (*variable.shape[:axis], len(samples.ids), *variable.shape[axis + 1 :])
    means = np.empty(shape, np.promote_types(variable.dtype, np.float32))
    by_sample = np.moveaxis(means, axis, 0)
    step = max(1, step_bytes // max(1, math.prod(row_shape) * variable.dtype.itemsize))
    if variable.chunks is not None:  # a smaller step would compute each chunk many times
        step = max(step, *variable.chunks[axis])
    ends = (samples.starts + samples.counts).tolist()
    group, total, count = 0, np.zeros(row_shape), np.zeros(row_shape, np.int64)
    for start in range(0, variable.shape[axis], step):
        span = slice(start, start + step)
        block = np.moveaxis(variable.isel(token=span if samples.order is None else samples.order[span]).values, axis, 0)
        done = 0
        while done < len(block):  # a sample may go on in the next block
            part = block[done : ends[group] - start]
            done += len(part)
            sums = part.sum(0, np.float64)
            counts: np.ndarray | int = len(part)
            if np.isnan(sums).any():
                sums, counts = np.nansum(part, 0, np.float64), (~np.isnan(part)).sum(0)
            total += sums
            count += counts
            if start + done == ends[group]:
                with np.errstate(invalid="ignore"):
                    by_sample[group] = total / count
                group, total[...], count[...] = group + 1, 0, 0
    return _like(variable, ["sample"], means)
