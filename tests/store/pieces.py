"""Small pieces in the layout that capture produces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from hypothesis import settings

from workbench.store import StoreWriter, label_variable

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
