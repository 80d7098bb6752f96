"""benchmarks/gpu.py, on toys. Its offloaded models compute on the CPU, since streaming to a GPU takes CUDA itself."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, OlmoeConfig

from tests.tiny import small_config, tiny_model

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))

import gpu
from on_gpu import bench

TOYS = bench.Bench(
    device="gpu",
    streaming_device="cpu",
    repeats=1,
    workflows=["score: answers", "generate: sampling"],
    llama=small_config(LlamaConfig, num_hidden_layers=2, initializer_range=0.1),
    rows=6,
    longest=20,
    batch_tokens=[48],
    prompts=3,
    new_tokens=3,
    largest=bench.opt(64, 4, vocab_size=128, max_position_embeddings=32),
    most_memory=200_000,
    medium=bench.opt(64, 4, vocab_size=128, max_position_embeddings=32),
    experts=small_config(OlmoeConfig, num_hidden_layers=2),
    offloaded_tokens=3,
)


@pytest.mark.parametrize("name", gpu.PARTS)
def test_a_part_finds_the_results_equal(name, tmp_path, capsys):
    gpu.PARTS[name][0](TOYS, tmp_path)
    assert "| --- |" in capsys.readouterr().out


def test_the_checks_refuse_other_results():
    model, prompts = tiny_model("llama"), torch.tensor([[5, 6, 7]])
    worst = model(prompts).logits[0, -1].argmin().item()
    with pytest.raises(AssertionError, match="chose a token"):
        bench.check_greedy("It", model, prompts, [[worst]], 1)
    with pytest.raises(AssertionError, match="differs by"):
        bench.check_close("It", torch.eye(3), torch.eye(3).flip(0), bench.ROUNDING_IN_16_BITS)


def test_a_part_that_fails_dies_or_hangs_is_reported_and_the_rest_go_on(capfd):
    parts = {
        "raises": (lambda *_: 1 / 0, 60),
        "dies": (lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60),
        "hangs": (lambda *_: threading.Event().wait(), 0.01),
        "works": (lambda *_: None, 60),
    }
    assert not gpu.run(parts, TOYS, "fork")
    printed = capfd.readouterr()
    assert "ZeroDivisionError" in printed.err
    for row in ("raises | failed", "dies | killed by signal 9", "hangs | stopped at its limit", "works | passed"):
        assert row in printed.out
    assert gpu.run({"works": parts["works"]}, TOYS, "fork")
