"""What a piece holds, apart from its rows, and the rules by which two pieces fit together.

`concat` and the writer share these rules, so a capture is the same Dataset in memory and on disk.
"""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from .lazy import is_sparse
from .sparse.captured import widths_of
from .text import ESCAPED, needs_escapes

TEXT = "object"
RAGGED_DIM = "key"
_FLAGS = ("escaped", "beyond_float", "beyond_int64", "negative")  # each holds for a store if it does for any piece


@dataclass(frozen=True)
class Field:
    """One variable or coordinate."""

    dims: list[str]
    dtype: str  # as users see it
    is_coord: bool
    attrs: dict[str, Any]
    values: Any = None  # given for a field that is not along the rows, such as `layer`
    escaped: bool = False  # text that HDF5's strings cannot hold
    beyond_float: bool = False  # integers that a float64 cannot hold
    # Format 1 did not record these two, so their defaults assume the worst.
    beyond_int64: bool = True  # integers that only a uint64 holds
    negative: bool = True  # integers that a uint64 cannot hold
    widths: Any = None  # given for a sparse variable: how many features each layer has

    @property
    def encoding(self) -> dict[str, Any]:
        return dict(ESCAPED) if self.escaped else {}

    @property
    def past_end(self) -> float:
        return self.attrs.get("past_end", np.nan)


@dataclass(frozen=True)
class Schema:
    row_dim: str
    sizes: dict[str, int]  # of the other dims; for `key`, the widest so far
    fields: dict[str, Field]
    attrs: dict[str, Any]

    @classmethod
    def of(cls, piece: xr.Dataset) -> Schema:
        rows = row_dim(piece)
        sizes = {str(dim): size for dim, size in piece.sizes.items() if dim != rows}
        fields = {
            str(name): _describe(name, variable, rows, name in piece.coords)
            for name, variable in piece.variables.items()
        }
        return cls(rows, sizes, fields, plain_attrs(piece.attrs))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Schema:
        fields = {name: Field(**field) for name, field in data["fields"].items()}
        return cls(data["row_dim"], data["sizes"], fields, data["attrs"])

    @property
    def row_fields(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.values is None]

    def shape(self, name: str, rows: int) -> tuple[int, ...]:
        return tuple(rows if dim == self.row_dim else self.sizes[dim] for dim in self.fields[name].dims)

    def merged(self, later: Schema) -> Schema:
        """The schema of these rows followed by those of `later`."""
        if odd := sorted(self.fields.keys() ^ later.fields.keys()):
            raise ValueError(f"Every sample needs the same variables and labels, but only some have {odd}.")
        fields = {name: _merge(name, field, later.fields[name]) for name, field in self.fields.items()}
        sizes = {dim: max(size, later.sizes[dim]) for dim, size in self.sizes.items()}
        for dim, size in self.sizes.items():
            if dim != RAGGED_DIM and size != later.sizes[dim]:
                raise ValueError(f"{dim!r} has size {size} in earlier samples and {later.sizes[dim]} in later ones.")
        return Schema(self.row_dim, sizes, fields, self.attrs)

    def dataset(self, row_data: Mapping[str, Any]) -> xr.Dataset:
        """The Dataset whose fields along the rows hold `row_data`, as arrays or lazily."""
        variables: dict[str, xr.Variable] = {}
        for name, field in self.fields.items():
            data = row_data[name] if field.values is None else np.array(field.values, field.dtype)
            variables[name] = xr.Variable(field.dims, data, field.attrs, field.encoding, fastpath=True)
        coords = {name: variables.pop(name) for name, field in self.fields.items() if field.is_coord}
        return xr.Dataset(variables, coords, self.attrs)


def row_dim(acts: xr.Dataset | xr.DataArray) -> str:
    """`token`, or `sample` in pooled activations."""
    for dim in ("token", "sample"):
        if dim in acts.dims:
            return dim
    raise ValueError(f"Activations have a 'token' or a 'sample' dim, but these have {tuple(acts.dims)}.")


def _describe(name: Hashable, variable: xr.Variable, rows: str, is_coord: bool) -> Field:
    kind = variable.dtype.kind
    if not isinstance(name, str):
        raise TypeError(f"The names of variables and labels must be text, not {name!r}.")
    if kind not in "biufOUT":
        raise TypeError(f"{name!r} is of type {variable.dtype}; only bool, int, float and text can be kept.")
    is_text = kind in "OUT"
    dims = [str(dim) for dim in variable.dims]
    dtype = TEXT if is_text else variable.dtype.name
    field = Field(dims, dtype, is_coord, plain_attrs(variable.attrs), beyond_int64=False, negative=False)
    if rows not in dims:
        field = replace(field, values=variable.values.tolist())
    elif is_sparse(variable) and dims[-2:-1] == [rows] and kind == "f" and dims[-1] != RAGGED_DIM:
        return replace(field, widths=widths_of(variable.data))
    if is_text:
        if len(dims) != 1:
            raise TypeError(f"The text {name!r} must lie along one dim, not {tuple(dims)}.")
        distinct = set(variable.values.tolist())
        if odd := [value for value in distinct if not isinstance(value, str)]:
            raise TypeError(f"The label {name!r} holds {odd[0]!r}; it must be all text, or all numbers or bools.")
        return replace(field, escaped=needs_escapes(distinct))
    if kind in "iu" and variable.size:
        values = variable.values
        low, high = int(values.min()), int(values.max())
        return replace(field, beyond_float=max(-low, high) > 2**53, beyond_int64=high >= 2**63, negative=low < 0)
    return field


def _merge(name: str, earlier: Field, later: Field) -> Field:
    if earlier.dims != later.dims:
        raise ValueError(f"{name!r} has dims {earlier.dims} in earlier samples and {later.dims} in later ones.")
    if earlier.widths != later.widths:
        first, second = (
            "dense" if x.widths is None else f"sparse, of the widths {x.widths}," for x in (earlier, later)
        )
        raise ValueError(f"{name!r} is {first} in earlier samples and {second} in later ones.")
    values = earlier.values
    if earlier.dims == [RAGGED_DIM]:
        values = max(earlier.values, later.values, key=len)
    elif values != later.values and json.dumps(values) != json.dumps(later.values):  # as text, NaN equals NaN
        raise ValueError(f"{name!r} is {values} in earlier samples and {later.values} in later ones.")
    both = replace(earlier, values=values, **{flag: getattr(earlier, flag) or getattr(later, flag) for flag in _FLAGS})
    dtype = np.promote_types(earlier.dtype, later.dtype)
    if dtype.kind == "f" and {np.dtype(earlier.dtype).kind, np.dtype(later.dtype).kind} == {"i", "u"}:
        # NumPy joins a uint64 and a signed integer as floats, even where one of the two types holds all the values.
        if not (both.beyond_float and both.beyond_int64):
            dtype = np.dtype("int64")
        elif not both.negative:
            dtype = np.dtype("uint64")
    if (earlier.dtype == TEXT) != (later.dtype == TEXT) or (both.beyond_float and dtype.kind == "f"):
        first, second = ("text" if field.dtype == TEXT else field.dtype for field in (earlier, later))
        raise TypeError(
            f"The label {name!r} is {first} in earlier samples and {second} in later ones, and no type holds both "
            "exactly. Convert its values to one type."
        )
    return replace(both, dtype=dtype.name)


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for name, value in attrs.items()
    }
