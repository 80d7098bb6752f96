import threading

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.widgets.trees import click, eventually, lines_of, plots, text_of
from workbench_widgets import Dashboard
from workbench_widgets.charts import smoothed


@pytest.fixture
def dashboard(tmp_path):
    dashboard = Dashboard(tmp_path / "runs")
    yield dashboard
    dashboard.close()
    assert "workbench-panel" not in [thread.name for thread in threading.enumerate()]


def test_new_runs_and_series_appear_by_themselves(dashboard, tmp_path):
    eventually(lambda: "Waiting for a run" in text_of(dashboard.view))
    with wb.Run({"lr": 1}, tmp_path / "runs") as first, wb.Run({"lr": 2}, tmp_path / "runs") as second:
        first.log(0, loss=3.0)
        eventually(lambda: plots(dashboard.view))
        counts = xr.DataArray([[1, 3], [2, 2]], {"layer": [0, 1], "bin": [-1.0, 1.0]})
        second.log(5, loss=float("nan"), counts=counts, norm=counts[:, 0], sample="<i>text")
        second.log(4, loss=2.0)
        eventually(lambda: len(plots(dashboard.view)) == 3 and len(plots(dashboard.view)[0]["lines"][1]["y"]))
    loss, histogram, norm = plots(dashboard.view)
    assert sorted(lines_of(loss)) == [([0], [3]), ([4], [2])]
    assert np.frombuffer(histogram["values"], "<f4").tolist() == [0.75, 0.25]
    assert lines_of(norm) == [([5], [1]), ([5], [2])]
    assert "not finite from step 5 in lr=2" in text_of(dashboard.view)
    assert "<i>text" in text_of(dashboard.view)


def test_thinning_keeps_spikes_and_the_choice_of_charts_is_saved(dashboard, tmp_path):
    with wb.Run({}, tmp_path / "runs") as run:
        for step in range(20_000):
            run.log(step, loss={7777: 50, 12345: 0.01}.get(step, 1.0), other=0)
    eventually(lambda: "at step 19999" in text_of(dashboard.view))
    click(dashboard.view, "Remove the chart other")
    click(dashboard.view, "Log scale for loss")
    dashboard.smoothing.value = 0.5
    dashboard.save()
    again = Dashboard(run)
    (plot,) = eventually(lambda: plots(again.view))
    again.close()
    (steps, raw), (_, smooth) = lines_of(plot)
    assert (plot["log"], max(raw), min(raw), max(smooth)) == (True, 50, 0.01, pytest.approx(25.5))
    assert len(steps) < 1300


def test_it_rests_once_its_output_is_cleared(dashboard):
    for change in (1, -1):
        dashboard.view.act("viewed", change)
    eventually(lambda: "workbench-panel" not in [thread.name for thread in threading.enumerate()])


def test_smoothing_is_a_weighted_mean_of_the_past():
    values = np.random.default_rng(0).random(20)
    expected = [np.average(values[: i + 1], weights=0.8 ** np.arange(i, -1, -1)) for i in range(20)]
    np.testing.assert_allclose(smoothed(values, 0.8), expected)


def test_a_run_seen_running_stays_when_it_ends(dashboard, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench_widgets.dashboard._MOST_RUNS", 1)
    with wb.Run({"lr": 1}, tmp_path / "runs"):
        eventually(lambda: "running" in text_of(dashboard.legend))
        wb.Run({"lr": 2}, tmp_path / "runs").close()
    eventually(lambda: text_of(dashboard.legend).count("finished") == 2)


def test_a_run_that_cannot_be_read_is_marked_and_the_others_are_drawn(tmp_path, monkeypatch):
    for lr in (1, 2):
        with wb.Run({"lr": lr}, tmp_path) as run:
            run.log(0, loss=lr)
    kind = type(wb.open_run(run.path))
    history = kind.history

    def read(self, name):
        if self.config["lr"] == 2:
            raise OSError("gone")
        return history(self, name)

    monkeypatch.setattr(kind, "history", read)
    dashboard = Dashboard(tmp_path)
    eventually(lambda: "damaged" in text_of(dashboard.legend))
    assert lines_of(plots(dashboard.view)[0]) == [([0], [1])]
    dashboard.close()


def test_an_error_goes_once_it_has_passed(dashboard, tmp_path, monkeypatch, shown_errors):
    with monkeypatch.context() as patch:
        patch.setattr(dashboard, "_look", lambda: 1 / 0)
        eventually(lambda: dashboard.errors.text)
    wb.Run({}, tmp_path / "runs").close()
    eventually(lambda: not dashboard.errors.text)


def test_a_complex_series_says_which_part_is_drawn(dashboard, tmp_path):
    with wb.Run({}, tmp_path / "runs") as run:
        run.log(0, modes=np.array([1 + 2j, 3j]))
    (plot,) = eventually(lambda: plots(dashboard.view))
    assert np.frombuffer(plot["values"], "<f4").tolist() == [1, 0]
    assert "real part" in text_of(dashboard.view)


def test_a_run_that_diverges_is_marked_and_does_not_set_the_scale(tmp_path):
    for lr, losses in ((1, [3, 2, 1, 1]), (99, [3, 1e9, np.inf, np.nan])):
        with wb.Run({"lr": lr}, tmp_path) as run:
            for step, loss in enumerate(losses):
                run.log(step, loss=loss)
                if loss == np.inf:
                    run.log(step, {"non_finite/layer": 1, "non_finite/where": "gradients"})
    dashboard = Dashboard(wb.list_runs(tmp_path))
    eventually(lambda: "not finite at step 2" in text_of(dashboard.legend))
    (plot,) = plots(dashboard.view)
    assert [line.get("diverged", False) for line in plot["lines"]] == [False, True]
    assert "not finite from step 2 in lr=99" in text_of(dashboard.view)
    dashboard.close()
