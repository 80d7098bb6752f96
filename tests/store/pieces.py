"""Small pieces in the layout that capture produces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from hypothesis import settings
from scipy.sparse import csr_array

from workbench.store import StoreWriter, label_variable
from workbench.store.sparse import SparseArray
from workbench.store.sparse.captured import background_of

ORIGIN = {"model": "tiny", "layers": [2, 5], "versions": {"torch": "2.13"}}


def make_piece(
    lengths: Sequence[int], first: int = 0, labels: dict[str, Sequence[Any]] | None = None, seed: int = 0
) -> xr.Dataset:
    """Samples `first`, `first + 1`, ... of these lengths. `labels` gives one value a sample."""
    rng = np.random.default_rng([seed, first])
    rows, keys = sum(lengths), max(lengths)
    token_id = rng.integers(0, 50, rows)
    columns = {
        "sample": np.repeat(np.arange(len(lengths)) + first, lengths),
        "position": np.concatenate([np.arange(length) for length in lengths]),
        "token_id": token_id,
        "token_text": np.array([f" é{token}" * (token % 3) for token in token_id], object),
    }
    for name, values in (labels or {}).items():
        columns[name] = np.repeat(np.array(values, object if isinstance(values[0], str) else None), lengths)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    return xr.Dataset(
        {
            "post_mlp": (("layer", "token", "hidden"), random(2, rows, 4)),
            "attn_probs": (("layer", "token", "head", "key"), random(2, rows, 3, keys), {"past_end": 0.0}),
            "scores": (("layer", "token", "head", "key"), random(2, rows, 3, keys), {"past_end": np.nan}),
            "model.norm": (("token", "model.norm_dim0"), random(rows, 2)),
            "unreduced_loss": ("token", random(rows)),
        },
        {"layer": [2, 5]} | {name: label_variable("token", values) for name, values in columns.items()},
        {"model": "tiny"},
    )


def make_pieces(lengths: Sequence[Sequence[int]] = ((3, 1), (5,), (2, 4, 2)), seed: int = 0) -> list[xr.Dataset]:
    """Consecutive pieces, with a label of each kind."""
    pieces, first = [], 0
    for group in lengths:
        numbers = range(first, first + len(group))
        labels = {"topic": [f"topic {n % 2}" for n in numbers], "odd": [n % 2 == 1 for n in numbers]}
        pieces.append(make_piece(group, first, labels | {"score": [n / 10 for n in numbers]}, seed))
        first += len(group)
    return pieces


def write(path: Path, pieces: Sequence[xr.Dataset], **options: Any) -> Path:
    with StoreWriter(path, ORIGIN, **options) as writer:
        for number, piece in enumerate(pieces):
            writer.append(piece, f"digest {number}")
    return path


def assert_same(actual: xr.Dataset, expected: xr.Dataset) -> None:
    """The same variables, coordinates, dtypes and values, whatever the Datasets' attrs."""
    assert set(actual.data_vars) == set(expected.data_vars)
    assert set(actual.coords) == set(expected.coords)
    for name, variable in expected.variables.items():
        assert (actual.variables[name].dims, actual.variables[name].dtype) == (variable.dims, variable.dtype), name
        np.testing.assert_array_equal(actual.variables[name].values, variable.values, err_msg=ascii(name), strict=True)


def quick(examples: int) -> settings:
    """Hypothesis settings that give the same examples on every run."""
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def sparse_of(dense: np.ndarray, widths: Any = None) -> SparseArray:
    """A sparse array of these values, which are NaN beyond `widths`."""
    background = 0 if widths is None else background_of(widths, dense.shape[-1])
    held = np.where(np.isnan(background), 0, dense)
    return SparseArray(csr_array(held.reshape(-1, dense.shape[-1])), dense.shape, background)


def with_features(piece: xr.Dataset, widths: Sequence[int] = (9, 9)) -> tuple[xr.Dataset, xr.Dataset]:
    """The piece with a variable `sae`, sparse and dense. It has empty rows, ties, NaN and values of either sign."""
    rng = np.random.default_rng(piece["sample"].values[0])
    shape = 2, piece.sizes["token"], 9
    dense = rng.integers(-3, 6, shape) * (rng.random(shape) < rng.random((*shape[:2], 1)) * 0.7) / np.float32(4)
    dense = np.where(rng.random(shape) < 0.02, np.nan, dense).astype(np.float32) + background_of(widths, 9)
    piece, dims = piece[["post_mlp"]].assign_coords(feature=range(9)), ("layer", "token", "feature")
    sparse, plain = (piece.assign(sae=(dims, x, {"variable": "post_mlp"})) for x in (sparse_of(dense, widths), dense))
    return sparse, plain
