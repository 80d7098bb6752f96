"""Sparse variables, in memory and in files, against the same values in NumPy's arrays."""

import json
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import workbench as wb
from tests.store.pieces import assert_same, make_pieces, quick, sparse_of, with_features, write
from workbench.store import StoreError, concat, narrow, open_store, shuffled_batches
from workbench.store.sparse import SparseArray

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN
WIDTHS = {"whole": (9, 9), "with a narrow layer and none": (6, 0)}


@pytest.fixture(scope="module", params=WIDTHS)
def forms(request, tmp_path_factory):
    """The same capture: sparse in memory, as the path of a store, and dense."""
    sparse, dense = zip(*(with_features(piece, WIDTHS[request.param]) for piece in make_pieces()), strict=True)
    return concat(sparse), write(tmp_path_factory.mktemp("sparse") / "acts", sparse), concat(dense)


@st.composite
def sparse_arrays(draw):
    """With the columns along any axis, and a background that depends on some of the axes."""
    rng, shape = np.random.default_rng(draw(st.integers(0, 999))), draw(arrays.array_shapes(min_side=2, max_side=4))
    choices = draw(st.sampled_from([[0], [0, np.nan], [-1, 0, 1, 2, 3, 4]]))
    background = rng.choice(choices, [size if draw(st.booleans()) else 1 for size in shape]).astype(np.float32)
    held = rng.choice(np.float32([0, 0, 0, 0, -2, 1, 1, 3, np.nan][: draw(st.sampled_from([1, 8, 9]))]), shape)
    order = draw(st.permutations(range(len(shape))))
    array = SparseArray(csr_array(held.reshape(-1, shape[-1])), shape, background)
    return array.transpose(order), np.where(held != 0, held, background).transpose(order)


@quick(150)
@given(sparse_arrays(), st.data())
def test_any_index_gives_what_numpy_gives(both, data):
    sparse, dense = both
    key = data.draw(arrays.basic_indices(dense.shape, allow_newaxis=True))
    if data.draw(st.booleans()):
        shapes = st.sampled_from([(), (2,), (1,), (3, 1), (3, 2)])
        picks = (arrays.arrays(int, shapes, elements=st.integers(-size, size - 1)) for size in dense.shape)
        key = [data.draw(pick | st.slices(size)) for pick, size in zip(picks, dense.shape, strict=True)]
        key.insert(data.draw(st.integers(0, len(key))), data.draw(st.sampled_from([None, ...])))
        key = tuple(key)
    assert_array_equal(np.asarray(sparse[key]), dense[key], strict=True)


@quick(60)
@given(sparse_arrays(), st.data())
def test_reductions_give_what_numpy_gives(both, data):
    sparse, dense = both
    axis = data.draw(st.none() | st.integers(-1, dense.ndim - 1) | arrays.valid_tuple_axes(dense.ndim, min_size=1))
    keeps = data.draw(st.booleans())
    plain = ["sum", "mean", "var", "std", "max", "min", "median", "prod", "argmax", "argmin"]
    for name in [*plain, *(f"nan{name}" for name in plain), "any", "all", "count_nonzero"]:
        if "arg" in name and isinstance(axis, tuple):
            continue
        options = {"axis": axis, "keepdims": keeps} | ({"ddof": 1} if "std" in name else {})
        try:
            expected = getattr(np, name)(dense, **options)
        except ValueError:
            with pytest.raises(ValueError, match="All-NaN"):
                getattr(np, name)(sparse, **options)
        else:
            assert_allclose(getattr(np, name)(sparse, **options), expected, 1e-5, 1e-6, err_msg=name, strict=True)


@quick(60)
@given(sparse_arrays(), st.integers(0, 2))
def test_arithmetic_and_joining_give_what_numpy_gives(both, axis):
    axis %= both[0].ndim
    for work in (
        lambda x: x * np.flip(np.asarray(x)) + 1,
        lambda x: np.where(x > 0, x[::-1], -x[..., ::-1]),
        lambda x: x - np.nanmax(x, axis, keepdims=True),
        lambda x: x[:1] * x + x[..., :1],
        lambda x: x[None] * np.arange(2, dtype=np.float32).reshape(2, *[1] * x.ndim),
        lambda x: np.concatenate([x, x + 1, x], axis),
        lambda x: np.concatenate([np.asarray(x), x > 0, x.take(np.arange(0), axis)], axis),
        lambda x: np.pad(x, [(1, 0), *[(0, 0)] * (x.ndim - 2), (1, 2)][-x.ndim :], constant_values=axis),
        lambda x: np.stack([x, 2 * x], axis),
        lambda x: np.moveaxis(x, 0, -1).reshape(-1, x.shape[0]),
        lambda x: np.nan_to_num(x).clip(None, 2).astype(int),
        lambda x: np.full_like(x, 2, np.float16),
    ):
        assert_array_equal(*(np.asarray(work(x)) for x in both), strict=True)


