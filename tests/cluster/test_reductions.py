"""Reductions over a store hold a few shards at a time, however many there are."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.store import StoreWriter

SHARDS, ROWS, HIDDEN = 80, 1000, 256


def values_of(shard):
    return np.random.default_rng(shard).random((ROWS, HIDDEN), np.float32)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with StoreWriter(path := tmp_path_factory.mktemp("large"), {}) as writer:
        for shard in range(SHARDS):
            coords = {"sample": ("token", np.full(ROWS, shard)), "odd": ("token", np.full(ROWS, shard % 2 == 1))}
            writer.append(xr.Dataset({"x": (("token", "hidden"), values_of(shard))}, coords), "")
    return path


@pytest.mark.parametrize("on_workers", [False, True])
def test_memory_is_bounded(client, store, on_workers):
    x = wb.open_store(store, chunks={})["x"]
    wanted = {"std": x.std("token"), "max": x.max("token"), "odd_mean": x.where(x["odd"]).mean("token")}
    reductions, where = xr.Dataset(wanted), {"scheduler": client} if on_workers else {"num_workers": 2}
    run = client.run if on_workers else lambda function: {"here": function()}
    x[: 8 * ROWS].sum().compute(**where)  # imports are not what is measured
    run(lambda: tracemalloc.start())
    try:
        found = reductions.compute(**where)
        peaks = run(lambda: tracemalloc.get_traced_memory()[1])
    finally:
        run(lambda: tracemalloc.stop())
    assert max(peaks.values()) < x.nbytes / 3
    whole = np.stack([values_of(shard) for shard in range(SHARDS)])
    np.testing.assert_allclose(found["std"], whole.std((0, 1), np.float64), rtol=1e-4)
    np.testing.assert_allclose(found["odd_mean"], whole[1::2].mean((0, 1), np.float64), rtol=1e-4)
    np.testing.assert_array_equal(found["max"], whole.max((0, 1)))
