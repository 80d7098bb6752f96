import signal
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.tiny import random_ids
from workbench.experiments.features import training_folder, training_steps

SMALL = {"width": 48, "k": 2, "batch_size": 128, "progress": False}


def planted(rows=2048, hidden=24, count=32):
    """Rows that are each a sum of two of some directions, and those directions."""
    generator = torch.Generator().manual_seed(1)
    directions = F.normalize(torch.randn(count, hidden, generator=generator))
    chosen, amounts = (
        torch.randint(count, (rows, 2), generator=generator),
        1 + torch.rand(rows, 2, 1, generator=generator),
    )
    return (directions[chosen] * amounts).sum(1), directions


def as_capture(**rows):
    return xr.Dataset(
        {name: (("layer", "token", "hidden"), x[None].numpy()) for name, x in rows.items()}, {"layer": [2]}
    )


def explained(sae, x, y):
    return 1 - (sae.reconstruct(x) - y).square().sum() / (y - y.mean(0)).square().sum()


X, DIRECTIONS = planted()
ACTS = as_capture(post_mlp=X)


def test_planted_directions_are_found_at_any_scale_and_beside_huge_first_tokens():
    rows = 50 * X + 20
    rows[::16] = rows[::16] + 4000 * torch.eye(24)[3]
    sae = wb.train_features(as_capture(post_mlp=rows), "post_mlp", steps=400, **SMALL)
    ordinary = rows[torch.arange(len(rows)) % 16 > 0]
    assert explained(sae, ordinary, ordinary) > 0.9
    assert (sae.reconstruct(rows[::16]) - rows[::16]).norm() < 0.05 * rows[::16].norm()
    assert ((DIRECTIONS @ sae.directions.T).amax(1) > 0.95).float().mean() > 0.85
    torch.testing.assert_close(sae.directions.norm(dim=1), torch.ones(48))
    assert (sae.source, sae.layer, sae.encode(rows).count_nonzero(1).max()) == ("post_mlp", 2, 2)


def test_a_transcoder_predicts_its_target():
    y = 0.01 * X @ torch.randn(24, 24) - 3
    sae = wb.train_features(as_capture(pre_mlp=X, mlp_residual=y), "pre_mlp", writes="mlp_residual", **SMALL)
    assert sae.writes == "mlp_residual"
    assert explained(sae, X, y) > 0.85


@settings(max_examples=6)
@given(st.integers(1, 5), st.sampled_from([5, 33]), st.booleans())
def test_steps_are_those_of_autograd_and_adam(k, width, is_transcoder):
    torch.manual_seed(k)
    x = torch.randn(40, 7, dtype=torch.float64) * torch.tensor([30.0] + [1.0] * 39)[:, None]
    y = torch.randn(40, 3, dtype=torch.float64) if is_transcoder else x
    fit = training_steps.TopKFit(x, y, width, k, seed=0)
    weights = encoder, decoder, bias = [
        w.clone().requires_grad_() for w in (fit.encoder, fit.decoder, fit.decoder_bias)
    ]
    optimizer, (inputs, targets, shares) = torch.optim.Adam(weights, 0.01, eps=1e-12), fit._standardised(x, y)
    for _ in range(3):
        with mock.patch.object(training_steps, "_CACHED_VALUES", 30):
            fit.step(x, y, 0.01, False)
        scores = inputs @ encoder[:, :-1].T + encoder[:, -1]
        features = scores.relu() * (scores >= scores.topk(k).values[:, -1:])
        optimizer.zero_grad()
        (shares * (features @ F.normalize(decoder) + bias - targets).square()).sum().div(2 * len(x)).backward()
        optimizer.step()
        decoder.data = F.normalize(decoder.data)
    torch.testing.assert_close([fit.encoder, fit.decoder, fit.decoder_bias], weights, rtol=1e-5, atol=1e-5)


def test_dead_features_are_revived():
    fit = training_steps.TopKFit(X, X, 48, 2, seed=0)
    fit.encoder[8:, -1] = -10.0
    fit.step(X, X, 0.01, False)
    assert fit.has_fired.sum() == 8
    assert fit.step(X, X, 0.01, True)[1] == 40
    assert fit.has_fired.sum() > 40


def test_a_store_and_a_selection_train_as_memory_does_and_seeds_matter(llama, tmp_path):
    names, options = ["attn_weighted_values", "post_tok_embeddings"], SMALL | {"steps": 8, "batch_size": 16}
    acts = wb.capture(llama, random_ids(6, 9), names, layers=[1, 2], to=tmp_path / "acts")
    state = torch.get_rng_state()
    with torch.inference_mode():
        given = (tmp_path / "acts", acts.compute(), acts[names[0]].sel(layer=2).transpose("head_dim", ...))
        first, *others = (wb.train_features(each, names[0], 2, **options) for each in given)
    assert [other.digest for other in others] == [first.digest] * 2
    assert wb.train_features(acts, names[0], 2, seed=1, **options).digest != first.digest
    numbers = {name: np.int32(x) for name, x in options.items() if name != "progress"}
    assert wb.train_features(acts, names[0], np.int64(2), to=tmp_path / "sae", **numbers) == first
    assert wb.train_features(acts, names[0], -1, **options) == first
    assert wb.train_features(acts, names[1], **options).layer is None
    assert torch.equal(state, torch.get_rng_state())
    assert wb.capture(llama, [1, 2, 3], first)[first.name].shape == (1, 3, 48)


