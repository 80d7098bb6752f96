import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr

import workbench as wb
from workbench.runs import writer

TEXTS = ["", "a\0", "\ud83d", "line\nbreak", "日本語" * 200, "NaN"]


def live_and_sealed(run, *names):
    live = run.history(*names).load()
    run.close()
    xr.testing.assert_identical(live, wb.open_run(run.path).history(*names))
    return live


def test_scalars_tensors_and_text_are_snapshots(run):
    weight = torch.zeros(2, 3, requires_grad=True)
    for step, text in enumerate(TEXTS):
        run.log(step, {"train/loss": weight.sum(), "": text}, count=2**60 + step, weight=weight.bfloat16(), ok=True)
        weight.data += 1
    history = live_and_sealed(run)
    assert history["train/loss"].values.tolist() == [0, 6, 12, 18, 24, 30]
    assert history[""].values.tolist() == TEXTS
    assert history["count"].values.tolist() == [2**60 + step for step in range(6)]
    assert history["weight"].dims == ("step", "weight_dim0", "weight_dim1")
    assert history["weight"].isel(step=[4, 1, 4], weight_dim1=0).values.tolist() == [[4, 4], [1, 1], [4, 4]]
    assert (np.diff(history["time"]) >= np.timedelta64(0, "s")).all()


def test_uneven_values_line_up_with_nan(run):
    run.log(0, a=[1, 2], b=xr.DataArray([1.0, 2.0], {"word": ["x", "y"]}), layer=1, time=3)
    run.log(5, a=[3, 4, 5], note="hi", c=xr.DataArray([7], {"layer": [4]}))
    run.log(7, b=xr.DataArray([3.0], {"word": ["z"]}), layer=0.5)
    history = live_and_sealed(run)
    np.testing.assert_array_equal(history["a"], [[1, 2, np.nan], [3, 4, 5], [np.nan] * 3])
    assert history["b"].sel(step=7).dropna("word").to_series().to_dict() == {"z": 3}
    assert history["note"].isnull().values.tolist() == [True, False, True]
    assert history["c"].sel(step=5, layer_=4) == 7
    assert run.history("layer")["layer"].to_series().to_dict() == {0: 1, 7: 0.5}
    with pytest.raises(KeyError, match="Did you mean 'note'"):
        run.history("nope")


@pytest.mark.parametrize("value", [None, object(), {"a": 1}, [[1], [2, 3]], [1, "a"], 2**70, "text", [1.0], b"x"])
def test_a_bad_value_is_refused_by_name_with_the_rest_of_its_call(run, value):
    run.log(0, loss=1.0)
    with pytest.raises((TypeError, ValueError), match="'loss'"):
        run.log(1, other=2, loss=value)
    run.log(2, other="may be text")
    assert run.history()["step"].values.tolist() == [0, 2]


def test_values_that_change_shape_or_labels_at_each_step_share_a_variable(run):
    for step in range(40):
        size = step * 7 % 20
        top = xr.DataArray([step, -step], {"word": [f"w{step}", "the"]})
        run.log(step, losses=np.arange(size) + 0.5, words=np.array(TEXTS[: step % 7], object), top=top)
    history = live_and_sealed(run)
    for step in range(40):
        assert history["losses"][step].dropna("losses_dim0").values.tolist() == [n + 0.5 for n in range(step * 7 % 20)]
        assert history["words"][step].dropna("words_dim0").values.tolist() == TEXTS[: step % 7]
        assert history["top"][step].dropna("word").to_series().to_dict() == {f"w{step}": step, "the": -step}
    assert run.records("losses")["step"].values.tolist() == list(range(40))
    with xr.open_dataset(next((run.path / "log").iterdir()), engine="h5netcdf") as plain:
        assert [array.attrs["series"] for array in plain.data_vars.values()] == ["losses", "words", "top"]


def test_shards_open_in_plain_xarray(run):
    run.log(3, loss=0.5, text="hi", vector=[1, 2])
    run.close()
    (shard,) = (run.path / "log").iterdir()
    with xr.open_dataset(shard, engine="h5netcdf") as plain:
        found = {array.attrs["series"]: array.values.tolist() for array in plain.data_vars.values()}
        assert found == {"loss": [0.5], "text": ["hi"], "vector": [[1, 2]]}
        assert plain["step0"].values.tolist() == [3]


def test_a_failure_in_the_background_surfaces_and_loses_nothing(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    run, large = wb.Run({}), np.zeros(7_000_000, np.uint8)  # each fills a journal
    with monkeypatch.context() as patch:
        patch.setattr(writer, "seal", full)
        with pytest.raises(OSError, match="No space left"):
            [run.log(step, x=step, large=large) for step in range(20)]
        with pytest.raises(OSError, match="No space left"):
            run.close()
    assert run.status == "failed"
    with wb.Run({}, resume=True) as resumed:
        assert resumed.history("x")["x"].values.tolist() == list(range(run.info["step"] + 1))


def test_resuming_in_the_same_process_takes_over():
    first = wb.Run({})
    first.log(0, x=1)
    with wb.Run({}, resume=True) as second:
        second.log(1, x=2)
    with pytest.raises(RuntimeError, match="closed"):
        first.log(2, x=3)
    assert second.history()["x"].values.tolist() == [1, 2]


def test_the_end_of_a_script_finishes_a_run_whatever_was_imported_first():
    code = "import weakref; weakref.finalize(int, int); import workbench as wb; run = wb.Run({}); run.log(0, x=1)"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr
    assert wb.list_runs()["status"].tolist() == ["finished"]


def test_masked_values_are_missing_and_long_floats_are_kept(run):
    run.log(0, masked=np.ma.array([1, 2], mask=[0, 1]), long=np.longdouble(0.5))
    np.testing.assert_array_equal(run.history()["masked"], [[1, np.nan]])
    assert run.history()["long"] == 0.5
