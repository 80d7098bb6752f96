import functools
import itertools
import time

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.features.dictionary import Dictionary
from workbench.store import StoreError
from workbench.store.drop_box import DropBox


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(wb, "capture", functools.partial(wb.capture, batch_tokens=60))  # a task is about a batch


def assert_same(actual, expected):
    xr.testing.assert_allclose(actual, expected, atol=2e-5)
    assert {name: x.dtype for name, x in actual.variables.items()} == {
        n: x.dtype for n, x in expected.variables.items()
    }


def assert_tidy(path):
    """Every file is one that the store lists."""
    shards = len(wb.open_store(path, chunks={})["token_id"].chunks[0])
    assert sorted(file.suffix for file in path.iterdir()) == [".h5"] * shards + [".json", ".jsonl", ".lock"]


def test_a_store_from_workers_equals_one_process(client, model, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"topic": [f"é\0{n % 3}" for n in range(40)], "score": np.arange(40) / 3}
    arguments, fractions = (model, rows, ["post_mlp", "attn_probs", "unreduced_loss"]), []
    acts = wb.capture(*arguments, labels=labels, to="acts", client=client, progress=fractions.append)
    alone = wb.capture(*arguments, labels=labels, to="alone")
    assert_same(acts, alone)
    assert acts.attrs == alone.attrs
    assert len(fractions) > 5
    assert fractions[-1] == 1
    assert_tidy(tmp_path / "acts")


@pytest.mark.parametrize("options", [{"tokens": "mean"}, {"tokens": "last", "metric": wb.logit(range(3, 43))}])
def test_a_capture_into_memory_equals_one_process(client, model, rows, options):
    assert_same(
        wb.capture(model, rows, "post_act", client=client, **options), wb.capture(model, rows, "post_act", **options)
    )


def test_resuming_goes_back_and_forth_between_workers_and_one_process(client, model, rows, tmp_path):
    def failing(count):
        yield from rows[:count]
        raise ConnectionError

    for count, where in [(9, client), (17, None), (30, client)]:
        with pytest.raises(ConnectionError):
            wb.capture(model, failing(count), "post_mlp", to=tmp_path, resume=True, client=where)
        assert np.unique(wb.open_store(tmp_path)["sample"]).tolist() == list(range(count))
    with pytest.raises(ValueError, match="not the same"):
        wb.capture(model, rows[::-1], "post_mlp", to=tmp_path, resume=True, client=client)
    acts = wb.capture(model, rows, "post_mlp", to=tmp_path, resume=True, client=client)
    assert_same(acts, wb.capture(model, rows, "post_mlp"))
    assert_tidy(tmp_path)


def test_an_endless_input_is_read_only_a_little_ahead(client, model, tmp_path):
    class EnoughError(Exception):
        pass

    def endless():
        for number in itertools.count():
            if number % 50 == 0:
                stored = wb.open_store(tmp_path).sizes.get("token", 0) // 30
                assert number - stored < 128 + 2 * 16 * 4 + 10  # the tokenizer's chunk, and 16 windows a thread
                if number > 300:
                    raise EnoughError
            yield [3 + number % 100] * 30

    with pytest.raises(EnoughError):
        wb.capture(model, endless(), "post_tok_embeddings", to=tmp_path, client=client)


def test_a_failing_task_leaves_the_samples_before_it(client, model, rows, tmp_path):
    def fail(x, ctx):
        if 25 in ctx.samples and not (tmp_path / "mended").exists():
            raise ZeroDivisionError("sample 25")

    arguments = {"hooks": wb.Hook("post_mlp", fail), "to": tmp_path / "acts", "client": client}
    with pytest.raises(ZeroDivisionError, match="sample 25"):
        wb.capture(model, rows, "post_mlp", **arguments)
    kept = np.unique(wb.open_store(tmp_path / "acts")["sample"]).tolist()
    assert 15 < len(kept) <= 25
    assert kept == list(range(len(kept)))
    (tmp_path / "mended").touch()
    assert_same(wb.capture(model, rows, "post_mlp", **arguments, resume=True), wb.capture(model, rows, "post_mlp"))


def test_a_straggler_of_an_interrupted_capture_changes_nothing(client, model, rows, tmp_path, monkeypatch):
    def late_write(self, piece, write=DropBox.write):
        if piece["sample"][0] > 0 and not (tmp_path / "go").exists():
            (tmp_path / "waiting").touch()
            wait_for(tmp_path / "go")
            try:
                return write(self, piece)
            finally:
                (tmp_path / "tried").touch()
        return write(self, piece)

    def interrupt(_):
        wait_for(tmp_path / "waiting")
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr("workbench.store.writer.DropBox", type("LateBox", (DropBox,), {"write": late_write}))
        with pytest.raises(KeyboardInterrupt):
            wb.capture(model, rows[:9], "post_mlp", to=tmp_path / "acts", client=client, progress=interrupt)
    assert wb.open_store(tmp_path / "acts").attrs["complete"] == 0
    acts = wb.capture(model, rows, "post_mlp", to=tmp_path / "acts", resume=True)
    (tmp_path / "go").touch()
    wait_for(tmp_path / "tried")
    assert_tidy(tmp_path / "acts")
    assert_same(acts, wb.capture(model, rows, "post_mlp"))


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_that_does_not_see_the_folder_says_so(client, model, rows, tmp_path, monkeypatch):
    def elsewhere(folder, manifest):
        return DropBox(tmp_path / "unmounted" / folder.name, manifest)

    monkeypatch.setattr("workbench.store.writer.DropBox", elsewhere)
    with pytest.raises(StoreError, match=r"does not see the store .*same path"):
        wb.capture(model, rows, "post_mlp", to=tmp_path / "acts", client=client)
    assert list(tmp_path.iterdir()) == []


def test_what_is_no_client_is_refused(model, rows, tmp_path):
    with pytest.raises(TypeError, match=r"dask\.distributed Client"):
        wb.capture(model, rows, "post_mlp", to=tmp_path / "acts", client="a name")
    assert list(tmp_path.iterdir()) == []


def test_features_stay_sparse_from_the_workers(client, model, rows, tmp_path):
    sae = wb.Features(Dictionary.random(64, 96, 4), "post_mlp", 0)
    expected = wb.capture(model, rows, sae)
    for to in (None, tmp_path / "acts"):
        acts = wb.capture(model, rows, sae, to=to, client=client)
        assert acts.wb.is_sparse
        assert_same(acts, expected)