@pytest.mark.parametrize("how", ["ctrl-c inside a step", "error inside a step"])
def test_a_resumed_training_ends_as_an_unbroken_one(how, tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores Ctrl-C
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    options, descend, steps = SMALL | {"steps": 60, "width": 96, "k": 8}, training_steps.TopKFit._adam, []

    def breaking(fit, *args, **gradients):
        descend(fit, *args, **gradients)
        if fit.steps == 37:
            signal.raise_signal(signal.SIGINT) if "ctrl-c" in how else 1 / 0

    monkeypatch.setattr(training_folder, "_SECONDS_BETWEEN", 300 if "ctrl-c" in how else 0)
    monkeypatch.setattr(training_folder.os, "fsync", lambda _: None)
    with (
        mock.patch.object(training_steps.TopKFit, "_adam", breaking),
        pytest.raises((KeyboardInterrupt, ZeroDivisionError)),
        wb.Run({}, tmp_path) as run,
    ):
        wb.train_features(ACTS, "post_mlp", name="mine", run=run, **options)
    folder = run.path / "dictionaries/mine"
    with pytest.raises(FileExistsError, match="resume=True"):
        wb.train_features(ACTS, "post_mlp", to=folder, **options)
    with pytest.raises(ValueError, match="k was 8 and is 3"):
        wb.train_features(ACTS, "post_mlp", to=folder, resume=True, **options | {"k": 3})
    with wb.Run({}, tmp_path, resume=True) as run:
        sae = wb.train_features(
            ACTS, "post_mlp", name="mine", run=run, resume=True, **options | {"progress": steps.append}
        )
    assert round(60 * steps[0]) == 37 + ("ctrl-c" in how)
    assert sae.digest == wb.train_features(ACTS, "post_mlp", **options).digest
    assert (
        wb.load_features(folder)
        == sae
        == wb.train_features(ACTS, "post_mlp", name="mine", to=folder, resume=True, **options)
    )
    assert not (folder / "checkpoint.safetensors").exists()
    with pytest.raises(ValueError, match="other settings or activations: sample"):
        wb.train_features(ACTS + 1, "post_mlp", to=folder, resume=True, **options)
    logged = run.history("mine/variance_explained")["mine/variance_explained"]
    assert logged["step"].values.tolist() == [0, 10, 20, 30, 40, 50, 59]
    assert logged[0] < logged[-1] < 1
    assert run.history("mine/revived")["step"].values.tolist() == [20, 40]
    assert not run.damage


def test_two_trainings_in_one_run_keep_their_own_logs(tmp_path):
    with wb.Run({}, tmp_path) as run:
        for variable in (acts := as_capture(pre_mlp=X, post_mlp=X)):
            wb.train_features(acts, variable, steps=1, run=run, **SMALL)
    assert {"pre_mlp_2/learning_rate", "post_mlp_2/learning_rate"} <= set(run.history())
    assert len({file.stat().st_mode for file in run.path.glob("dictionaries/pre_mlp_2/[cs]*")}) == 1


def test_rows_that_are_all_alike_give_finite_weights():
    rows = torch.ones(5, 4)
    sae = wb.train_features(as_capture(post_mlp=rows), "post_mlp", width=8, k=8, steps=30)
    torch.testing.assert_close(sae.reconstruct(rows), rows)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"k": 49}, ValueError, "k is 49"),
        ({"width": 0}, ValueError, "width must be a whole number"),
        ({"steps": 2.5}, ValueError, "steps must be a whole number"),
        ({"steps": 2, "epochs": 1}, ValueError, "not with both"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate must be"),
        ({"layer": 3}, ValueError, r"has layers \[2\]"),
        ({"writes": "mlp_residual"}, KeyError, "mlp_residual"),
        ({"acts": X.numpy()}, TypeError, "not a ndarray"),
        ({"learning_rate": 1e30, "steps": 3}, ValueError, "may have diverged"),
        ({"resume": True}, ValueError, "pass to= or run="),
        ({"run": "runs"}, TypeError, "wb.Run"),
        ({"name": "post_mlp"}, ValueError, "name"),
        ({"width": 10**12}, MemoryError, "smaller width"),
        ({"acts": ACTS.isel(token=[])}, ValueError, "at least two rows"),
        ({"acts": ACTS.where(ACTS["token"] != 7)}, ValueError, "NaN or infinity"),
    ],
)
def test_bad_input_is_refused(change, error, cause):
    with pytest.raises(error, match=cause):
        wb.train_features(**{"acts": ACTS, "variable": "post_mlp"} | SMALL | change)
