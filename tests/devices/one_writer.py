"""Checks that rank 0 alone writes stores and runs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import workbench as wb
from tests.devices.harness import IDS, RANK, TEXTS, check, load_split, models, same, saved
from tests.engine.test_sizes import on_a_gpu_with
from tests.tiny import random_ids
from workbench.anatomy.parallel import from_all
from workbench.store import StoreWriter


@check
def ranks_with_unequal_memory_take_the_same_batches_and_windows():
    split, single = models()
    texts, seen = random_ids(24, 8), []
    expected = wb.capture(single, texts, "post_act"), wb.logit_lens(single, TEXTS).top_logit
    with (
        on_a_gpu_with([200_000, 10**9][RANK]),
        mock.patch("workbench.experiments.capture.windows.free_memory", return_value=[10**9, 500_000][RANK]),
        split.model.embed_tokens.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel())),
    ):
        same(wb.capture(split, texts, "post_act", to="unequal"), expected[0])
        same(wb.logit_lens(split, TEXTS).top_logit, expected[1])
    assert max(seen) == 16
    assert from_all(seen) == [seen, seen]


@check
def rank_0_writes_the_store():
    split, single = models()
    expected = wb.capture(single, TEXTS, "post_act")
    with mock.patch.object(StoreWriter, "append", autospec=True, side_effect=StoreWriter.append) as append:
        same(wb.capture(split, TEXTS[:2], "post_act", to="acts"), wb.capture(single, TEXTS[:2], "post_act"))
    assert append.called == (RANK == 0)
    with pytest.raises(FileExistsError, match="resume=True"):
        wb.capture(split, TEXTS, "post_act", to="acts")
    same(wb.capture(split, TEXTS, "post_act", to="acts", resume=True), expected)
    with (
        mock.patch.object(StoreWriter, "append", side_effect=OSError("disk full")),
        pytest.raises(OSError, match="full"),
    ):
        wb.capture(split, TEXTS, "post_act", to="acts", overwrite=True)
    same(wb.open_store("acts"), expected)

    if RANK == 0:
        wb.capture(single, TEXTS[:1], "post_act", to="begun_alone")
    same(wb.capture(split, TEXTS, "post_act", to="begun_alone", resume=True), expected)

    tuned = load_split()
    tuned.model.layers[0].mlp.up_proj.weight.data.to_local()[0, 0] += RANK
    with pytest.raises(ValueError, match="weights"):
        wb.capture(tuned, TEXTS, "post_act", to="acts", resume=True)


@check
def rank_0_writes_the_run():
    def train(model, name):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with (
            wb.Run({"model": name}) as run,
            run.watch(model, optimizer, every=1, stats=["post_act", "weights", "gradients"]),
        ):
            for step in range(2):
                (loss := model(IDS, labels=IDS).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(step, loss=loss)
        return run

    split, single = train(load_split(), "split"), train(wb.load(saved("llama")), "single")
    same(*(run.history().drop_vars("time") for run in (split, single)))
    assert split.records("loss").size == 2
    assert wb.list_runs()["status"].tolist() == ["finished"] * 2
    dist.barrier()  # or rank 0 would reopen the run while the other still reads

    with wb.Run({"model": "split"}, resume=True) as run:
        assert run.path == split.path
        same(wb.capture(models()[0], TEXTS, "post_act", to=run), run.load("capture"))
        wb.generate(models()[0], TEXTS[:1], max_new_tokens=2, to=run)
        run.memmap("rows", 2)[:] = [RANK, 7]
        assert run.save("rank", [RANK]) == 0
        with pytest.raises(TypeError, match="Cannot store"):
            run.save("object", object())
    assert run.artifacts["name"].tolist() == ["capture", "generation", "rows", "rank"]
    assert (run.load("rows").values.tolist(), run.load("rank").item()) == ([0, 7], 0)

    for config, repeat in (({"rank": RANK}, 0), ({}, RANK)):
        if RANK == 0:
            wb.Run(config, repeat=repeat).close()  # it waits for no other
        else:
            with pytest.raises(ValueError, match="same config"):
                wb.Run(config, repeat=repeat)
