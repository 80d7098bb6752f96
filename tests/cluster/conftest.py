import dask
import pytest
import torch
from distributed import Client, LocalCluster

import workbench as wb
from tests.tiny import tiny_model
from workbench.cluster.models import ModelSender


@pytest.fixture(scope="package")
def client(tmp_path_factory):
    """Two processes of two threads, whose working directory is not a test's."""
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=False,  # or Dask raises the level of pytest's own handler, and later tests see no logs
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="package")
def model():
    return wb.load(tiny_model("llama", num_hidden_layers=2))


@pytest.fixture
def checkpoint(tmp_path):
    """A model that no worker has met."""
    tiny_model("llama", seed=sum(tmp_path.name.encode()), num_hidden_layers=2).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sent(monkeypatch):
    """The size of each tensor that is sent to a worker."""
    sizes, values = [], ModelSender.values

    def counted(self, name):
        sizes.append(len(data := values(self, name)))
        return data

    monkeypatch.setattr(ModelSender, "values", counted)
    return sizes


@pytest.fixture
def rows():
    """Forty samples of 1 to 30 tokens."""
    lengths = torch.randint(1, 31, (40,), generator=torch.Generator().manual_seed(1)).tolist()
    return [
        torch.randint(3, 120, (n,), generator=torch.Generator().manual_seed(i)).tolist() for i, n in enumerate(lengths)
    ]
