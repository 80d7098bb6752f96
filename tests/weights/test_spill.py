"""The temporary copy of weights lasts as long as the model that reads it, and no longer."""

import gc
import os
import tempfile

import pytest
import torch

import workbench as wb
from tests.tiny import random_ids, tiny_model
from tests.weights.spilled import spilled_sizes

IDS = random_ids(2, 5)


@pytest.fixture(autouse=True)
def _temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_there_is_no_name_that_a_killed_process_could_leave_behind(tmp_path):
    model = wb.offload(tiny_model("llama"), 200_000, device="cpu")
    [size] = spilled_sizes(tmp_path)
    assert size >= model.offloading.streamed
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@torch.no_grad()
def test_a_forked_child_reads_the_weights_and_cannot_take_them_away(tmp_path):
    expected, model = tiny_model("llama")(IDS).logits, wb.offload(tiny_model("llama"), 200_000, device="cpu")
    if not (child := os.fork()):
        status = 1
        try:
            is_same = torch.equal(model(IDS).logits, expected)
            del model
            gc.collect()
            status = int(not is_same or bool(spilled_sizes(tmp_path)))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(model(IDS).logits, expected)
