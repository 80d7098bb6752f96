"""A captured variable layer by layer, and one layer as a centred matrix that is read a block of rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..variables.selection import Indices, integers

_BLOCK_VALUES = 1 << 21


def with_layers(array: xr.DataArray, layers: Indices) -> xr.DataArray:
    """These layers of a variable, still unread. Negative ones count from the last that it holds."""
    if (chosen := integers(layers, "layers")) is None:
        return array
    held = array["layer"].values.tolist() if "layer" in array.dims else []
    chosen = tuple(dict.fromkeys(held[layer] if -len(held) <= layer < 0 else layer for layer in chosen))
    if not set(chosen) <= set(held):
        raise ValueError(f"The capture has layers {held}, not {list(chosen)}.")
    return array.sel(layer=list(chosen))


def each_layer(array: xr.DataArray) -> list[xr.DataArray]:
    """An array without the dim `layer` counts as one layer. Adding the dim to it would read it."""
    if empty := [str(dim) for dim, size in array.sizes.items() if not size]:
        raise ValueError(f"This selection of {array.name} is empty along {', '.join(empty)}.")
    return [array.isel(layer=index) for index in range(array.sizes["layer"])] if "layer" in array.dims else [array]


def without_added_layer(result: xr.Dataset, array: xr.DataArray) -> xr.Dataset:
    """A result over `each_layer(array)`, with `layer` only if the array has it, and with the array's own picks."""
    picks = {name: coord.variable for name, coord in array.coords.items() if not coord.ndim and name not in result}
    return (result if "layer" in array.dims else result.squeeze("layer")).assign_coords(picks)


@dataclass(frozen=True)
class CentredRows:
    """One layer as a (row, feature) matrix in float64, less its mean row.

    `mean` is NaN for the features that the layer lacks, since a capture is as wide as its widest layer. The matrix
    leaves those out.
    """

    layer: xr.Variable
    rows: str
    mean: np.ndarray

    @classmethod
    def of(cls, layer: xr.DataArray, rows: str) -> CentredRows:
        """Reads the layer once."""
        variable, count = layer.variable, layer.sizes[rows]
        first = _read(variable, rows, slice(1))[0]
        is_lacking, total = np.isnan(first), np.zeros_like(first)
        for block in row_blocks(count, len(first)):
            values = _read(variable, rows, block)
            if np.isinf(values).any() or (np.isnan(values) != is_lacking).any():
                raise ValueError(f"{layer.name} holds NaN or infinity in some rows. Select the others first.")
            total += (values - first).sum(0)  # so that equal rows are centred to exactly zero
        return cls(variable, rows, first + total / count)

    def __len__(self) -> int:
        return self.layer.sizes[self.rows]

    @property
    def is_present(self) -> np.ndarray:
        return ~np.isnan(self.mean)

    @property
    def width(self) -> int:
        return int(self.is_present.sum())

    def __getitem__(self, block: slice) -> np.ndarray:
        values = _read(self.layer, self.rows, block)
        values -= self.mean
        return values if self.width == len(self.mean) else values[:, self.is_present]

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[block] for block in row_blocks(len(self), len(self.mean)))

    def cross_product(self, other: CentredRows) -> np.ndarray:
        """`self.T @ other`."""
        total = np.zeros((self.width, other.width))
        for block in row_blocks(len(self), max(len(self.mean), len(other.mean))):
            values = self[block]
            total += values.T @ (values if other is self else other[block])
        return total


def row_blocks(count: int, width: int) -> list[slice]:
    """`count` rows in blocks that are small enough to hold."""
    step = math.ceil(_BLOCK_VALUES / width)
    return [slice(start, start + step) for start in range(0, count, step)]


def _read(layer: xr.Variable, rows: str, block: slice) -> np.ndarray:
    values = np.moveaxis(layer.isel({rows: block}).values, layer.get_axis_num(rows), 0)
    return np.array(values, np.float64, order="C").reshape(len(values), -1)
