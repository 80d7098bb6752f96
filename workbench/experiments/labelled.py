"""One variable of a capture or a store, with the label of each of its rows."""

import os
from typing import Any

import numpy as np
import xarray as xr

from .. import store


def labelled_rows(acts: Any, label: str, variable: str | None) -> tuple[xr.DataArray, str, np.ndarray]:
    """The variable, still unread; the dim of its rows (`token`, or `sample` after pooling); and the rows' labels."""
    acts = store.open_store(acts) if isinstance(acts, str | os.PathLike) else acts
    if isinstance(acts, xr.Dataset):
        if variable not in acts.data_vars and (variable is not None or len(acts.data_vars) != 1):
            raise ValueError(f"The capture holds {list(acts.data_vars)}. Name one of them with variable=.")
        acts = acts[variable or next(iter(acts.data_vars))]
    if not isinstance(acts, xr.DataArray):
        raise TypeError(f"Expected a capture or the path of a store, not a {type(acts).__name__}.")
    rows = "token" if "token" in acts.dims else "sample"
    labels = [name for name, values in acts.coords.items() if values.dims == (rows,)]
    if not isinstance(label, str) or label not in labels:
        raise ValueError(
            f"The capture has no label {label!r}, only {labels}. Add it with capture(..., labels={{name: values}})."
        )
    return acts, rows, acts[label].values
