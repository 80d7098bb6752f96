"""Sweeps over features against models that are written out by hand, with dense features and autograd."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.serving.served import small_model
from tests.tiny import random_ids, tiny_model
from workbench.features.dictionary import Dictionary

CLEAN = [random_ids(1, length, seed)[0] for seed, length in enumerate([7, 4, 7])]
CORRUPT = [row.index_fill(0, torch.tensor(at), 3) for row, at in zip(CLEAN, [[2, 5], [0], [6]], strict=True)]
METRIC = wb.logit_diff(10, 20)
WIDTH = 24
shared_model = functools.cache(tiny_model)


def module(inputs=64, outputs=64, **options):
    shapes = [(inputs, WIDTH), (WIDTH,), (WIDTH, outputs), (outputs,)]
    generator = torch.Generator().manual_seed(1)
    return Dictionary(*(torch.randn(shape, generator=generator) / 8 for shape in shapes), **options)


@functools.cache
def dictionaries():
    return {
        "stream": wb.Features(module(k=3), "post_mlp", layer=1),
        "centred": wb.Features(module(k=3), "pre_block", layer=3, centre=True),
        "relu": wb.Features(module(), "mlp_residual", layer=3),
        "scaled": wb.Features(module(k=3, normalise="layer_norm"), "attn_residual", layer=0),
        "heads": wb.Features(module(k=3), "attn_weighted_values", layer=2),
        "transcoder": wb.Features(module(k=3, W_skip=torch.eye(64) / 4), "pre_mlp", layer=2, writes="mlp_residual"),
    }


def flat(x):
    return x.transpose(1, 2).flatten(2) if x.ndim == 4 else x


class ByHand:
    """A pair, whose metric is a function of how far each feature and the error of each token move to the clean run."""

    def __init__(self, model, sae, clean, corrupt):
        self.model, self.corrupt, self.place = model, corrupt, (sae.writes or sae.source, sae.layer)
        runs, count = [variables_by_hand(model, ids) for ids in (clean, corrupt)], min(len(clean), len(corrupt))
        read = [flat(run[sae.source, sae.layer])[0, -count:] for run in runs]
        read = [x - x.mean(-1, keepdim=True) if sae.centre else x for x in read]
        self.changes = sae.module.encode(read[0]) - sae.module.encode(read[1])
        self.added = lambda amounts: sae.module.decode(amounts, read[1]) - sae.module.decode(0 * amounts, read[1])
        written = [flat(run[self.place])[0, -count:] for run in runs]
        self.error = written[0] - written[1] - self.added(self.changes)

    def __call__(self, shares):
        """`shares` is (token, feature and then the error), for the tokens that both prompts have."""
        change = self.added(shares[:, :-1] * self.changes) + shares[:, -1:] * self.error
        change = torch.nn.functional.pad(change, (0, 0, len(self.corrupt) - len(change), 0))[None]

        def at(name, layer, x):
            if (name, layer) != self.place:
                return x
            return x + (change.unflatten(-1, (4, 16)).transpose(1, 2) if x.ndim == 4 else change)

        logits = by_hand(self.model, self.corrupt[None], at)[0]
        return logits[0, -1, 10] - logits[0, -1, 20]

    def shares(self, tokens=slice(None), units=slice(None)):
        rows, columns = torch.zeros(len(self.changes)), torch.zeros(WIDTH + 1)
        rows[tokens], columns[units] = 1, 1
        return rows[:, None] * columns

    def slopes(self, shares):
        return torch.autograd.grad(self(shares.requires_grad_()), shares)[0]


def with_error(effect):
    """The features along the last axis, and then the error."""
    return np.concatenate([effect.transpose(..., "feature").values, effect["error"].values[..., None]], -1)


@pytest.mark.parametrize(("name", "kind"), list(zip(dictionaries(), ["gpt2", "llama", "gpt_neox"] * 2, strict=True)))
def test_features_and_the_error_are_patched_and_attributed_as_by_hand(name, kind):
    model, sae = shared_model(kind), dictionaries()[name]
    sweep = functools.partial(wb.patch, model, CLEAN, CORRUPT, metric=METRIC)
    exact = sweep(sae, ["feature"], batch_tokens=40)
    estimate = sweep(sae, ["position", "feature"], method="attribution")
    assert (exact.dims, exact["error"].dims) == (("feature", "sample"), ("sample",))
    assert exact["feature"].values.tolist() == list(range(WIDTH))
    for sample in range(2):
        pair = ByHand(model, sae, CLEAN[sample], CORRUPT[sample])
        with torch.no_grad():
            close(with_error(exact[:, sample]), [pair(pair.shares(units=unit)) for unit in range(WIDTH + 1)])
        found = with_error(estimate[..., sample]) - float(estimate["corrupt"][sample])
        close(found[: len(CLEAN[sample])], pair.slopes(0 * pair.shares()))
        assert np.isnan(found[len(CLEAN[sample]) :]).all()

    whole = sweep(sae.writes or sae.source, ["position"], layers=sae.layer, method="attribution")
    parts = (estimate - estimate["corrupt"]).sum("feature", skipna=False) + estimate["error"]
    close(parts, whole)


@settings(max_examples=12)
@given(
    name=st.sampled_from(list(dictionaries())),
    over=st.lists(st.sampled_from(["layer", "position", "feature"]), unique=True),
    features=st.none() | st.lists(st.integers(0, WIDTH - 1), min_size=1, max_size=12, unique=True),
    positions=st.lists(st.integers(-4, -1), min_size=1, max_size=3, unique=True),
    sides=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    steps=st.sampled_from([None, 2]),
    data=st.data(),
)
def test_any_cell_of_any_sweep_is_right(name, over, features, positions, sides, steps, data):
    model, sae, clean, corrupt = shared_model("llama"), dictionaries()[name], CLEAN[sides[0]], CORRUPT[sides[1]]
    options = {"features": features, "positions": positions, "align": "end", "metric": METRIC}
    options |= {"method": "attribution", "steps": steps} if steps else {}
    effect = wb.patch(model, [clean], [corrupt], sae, over, **options)
    assert effect.dims == (*over, "sample")
    cell = {dim: data.draw(st.sampled_from(effect[dim].values.tolist())) for dim in over}
    pair, chosen = ByHand(model, sae, clean, corrupt), features or list(range(WIDTH))
    for found, units in ((effect.sel(cell), cell.get("feature", chosen)), (effect.sel(cell)["error"], WIDTH)):
        shares = pair.shares(cell.get("position", positions), units)
        if steps is None:
            close(found, [pair(shares).item()])
        else:
            slopes = [pair.slopes(way * pair.shares(positions, [*chosen, WIDTH])) for way in (0.25, 0.75)]
            close(found, [pair(0 * shares).item() + (shares * sum(slopes)).sum() / 2])


def test_features_that_are_equal_in_both_runs_are_not_run():
    model, runs = shared_model("llama"), []
    sae = wb.Features(Dictionary.random(64, 16_384, k=2), "post_mlp", layer=1)
    counting = wb.Hook("pre_block", lambda x, _: runs.append(len(x)), layers=2)
    effect = wb.patch(model, CLEAN[2:], CORRUPT[2:], sae, "feature", metric=METRIC, hooks=counting)
    assert effect.shape == (16_384, 1)
    assert int((effect != effect["corrupt"]).sum()) == 4  # two of each run, at the one token that differs
    assert sum(runs) == 2 + 4 + 1


@pytest.mark.parametrize("name", ["stream", "transcoder"])
def test_patching_every_feature_undoes_hooks_that_corrupt_features(name):
    model, sae = shared_model("gpt2"), dictionaries()[name]
    hooks = {
        "hooks": wb.steer("pre_attn", torch.ones(64), layers=0),
        "corrupt_hooks": wb.ablate(sae, features=range(12)),
    }
    effect = wb.patch(model, CLEAN, CLEAN, sae, [], metric=METRIC, **hooks)
    assert (abs(effect["clean"] - effect["corrupt"]) > 1e-3).all()
    close(effect, effect["clean"])
    close(effect["error"], effect["corrupt"])


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_sixteen_bits_and_offloading_give_the_results_of_float32(method, tmp_path):
    half, sae = tiny_model("gpt2").bfloat16(), dictionaries()["transcoder"]
    half.save_pretrained(tmp_path)
    options = {"metric": wb.log_prob([[10, 11]] * 3), "method": method}  # the answers have two tokens

    def sweep(model, **more):
        return wb.patch(model, CLEAN, CORRUPT, sae, "feature", **options, **more)

    widened, rounded = sweep(half), sweep(half, precision="model")
    expected = sweep(half.float())
    xr.testing.assert_allclose(widened, expected, atol=1e-4)
    xr.testing.assert_allclose(rounded, expected, atol=0.3)
    xr.testing.assert_allclose(sweep(wb.load(tmp_path, memory=400_000, device="cpu")), expected, atol=1e-4)


def test_chats_are_patched_by_role():
    model, sae = small_model("llama"), dictionaries()["stream"]
    clean, corrupt = ([[{"role": "user", "content": f"Hi {name}"}]] for name in ("Bo", "Al"))
    options = {"metric": METRIC, "positions": wb.role("user"), "method": "attribution"}
    effect = wb.patch(model, clean, corrupt, sae, [], **options)
    whole = wb.patch(model, clean, corrupt, "post_mlp", [], layers=1, **options)
    close(effect + effect["error"] - effect["corrupt"], whole)
    assert abs(whole - whole["corrupt"]) > 1e-3


def test_a_label_does_not_take_the_place_of_the_error():
    table = pd.DataFrame({"input_ids": [row.tolist() for row in CLEAN], "error": list("abc")})
    with pytest.raises(ValueError, match="error"):
        wb.patch(shared_model("llama"), table, CORRUPT, dictionaries()["stream"], "feature", metric=METRIC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": [WIDTH]}, "no feature 24"),
        ({"over": "neuron"}, "has no neurons"),
        ({"layers": 2}, "`layers` cannot be"),
        ({"window": 3}, "dictionary of one layer"),
        ({"variable": "post_act", "over": "feature"}, "has no features"),
        ({"variable": "post_act", "features": 1}, "has no features"),
    ],
)
def test_what_cannot_be_used_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        wb.patch(
            shared_model("llama"), CLEAN, CORRUPT, **{"variable": dictionaries()["stream"]} | options, metric=METRIC
        )


@pytest.mark.parametrize("end", ["to", "senders"])
def test_path_patching_names_the_call_for_features(end):
    with pytest.raises(ValueError, match="edge_attribution"):
        wb.path_patch(shared_model("llama"), CLEAN, CORRUPT, **{end: dictionaries()["stream"]}, metric=METRIC)
