import functools
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close, variables_by_hand
from tests.tiny import random_ids, tiny_model

ROWS = [random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([5, 11, 1, 5, 8])]
# Few tokens, so that rows share prefixes, repeat, and contain one another.
rows_of_ids = st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=12), min_size=1, max_size=9)
shared_model = functools.cache(tiny_model)


@pytest.fixture
def small_windows(monkeypatch):
    """A window ends once it holds a batch, and an eighth of the free memory."""
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "160kB")
    monkeypatch.setattr(wb, "capture", functools.partial(wb.capture, batch_tokens=12))


def expected(model, rows, variable, layer):
    return torch.cat([variables_by_hand(model, row)[variable, layer][0] for row in rows])


def test_every_variable_has_a_row_for_each_token(family):
    by_hand = [variables_by_hand(family, row) for row in ROWS]
    for variable, layers in wb.describe(family).layers.items():
        acts = wb.capture(family, ROWS, variable)[variable]
        for (sample, row), layer in itertools.product(enumerate(ROWS), layers or [None]):
            actual, x = acts.wb.select(sample=sample), by_hand[sample][variable, layer][0]
            x = x.transpose(0, 1) if x.ndim == 3 else x
            if "key" in acts.dims:
                x = x.where(x > -1e30, -torch.inf)
                x = torch.nn.functional.pad(x, (0, 11 - len(row)), value=0 if variable == "attn_probs" else torch.nan)
            if variable == "unreduced_loss":
                x = torch.cat([x, torch.tensor([torch.nan])])
            close(actual if layer is None else actual.sel(layer=layer), x)
    assert acts["token_id"].values.tolist() == sum(ROWS, [])  # noqa: RUF017
    assert acts["position"].values.tolist() == [position for row in ROWS for position in range(len(row))]


@given(
    rows=rows_of_ids, batch_tokens=st.integers(1, 40), kind=st.sampled_from(["gpt2", "mistral", "gemma2", "gpt_oss"])
)
def test_a_row_reads_the_same_in_any_company(rows, batch_tokens, kind):
    model = shared_model(kind)
    assert wb.describe(model).shortcuts["packing"] is None
    acts = wb.capture(model, rows, "logits", batch_tokens=batch_tokens)
    close(acts["logits"], torch.cat([model(torch.tensor([row])).logits[0] for row in rows]).detach())


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_supplied_mask_is_honoured_and_last_is_each_rows_own(family, side):
    pad = lambda row, value: [value] * (11 - len(row)) + row if side == "left" else row + [value] * (11 - len(row))  # noqa: E731
    padded = {
        "input_ids": torch.tensor([pad(row, 2) for row in ROWS]),
        "attention_mask": torch.tensor([pad([1] * len(row), 0) for row in ROWS]),
    }
    acts = wb.capture(family, padded, "post_mlp", layers=2, tokens="last")
    close(acts["post_mlp"][0], torch.stack([expected(family, [row], "post_mlp", 2)[-1] for row in ROWS]))
    assert acts["position"].values.tolist() == [len(row) - 1 for row in ROWS]


def test_chosen_positions_and_the_mean(llama, tmp_path):
    labels = {"kind": list("abcde"), "score": np.arange(5) / 2}
    everything = wb.capture(llama, ROWS, "post_act", labels=labels)
    ends = wb.capture(llama, ROWS[:2], "post_act", tokens=[0, -2])
    close(ends["post_act"], everything["post_act"].wb.select(sample=[0, 1], position=[0, -2]))
    for to in (None, tmp_path / "means"):
        means = wb.capture(llama, ROWS, "post_act", tokens="mean", labels=labels, to=to)
        close(
            means["post_act"].sel(layer=1), torch.stack([expected(llama, [row], "post_act", 1).mean(0) for row in ROWS])
        )
        xr.testing.assert_allclose(means, everything.wb.pool("mean"), atol=1e-5)


def count_tokens(model, monkeypatch):
    """The tokens that go through each block's MLP, counted where no hook shows."""
    wb.describe(model)
    counts, kind = [0] * 4, type(model.model.layers[0].mlp)
    layer_of, forward = {block.mlp: i for i, block in enumerate(model.model.layers)}, kind.forward

    def counting(self, x):
        counts[layer_of[self]] += x.shape[:-1].numel()
        return forward(self, x)

    monkeypatch.setattr(kind, "forward", counting)
    return counts


