import numpy as np
import pytest
import xarray as xr

import workbench as wb


def test_a_sweep_records_a_failure_goes_on_and_skips_what_is_done():
    calls, broken = [], {(2, 1)}

    def train(run):
        case = run.config["optimizer"]["lr"], run.repeat
        calls.append(case)
        run.log(0, loss=case[0])
        if case in broken:
            raise RuntimeError("diverged")
        return {"score": 10 * case[0], "curve": np.ones(2)}

    arguments = train, {"optimizer": {"lr": 0, "beta": 9}}, {"optimizer.lr": [1, 2, 3]}
    with pytest.warns(UserWarning, match="diverged"):
        table = wb.sweep(*arguments, repeats=2)
    assert table["status"].tolist() == ["finished"] * 3 + ["failed"] + ["finished"] * 2
    assert table["error"][3] == "RuntimeError: diverged"
    broken.clear()
    table = wb.sweep(*arguments, repeats=2)
    assert calls[6:] == [(2, 1)]
    assert (table["score"] == 10 * table["optimizer.lr"]).all()
    assert (len(table), len(wb.list_runs()), set(table["optimizer.beta"])) == (6, 7, {9})


def test_an_interrupt_stops_a_sweep_and_it_can_be_resumed():
    def train(run):
        run.log(int(run.is_resumed), x=1)
        if not run.is_resumed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wb.sweep(train, {}, {"a": [1]})
    assert wb.list_runs()["status"].tolist() == ["interrupted"]
    assert wb.sweep(train, {}, {"a": [1]}, resume=True)[["status", "attempt", "step"]].values.tolist() == [
        ["finished", 0, 1]
    ]
    with pytest.raises(ValueError, match="must list the values"):
        wb.sweep(train, {}, {"model": "gpt2"})


def test_runs_line_up_and_a_damaged_one_is_marked():
    assert wb.list_runs().empty
    for lr, steps in ((0.1, [0, 1]), (0.2, [1, 2]), (0.3, [])):
        with wb.Run({"lr": lr, "name": "same"}) as run:
            for step in steps:
                run.log(step, loss=lr + step, lr=-lr, vector=[lr] * (step + 1))
    (run.path / "run.json").write_text("{")
    table = wb.list_runs()
    assert table["status"].tolist() == ["finished", "finished", "damaged"]
    assert table.loc[1, ["lr", "last.lr", "config.name", "loss"]].tolist() == [0.2, -0.2, "same", 2.2]
    history = wb.histories(table[:2])
    np.testing.assert_array_equal(history["loss"].T, [[0.1, 1.1, np.nan], [np.nan, 1.2, 2.2]])
    np.testing.assert_array_equal(history["vector"].sel(step=1), [[0.1, 0.1, np.nan], [0.2, 0.2, np.nan]])
    assert history["config.lr"].values.tolist() == [0.1, 0.2]
    figure = wb.views.history_lines(history["loss"])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["config.lr=0.1", "config.lr=0.2"]
    assert figure.axes[0].lines[1].get_xdata().tolist() == [1, 2]


def test_a_result_may_hold_gaps_dicts_and_datasets():
    result = {"best": None, "test": {"loss": np.float32(2)}, "data": xr.Dataset({"x": 1}), 3: [1, 2]}
    table = wb.sweep(lambda run: result, {}, {"a": [1]})
    assert table.loc[0, ["status", "test.loss"]].tolist() == ["finished", 2]
    assert wb.open_run(table["path"][0]).artifacts["name"].tolist() == ["data", "3"]
    with pytest.warns(UserWarning, match="closed its run"):
        wb.sweep(lambda run: run.close() or {"score": 1}, {}, {"a": [2]})


def test_a_grid_over_a_credential_is_refused_and_one_over_a_doubtful_value_is_run():
    with pytest.raises(ValueError, match="taken for a credential"):
        wb.sweep(print, {}, {"api_key": ["one", "two"]})
    table = wb.sweep(lambda run: {"guess": run.config["secret"]}, {}, {"secret": ["gold", "moon"]})
    assert table[["secret", "guess"]].values.tolist() == [["<hidden>", "gold"], ["<hidden>", "moon"]]
    assert table["name"].nunique() == 2
