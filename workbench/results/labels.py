"""Labels: from the inputs onto a result, and from a capture or a store for each row of one variable."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .. import store
from ..inputs.samples import Sample
from ..prompts.labels import exact_array, from_values
from ..store.schema import row_dim


def check_label_names(names: Iterable[Any], taken: Collection[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A label's name is a text, not {name!r}.")
        if name in taken:
            raise ValueError(
                f"The result has a {name!r} of its own. Give the label another name. If it is a table's column, "
                f"rename it in the file or with .rename(columns={{{name!r}: 'my_{name}'}}), or drop it."
            )


def label_coords(samples: Sequence[Sample], taken: Collection[str], dim: str = "sample") -> dict[str, xr.Variable]:
    """The samples' labels along `dim`, for a result that has the names `taken` of its own."""
    check_label_names(samples[0].labels, {*taken, dim})
    return {name: store.label_variable(dim, label_values(name, samples)) for name in samples[0].labels}


def label_values(name: str, samples: Sequence[Sample]) -> np.ndarray:
    """Typed as a file's column is, except that text beside numbers is taken for a mistake."""
    values = [sample.labels[name] for sample in samples]
    texts = [value for value in values if isinstance(value, str)]
    if not texts:
        return exact_array(values)
    if numbers := [value for value in values if not isinstance(value, str) and value == value]:
        raise TypeError(
            f"The label {name!r} mixes text and numbers, such as {texts[0]!r} and {numbers[0]!r}. Use one kind."
        )
    return np.array(from_values(values), object)


def variable_of(acts: Any, variable: str | None) -> tuple[xr.DataArray, str]:
    """One variable of a capture or a store, still unread, and the dim of its rows: `token`, or `sample` if pooled."""
    acts = store.open_store(acts) if isinstance(acts, str | os.PathLike) else acts
    if isinstance(acts, xr.Dataset):
        if variable not in acts.data_vars and (variable is not None or len(acts.data_vars) != 1):
            raise ValueError(f"The capture holds {list(acts.data_vars)}. Name one of them with variable=.")
        acts = acts[variable or next(iter(acts.data_vars))].assign_attrs(mark_of(acts))
    if not isinstance(acts, xr.DataArray):
        raise TypeError(f"Expected a capture or the path of a store, not a {type(acts).__name__}.")
    if variable is not None and acts.name not in (None, variable):
        raise ValueError(f"variable={variable!r} was asked of an array that holds {acts.name!r}.")
    return acts, row_dim(acts)


def labelled_rows(acts: Any, label: str, variable: str | None) -> tuple[xr.DataArray, str, np.ndarray]:
    """What `variable_of` gives, and the label of each row."""
    acts, rows = variable_of(acts, variable)
    labels = [name for name, values in acts.coords.items() if values.dims == (rows,)]
    if not isinstance(label, str) or label not in labels:
        raise ValueError(
            f"The capture has no label {label!r}, only {labels}. Add it with capture(..., labels={{name: values}})."
        )
    return acts, rows, acts[label].values


def mark_of(acts: xr.Dataset | xr.DataArray) -> dict[str, str]:
    """What is derived from an approximate capture is approximate too."""
    return {"approximate": acts.attrs["approximate"]} if "approximate" in acts.attrs else {}