def test_no_work_on_padding_shared_prefixes_or_later_layers(llama, monkeypatch):
    rows, counts = [[9, 8, 7, 6, 10 + i, *row] for i, row in enumerate(ROWS)], count_tokens(llama, monkeypatch)
    acts = wb.capture(llama, rows, "post_mlp", layers=1, batch_tokens=7)
    checked = len(rows[2]) - 4  # the shortest sample is computed twice, but for what all share
    assert counts == [4 + sum(len(row) - 4 for row in rows) + checked] * 2 + [0, 0]
    close(acts["post_mlp"][0], expected(llama, rows, "post_mlp", 1))


def test_a_users_function_gets_whole_rows_and_fires_in_later_layers(llama):
    seen = {}

    def smooth(x):
        return torch.fft.irfft(torch.fft.rfft(x, dim=1)[:, :2], x.shape[1], dim=1)

    def note(x, ctx):
        assert ctx.mask.all()
        seen.update(zip(ctx.samples.tolist(), ctx.token_ids.tolist(), strict=True))

    hooks = [wb.Hook("post_mlp", lambda x, _: smooth(x), 0), wb.Hook("post_mlp", note, 3)]
    acts = wb.capture(llama, ROWS, "post_mlp", layers=1, hooks=hooks)
    at = lambda name, layer, x: smooth(x) if (name, layer) == ("post_mlp", 0) else x  # noqa: E731
    close(acts["post_mlp"][0], torch.cat([variables_by_hand(llama, row, at)["post_mlp", 1][0] for row in ROWS]))
    assert seen == dict(enumerate(ROWS))


def test_torch_hooks_see_whole_rows_and_none_of_our_probes(llama):
    lengths = []
    llama.model.layers[0].register_forward_hook(lambda module, args, x: x.flip(1))
    llama.model.layers[3].register_forward_hook(lambda module, args, x: lengths.extend([x.shape[1]] * len(x)))
    acts = wb.capture(llama, ROWS, "post_mlp", layers=0)
    assert sorted(lengths) == sorted(map(len, ROWS))
    close(acts["post_mlp"][0], torch.cat([expected(llama, [row], "post_mlp", 0).flip(0) for row in ROWS]))


def test_steering_from_the_end_is_not_shared_between_rows(llama):
    rows, vector = [[5, 6, 7], [5, 6, 7, 8, 9]], torch.ones(64)
    hook = wb.steer("post_mlp", vector, 0, positions=-2)
    alone = [llama(torch.tensor([row]), pctx=wb.PrecomputeContext(hooks=hook)).logits[0].detach() for row in rows]
    close(wb.capture(llama, rows, "logits", hooks=hook)["logits"], torch.cat(alone))


@pytest.mark.parametrize("variable", ["post_mlp", "model.layers.1"])
def test_batches_shrink_after_running_out_of_memory(llama, monkeypatch, variable):
    wb.describe(llama)
    kind, rows = type(llama.model.layers[0].mlp), random_ids(9, 6).tolist()
    forward = kind.forward

    def cramped(self, x):
        return forward(self, x) if x.shape[:-1].numel() <= 13 else torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(kind, "forward", cramped)
    values = wb.capture(llama, rows, variable)[variable]
    close(values[1] if "layer" in values.dims else values, expected(llama, rows, "post_mlp", 1))
    with pytest.raises(MemoryError, match=r"Sample 1 \(14 tokens\)"):
        wb.capture(llama, [[3], [4] * 14], variable)


