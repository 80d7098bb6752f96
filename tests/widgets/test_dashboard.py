import functools
import shutil
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
import xarray as xr

import workbench as wb
import workbench_widgets
from tests.widgets.trees import click, eventually, lines_of, nodes, plots, text_of
from workbench_widgets.charts import smoothed

Dashboard = functools.partial(workbench_widgets.Dashboard, interval=0.02)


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
    assert "lr=2, step 5<i>text" in text_of(dashboard.view)
    assert "not finite from step 5 in lr=2" in text_of(dashboard.view)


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


def test_a_run_seen_running_stays_when_it_ends(dashboard, tmp_path):
    with wb.Run({"lr": 1}, tmp_path / "runs") as run:
        run.log(0, loss=1)
        eventually(lambda: "running" in text_of(dashboard.legend))
        for lr in range(2, 8):  # as many as are shown by default
            wb.Run({"lr": lr}, tmp_path / "runs").close()
    eventually(lambda: text_of(dashboard.legend).count("finished") == 7)
    eventually(lambda: drawn(dashboard) == {"loss": {"lr=1": [1]}})


def test_the_interval_must_be_positive(tmp_path):
    with pytest.raises(ValueError, match="positive number of seconds"):
        Dashboard(tmp_path, interval=0)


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
        patch.setattr(wb, "find_runs", lambda _: 1 / 0)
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


def logged(root, config, **values):
    with wb.Run(config, root) as run:
        run.log(0, **values)
    return run


def drawn(dashboard, key="y"):
    """For each chart, the values or the colour of each run's line."""
    charts = [node for node in nodes(dashboard.view) if node["attributes"].get("role") == "figure"]
    return {
        chart["attributes"]["aria-label"]: {
            line["label"]: np.frombuffer(line["y"]).tolist() if key == "y" else line[key]
            for plot in plots([chart])
            for line in plot.get("lines", ())
        }
        for chart in charts
    }


def test_a_run_that_is_deleted_and_started_again_between_two_looks(dashboard, tmp_path):
    run = logged(tmp_path / "runs", {}, loss=5.0, gain=0.5)
    eventually(lambda: drawn(dashboard) == {"loss": {run.label: [5]}, "gain": {run.label: [0.5]}})
    dashboard.view.act("viewed", -1)
    dashboard._worker.wait()
    shutil.rmtree(run.path)
    logged(tmp_path / "runs", {}, gain=0.7, loss=9.0)
    dashboard.view.act("viewed", 1)
    eventually(lambda: drawn(dashboard) == {"loss": {run.label: [9]}, "gain": {run.label: [0.7]}})


def test_any_run_can_be_ticked_and_a_live_one_is_drawn_however_old(tmp_path):
    newest = range(27, 33)  # of 33 runs, six are drawn and thirty are listed
    with ExitStack() as stack:
        stack.enter_context(wb.Run({"seed": 1234560}, tmp_path)).log(0, loss=0)
        runs = [logged(tmp_path, {"seed": 1234560 + n}, loss=n) for n in range(1, 33)]
        dashboard = stack.enter_context(closing(Dashboard(tmp_path)))
        eventually(lambda: drawn(dashboard) == {"loss": {f"seed={1234560 + n}": [n] for n in (0, *newest)}})
        eventually(lambda: all(run.is_at_rest() for run in dashboard._following.runs[1:]))
        stack.enter_context(wb.Run(runs[0].config, tmp_path, resume=True))
        eventually(lambda: text_of(dashboard.legend).count("running") == 2)
        assert "seed=1234562" not in text_of(dashboard.legend)
        click(dashboard.legend, "List all 33 runs")
        eventually(lambda: "seed=1234562" in text_of(dashboard.legend))
        click(dashboard.legend, runs[1].label)
        eventually(lambda: list(drawn(dashboard)["loss"].values()) == [[n] for n in (0, 1, 2, *newest)])


