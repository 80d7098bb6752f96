"""These come last, so that no worker has to import torch a second time."""

import os
import signal

import dask
import pytest

import workbench as wb
from tests.cluster.test_capture import assert_same, assert_tidy
from workbench.store.drop_box import DropBox


def test_a_killed_worker_costs_only_its_shards_in_progress(client, model, rows, tmp_path, monkeypatch):
    def write_and_die(self, piece, write=DropBox.write):
        written = write(self, piece)
        with (tmp_path / "written").open("a") as file:
            file.write(f"{int(piece['sample'][0])}\n")
        if 20 in piece["sample"] and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    monkeypatch.setattr("workbench.store.writer.DropBox", type("FatalBox", (DropBox,), {"write": write_and_die}))
    acts = wb.capture(model, rows, "post_mlp", to=tmp_path / "acts", client=client, batch_tokens=60)
    assert_same(acts, wb.capture(model, rows, "post_mlp"))
    assert_tidy(tmp_path / "acts")
    written = (tmp_path / "written").read_text().split()
    assert 1 <= len(written) - len(set(written)) <= 4  # the worker has two threads, and a result or two on their way
    client.wait_for_workers(2)


def test_a_run_whose_worker_dies_is_tried_again_and_then_given_up(client, tmp_path):
    def fatal(run):
        if run.config["deaths"] > len(run.history().get("step", ())):
            run.log(run.config["deaths"] * int(run.is_resumed), alive=1)
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        pytest.warns(UserWarning, match="each worker that tried it died"),
    ):
        table = wb.sweep(fatal, {}, {"deaths": [9, 1, 0]}, root=tmp_path, resume=True, client=client)
    assert table["status"].tolist() == ["killed", "finished", "finished"]
    assert len(wb.list_runs(tmp_path)) == 3
    client.wait_for_workers(2)
