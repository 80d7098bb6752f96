"""Labels: from the inputs onto a result, and from a capture or a store for each row of one variable."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .. import store
from ..inputs.samples import Sample
from .layout import label_values


def label_coords(samples: Sequence[Sample], taken: Collection[str], dim: str = "sample") -> dict[str, xr.Variable]:
    """The samples' labels along `dim`, for a result that has the names `taken` of its own."""
    coords = {}
    for name in samples[0].labels:
        if name in taken or name == dim:
            raise ValueError(
                f"The result has a {name!r} of its own. Rename the table's column, with "
                f".rename(columns={{{name!r}: 'my_{name}'}}), or drop it."
            )
        coords[name] = store.label_variable(dim, label_values(name, [sample.labels[name] for sample in samples]))
    return coords


def labelled_rows(acts: Any, label: str, variable: str | None) -> tuple[xr.DataArray, str, np.ndarray]:
    """The variable, still unread; the dim of its rows (`token`, or `sample` after pooling); and the rows' labels."""
    acts = store.open_store(acts) if isinstance(acts, str | os.PathLike) else acts
    if isinstance(acts, xr.Dataset):
        if variable not in acts.data_vars and (variable is not None or len(acts.data_vars) != 1):
            raise ValueError(f"The capture holds {list(acts.data_vars)}. Name one of them with variable=.")
        acts = acts[variable or next(iter(acts.data_vars))].assign_attrs(mark_of(acts))
    if not isinstance(acts, xr.DataArray):
        raise TypeError(f"Expected a capture or the path of a store, not a {type(acts).__name__}.")
    rows = "token" if "token" in acts.dims else "sample"
    labels = [name for name, values in acts.coords.items() if values.dims == (rows,)]
    if not isinstance(label, str) or label not in labels:
        raise ValueError(
            f"The capture has no label {label!r}, only {labels}. Add it with capture(..., labels={{name: values}})."
        )
    return acts, rows, acts[label].values


def mark_of(acts: xr.Dataset | xr.DataArray) -> dict[str, str]:
    """What is derived from an approximate capture is approximate too."""
    return {"approximate": acts.attrs["approximate"]} if "approximate" in acts.attrs else {}
