"""What cannot fit is refused before the work, with its size, and what fits is not. The free amounts are made up."""

import gc
import re
import tempfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import xarray as xr
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig

import workbench as wb
from tests.experiments.capture.test_capture import count_tokens
from tests.tiny import random_ids, tiny_model
from workbench import room

LONG = random_ids(1, 250)[0].tolist()


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setenv("WORKBENCH_FREE_MEMORY", str(size))


@pytest.fixture
def free_disk(monkeypatch):
    return lambda size: monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=size))


def peak_of(call):
    """The most that torch held at once, plus the result, which is NumPy's."""
    gc.collect()  # or what earlier calls left would be freed during this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    of_numpy = getattr(result, "activations", result).nbytes
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return of_numpy + int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


CALLS = {
    "attention": lambda model: wb.capture(model, LONG, "attn_probs"),
    "last token's attention": lambda model: wb.capture(model, LONG, "attn_probs", 1, tokens="last"),
    "raw scores": lambda model: wb.capture(model, LONG, "pre_mask_attn_weights", 1, tokens="last"),
    "masked scores": lambda model: wb.capture(model, LONG, "post_mask_attn_weights", 1, tokens="last"),
    "a stream": lambda model: wb.capture(model, iter([LONG]), "attn_probs", 1, tokens="last"),
    "rounded": lambda model: wb.capture(model, LONG, "attn_probs", dtype="float16"),
    "logits": lambda model: wb.capture(model, LONG, "logits", tokens="last"),
    "loss": lambda model: wb.capture(model, LONG, "unreduced_loss"),
    "gradients": lambda model: wb.capture(model, LONG, "attn_probs", tokens="last", metric=wb.logit(3)),
    "patch": lambda model: wb.patch(model, LONG, LONG[::-1], "attn_probs", "layer", metric=wb.logit(3)),
    "generation": lambda model: wb.generate(model, LONG, capture="attn_probs", layers=1, max_new_tokens=2),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_runs_in_its_measured_peak_and_is_refused_at_once_in_a_quarter(call, free, monkeypatch):
    model = wb.load(tiny_model("llama", vocab_size=4000))
    call(model)
    free(peak := peak_of(lambda: call(model)))
    call(model)
    free(peak // 4)
    counts = count_tokens(model, monkeypatch)
    with pytest.raises(MemoryError, match=r"needs [\d.]+ [kM]B of memory, with [\d.]+ [kM]B free"):
        call(model)
    assert counts == [0] * 4


def test_a_long_prompt_is_refused_before_the_short_ones_are_stored(llama, free, tmp_path):
    free(2_000_000)
    with pytest.raises(MemoryError, match=r"sample 1 \(250 tokens\), needs 3\.0 MB"):  # 3 x 4 heads x 250 x 250 x 4
        wb.capture(llama, [[3, 4], LONG], "attn_probs", 1, tokens="last", to=tmp_path / "acts")
    assert not (tmp_path / "acts").exists()


def test_short_samples_do_not_count_as_long_on_disk(llama, free, free_disk, tmp_path):
    free(4_000_000)  # so that the long sample fills a shard
    rows = [LONG, *random_ids(250, 4).tolist()]
    wb.capture(llama, rows, "attn_probs", 1, to=tmp_path / "first", batch_tokens=250)
    free_disk(sum(file.stat().st_size for file in (tmp_path / "first").iterdir()))
    assert wb.capture(llama, rows, "attn_probs", 1, to=tmp_path / "second", batch_tokens=250).sizes["token"] == 1250


def test_an_endless_stream_into_memory_is_stopped(llama, free):
    free(1_000_000)
    with pytest.raises(MemoryError, match=r"so far needs 1\.\d MB.*to="):
        wb.capture(llama, iter(lambda: LONG, None), "post_mlp", batch_tokens=250)


def test_pieces_that_grow_when_they_are_joined(llama, free):
    pieces = [wb.capture(llama, rows, "attn_probs", 1) for rows in (LONG, random_ids(250, 4))]
    free(4_000_000)
    with pytest.raises(MemoryError, match=r"Joining 1,250 rows needs 5\.0 MB"):
        wb.store.concat(pieces)


def test_padding_pooling_and_reading(llama, free, tmp_path):
    rows = [LONG, *[[3]] * 99]
    acts, stored = (wb.capture(llama, rows, "post_mlp", to=to) for to in (None, tmp_path / "acts"))
    free(20_000_000)
    with pytest.raises(MemoryError, match=r"Padding 100 samples to 250 positions needs 26\.\d MB"):
        acts.wb.by_sample()
    padded = stored.wb.by_sample()["post_mlp"]
    with pytest.raises(MemoryError, match=r"\(4, 100, 250, 64\) needs 25\.6 MB"):
        padded.to_numpy()
    np.testing.assert_array_equal(padded[1], acts["post_mlp"][1].wb.by_sample())
    free(100_000)
    with pytest.raises(MemoryError, match=r"Pooling 100 samples needs 102\.4 kB"):
        stored.wb.pool()


def test_the_lens_and_the_predictor(llama, free):
    acts = wb.capture(llama, LONG, ["post_mlp", "pre_mlp"])
    free(3_000_000)
    with pytest.raises(MemoryError, match=r"top_k=128, needs 3\.1 MB"):
        wb.logit_lens(llama, acts, top_k=128)
    assert wb.logit_lens(llama, acts, top_k=120).sizes["rank"] == 120
    free(300_000)
    with pytest.raises(MemoryError, match="predictor of rank 16 needs"):
        wb.fit_predictor(llama, acts)


def test_sweeps_and_attribution(llama, free):
    pairs, over = (random_ids(50, 10), random_ids(50, 10, seed=1)), ["layer", "position", "neuron"]
    free(700_000)
    with pytest.raises(MemoryError, match=r"192,000 scores.*needs 798\.7 kB"):
        wb.patch(llama, *pairs, "post_act", over, metric=wb.logit(3), method="attribution")
    with pytest.raises(MemoryError, match=r"sample 1 \(250 tokens\), needs 1\.2 MB"):
        wb.attribute_logits(llama, [[3], LONG], wb.logit(3))


def test_a_run_is_left_as_it_was(free, free_disk, tmp_path):
    with wb.Run({}, tmp_path) as run:
        run.save("x", xr.DataArray(np.ones(1000)))
        free(7999)
        assert run.save("x", np.ones(1000)) == 1  # it is in memory already
        with pytest.raises(MemoryError, match=r"8\.0 kB.*run\.store"):
            run.save("x", run.load("x"))
        free_disk(7999)
        for call in (lambda: run.save("x", np.ones(1000)), lambda: run.memmap("x", 2000)):
            with pytest.raises(OSError, match=r"needs 8\.0 kB on the disk of"):
                call()
        assert len(run.artifacts) == 2


def test_a_model_is_refused_from_its_config_alone(tmp_path):
    LlamaConfig(hidden_size=2**17, num_attention_heads=1024, intermediate_size=2**20).save_pretrained(tmp_path)
    with pytest.raises(MemoryError, match=r"float32 on cpu, needs 61\.6 TB.*memory='auto'"):
        wb.load(tmp_path)


def test_a_model_counts_as_it_will_be_loaded(free, tmp_path):
    model = tiny_model("gpt2")  # with tied embeddings
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    free(size)
    assert wb.load(tmp_path).dtype == torch.float32
    free(size - 1)
    with pytest.raises(MemoryError, match="dtype='bfloat16'"):
        wb.load(tmp_path)
    for smaller in ({"dtype": "bfloat16"}, {"n_layer": 3}, {"memory": size // 2}):
        assert wb.load(tmp_path, **smaller)(random_ids(1, 3)).logits.isfinite().all()


def test_weights_with_no_room_for_a_temporary_copy_stay_in_memory(llama, free_disk):
    before = llama(random_ids(1, 3)).logits
    free_disk(100_000)
    with pytest.raises(OSError, match=rf"kB on the disk of {re.escape(tempfile.gettempdir())}.*TMPDIR"):
        wb.offload(llama, "200kB", device="cpu")
    assert not hasattr(llama, "offloading")
    assert torch.equal(llama(random_ids(1, 3)).logits, before)


@pytest.mark.parametrize("is_limited", [True, False])
def test_a_containers_limit_counts(is_limited, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000\n" if is_limited else "max\n")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=1500, shared=500))
    assert room.free_memory((tmp_path / "absent", tmp_path / "memory.max")) == (2000 if is_limited else 10_000)


def test_a_stated_amount_must_be_a_size(free):
    free("2GB")
    assert room.free_memory() == 2 * 10**9
    free("plenty")
    with pytest.raises(ValueError, match="WORKBENCH_FREE_MEMORY"):
        room.free_memory()
