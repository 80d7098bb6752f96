import functools
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import workbench as wb
from tests.tiny import tiny_model

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Tiny models gain nothing from a second thread, and threads that wait on a busy machine slow everything down.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@functools.cache
def _pretrained(name):
    return wb.load(name)


@pytest.fixture
def gpt2():
    return _pretrained("openai-community/gpt2")


@pytest.fixture
def own_visualizers():
    """The visualizers that a test registers are gone after it."""
    with mock.patch.dict(wb.views.registry._registered):
        yield


@pytest.fixture
def as_a_reader(gpt2, own_visualizers, tmp_path, monkeypatch):
    """For documented examples: they run in an empty folder, and a plain load of GPT-2 gives the shared model."""
    load = wb.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        wb, "load", lambda name, **more: gpt2 if name == gpt2.name_or_path and not more else load(name, **more)
    )


@pytest.fixture
def smollm():
    return _pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def llama():
    return wb.load(tiny_model("llama"))


@pytest.fixture(params=["gpt2", "opt", "gpt_neox", "llama"])
def family(request):
    return wb.load(tiny_model(request.param))
