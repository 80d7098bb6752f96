import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import workbench as wb
from tests.tiny import random_ids


def test_versions_are_immutable_whatever_their_names(run):
    names = ["../../x", "A", "a", "con", "", "x" * 500, "a\0\ud83d"]
    values = torch.zeros(3)
    for version in range(2):
        for index, name in enumerate(names):
            assert run.save(name, values.fill_(10 * version + index)) == version
    for index, name in enumerate(names):
        assert [run.load(name, v).values.tolist() for v in (0, None)] == [[index] * 3, [10 + index] * 3]
    assert len(list((run.path / "artifacts").glob("*.h5"))) == len(run.artifacts) == 14
    with pytest.raises(KeyError, match="no version 2"):
        run.load("a", 2)


def test_a_dataset_comes_back_exactly(run):
    texts = np.array([["a", "b\0"], ["", "é" * 300]], object)
    dataset = xr.Dataset(
        {
            "train/loss": (("a b", "c"), np.eye(2), {"units": "s", "scale_factor": 2, "_FillValue": 1.0}),
            "text": (("a b", "c"), texts),
            "gaps": ("c", np.array(["x", None], object)),
            "wave": ("c", [1j, 2]),
            "one": 3,
            "word": "alone",
            "nothing": ("none", np.empty(0)),
            "flag": ("c", [True, False]),
        },
        {"c": ["p", "q"], "when": ("c", pd.date_range("2020", periods=2)), "layer": 4},
        {"nested": {"a": [1, None]}, "on": True},
    )
    run.save("all", dataset)
    xr.testing.assert_identical(run.load("all"), dataset)
    run.save("part", dataset["text"])
    xr.testing.assert_identical(run.load("part"), dataset["text"])
    with xr.open_dataset(next((run.path / "artifacts").glob("0000*")), engine="h5netcdf") as plain:
        assert (plain["when"] == dataset["when"]).all()


@given(
    arrays.arrays(st.sampled_from(["f4", ">f8", "i2", "u8", "?", "c8"]), arrays.array_shapes(min_dims=0, min_side=0))
)
def test_any_array_comes_back(run, array):
    run.save("x", array.T)
    np.testing.assert_array_equal(run.load("x"), array.T)


def test_a_bad_value_is_refused_and_a_damaged_file_is_named(run):
    with pytest.raises(TypeError, match="'thing'"):
        run.save("thing", object())
    run.save("x", np.arange(10_000))
    (file,) = (run.path / "artifacts").glob("*.h5")
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(OSError, match=file.name):
        run.load("x")


def test_a_figure_is_kept_as_pictures(run):
    run.save("plot", wb.views.heatmap(xr.DataArray(np.eye(2), dims=["up", "across"])))
    assert run.load("plot").png.startswith(b"\x89PNG")
    assert "across" in run.load("plot").svg


@pytest.mark.parametrize("dtype", ["float32", torch.bfloat16, np.float16, torch.int16, "uint8", bool])
def test_what_was_never_written_is_missing(run, dtype):
    array = run.memmap("m", (3, 2), dims=["row", "column"], dtype=dtype, coords={"column": ["a", "b"]})
    array[torch.tensor([0])] = torch.tensor([0.0, 1.0], requires_grad=True).bfloat16()
    array[2, 1] = 0
    expected = [[0, 1], [np.nan, np.nan], [np.nan, 0]]
    np.testing.assert_array_equal(wb.open_run(run.path).load("m"), expected)
    with pytest.raises(ValueError, match="read-only"):
        array[1][0] = 1
    run.close()
    with pytest.raises(RuntimeError, match="closed"):
        array[1] = 1
    with wb.Run(run.config, resume=True) as resumed:
        resumed.memmap("m", (3, 2), ["row", "column"], dtype, {"column": ["a", "b"]})[1:, 0] = np.ones(2)
    assert resumed.load("m").sel(column="a").values.tolist() == [0, 1, 1]
    np.testing.assert_array_equal(resumed.load("m", 0), expected)


def test_a_memmap_refuses_what_it_would_change(run):
    for dtype, value in (("float16", 1e6), ("uint8", 300), ("int32", 0.5)):
        with pytest.raises(ValueError, match="'m'"):
            run.memmap("m", 2, dtype=dtype)[0] = value
    with pytest.raises(OSError, match=r"needs 4,000\.0 TB on the disk"):
        run.memmap("huge", (10**8, 10**7))


def test_a_hook_fills_a_memmap_and_experiments_write_into_a_run(run, llama):
    ids, array = random_ids(2, 5), run.memmap("stream", (4, 2, 5, 64), ["layer", "sample", "position", "hidden"])
    hook = wb.Hook("post_mlp", lambda x, ctx: array.__setitem__((ctx.layer, ctx.samples), x))
    acts = wb.capture(llama, ids, "post_mlp", hooks=hook, to=run)
    np.testing.assert_array_equal(run.load("stream"), run.load("capture").wb.by_sample()["post_mlp"])
    wb.capture(llama, ids[:1], "post_mlp", to=run)
    wb.capture(llama, ids, "post_mlp", to=run, resume=True)
    wb.capture(llama, ids, "post_act", to=run.store("neurons"))
    xr.testing.assert_allclose(run.load("capture", 1), acts)
    out = wb.generate(llama, ids, capture="post_mlp", max_new_tokens=2, eos_token_id=None, to=run)
    assert run.load("generation")["new_token_id"].values.tolist() == out.token_ids
    xr.testing.assert_identical(run.load("generation")["post_mlp"], out.activations["post_mlp"])
    assert run.artifacts["name"].tolist() == ["stream", "capture", "capture", "neurons", "generation"]


def test_tables_with_pandas_own_types_are_saved(run):
    table = wb.list_runs().assign(kind=pd.Categorical(["a"]), gap=pd.array([None], "Int64"))
    run.save("table", table)
    saved = run.load("table").isel(index=0)
    assert (saved["attempt"], saved["kind"], saved["gap"].isnull()) == (0, "a", True)
    assert saved["started"].values == table["started"][0].tz_convert(None)


def test_a_reader_follows_the_index_as_it_grows(run):
    reader = wb.open_run(run.path)
    for version in range(3):
        assert len(reader.artifacts) == version
        run.save("x", version)
        assert reader.load("x") == version


def test_a_runs_repr_lists_what_it_holds_as_text(tmp_path):
    with wb.Run({"note": "<b>"}, root=tmp_path) as run:
        run.log(0, loss=1.0)
        run.save("spectrum", np.zeros(3))
    page = wb.open_run(run.path)._repr_html_()
    assert all(f"<td>{text}</td>" in page for text in ("finished", "&lt;b&gt;", "loss", "spectrum"))


def test_large_integers_in_a_memmap_with_gaps_are_not_rounded(run):
    with run.memmap("ids", 2, dtype="int64") as ids:
        ids[0] = 2**53 + 1
    with pytest.raises(ValueError, match="would round its integers"):
        run.load("ids").load()