STAYS_SPARSE = [
    lambda x: x,
    lambda x: x.sel(layer=2, feature=[4, 0, 4, 8]),
    lambda x: x.isel(token=[9, 2, 2], feature=slice(None, None, -2)),
    lambda x: x.isel(token=x.topic == "topic 1").transpose("feature", ...),
    lambda x: x.wb.select(sample=[4, 0], position=-1),
    lambda x: x.sel(layer=2, feature=slice(0, 5)).wb.by_sample(align="end"),
    lambda x: x.wb.select(sample=[2, 0, 5]).wb.pool("mean"),
    lambda x: (x > 0).wb.pool("mean"),
    lambda x: abs(x - x.mean("token")).fillna(1).round(2),
    lambda x: x.where(x > 0),
    lambda x: xr.concat([x.compute(), x.compute()], "token"),
    lambda x: xr.concat([x.compute(), x.isel(feature=[1]), x.isel(feature=[])], "feature"),
    lambda x: x.fillna(0).shift(token=1),
    lambda x: pickle.loads(pickle.dumps(x)).copy(),
]
GIVES_DENSE = [
    *(lambda x, name=name: getattr(x, name)("token") for name in ("max", "mean", "sum", "std", "count", "median")),
    lambda x: x.min("feature"),
    lambda x: x.sum(min_count=1),
    lambda x: (x > 0).mean(["layer", "token"]),
    lambda x: x.quantile([0.5, 0.9], "token"),
    lambda x: x.sel(layer=2).idxmax("feature"),
    lambda x: x.sel(feature=3),
    lambda x: x.isel(layer=0, token=3, feature=2),
    lambda x: x.isel(token=xr.Variable("pick", [3, 1, 3]), feature=xr.Variable("pick", [0, 8, 2])),
    lambda x: x.groupby("sample").max(),
    lambda x: x.wb.by_sample().mean("position"),
    lambda x: x.cumsum("token").diff("feature").shift(token=1),
    lambda x: x.dot(x.rename(feature="other")),
    lambda x: x.fillna(0).dot(x.fillna(0).rename(feature="other")),
    lambda x: x.fillna(0).dot(x.fillna(0).T, dim="feature"),
    lambda x: xr.dot(x["position"] * x["feature"], x.fillna(0), dim=["layer", "feature"]),
    lambda x: x.fillna(0).T @ (x["feature"] * xr.DataArray([1.0, -2.0], dims="hidden")),
    lambda x: (x.fillna(0) - x["feature"]).dot(x["position"], dim=...),
    lambda x: x.weighted(x["position"]).mean("token"),
    lambda x: (x.chunk(token=4) + x).compute(),
    lambda x: x.chunk(token=4).mean("token").compute(),
    lambda x: x.chunk(token=4, feature=5).compute(),
]


@pytest.mark.parametrize("is_stored", [False, True])
def test_xarray_takes_it_for_a_dense_array(forms, is_stored):
    for number, work in enumerate([*STAYS_SPARSE, *GIVES_DENSE]):
        found, expected = work((open_store(forms[1]) if is_stored else forms[0])["sae"]), work(forms[2]["sae"])
        assert found.wb.is_sparse or number >= len(STAYS_SPARSE), number
        assert found.dtype == expected.dtype, number
        xr.testing.assert_allclose(found, expected)


def test_a_store_gives_back_what_it_got(forms, tmp_path):
    sparse, path, dense = forms
    for acts in (sparse, open_store(path, skip_damaged=True), open_store(path, chunks={}), open_store(path).load()):
        assert_same(acts, dense)
        assert acts.equals(dense)
        assert acts["sae"].attrs == {"variable": "post_mlp"}
        found, expected = (next(shuffled_batches(x, ["sae", "post_mlp"], batch_size=7)) for x in (acts, dense))
        torch.testing.assert_close(found, expected, equal_nan=True)
    thirds = sparse / 3
    assert_same(open_store(write(tmp_path / "thirds", [thirds], dtype="bfloat16")), narrow(dense / 3, "bfloat16"))
    assert_same(narrow(thirds, "float16"), narrow(dense / 3, "float16"))
    assert_same(concat([sparse.isel(token=[]), sparse]), dense)
    with pytest.raises(ValueError, match=r"'sae' is sparse, of the widths .* and dense in later ones"):
        concat([sparse, dense])


