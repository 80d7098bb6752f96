"""Snapshots of what users log and save, and the form that they take in a journal's line."""

import base64
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

_INT64 = range(-(2**63), 2**63)


@dataclass(frozen=True)
class Labelled:
    """An array with named dims, and labels along some. Many times cheaper to make than a DataArray."""

    values: np.ndarray
    dims: tuple[str, ...]
    labels: dict[str, list[Any]] = field(default_factory=dict)


def as_numpy(value: Any) -> np.ndarray:
    """It may share memory with the value. 16-bit floats are widened."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str):
        return np.stack(list(map(as_numpy, value)))
    if isinstance(value, str | list | tuple) and (array := np.asarray(value)).dtype.kind == "U":
        return np.array(value, object)  # NumPy's own text drops trailing NULs, and would make text of numbers
    if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biufc" and np.ma.is_masked(value):
        value = np.where(value.mask, np.nan, value.data)
    array = np.asarray(value)
    if array.dtype == np.longdouble:  # its bytes differ from one machine to the next
        return array.astype(float)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def labelled(name: str, value: Any) -> Labelled:
    if isinstance(value, Labelled):
        return value
    try:
        array = as_numpy(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"Cannot store {name!r}, which is not one array of numbers or text: {error}") from None
    if array.dtype.kind not in "biufc":
        if array.dtype.kind not in "OUT" or not all(isinstance(item, str) for item in array.ravel().tolist()):
            raise TypeError(
                f"Cannot store {name!r}: it must be a number, text, or an array of either, not {value!r:.80}."
            )
        array = array.astype(object)
    if not isinstance(value, xr.DataArray):
        return Labelled(array, tuple(f"{name}_dim{axis}" for axis in range(array.ndim)))
    labels = {str(dim): value[dim].values.tolist() for dim in value.dims if dim in value.coords}
    for dim, along in labels.items():
        if len(set(along)) < len(along) or not all(isinstance(label, int | float | str) for label in along):
            raise ValueError(f"Cannot store {name!r}: the labels along {dim!r} must be distinct numbers or texts.")
    return Labelled(array, tuple(map(str, value.dims)), labels)


def encoded(name: str, value: Any) -> Any:
    """A number or a text as it is, and an array as a dict."""
    if type(value) in (float, str, bool) or (type(value) is int and value in _INT64):
        return value
    found = labelled(name, value)
    array = found.values
    if not array.ndim and array.dtype.kind != "c" and array.dtype != np.uint64:
        return array.item()
    data = array.ravel().tolist() if array.dtype == object else base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "dims": found.dims, "labels": found.labels, "data": data}


def decoded(entry: dict[str, Any]) -> np.ndarray:
    data = entry["data"]
    flat = np.array(data, object) if isinstance(data, list) else np.frombuffer(base64.b64decode(data), entry["dtype"])
    return flat.reshape(entry["shape"])


def kind_of(entry: Any) -> tuple[bool, tuple[str, ...]]:
    """What all values of one name have in common: whether they are text, and their dims."""
    if isinstance(entry, dict):
        return isinstance(entry["data"], list), tuple(entry["dims"])
    return isinstance(entry, str), ()
