"""Workers that are threads of the client's own process, and so share all that a module keeps."""

import dask
import pytest
import xarray as xr
from distributed import Client

import workbench as wb

OPTIONS = {
    "processes": False,
    "protocol": "tcp",
    "host": "127.0.0.1",
    "dashboard_address": None,
    "set_as_default": False,
}
OPTIONS["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def threads():
    with Client(n_workers=2, threads_per_worker=2, **OPTIONS) as client:
        yield client


def test_threads_give_what_one_does(threads, model, rows, tmp_path):
    scheduler = dask.config.get("scheduler", None)
    for hook in (wb.ablate("post_act", neurons=3), wb.Hook("post_mlp", lambda x, _: x * 2)):
        with wb.PrecomputeContext(hooks=hook).attach(model):
            there = wb.capture(
                model, iter(rows), "logits", to=tmp_path, overwrite=True, client=threads, batch_tokens=60
            )
            xr.testing.assert_allclose(there, wb.capture(model, rows, "logits"), atol=5e-5)
    table = wb.sweep(
        lambda run: {"y": 2 * run.config["x"]}, {}, {"x": [3, 1, 2]}, root=tmp_path / "runs", client=threads
    )
    assert table["y"].tolist() == [6, 2, 4]
    assert dask.config.get("scheduler", None) == scheduler


def test_a_sweep_wakes_an_adaptive_cluster(tmp_path):
    with Client(n_workers=0, threads_per_worker=1, **OPTIONS) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        assert wb.sweep(lambda run: {"y": 1}, {}, {"x": [1, 2]}, root=tmp_path, client=client)["y"].tolist() == [1, 1]