def test_a_run_keeps_it_sparse(forms, tmp_path):
    sparse, path, dense = forms
    with wb.Run({}, tmp_path) as run:
        run.save("acts", open_store(path))
        run.save("active", sparse["sae"] > 0)
        run.save("centred", sparse["sae"] - 1)
    assert_same(run.load("acts"), dense)
    assert run.load("acts").wb.is_sparse
    assert run.load("active").wb.is_sparse
    xr.testing.assert_identical(run.load("active").isel(token=[8, 1, 1]), (dense["sae"] > 0).isel(token=[8, 1, 1]))
    xr.testing.assert_identical(run.load("centred"), dense["sae"] - 1)


def test_to_csr(forms):
    sparse, path, dense = forms
    for acts in (sparse, open_store(path), open_store(path, chunks={}), dense):
        for picks in ({}, {"token": [7, 2]}, {"feature": [5, 1]}, {"feature": [3]}, {"token": []}):
            matrix = acts["sae"].isel(layer=[0], **picks).T.wb.to_csr()
            assert isinstance(matrix, csr_array)
            assert matrix.data.all()
            assert_array_equal(matrix.toarray(), dense["sae"].isel(layer=0, **picks), strict=True)
            matrix.data[:] = 7  # which must not reach the capture
    masked = [acts["sae"].isel(layer=0).where(acts["position"] != 1) for acts in (sparse, dense)]
    assert_array_equal(masked[0].wb.to_csr().toarray(), masked[1])
    assert masked[0].data.tolist()[0] == pytest.approx(masked[1].data.tolist()[0], nan_ok=True)
    with pytest.raises(ValueError, match=r"Select a part first"):
        sparse["sae"].wb.to_csr()
    with pytest.raises(TypeError, match="one variable"):
        sparse.wb.to_csr()


@pytest.mark.parametrize("part", ["indptr", "indices", "data"])
def test_damage_is_refused(tmp_path, part):
    path = write(tmp_path / "acts", [with_features(piece)[0] for piece in make_pieces()])
    entry = json.loads(next(path.glob("*.jsonl")).read_text().splitlines()[-1])
    with (path / entry["file"]).open("r+b") as shard:
        shard.seek(entry["arrays"][f"sae.{part}"][1] + 1)
        shard.write(b"\x55")
    for rows in (slice(None), [9, 11, 13]):
        with pytest.raises(StoreError, match=entry["file"]):
            open_store(path)["sae"].isel(token=rows).load()
    with warnings.catch_warnings(action="ignore"):
        assert open_store(path, skip_damaged=True).sizes["token"] == 9


def test_a_large_one_is_never_made_dense(tmp_path, monkeypatch):
    tokens, width, active = 20_000, 16_384, 32
    columns = (np.arange(tokens)[:, None] % 512 + 512 * np.arange(active)).astype(np.int32)
    parts = np.ones(columns.size, np.float32), columns.ravel(), np.arange(tokens + 1, dtype=np.int32) * active
    array = SparseArray(csr_array(parts, (tokens, width)), (1, tokens, width))
    coords = {"sample": ("token", np.arange(tokens) // 200), "position": ("token", np.arange(tokens) % 200)}
    acts = xr.Dataset({"sae": (("layer", "token", "feature"), array)}, coords)
    path = write(tmp_path / "acts", [acts])
    assert max(acts.nbytes, sum(file.stat().st_size for file in path.iterdir())) < 400 * tokens
    assert max(open_store(path, chunks={}).chunks["token"]) * width * 4 < 40e6
    assert "sparse, 640,000 values" in repr(acts)
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "200MB")
    tracemalloc.start()
    for x in (acts["sae"], open_store(path)["sae"]):
        assert x.T.sum("token").sum() == (x > 0).sum() == x.wb.by_sample().sum() == tokens * active
        assert (x.max("token") == 1).all()
        assert (x.argmin("feature") < 2).all()
        assert x.weighted(x["position"]).mean("token").sum().item() == pytest.approx(active)
        assert x.where(x["sample"] + x["position"] > 0).wb.to_csr().nnz == (tokens - 1) * active + width
        assert x.wb.pool("mean").sum().item() == pytest.approx(100 * active)
        with pytest.raises(MemoryError, match=r"shape \(1, 20000, 16384\) needs 1.3 GB"):
            x.to_numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_it_cannot_be_changed_in_place():
    array = xr.DataArray(original := sparse_of(np.eye(3, dtype=np.float32)))
    array *= 2
    assert (array.sum(), original.sum()) == (6, 3)
    with pytest.raises(TypeError, match="cannot be changed in place"):
        array[0] = 1