@pytest.mark.parametrize("dtype", ["float32", torch.float16, "bfloat16"])
def test_a_store_a_saved_file_and_memory_agree(llama, tmp_path, small_windows, dtype):
    arguments = {
        "variables": ["post_mlp", "attn_probs", "logits"],
        "labels": {"note": ["", "é\n", "$", "x" * 300, "\0"]},
    }
    acts = wb.capture(llama, iter(ROWS), dtype=dtype, **arguments)
    stored = wb.capture(llama, iter(ROWS), dtype=dtype, to=tmp_path / "acts", **arguments)
    assert len(list((tmp_path / "acts").glob("*.h5"))) > 1
    acts.to_netcdf(tmp_path / "acts.nc")
    for other in (
        stored,
        xr.open_dataset(tmp_path / "acts", engine="workbench"),
        xr.load_dataset(tmp_path / "acts.nc"),
    ):
        xr.testing.assert_equal(other, acts)
    narrow = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    exact = wb.capture(llama, iter(ROWS), **arguments)["logits"].values
    assert torch.equal(torch.tensor(acts["logits"].values), torch.tensor(exact).to(narrow).float())
    assert acts["logits"].dtype == np.float32


def test_overflow_in_a_narrow_type_is_an_error(llama):
    with pytest.raises(ValueError, match="overflow"):
        wb.capture(llama, ROWS, "post_mlp", hooks=wb.steer("post_mlp", torch.ones(64), strength=1e6), dtype="float16")


def test_resuming_neither_repeats_nor_skips(llama, tmp_path, small_windows, monkeypatch):
    def failing():
        yield from ROWS[:3]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        wb.capture(llama, failing(), "post_mlp", to=tmp_path / "acts")
    assert set(wb.open_store(tmp_path / "acts")["sample"].values) == {0, 1, 2}
    for _ in range(2):
        resumed = wb.capture(llama, ROWS, "post_mlp", to=tmp_path / "acts", resume=True)
        xr.testing.assert_allclose(resumed, wb.capture(llama, ROWS, "post_mlp"), atol=1e-5)


