"""Replayed steps give what ordinary ones do. On a CPU, a tape of torch's operations stands in for CUDA's graph."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xarray as xr

import workbench as wb
from tests.devices.tape import use_tapes
from tests.tiny import random_ids, tiny_model
from workbench.decoding import cache, graphs, sharing
from workbench.features.dictionary import Dictionary


class Bench:
    """`counts` has the number of replays of each graph."""

    def __init__(self, device, monkeypatch):
        self.device, self.counts, self._patch = device, [], monkeypatch
        monkeypatch.setenv("WORKBENCH_CUDA_GRAPHS", "1")
        if device != "cuda":
            use_tapes(monkeypatch)
        self._make = graphs.make
        monkeypatch.setattr(graphs, "make", self._counted)
        monkeypatch.setattr(cache, "_AHEAD_ELSEWHERE", cache._AHEAD_ON_CPU)
        monkeypatch.setattr(sharing, "LEAST_SPARED", 32)
        monkeypatch.setattr(sharing, "LEAST_SPARED_ELSEWHERE", 32)

    def _counted(self, work, device):
        result, replay = self._make(work, device)
        self.counts.append(0)

        def counted():
            self.counts[-1] += 1
            replay()

        return result, counted

    def model(self, kind="llama", **config):
        model = wb.load(tiny_model(kind, **config), device=self.device)
        wb.generate(model, [[5, 6]], max_new_tokens=9, eos_token_id=None)  # its check makes a graph of its own
        self.counts.clear()
        return model

    def compare(self, model, prompts, hooks=None, **options):
        options = {"max_new_tokens": 12, "eos_token_id": None, "log_probs": True} | options
        found = wb.generate(model, prompts, hooks, **options)
        with self._patch.context() as patch:
            patch.setattr(graphs, "are_available", lambda _: False)
            expected = wb.generate(model, prompts, hooks, **options)
        assert found.token_ids == expected.token_ids
        np.testing.assert_allclose(*(np.concatenate(each.log_probs) for each in (found, expected)), atol=1e-4)
        if "capture" in options:
            xr.testing.assert_allclose(found.activations, expected.activations, atol=1e-4)
        return found


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def bench(request, monkeypatch):
    return Bench(request.param, monkeypatch)


def ragged(rows, prefix=0):
    start = random_ids(1, prefix, seed=9)[0].tolist()
    return [start + ids[: 2 + row % 7].tolist() for row, ids in enumerate(random_ids(rows, 9))]


def direction(seed):
    return torch.randn(64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("prefix", [0, 20])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mistral", "gemma2", "qwen3"])
def test_families_with_windows_and_prefixes(bench, kind, prefix):
    bench.compare(bench.model(kind), ragged(3, prefix), wb.steer("post_mlp", direction(0), layers=1))
    assert bench.counts == [10]


def test_edits_follow_the_positions_and_the_samples(bench):
    model = bench.model()
    reference = wb.capture(model, ragged(4), "post_act")
    edits = [
        wb.steer("post_mlp", direction(1), strength=[0.1, -0.2, 0.3, 0.0, 0.5], positions="response"),
        wb.steer("pre_mlp", direction(2).to(bench.device), positions=[-1, 9, 12]),
        wb.ablate("attn_weighted_values", heads=[(0, 1), (3, 2)]),
        wb.ablate("post_act", neurons=range(9), method="mean", reference=reference),
        wb.steer(sae := wb.Features(Dictionary.random(64, 80, k=4), "post_attn", 2), features=3, positions=[1, 11]),
        wb.clamp(sae, features=[7], value=0.5),
    ]
    capture = ["post_mlp", "key_states", "unreduced_loss", "model.layers.1.mlp.up_proj"]
    bench.compare(model, ragged(5), edits, capture=capture, batch_size=3, do_sample=True, seed=1)
    assert sum(bench.counts) > 15


def test_rows_leave_and_join_and_the_cache_grows(bench):
    options = {"max_new_tokens": 50, "eos_token_id": list(range(4, 12)), "do_sample": True, "seed": 0}
    found = bench.compare(bench.model(), ragged(60), batch_size=40, capture="logits", **options)
    assert len(set(map(len, found.token_ids))) > 10
    assert 1 < len(bench.counts) < sum(bench.counts) / 4


def test_code_that_could_tell_sees_every_step(bench):
    model, calls = bench.model(), []
    resampling = wb.ablate("post_act", 1, method="resample", reference=wb.capture(model, random_ids(4, 24), "post_act"))
    bench.compare(model, ragged(2), resampling)
    bench.compare(model, ragged(2), capture="attn_probs")
    bench.compare(model, ragged(1), wb.Hook("post_mlp", lambda x, ctx: calls.append(1), layers=0, tokenwise=True))
    with model.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        bench.compare(model, ragged(1))
    with ThreadPoolExecutor() as background:
        background.submit(bench.compare, model, ragged(1)).result()
    assert len(calls) == 4 * 12
    assert not bench.counts


def test_a_model_that_reads_values_in_a_pass_is_not_replayed(bench):
    bench.compare(bench.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), ragged(2))
    assert not bench.counts
    assert torch.rand(2, device=bench.device).isfinite().all()
