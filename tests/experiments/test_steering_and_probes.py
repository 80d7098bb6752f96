from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import workbench as wb
from tests.by_hand import close, variables_by_hand
from tests.tiny import random_ids
from workbench.store.shard_reader import ShardReader

IDS = random_ids(6, 5)
MOODS = ["glad", "sad", "glad", "calm", "sad", "glad"]


def test_difference_of_means_from_memory_and_from_a_store(llama, tmp_path):
    acts = wb.capture(llama, IDS, "post_mlp", labels={"mood": MOODS}, to=tmp_path / "acts")
    x = variables_by_hand(llama, IDS)["post_mlp", 2].mean(1)
    for source in (acts, tmp_path / "acts", acts.wb.pool()):
        close(
            wb.difference_of_means(source, "mood", "glad", "sad").sel(layer=2), x[[0, 2, 5]].mean(0) - x[[1, 4]].mean(0)
        )
    close(wb.difference_of_means(acts, "mood", "calm")[2], x[3] - x[[0, 1, 2, 4, 5]].mean(0))
    with pytest.raises(ValueError, match=r"No row has mood 'happy'.*'glad', 'sad', 'calm'"):
        wb.difference_of_means(acts, "mood", "happy")
    with pytest.raises(ValueError, match="no label 'moods'"):
        wb.difference_of_means(acts, "moods")


def test_a_sweep_of_strengths_equals_one_generation_after_another(llama):
    prompts, vector, strengths = [IDS[0], IDS[1, :3]], torch.linspace(-1, 1, 64), [-4, 0, 2, 8]
    sweep = wb.steering_sweep(llama, prompts, "post_mlp", vector, strengths, 1, max_new_tokens=6, batch_size=3)
    for strength in strengths:
        alone = wb.generate(llama, prompts, wb.steer("post_mlp", vector, 1, strength), max_new_tokens=6)
        assert sweep["text"].sel(strength=strength).values.tolist() == alone.texts
        assert [row[row >= 0].tolist() for row in sweep["token_id"].sel(strength=strength).values] == alone.token_ids
    assert len(set(sweep["text"].values[0])) > 2


def planted(labels, signal):
    """Ten tokens a sample. Layer 0 holds only which sample it is; layer 1 also holds `signal` in its first features."""
    rng, sample = np.random.default_rng(0), np.repeat(np.arange(len(labels)), 10)
    values = rng.normal(size=(2, len(labels), 80))[:, sample] + 0.01 * rng.normal(size=(2, len(sample), 80))
    values[1, :, : signal.shape[1]] = signal[sample]
    values[1, :, signal.shape[1] + 2 :] = np.nan
    coords = {"layer": [0, 1], "sample": ("token", sample), "y": ("token", labels[sample])}
    return xr.Dataset({"post_mlp": (("layer", "token", "hidden"), values.astype("float32"))}, coords)


@pytest.mark.parametrize("names", [["no", "yes"], ["a", "b", "c"]])
def test_a_probe_finds_a_planted_label_and_cannot_cheat_by_knowing_the_sample(names):
    codes = np.arange(60) % len(names)
    acts = planted(np.array(names, object)[codes], np.eye(len(names))[codes] * 3 + 5)
    probes = wb.probe(acts, "y")
    assert probes["baseline"] == pytest.approx(1 / len(names))
    assert probes["score"].sel(layer=1).min() == 1
    assert probes["score"].sel(layer=0).mean() < probes["baseline"] + 0.2  # folds by token would score 1 here
    decisions = (acts["post_mlp"] * probes["weights"]).sum("hidden").sel(layer=1) + probes["intercept"].sel(layer=1)
    assert ((decisions.argmax("class") if len(names) > 2 else decisions > 0) == np.repeat(codes, 10)).all()


def test_a_float_label_is_regressed():
    signal = np.random.default_rng(1).normal(size=(40, 2))
    probes = wb.probe(planted(signal @ [2.0, -1.0] + 7, signal), "y", layers=1, penalty=1e-6)
    close(probes["weights"][0, :4], [2, -1, 0, 0], 1e-3)
    close(probes["intercept"], [7.0], 1e-3)
    assert probes["score"].min() > 0.999


