"""Results after `.sel`: a dim that was narrowed to one index is put back, so that a view has one shape to draw."""

from typing import TypeVar

import xarray as xr

Result = TypeVar("Result", xr.DataArray, xr.Dataset)


def with_dims(result: Result, *dims: str) -> Result:
    """`result` with each of `dims`, of size one where it had none."""
    return result.expand_dims([dim for dim in dims if dim not in result.dims])
