"""Which slice of an array is on show, and the code that takes it. A lazy array is read no further than that."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

_RANKED_TOKENS = 50_000
_NO_LABELS = ("sample", "sample_length", "position", "token_id", "token_text", "generated", "edited")
_SEARCHED_FROM = 100_000  # rows; a capture has its samples in order, so a large one is searched and not read


@dataclass(frozen=True)
class Slice:
    array: Any
    code: str  # what follows the array's own expression
    choices: dict[str, Sequence[Any]]  # for each dim that was picked along, its labels
    picked: dict[str, int]
    note: str = ""  # which part of a capture it is

    @property
    def labels(self) -> dict[str, Any]:
        return {dim: self.choices[dim][index] for dim, index in self.picked.items()}

    @property
    def has_several_samples(self) -> bool:
        return _samples(self.array) is not None

    def place_of(self, row: int) -> tuple[int, int]:
        """The sample of this row along `token`, and the row's index among those of its sample."""
        samples = self.array["sample"].values
        return int(samples[row]), int((samples[:row] == samples[row]).sum())

    def row_of(self, sample: int | None, index: int | None) -> int | None:
        """The reverse of `place_of`, or None if the slice lacks that token. A lone sample stands for any."""
        rows: Any = range(self.array.sizes.get("token", 1))
        if self.has_several_samples:
            samples = self.array["sample"].values
            rows = np.flatnonzero(samples == (samples.min() if sample is None else sample))
        return int(rows[index]) if index is not None and index < len(rows) else None


def take(array: Any, dims: Sequence[str], wanted: Mapping[str, Any], is_ranked: bool = False) -> Slice:
    """The `wanted` label along each of `dims`, or else the first; and one sample, unless tokens are to be ranked."""
    choices: dict[str, Sequence[Any]] = {}
    if (samples := _samples(array)) is not None and not (is_ranked and array.sizes["token"] <= _RANKED_TOKENS):
        choices["sample"] = samples
    choices |= {dim: array[dim].values.tolist() if dim in array.coords else range(array.sizes[dim]) for dim in dims}
    picked = {dim: index_of(wanted.get(dim), labels) for dim, labels in choices.items()}
    code = note = ""
    if samples is not None and "sample" in choices:
        sample, total = samples[picked["sample"]], array.sizes["token"]
        if array.sizes["token"] < _SEARCHED_FROM and not is_ranked:
            array, code = array.wb.select(sample=sample), f".wb.select(sample={sample})"
        else:
            rows, of_row = range(array.sizes["token"]), array["sample"].variable
            start, stop = (bisect.bisect_left(rows, x, key=lambda row: int(of_row[row])) for x in (sample, sample + 1))
            stop = start + _RANKED_TOKENS if is_ranked else stop
            array, code = array.isel(token=slice(start, stop)), f".isel(token=slice({start}, {stop}))"
        share = f"{array.sizes['token']:,} of {total:,} tokens"
        note = (
            f"Among {share}, from sample {sample} on."
            if is_ranked
            else " · ".join([f"Sample {sample}: {share}", *_labels(array)])
        )
    if indices := {dim: picked[dim] for dim in dims}:
        labels = {dim: choices[dim][index] for dim, index in indices.items()}
        is_plain = all(
            dim.isidentifier() and type(x) is int and choices[dim].count(x) == 1 for dim, x in labels.items()
        )
        code += f".sel({', '.join(f'{dim}={x}' for dim, x in labels.items())})" if is_plain else f".isel({indices!r})"
        unlabelled = {dim: x for dim, x in labels.items() if dim not in array.coords}  # so that titles name them
        array = array.isel(indices).assign_coords(unlabelled)
        code += f".assign_coords({unlabelled!r})" * bool(unlabelled)
    return Slice(array, code, choices, picked, note)


def own_part(array: xr.DataArray) -> dict[str, Any]:
    """Beside other variables, a dictionary is padded to their layers and their width. These indices leave that out."""
    if not {"dictionary", "width"} <= array.attrs.keys() or "feature" not in array.dims:
        return {}
    masks = {"feature": array["feature"].values < array.attrs["width"]}
    if "layer" in array.dims and "layer" in array.attrs:
        masks["layer"] = array["layer"].values == array.attrs["layer"]
    kept = {dim: np.flatnonzero(mask).tolist() for dim, mask in masks.items() if not mask.all()}
    return {dim: slice(len(at)) if at == list(range(len(at))) else at for dim, at in kept.items()}


def _labels(sample: xr.DataArray | xr.Dataset) -> list[str]:
    """Those with one value for the whole sample."""
    along = {name: x for name, x in sample.coords.items() if x.dims == ("token",) and name not in _NO_LABELS}
    distinct = {name: set(map(str, coord.values)) for name, coord in along.items()}
    return [f"{name}: {values.pop()[:80]}" for name, values in distinct.items() if len(values) == 1]


def index_of(label: Any, labels: Sequence[Any]) -> int:
    """Or else 0. A range finds an int at once, but would be walked through for None."""
    return labels.index(label) if label is not None and label in labels else 0


def _samples(array: xr.DataArray | xr.Dataset) -> Sequence[int] | None:
    """None unless there are several along `token`."""
    if "sample" not in array.coords or array["sample"].dims != ("token",) or not array.sizes["token"]:
        return None
    of_row = array["sample"].variable
    is_small = len(of_row) < _SEARCHED_FROM
    samples = np.unique(of_row.values).tolist() if is_small else range(int(of_row[0]), int(of_row[-1]) + 1)
    return samples if len(samples) > 1 else None
