"""Every release opens the files of each format in `fixtures`. Never write those files again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy import nan
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import workbench as wb
from workbench.store import StoreError, StoreWriter, concat
from workbench.store.single import Contents

FOLDER = Path(__file__).parent / "fixtures" / "format1"
CONFIG = {"model": "toy", "optimizer": {"lr": 0.5}, "layers": [0, 1]}
QUARTERS = np.array([0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75], np.float32)
THIRD = 0.333984375  # in bfloat16
PATTERN = [
    [1, 0, 0, 0],
    [0.5, 0.5, 0, 0],
    [1, 0, 0, 0],
    [1, 0, 0, 0],
    [0.5, 0.5, 0, 0],
    [THIRD, THIRD, THIRD, 0],
    [0.25, 0.25, 0.25, 0.25],
]


def assert_same(actual, expected):
    xr.testing.assert_equal(actual, expected)
    for name, array in expected.items() if isinstance(expected, xr.Dataset) else ():
        assert actual[name].dtype == array.dtype, name


def stream(means):
    return np.array(means, np.float32)[..., None] + QUARTERS


@pytest.mark.parametrize("chunks", [None, {}])
def test_the_store_opens(chunks):
    columns = {
        "sample": [0, 0, 1, 2, 2, 2, 2],
        "position": [0, 1, 0, 0, 1, 2, 3],
        "token_id": [3, 4, 5, 6, 7, 8, 9],
        "token_text": ["3", "4", "5", "6", "7", "8", "9"],
        "topic": ["law", "law", "café", "NA", "NA", "NA", "NA"],
        "note": ["", "", "a\0b", "c", "c", "c", "c"],
        "is/odd": [False, False, True, False, False, False, False],
        "score": [0.5, 0.5, -1.25, 2.0, 2.0, 2.0, 2.0],
    }
    values = {
        "post_mlp": (("layer", "token", "hidden"), stream([range(3, 10), range(19, 26)])),
        "attn_probs": (("layer", "token", "head", "key"), np.tile(np.float32(PATTERN)[:, None], (2, 1, 2, 1))),
    }
    coords = {"layer": [0, 1], "head": [0, 1]} | {name: ("token", column) for name, column in columns.items()}
    acts = wb.open_store(FOLDER / "store", chunks=chunks)
    assert_same(acts.load(), xr.Dataset(values, coords))
    assert acts["is/odd"].dtype == bool
    names = "model", "format_version", "storage_dtype", "complete"
    assert [acts.attrs[name] for name in names] == ["LlamaForCausalLM", 1, "bfloat16", 1]
    assert json.loads(acts.attrs["variables"]) == ["post_mlp", "attn_probs"]
    assert wb.list_stores(FOLDER)[["name", "status"]].values.tolist() == [["store", "finished"]]


def test_the_store_goes_on_in_the_new_format(tmp_path):
    path = shutil.copytree(FOLDER / "store", tmp_path / "store")
    old, origin = wb.open_store(path).load(), json.loads((path / "manifest.json").read_text())["origin"]
    with StoreWriter(path, origin, dtype="bfloat16", resume=True):
        pass
    assert wb.open_store(path).attrs["format_version"] == 1
    more = old.isel(token=[0, 1]).assign_coords(sample=("token", [3, 3]))
    with StoreWriter(path, origin, dtype="bfloat16", resume=True) as writer:
        assert writer.samples == 3
        writer.append(more, "")
    assert_same(wb.open_store(path, skip_damaged=True), concat([old, more]))
    assert wb.open_store(path).attrs["format_version"] == 2

    [index] = path.glob("*.jsonl")
    entry = json.loads(index.read_text().splitlines()[-1])
    with (path / entry["file"]).open("r+b") as shard:
        shard.seek(entry["arrays"]["post_mlp"][1])
        shard.write(b"\xff")
    with pytest.raises(StoreError, match=entry["file"]):
        wb.open_store(path).load()


def held_in_format_2():
    columns = {
        "sample": [0, 0, 1],
        "id": np.array([1, 1, 2**64 - 1], np.uint64),
        "topic": np.array(["law", "law", "café"], object),
        "note": np.array(["", "", "a\0b"], object),
    }
    values = {
        "wide": (("layer", "token", "hidden"), np.arange(2 * 3 * 64, dtype=np.float32).reshape(2, 3, 64)),
        "narrow": ("token", np.float32([0.5, 1.5, 2.5])),
    }
    return xr.Dataset(values, {"layer": [0, 1]} | {name: ("token", column) for name, column in columns.items()})


def test_the_store_and_the_single_file_of_format_2_open():
    folder = FOLDER.with_name("format2")
    acts = wb.open_store(folder / "store", skip_damaged=True)
    assert [acts.attrs[name] for name in ("model", "format_version", "complete")] == ["toy", 2, 1]
    for found in (acts, Contents.read(folder / "single.h5").dataset()):
        assert_same(found.load(), held_in_format_2())
        assert found["id"].values.tolist() == [1, 1, 2**64 - 1]


def test_sparse_variables_of_format_2_open():
    folder = FOLDER.with_name("format2_sparse")
    rows = np.float32([[0, 1.5, 0, -2], [0, 0, 0, 0], [nan, 0, 0.25, 0]])
    narrow = np.float32([[3, 0, nan, nan], [0, 0, nan, nan], [0, 4, nan, nan]])
    dims, absent = ("layer", "token", "feature"), np.full_like(rows, nan)
    coords = {"layer": [2, 5], "feature": range(4), "sample": ("token", [0, 0, 1])}
    expected = xr.Dataset({"wide": (dims, [rows, absent]), "narrow": (dims, [absent, narrow])}, coords)
    for found in (wb.open_store(folder / "store", skip_damaged=True), Contents.read(folder / "single.h5").dataset()):
        assert found["wide"].wb.is_sparse
        assert found["narrow"].attrs == {"variable": "post_mlp", "layer": 5, "width": 2}
        assert_same(found, expected)
    with xr.open_dataset(min(folder.glob("store/*.h5")), engine="h5netcdf") as shard:
        matrix = csr_array(tuple(shard[f"wide.{part}"].values for part in ("data", "indices", "indptr")))
    assert_array_equal(matrix.toarray()[:2], rows[:2])


def test_the_run_opens():
    table = wb.list_runs(FOLDER / "runs")
    assert table[["name", "attempt", "status", "step", "optimizer.lr", "train/loss"]].values.tolist() == [
        ["toy-lr_0.5-4412ad6f77", 0, "finished", 2, 0.5, 0.25]
    ]
    run = wb.open_run(table["path"][0])
    assert run.config == CONFIG
    logged = {
        "train/loss": ("step", [4, 3, 0.25]),
        "phase": ("step", np.array(["warm", "steady", "resumed"], object)),
        "norms": (("step", "layer"), [[nan, nan], [1, 2], [nan, nan]]),
    }
    assert_same(run.history().drop_vars("time"), xr.Dataset(logged, {"step": [0, 1, 2], "layer": [0, 1]}))
    assert run.history()["time"][0] == np.datetime64("2027-01-04T12:43:00.751266")
    losses = run.records("train/loss")  # the run was resumed at step 2
    assert (losses.values.tolist(), losses["hidden"].values.tolist()) == ([4, 3, 2, 0.25], [False, False, True, False])

    assert run.artifacts[["name", "version", "kind"]].values.tolist() == [
        ["direction", 0, "array"],
        ["direction", 1, "array"],
        ["table", 0, "memmap"],
        ["counts", 0, "memmap"],
        ["pooled", 0, "store"],
    ]
    assert_array_equal(run.load("direction", 0), np.array([1, 2, 3]), strict=True)
    assert_same(run.load("direction"), xr.DataArray([0.5, 1.5], {"side": ["left", "right"]}))
    assert_same(run.load("table"), xr.DataArray([[1, 2], [3, 4], [nan, nan]], dims=["layer", "sample"]))
    assert_same(run.load("counts"), xr.DataArray([nan, 7, nan], dims="bin"))
    pooled = {"post_mlp": (("layer", "sample", "hidden"), stream([[19.5, 21]]))}
    assert_same(run.load("pooled"), xr.Dataset(pooled, {"layer": [1], "sample": [0, 1]}))


def test_the_run_is_found_by_its_config_and_goes_on(tmp_path):
    shutil.copytree(FOLDER / "runs", tmp_path / "runs")
    for file in tmp_path.glob("runs/*/0/artifacts/000[23]-*.h5"):
        file.chmod(0o444)  # that is a memmap's seal, which git does not keep
    with wb.Run(CONFIG, tmp_path / "runs", resume=True) as run:
        run.log(3, {"train/loss": 0.125})
        run.memmap("table", (3, 2), dims=["layer", "sample"])[2] = np.array([5, 6])
    assert_array_equal(run.history()["train/loss"], [4, 3, 0.25, 0.125])
    assert_array_equal(run.load("table"), [[1, 2], [3, 4], [5, 6]])
    assert_array_equal(run.load("table", 0), [[1, 2], [3, 4], [nan, nan]])
