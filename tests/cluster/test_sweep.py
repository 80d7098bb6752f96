import os
import signal
import tempfile

import pandas as pd
import pytest
import torch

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


def test_a_run_whose_worker_dies_is_tried_again_and_then_given_up(client, tmp_path, monkeypatch):
    def fatal(run):
        if run.config["deaths"] > len(run.history().get("step", ())):
            run.log(run.config["deaths"] * int(run.is_resumed), alive=1)
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 1)
    with pytest.warns(UserWarning, match="each worker that tried it died"):
        table = wb.sweep(fatal, {}, {"deaths": [9, 1, 0]}, root=tmp_path, resume=True, client=client)
    assert table["status"].tolist() == ["killed", "finished", "finished"]
    assert len(wb.list_runs(tmp_path)) == 3
    client.wait_for_workers(2)