def test_a_store_is_resumed_only_with_the_same_model_settings_and_inputs(llama, tmp_path):
    def scaling(factor):
        return wb.Hook("post_mlp", lambda x, _: x * factor)

    same = {"model": llama, "inputs": ROWS, "variables": "post_mlp", "hooks": scaling(2), "to": tmp_path / "acts"}
    before = wb.capture(**same).load()
    for change, message in [
        ({"model": tiny_model("llama", seed=1)}, "weights"),
        ({"layers": 1}, "layers"),
        ({"hooks": scaling(3)}, "hooks"),
        ({"tokens": "last"}, "tokens"),
        ({"inputs": ROWS[::-1]}, "not the same"),
        ({"inputs": ROWS[:2]}, "not the same"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.capture(**same | change, resume=True)
    with pytest.raises(FileExistsError, match="resume=True"):
        wb.capture(**same)
    with pytest.raises(ValueError, match="Sample 1 is empty"):
        wb.capture(**same | {"inputs": iter([[3], []])}, overwrite=True)
    xr.testing.assert_equal(wb.capture(**same | {"hooks": scaling(2)}, resume=True), before)


def test_memory_stays_flat_on_a_long_stream(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "6MB")

    def peak(count):
        tracemalloc.start()
        stream = (random_ids(1, 200, seed)[0] for seed in range(count))
        wb.capture(llama, stream, "post_act", layers=0, to=tmp_path / str(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    wb.describe(llama)
    assert peak(600) < 600 * 200 * 96 * 4 / 5


def test_a_result_too_large_is_refused_before_any_work(llama, tmp_path, monkeypatch):
    counts = count_tokens(llama, monkeypatch)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(OSError, match=r"on the disk of .*acts, with 1\.0 kB free"):
        wb.capture(llama, ROWS, "post_mlp", to=tmp_path / "acts")
    with pytest.raises(ValueError, match=r"Sample 5 has 257 tokens.*max_length=256"):
        wb.capture(llama, [*ROWS, [3] * 257], "post_mlp")
    assert counts == [0] * 4
    assert not (tmp_path / "acts").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": "first"}, "'all', 'last', 'mean' or positions"),
        ({"tokens": 3}, "Sample 2 has 1 tokens, and so no position 3"),
        ({"labels": {"position": range(5)}}, "another name"),
        ({"labels": {"x": range(4)}}, "has 4 values"),
        ({"labels": {"x": range(6)}}, "more values"),
        ({"labels": {"x": [1, "a", 2, 3, 4]}}, "mixes text and numbers"),
        ({"tokens": np.arange(3) > 0}, "not a mask"),
        ({"labels": {"x": dict(enumerate("abcde"))}}, "needs a list"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"resume": True}, "to="),
        ({"variables": "attn_probs", "tokens": "mean"}, "does not apply"),
        ({"variables": "logits", "layers": 2}, "takes no `layers`"),
        ({"inputs": []}, "no prompts"),
        ({"inputs": [[3, 128]]}, "token id 128"),
        ({"inputs": "text"}, "no tokenizer"),
        ({"inputs": [[3], None]}, "Prompt 1 is None"),
    ],
)
def test_bad_input_is_told_why(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.capture(**{"model": llama, "inputs": ROWS, "variables": "post_mlp"} | options)


@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_real_models_on_the_tuned_path_equal_plain_transformers(name, request):
    model = request.getfixturevalue(name)
    texts = [f"The lighthouse keeper counted {n} ships" + " and gulls," * n for n in range(6)]
    assert not any(wb.describe(model).shortcuts.values())
    acts = wb.capture(model, texts, "post_mlp", layers=5)
    with torch.no_grad():
        states = [model(**model.tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in texts]
    close(acts["post_mlp"][0], torch.cat([state.hidden_states[6][0] for state in states]), 1e-3)
    assert len(acts.attrs["revision"]) == 40


def test_a_stream_may_reuse_its_buffer(llama):
    def stream(buffer):
        for row in random_ids(3, 4):
            yield buffer.copy_(row)

    acts = wb.capture(llama, stream(torch.zeros(4, dtype=torch.long)), "post_tok_embeddings")
    assert acts["token_id"].values.tolist() == random_ids(3, 4).flatten().tolist()


def test_a_change_that_touches_no_weight_stops_a_resume(tmp_path):
    model = tiny_model("llama")
    wb.capture(model, ROWS[:2], "post_mlp", to=tmp_path / "acts")
    model.model.layers[1].self_attn.scaling *= 2
    with pytest.raises(ValueError, match="other values than the store holds"):
        wb.capture(model, ROWS, "post_mlp", to=tmp_path / "acts", resume=True)


def test_a_random_hook_may_be_resumed_and_one_that_reads_other_data_may_not(llama, tmp_path):
    shift = [1.0]
    noisy, shifting = (
        wb.Hook("post_mlp", lambda x, _: x + torch.randn_like(x)),
        wb.Hook("post_mlp", lambda x, _: x + shift[0]),
    )
    for name, hook in (("noisy", noisy), ("shifting", shifting)):
        wb.capture(llama, ROWS[:2], ["post_mlp", "attn_probs"], hooks=hook, to=tmp_path / name, dtype="bfloat16")
        resumed = wb.capture(
            llama, ROWS, ["post_mlp", "attn_probs"], hooks=hook, to=tmp_path / name, dtype="bfloat16", resume=True
        )
        assert resumed["sample"].max() == 4
    shift[0] = 2.0
    with pytest.raises(ValueError, match="other values than the store holds"):
        wb.capture(
            llama, ROWS, ["post_mlp", "attn_probs"], hooks=shifting, to=tmp_path / name, dtype="bfloat16", resume=True
        )


@pytest.mark.parametrize("numbers", [[2**53 + 1, -1, 0, 1, 2], [2**63 + 1, 2**63 + 2, 0, 1, 2]])
def test_large_integer_labels_stay_exact(llama, tmp_path, numbers):
    for to in (None, tmp_path):
        acts = wb.capture(llama, ROWS, "post_mlp", 0, tokens="last", labels={"id": numbers}, to=to)
        assert acts["id"].values.tolist() == numbers


def test_negative_positions_count_from_the_true_end_of_a_partial_capture(llama, tmp_path):
    rows = [ROWS[0], ROWS[1]]
    partial = wb.capture(llama, rows, "post_mlp", 0, tokens=[-4, -3, -2], to=tmp_path)
    whole = wb.capture(llama, rows, "post_mlp", 0)
    for acts in (partial, partial["post_mlp"], whole.isel(token=(whole.sample_length - whole.position).values > 1)):
        assert acts.wb.select(position=-3)["token_id"].values.tolist() == [row[-3] for row in rows]
        assert acts.wb.select(position=slice(-2, None))["token_id"].values.tolist() == [row[-2] for row in rows]
        with pytest.raises(KeyError, match="no position -1"):
            acts.wb.select(position=-1)
