"""A generation's activations stream to a store, its progress is told, and Ctrl-C loses no finished text."""

import itertools
import pkgutil

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.experiments.test_generate import ENDS
from tests.tiny import random_ids

PROMPTS = [random_ids(1, 3 + seed % 4, seed)[0].tolist() for seed in range(12)]
OPTIONS = {"capture": ["post_mlp", "attn_probs"], "max_new_tokens": 12, "eos_token_id": ENDS}


def interrupt_after(passes):
    def count(x, ctx):
        ctx.context["passes"] = ctx.context.get("passes", 0) + bool(ctx.positions.min())
        if ctx.context["passes"] > passes:
            raise KeyboardInterrupt

    return wb.Hook("post_mlp", count, 0)


@pytest.mark.parametrize("more", [{}, {"num_beams": 2, "num_return_sequences": 2}], ids=str)
def test_activations_that_do_not_fit_in_memory_go_to_a_store(llama, tmp_path, monkeypatch, more):
    expected = wb.generate(llama, PROMPTS, **OPTIONS, **more)
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "300kB")
    with pytest.raises(MemoryError, match="to="):
        wb.generate(llama, PROMPTS, **OPTIONS, **more)
    out = wb.generate(llama, PROMPTS, to=tmp_path / "acts", **OPTIONS, **more)
    monkeypatch.delenv("WORKBENCH_FREE_MEMORY")
    assert out.token_ids == expected.token_ids
    xr.testing.assert_allclose(wb.open_store(tmp_path / "acts").load(), expected.activations, atol=1e-4)
    assert out.to_xarray()["post_mlp"].shape == expected.activations["post_mlp"].shape


def test_a_store_is_replaced_only_on_request_and_by_a_whole_result(llama, tmp_path):
    wb.generate(llama, PROMPTS[0], to=tmp_path / "acts", **OPTIONS)
    with pytest.raises(FileExistsError, match="overwrite"):
        wb.generate(llama, PROMPTS, to=tmp_path / "acts", **OPTIONS)
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.generate(llama, PROMPTS, interrupt_after(5), to=tmp_path / "acts", overwrite=True, **OPTIONS)
    assert (bool(caught.value.generation.texts), caught.value.generation.activations) == (True, None)
    assert wb.open_store(tmp_path / "acts")["sample"].max() == 0
    assert (
        wb.generate(llama, PROMPTS, to=tmp_path / "acts", overwrite=True, **OPTIONS).activations["sample"].max() == 11
    )
    with pytest.raises(ValueError, match="capture="):
        wb.generate(llama, PROMPTS, to=tmp_path / "texts")
    with pytest.raises(ValueError, match="about a store"):
        wb.generate(llama, PROMPTS, overwrite=True)


@pytest.mark.parametrize("where", ["memory", "store", "run", "transformers"])
def test_ctrl_c_loses_no_finished_text(llama, tmp_path, where):
    lengths = list(map(len, wb.generate(llama, PROMPTS, **OPTIONS).token_ids))
    prompts = [PROMPTS[np.argmin(lengths)], *PROMPTS[1:]]
    whole = wb.generate(llama, prompts, **OPTIONS)
    with wb.Run({}, tmp_path / "runs") as run:
        options = {"store": {"to": tmp_path / "acts"}, "run": {"to": run}}.get(where, {})
        options |= {"cache_implementation": "static"} if where == "transformers" else {}
        with pytest.raises(KeyboardInterrupt) as caught:
            wb.generate(llama, prompts, interrupt_after(7), **OPTIONS, **options)
    out = caught.value.generation
    short = [n for n, new in enumerate(whole.token_ids) if len(new) <= 7 + (where == "transformers")]
    assert 0 < len(short) < 12
    assert (out.numbers, out.token_ids) == (short, [whole.token_ids[n] for n in short])
    assert f"{len(short)} of 12 texts" in caught.value.__notes__[0]
    kept = [n for place, n in enumerate(short) if n == place or where != "store"]
    if where != "transformers":
        rows = np.isin(whole.activations["sample"], kept)
        np.testing.assert_allclose(out.activations["post_mlp"], whole.activations["post_mlp"][:, rows], atol=1e-4)
    if where == "run":
        assert run.load("generation")["text"].to_series().to_dict() == dict(zip(short, out.texts, strict=True))


@pytest.mark.parametrize("beams", [1, 2])
def test_progress_rises_with_each_step_to_the_end(llama, beams):
    told = []
    wb.generate(llama, PROMPTS[0], max_new_tokens=6, eos_token_id=None, num_beams=beams, progress=told.append)
    assert len(told) >= 6
    assert told == sorted(set(told))
    assert told[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("function", "call", "numbers"),
    [("decoding.choosing.scored", 4, [0]), ("experiments.generation._continuation", 2, [0, 1, 2])],
)
def test_ctrl_c_while_a_finished_text_is_scored_or_decoded(llama, monkeypatch, function, call, numbers):
    options = {"max_new_tokens": 2, "eos_token_id": None, "log_probs": True, "batch_size": 1}
    whole = wb.generate(llama, PROMPTS[:3], **options)
    usual, calls = pkgutil.resolve_name(f"workbench.{function}"), itertools.count(1)

    def interrupted(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return usual(*args)

    monkeypatch.setattr(f"workbench.{function}", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.generate(llama, PROMPTS[:3], **options)
    out = caught.value.generation
    assert (out.numbers, out.token_ids) == (numbers, whole.token_ids[: len(numbers)])
    np.testing.assert_allclose(out.log_probs, whole.log_probs[: len(numbers)], atol=1e-5)


def test_a_closed_run_is_refused_before_any_work(llama, tmp_path):
    run, told = wb.Run({}, tmp_path), []
    run.close()
    with pytest.raises(RuntimeError, match="is closed"):
        wb.generate(llama, PROMPTS, to=run, progress=told.append)
    assert not told


def test_an_error_in_one_prompt_keeps_the_finished_texts(llama):
    hook, options = wb.steer("post_mlp", np.full(64, 1e30), 0, [0, 0, 1e30]), {"do_sample": True, "seed": 0}
    with pytest.raises(ValueError, match="No token can follow prompt 2") as caught:
        wb.generate(llama, PROMPTS[:3], hook, batch_size=1, **OPTIONS, **options)
    assert caught.value.generation.token_ids == wb.generate(llama, PROMPTS[:2], **OPTIONS, **options).token_ids


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_error_in_the_first_pass_is_not_hidden_by_the_hooks_that_come_later(llama, kind):
    def fail(x, ctx):
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        wb.generate(llama, [[5, 6]], [wb.Hook("post_mlp", fail, layers=0), wb.ablate("post_act", layers=2)])