def test_a_run_keeps_its_colour_through_ticks_and_a_restart(dashboard, tmp_path):
    with wb.Run({"lr": 3}, tmp_path / "runs") as first:  # it ends last, and sorts last by name
        first.log(0, loss=3)
        for lr in (2, 1):
            logged(tmp_path / "runs", {"lr": lr}, loss=lr)
    colours = dict(zip(["lr=3", "lr=2", "lr=1"], wb.views.LINE_COLOURS, strict=False))
    eventually(lambda: drawn(dashboard, "colour") == {"loss": colours})
    with closing(Dashboard(tmp_path / "runs")) as again:
        eventually(lambda: again.legend.tree)
        assert drawn(again, "colour") == {"loss": colours}
        click(again.legend, first.label)
        del colours["lr=3"]
        eventually(lambda: drawn(again, "colour") == {"loss": colours})


def test_a_chart_draws_the_layer_in_its_title(tmp_path):
    for layers in ([1, 3, 5, 7], [1, 3]):
        norm = xr.DataArray([10 * layer + len(layers) for layer in layers], {"layer": layers})
        logged(tmp_path, {"layers": len(layers)}, norm=norm)
    with closing(Dashboard(tmp_path)) as dashboard:
        eventually(lambda: drawn(dashboard) == {"norm": {"layers=4": [14], "layers=2": [12]}})
        assert [label for label, _ in dashboard.layer.options] == ["1", "3", "5", "7"]
        dashboard.layer.value = 7
        eventually(lambda: drawn(dashboard) == {"norm": {"layers=4": [74]}})
        assert "layer 7, 74 at step 0 in layers=4" in text_of(dashboard.view)
        assert "Not drawn, with no layer 7: layers=2." in text_of(dashboard.view)


def test_a_log_scale_says_what_it_leaves_out(dashboard, tmp_path):
    with wb.Run({}, tmp_path / "runs") as run:
        for step, loss in enumerate([1, 0, 2]):
            run.log(step, loss=loss)
    eventually(lambda: drawn(dashboard) == {"loss": {run.label: [1, 0, 2]}})
    click(dashboard.view, "Log scale for loss")
    eventually(lambda: "Not drawn: 1 value at or below 0" in text_of(dashboard.view))
    np.testing.assert_array_equal(drawn(dashboard)["loss"][run.label], [1, np.nan, 2])


def test_a_deleted_run_and_a_cut_log_are_marked_and_leave_the_others(tmp_path):
    runs = [logged(tmp_path, {"n": n}, norm=xr.DataArray([n], {"layer": [0]})) for n in range(4)]
    with closing(Dashboard(runs)) as dashboard:
        eventually(lambda: len(drawn(dashboard).get("norm", ())) == 4)
        shutil.rmtree(runs[0].path)
        (log,) = runs[1].path.glob("log/*")
        log.chmod(0o644)
        log.write_bytes(log.read_bytes()[:99])
        eventually(lambda: text_of(dashboard.legend) == "n=3finishedn=2finishedn=1finisheddamagedn=0deleted")
        eventually(lambda: drawn(dashboard) == {"norm": {"n=2": [2], "n=3": [3]}})


def test_saved_holds_until_a_change_and_outlasts_running_the_same_cell_again(tmp_path):
    runs = [logged(tmp_path, {"lr": lr}, loss=1, gain=2, rate=3) for lr in (1, 2)]
    with closing(Dashboard(tmp_path, ["loss", "gain"])) as first:
        eventually(lambda: first.legend.tree)
        for change in (
            lambda: [first.view.act("remove", "gain") for _ in "twice"],
            lambda: setattr(first.add, "value", "rate"),
            lambda: click(first.view, "Log scale for loss"),
            lambda: click(first.legend, runs[0].label),
            lambda: setattr(first.smoothing, "value", 0.5),
        ):
            first.save()
            assert first.note.text == "Saved in dashboard.json"
            change()
            assert first.note.text == "Changes not saved"
        first.save()
    with closing(Dashboard(tmp_path, ["loss", "gain"])) as same, closing(Dashboard(tmp_path, "gain")) as other:
        eventually(lambda: drawn(same) == {"loss": {"lr=2": [1]}, "rate": {"lr=2": [3]}})
        assert (same.note.text, same.restore.layout.display) == ("Saved in dashboard.json", "none")
        assert (other.charts, other.restore.layout.display) == (["gain"], None)
        other.restore.click()
        assert (other.charts, other.note.text) == (["loss", "rate"], "Saved in dashboard.json")
