import os
import tempfile

import pandas as pd
import pytest
import torch
from distributed import SchedulerPlugin, get_worker

import workbench as wb


def train(run):
    torch.manual_seed(run.repeat)
    run.log(0, loss=float(torch.rand(())))
    if run.config["lr"] == 2 and run.repeat:
        raise RuntimeError("diverged")
    return {"score": run.config["lr"] * float(torch.rand(())), "curve": torch.ones(2)}


def test_a_sweep_on_workers_equals_one_process(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = []
    for root, where in (("there", client), ("here", None), ("there", client)):
        with pytest.warns(UserWarning, match="diverged"):
            tables.append(wb.sweep(train, {"model": "m"}, {"lr": [3, 2, 1]}, repeats=2, root=root, client=where))
    there, here, again = (table.drop(columns=["started", "ended", "path"]) for table in tables)
    pd.testing.assert_frame_equal(there.drop(columns="attempt"), here.drop(columns="attempt"))  # repeats race for those
    assert again[["lr", "repeat"]].values.tolist() == [[lr, repeat] for lr in (3, 2, 1) for repeat in (0, 1)]
    assert (again["attempt"] != there["attempt"]).tolist() == (there["status"] == "failed").tolist()
    assert len(wb.list_runs("there")) == 7
    assert all(file.is_dir() for file in (tmp_path / "there").iterdir())


def test_a_function_takes_its_model_along_but_not_attached_hooks(client, model, tmp_path):
    def score(run):
        return {"score": float(wb.capture(model, [3, run.config["token"]], "logits")["logits"].sum())}

    there, here = (wb.sweep(score, {}, {"token": [4, 5]}, root=tmp_path / str(not c), client=c) for c in (client, None))
    assert there["score"].tolist() == pytest.approx(here["score"].tolist())
    with (
        wb.PrecomputeContext(hooks=wb.ablate("mlp_residual")).attach(model),
        pytest.raises(ValueError, match="Attach them inside"),
    ):
        wb.sweep(score, {}, {"token": [6]}, root=tmp_path, client=client)


def test_a_worker_that_does_not_see_the_root_says_so(client, tmp_path, monkeypatch):
    def seen_only_here(make=tempfile.NamedTemporaryFile, **options):
        file = make(**options, delete=False)
        os.remove(file.name)  # noqa: PTH107
        return file

    monkeypatch.setattr(tempfile, "NamedTemporaryFile", seen_only_here)
    with pytest.raises(OSError, match=r"does not see the folder .*same path"):
        wb.sweep(train, {}, {"lr": [1]}, root=tmp_path, client=client)
    assert list(tmp_path.iterdir()) == []


def test_a_run_is_tied_to_a_worker_that_has_no_other(client, tmp_path):
    """Or it would be blamed when that other one kills the worker."""

    def look(run):
        held = list(get_worker().state.all_running_tasks)
        return {"held": len(held), "key": get_worker().get_current_task(), "worker": get_worker().address}

    class Restrictions(SchedulerPlugin):
        def transition(self, key, start, finish, *_, **__):
            if finish == "processing":
                allowed[key] = client.cluster.scheduler.tasks[key].worker_restrictions

    allowed = {}
    client.cluster.scheduler.add_plugin(Restrictions(), name="restrictions")
    try:
        table = wb.sweep(look, {}, {"n": range(6)}, root=tmp_path, client=client)
    finally:
        client.cluster.scheduler.remove_plugin("restrictions")
    assert table["held"].tolist() == [1] * 6
    assert [allowed[key] for key in table["key"]] == [{worker} for worker in table["worker"]]
