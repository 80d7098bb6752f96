"""Opening a store: laziness, indexing against NumPy, Dask, plain xarray, and what is wrong on disk."""

import json
import pickle
import subprocess
import sys

import numpy as np
import psutil
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from tests.store.pieces import assert_same, make_pieces, quick, write
from workbench.store import StoreError, concat, narrow, open_store


def shards(store):
    return sorted(store.glob("*.h5"))


def test_opening_reads_no_shard(store, reads):
    acts = open_store(store)
    assert acts.sizes["token"] == 17
    assert "post_mlp" in repr(acts)
    assert reads == []


def test_the_origin_is_in_attrs(store):
    attrs = open_store(store).attrs
    assert (attrs["model"], attrs["format_version"], attrs["storage_dtype"]) == ("tiny", 2, "float32")
    assert json.loads(attrs["versions"]) == {"torch": "2.13"}


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def larger(request, tmp_path_factory):
    """Shards with enough rows to be mapped, and the same in memory."""
    pieces = make_pieces([[7] * 20, [1], [9] * 30, [2, 3]])
    path = write(tmp_path_factory.mktemp("larger") / "acts", pieces, dtype=request.param)
    return path, narrow(concat(pieces), request.param)


def indexers(size):
    index = st.integers(-size, size - 1)
    many = st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).integers(-size, size, size))
    # xarray itself mishandles a lazy slice that steps backwards from before the start.
    slices = st.slices(size).filter(lambda span: (span.step or 1) > 0 or span.indices(size)[0] >= 0)
    return st.one_of(index, slices, st.lists(index, max_size=5).map(lambda picks: np.array(picks, int)), many)


@quick(60)
@given(data=st.data())
def test_any_indexing_equals_that_in_memory(larger, data):
    path, expected = larger
    picks = data.draw(st.fixed_dictionaries({}, optional={dim: indexers(n) for dim, n in expected.sizes.items()}))
    assert_same(open_store(path).isel(picks), expected.isel(picks))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_parts_of_large_shards_are_read_in_steps(dtype, tmp_path, reads):
    pieces = [piece[["attn_probs"]] for piece in make_pieces([[600], [700]])]  # of 9 and 12 MB
    stored, expected = open_store(write(tmp_path / "acts", pieces, dtype=dtype)), narrow(concat(pieces), dtype)
    shuffled = np.random.default_rng(0).integers(-1300, 1300, 1300)
    for picks in ({"head": [2, 0]}, {"token": shuffled}, {"token": slice(None, None, -1), "key": slice(5, 650, 7)}):
        reads.clear()
        assert_same(stored.isel(picks), expected.isel(picks))
        assert sum(name == "attn_probs" for name, _ in reads) == 4


def test_repeated_pointwise_and_transposed_indexing(store, in_memory):
    points = {"token": xr.DataArray([16, 0, 4], dims="point"), "key": xr.DataArray([1, 4, 4], dims="point")}
    for view in (
        lambda acts: acts.isel(points),
        lambda acts: acts.transpose(),
        lambda acts: acts.isel(token=[4, 4, 6]),  # as many rows as a run from 4 to 6
    ):
        assert_same(view(open_store(store)), view(in_memory))
    with pytest.raises(IndexError, match="17"):
        open_store(store).post_mlp.isel(token=[0, 17]).load()


def test_dask_chunks_follow_shards(store, in_memory):
    acts = xr.open_dataset(store, engine="workbench", chunks={})
    assert acts.post_mlp.chunksizes["token"] == (4, 5, 8)
    assert_same(pickle.loads(pickle.dumps(acts)).compute(), in_memory)


def test_a_pickled_dataset_outlives_the_working_directory(store, in_memory, monkeypatch):
    monkeypatch.chdir(store.parent)
    pickled = pickle.dumps(open_store("acts").wb.by_sample())
    monkeypatch.chdir(store)
    assert_same(pickle.loads(pickled), in_memory.wb.by_sample())


def test_no_file_stays_open(store):
    acts = open_store(store).load()
    assert acts.sizes["token"] == 17
    assert not [file for file in psutil.Process().open_files() if str(store) in file.path]


def test_plain_xarray_opens_each_shard(store):
    for shard, piece in zip(shards(store), make_pieces(), strict=True):
        plain = xr.load_dataset(shard, engine="h5netcdf")
        assert_same(plain, piece)
        assert (plain.attrs["format_version"], plain.attrs["layers"]) == (2, "[2, 5]")


def test_browsing_needs_no_import_and_loads_no_torch(store):
    script = """
import sys, xarray as xr
shard = xr.load_dataset(sys.argv[2], engine="h5netcdf")
acts = xr.open_dataset(sys.argv[1], engine="workbench")
assert (acts.wb.select(sample=[0, 1]).post_mlp == shard.post_mlp).all()
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, store, shards(store)[0]], check=True)


def test_xarray_recognises_a_store(store):
    assert "post_mlp" not in xr.open_dataset(store, drop_variables="post_mlp")


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_the_rest_can_be_read(store, in_memory, damage):
    before, shard = open_store(store), shards(store)[1]
    DAMAGE[damage](shard)
    for read in (before.load, lambda: open_store(store).load()):
        with pytest.raises(StoreError, match=f"{shard.name} is (missing|damaged).*skip_damaged=True"):
            read()
    with pytest.warns(UserWarning, match=f"Left out 1 samples.*{shard.name}"):
        rest = open_store(store, skip_damaged=True)
    assert_same(rest, in_memory.wb.select(sample=[0, 1, 3, 4, 5]))
    assert not rest.attrs["complete"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_is_named(store, damage):
    [index] = store.glob("*.jsonl")
    DAMAGE[damage](index)
    with pytest.raises(StoreError, match=f"damaged.*{index.name}.*Restore"):
        open_store(store)


def test_a_newer_format_is_refused(store):
    (store / "manifest.json").write_text(json.dumps({"format": "workbench-store", "format_version": 3}))
    with pytest.raises(StoreError, match=r"format 3.*Upgrade"):
        open_store(store)


def test_paths_that_are_no_store(tmp_path):
    with pytest.raises(FileNotFoundError, match="no store at"):
        open_store(tmp_path / "nothing")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "manifest.json").write_text('{"name": "a web app"}')
    for path in (tmp_path, tmp_path / "other", tmp_path / "other" / "manifest.json"):
        with pytest.raises(StoreError, match="is not a store"):
            open_store(path)
