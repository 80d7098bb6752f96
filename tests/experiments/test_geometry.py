import tracemalloc

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.experiments import layer_rows

RAGGED = [random_ids(1, 3 + at % 5, seed=at)[0] for at in range(20)]


def made_up(rows, width, layers=2, seed=0):
    """Features of unlike sizes, far from the origin."""
    values = np.random.default_rng(seed).normal(size=(layers, rows, width)) * np.linspace(1, 4, width) + 1000
    coords = {"layer": np.arange(layers) * 2, "sample": ("token", np.arange(rows))}
    return xr.DataArray(values.astype(np.float32), coords, ("layer", "token", "hidden"), "post_mlp")


def cka(x, y, debiased=False):
    """From whole Gram matrices, by the definitions of the two estimators of HSIC."""
    n = len(x)

    def hsic(a, b):
        k, m = a @ a.T, b @ b.T
        if not debiased:
            centring = np.eye(n) - 1 / n
            return np.trace(k @ centring @ m @ centring)
        k, m = k - np.diag(k.diagonal()), m - np.diag(m.diagonal())
        return np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 / (n - 2) * (k @ m).sum()

    x, y = (np.asarray(each, float).reshape(n, -1) for each in (x, y))
    x, y = x - x[0], y - y[0]  # neither estimator depends on the origin
    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def assert_equals_scikit_learn(found, values):
    values = np.asarray(values, float).reshape(len(values), -1)
    fitted = PCA(found.sizes["component"], svd_solver="full").fit(values)
    np.testing.assert_allclose(found["scores"], fitted.transform(values), atol=1e-4)
    np.testing.assert_allclose(found["directions"].values.reshape(-1, values.shape[1]), fitted.components_, atol=1e-5)
    np.testing.assert_allclose(found["explained"], fitted.explained_variance_ratio_, atol=1e-8)
    np.testing.assert_allclose(found["mean"].values.ravel(), fitted.mean_, rtol=1e-6)


@given(st.integers(6, 60), st.integers(3, 30), st.integers(3, 30), st.sampled_from([50, 9000, 1 << 21]), st.booleans())
def test_any_shape_in_any_blocks_equals_the_definitions(rows, width, other_width, block, debiased):
    acts, other = made_up(rows, width), made_up(rows, other_width, 3, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer_rows, "_BLOCK_VALUES", block)
        assert_equals_scikit_learn(wb.pca(acts, components=3).sel(layer=2), acts[1])
        for second in (other, None):
            expected = [[cka(x, y, debiased) for y in (acts if second is None else second)] for x in acts]
            np.testing.assert_allclose(wb.similarity(acts, second, debiased=debiased), expected, atol=1e-9)


def test_pca_of_a_store_and_of_selections(llama, tmp_path):
    names, labels = ["post_mlp", "query_states", "post_tok_embeddings"], {"odd": np.arange(20) % 2 == 1}
    acts = wb.capture(llama, RAGGED, names, labels=labels, to=tmp_path / "acts")
    found = wb.pca(tmp_path / "acts", "odd", variable="post_mlp", layers=[1, -1])
    assert (found["layer"].values.tolist(), found.attrs["label"]) == ([1, 3], "odd")
    assert_equals_scikit_learn(found.sel(layer=3), acts["post_mlp"][3])
    np.testing.assert_array_equal(found.wb.select(position=-1)["odd"], labels["odd"])
    queries = acts["query_states"].sel(layer=2)
    for part in (
        queries,
        queries.isel(head=1),
        queries.wb.select(sample=[7, 2, 4], position=slice(1, None)),
        queries.wb.pool(),
        queries.chunk(token=16),
        acts["post_tok_embeddings"].isel(token=acts["odd"]),
    ):
        assert_equals_scikit_learn(wb.pca(part), part)
    assert_equals_scikit_learn(wb.pca(queries.transpose("head", "token", "head_dim")), queries)
    edit = wb.steer("post_mlp", found["directions"].sel(component=0))
    assert edit.layers == (1, 3)
    with wb.Run({}, tmp_path / "runs") as run:
        run.save("pca", found)
    assert wb.views.pca_scatter.fits(run.load("pca"))


def test_similarity_of_two_models_and_of_selections(llama, tmp_path):
    acts = wb.capture(llama, RAGGED, "post_mlp", to=tmp_path / "acts")
    other = wb.capture(wb.load(tiny_model("gpt2")), RAGGED, ["post_act", "post_tok_embeddings"], layers=[1, 2])
    alike = wb.similarity(tmp_path / "acts", other["post_act"])
    assert (alike.dims, alike["other_layer"].values.tolist()) == (("layer", "other_layer"), [1, 2])
    assert alike.sel(layer=3, other_layer=1) == pytest.approx(cka(acts["post_mlp"][3], other["post_act"][0]))
    one = wb.similarity(acts.sel(layer=3), other["post_act"].sel(layer=1))
    xr.testing.assert_allclose(one, alike.sel(layer=3, other_layer=1))
    assert wb.similarity(acts, other["post_tok_embeddings"]).dims == ("layer",)
    pooled, last = acts.wb.pool(), other["post_act"].wb.select(position=-1)
    assert wb.similarity(pooled, last)[0, 0] == pytest.approx(cka(pooled["post_mlp"][0], last[0]))
    halves = acts.wb.select(sample=slice(10)), acts.wb.select(sample=slice(10, 20))
    assert wb.similarity(*halves, layers=2).item() == pytest.approx(cka(*(half["post_mlp"][2] for half in halves)))