def test_probing_a_store_and_bad_requests(llama, tmp_path):
    ids = random_ids(30, 4)
    ids[::2, -1] = 3
    acts = wb.capture(
        llama, ids, ["post_mlp", "post_tok_embeddings"], tokens="last", labels={"y": ids[:, -1] == 3}, to=tmp_path / "a"
    )
    assert wb.probe(tmp_path / "a", "y", variable="post_tok_embeddings")["score"].mean() > 0.9
    for options, message in [
        ({"variable": None}, "Name one of them"),
        ({"folds": 31}, "there are 30 samples"),
        ({"label": "sample"}, "each in two samples"),
        ({"layers": 9}, r"has layers \[0, 1, 2, 3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.probe(acts, **{"label": "y", "variable": "post_mlp"} | options)


def test_other_hooks_in_a_sweep_see_prompts_as_samples(llama):
    vector = torch.linspace(-1, 1, 64)
    other = wb.steer("post_mlp", vector, 0, strength=[0, 9])
    sweep = wb.steering_sweep(llama, IDS[:2], "post_mlp", vector, [0, 0, 0], 1, hooks=other, max_new_tokens=4)
    assert sweep["text"].values.T.tolist() == [wb.generate(llama, IDS[:2], other, max_new_tokens=4).texts] * 3


def test_groups_keep_related_samples_in_one_fold():
    acts = planted(np.arange(60) % 2 == 0, np.zeros((60, 1))).isel(layer=0)
    acts = acts.assign_coords(story=acts["sample"], sample=("token", np.arange(600)))
    assert wb.probe(acts, "y")["score"].mean() == 1
    assert wb.probe(acts, "y", groups="story")["score"].mean() < 0.7


def test_a_probe_of_many_rows_reads_only_those_it_draws(llama, tmp_path, monkeypatch):
    ids = random_ids(200, 8) % 4
    acts = wb.capture(llama, ids, "post_tok_embeddings", labels={"rare": np.arange(200) < 2}, to=tmp_path / "a")
    read, counts, fractions = ShardReader.read, [], []

    def counting(self, name, slabs, rows, *rest):
        counts.append(len(rows) * (name == "post_tok_embeddings"))
        read(self, name, slabs, rows, *rest)

    monkeypatch.setattr(ShardReader, "read", counting)
    probes = wb.probe(acts, "token_id", max_rows=60, progress=fractions.append)
    assert (sum(counts), probes.attrs["rows"], probes.attrs["total_rows"]) == (60, 60, 1600)
    assert probes["score"].min() == 1
    assert fractions == pytest.approx(np.arange(1, 7) / 6)
    assert wb.views.probe_scores(probes).get_supxlabel() == "on 60 random rows of 1,600"
    with pytest.raises(ValueError, match=r"True is in [01]\..*max_rows=20 of the 1,600"):
        wb.probe(acts, "rare", max_rows=20)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=200_000))
    with pytest.raises(MemoryError, match="max_rows=97,"):
        wb.probe(acts, "token_id")
    assert wb.probe(acts, "token_id", max_rows=97).attrs["rows"] == 97


def test_a_sweep_of_strengths_has_the_tables_labels(llama):
    table = pd.DataFrame({"input_ids": IDS[:2].tolist(), "mood": MOODS[:2]})
    sweep = wb.steering_sweep(llama, table, "post_mlp", torch.ones(64), [0, 1], 1, max_new_tokens=1)
    assert sweep["mood"].to_series().to_dict() == {0: "glad", 1: "sad"}


@pytest.mark.parametrize("labels", [[1, 1, 0, 0, np.nan, np.nan], ["yes", "yes", "no", "no", "", ""]])
def test_rows_without_a_label_are_left_out(llama, labels):
    acts = wb.capture(llama, random_ids(12, 5), "post_mlp", 1, tokens="last", labels={"y": labels * 2})
    values, labelled = acts["post_mlp"].values, [0, 1, 2, 3, 6, 7, 8, 9]
    expected = values[:, [0, 1, 6, 7]].mean(1) - values[:, [2, 3, 8, 9]].mean(1)
    close(wb.difference_of_means(acts, "y", labels[0]), expected)
    probes = wb.probe(acts, "y", folds=2)
    close(probes["weights"], wb.probe(acts.isel(token=labelled), "y", folds=2, task="classify")["weights"])
    assert (probes.attrs["rows"], probes["score"].attrs["measure"]) == (8, "accuracy")
