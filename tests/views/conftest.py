import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def along_tokens():
    """Makes an array in the workbench's layout, from values, their dims and the length of each sample."""

    def make(values, dims=("token", "hidden"), lengths=None, texts=None):
        array = xr.DataArray(np.asarray(values, dtype=np.float32), dims=dims, name="acts")
        count = array.sizes["token"]
        lengths = lengths or [count]
        return array.assign_coords(
            sample=("token", np.repeat(np.arange(len(lengths)), lengths)),
            position=("token", np.concatenate([np.arange(length) for length in lengths])),
            token_text=("token", texts or [f"t{index}" for index in range(count)]),
        )

    return make