def test_similarity_ignores_a_rotation_and_the_debiased_one_ignores_chance():
    acts = made_up(40, 200)
    turned = acts.copy(
        data=3 * (acts.values - 1000) @ np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0]
    )
    plain, debiased = wb.similarity(acts, turned), wb.similarity(acts, turned, debiased=True)
    np.testing.assert_allclose([plain.values.diagonal(), debiased.values.diagonal()], 1)
    assert plain[0, 1] > 0.7
    assert abs(debiased[0, 1]) < 0.1


@pytest.mark.parametrize("rows", [5, 50])
def test_layers_that_are_narrow_absent_or_constant(rows):
    acts = made_up(rows, 8, layers=4)
    acts[1, :, 6:], acts[2], acts[3] = np.nan, np.nan, 0.1
    found, alike = wb.pca(acts), wb.similarity(acts)
    assert_equals_scikit_learn(found.isel(layer=1, hidden=slice(6)), acts[1, :, :6])
    assert found["directions"][1, :, 6:].isnull().all()
    assert found["scores"][2].isnull().all()
    assert (found["scores"][3] == 0).all()
    assert found["explained"][2:].isnull().all()
    assert alike[0, 1] == pytest.approx(cka(acts[0], acts[1, :, :6]))
    assert alike[2:].isnull().all()


def test_a_store_is_never_held_whole(llama, tmp_path, monkeypatch):
    acts = wb.capture(llama, random_ids(100, 200), "post_act", layers=[0, 1], to=tmp_path / "acts")
    monkeypatch.setattr(layer_rows, "_BLOCK_VALUES", 1 << 15)
    fractions = []
    for call in (wb.pca, wb.similarity):
        call(acts.isel(token=slice(200)))  # so that no import is measured
        tracemalloc.start()
        call(acts, progress=fractions.append)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < acts["post_act"][0].nbytes / 2
    assert fractions == pytest.approx([1 / 2, 1, 1 / 3, 2 / 3, 1])


def test_bad_requests(llama):
    acts = wb.capture(llama, RAGGED, "post_mlp")
    last, broken = acts.wb.select(position=-1), made_up(9, 4)
    broken[1, 5, 2] = np.nan
    for call, message in [
        (lambda: wb.pca(acts, "mood"), "no label 'mood'"),
        (lambda: wb.pca(last, components=20), "20 rows of 64 features have at most 19"),
        (lambda: wb.pca(acts["post_mlp"], variable="post_act"), "holds 'post_mlp'"),
        (lambda: wb.pca(acts.isel(token=[])), "empty along token"),
        (lambda: wb.pca(acts.assign_coords(mean=acts["sample"])), "a 'mean' of its own"),
        (lambda: wb.pca(broken), "NaN or infinity in some rows"),
        (lambda: wb.similarity(broken), "NaN or infinity in some rows"),
        (lambda: wb.similarity(acts, last), "have 100 and 20"),
        (lambda: wb.similarity(acts, acts.wb.select(sample=[1, 0, *range(2, 20)])), "Sample 0 has other rows"),
        (lambda: wb.similarity(last, last.isel(token=slice(None, None, -1))), "different orders"),
        (lambda: wb.similarity(acts.isel(token=[0, 1, 2]), acts.isel(token=[2, 1, 0])), "different orders"),
        (lambda: wb.similarity(last.isel(token=[0, 1, 2]), debiased=True), "4 rows or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="pass components="):
        wb.pca(acts, 3)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_probe_for_each_head_equals_a_probe_of_that_head_alone(llama, tmp_path, classes):
    names, labels = ["attn_weighted_values", "key_states"], {"y": np.arange(20) % classes}
    acts = wb.capture(llama, RAGGED, names, layers=[1, 3], labels=labels, to=tmp_path / "acts")
    for name, by in zip(names, ("head", "kv_head"), strict=True):
        probes = wb.probe(acts, "y", variable=name, by=by, folds=2)
        assert probes["score"].dims == ("layer", by, "fold")
        alone = wb.probe(acts[name].isel({by: 1}), "y", folds=2)
        for part in ("score", "weights", "intercept"):
            np.testing.assert_allclose(probes[part].isel({by: 1}), alone[part], atol=1e-4)
        xr.testing.assert_allclose(wb.probe(acts[name].sel(layer=3), "y", by=by, folds=2), probes.sel(layer=3))
    with pytest.raises(ValueError, match=r"\['kv_head', 'head_dim'\] of key_states, not 'head'"):
        wb.probe(acts["key_states"], "y", by="head")
