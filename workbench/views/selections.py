"""Results after `.sel`: a dim that was narrowed to one index is put back, so that a view has one shape to draw."""

import xarray as xr


def with_dims[Result: (xr.DataArray, xr.Dataset)](result: Result, *dims: str) -> Result:
    """`result` with each of `dims`, of size one where it had none."""
    return result.expand_dims([dim for dim in dims if dim not in result.dims])
