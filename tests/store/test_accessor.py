"""`acts.wb`, against loops over plain NumPy arrays."""

import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from tests.store.pieces import assert_same, make_piece, quick
from workbench.store import open_store, regroup
from workbench.store.selection import selected_rows

lengths = st.lists(st.integers(1, 6), min_size=1, max_size=5)


def pairs(acts):
    return list(zip(acts["sample"].values.tolist(), acts.position.values.tolist(), strict=True))


@quick(80)
@given(lengths, st.data())
def test_select_equals_pythons_indexing(lengths, data):
    def wanted(size):
        index = st.integers(-size, size - 1)
        bound = st.none() | st.integers(-7, 7)
        return st.none() | index | st.lists(index, max_size=3) | st.builds(slice, bound, bound, st.integers(1, 3))

    def pick(size, key):
        if key is None or isinstance(key, slice):
            return range(size)[key or slice(None)]
        return [range(size)[index] for index in np.atleast_1d(key).tolist()]

    sample, position = data.draw(wanted(len(lengths))), data.draw(wanted(min(lengths)))
    acts = make_piece(lengths)
    rows = [sum(lengths[:s]) + p for s in pick(len(lengths), sample) for p in pick(lengths[s], position)]
    assert_same(acts.wb.select(sample=sample, position=position), acts.isel(token=np.array(rows, int)))


def test_select_keeps_token_and_counts_from_each_samples_end(acts):
    assert pairs(acts.wb.select(sample=[4, 0], position=-1)) == [(4, 3), (0, 2)]
    assert acts.post_mlp.wb.select(sample=2, position=0).sizes == {"layer": 2, "token": 1, "hidden": 4}
    assert pairs(acts.wb.select(sample=[2, 4], position=[-3, -1]).wb.select(position=-3)) == [(2, 2), (4, 1)]


def test_select_names_what_is_missing(in_memory):
    with pytest.raises(KeyError, match=r"no sample 6.*from 0 to 5"):
        in_memory.wb.select(sample=[0, 6])
    for position in (1, -2):
        with pytest.raises(KeyError, match=f"Sample 1 has no position {position}: it holds only position 0"):
            in_memory.wb.select(position=position)
    with pytest.raises(TypeError, match="position= takes an integer"):
        in_memory.wb.select(position="last")
    with pytest.raises(ValueError, match="needs the coordinate 'position'"):
        in_memory.wb.pool("mean").wb.select(position=0)


def test_select_takes_samples_of_pooled_activations(in_memory):
    pooled = in_memory.wb.pool("mean")
    assert_same(pooled.wb.select(sample=3), pooled.sel(sample=[3]))


def test_select_and_by_sample_read_only_what_is_asked_for(store, reads):
    acts = open_store(store)
    last, padded = acts.wb.select(sample=2, position=-1), acts.wb.by_sample()
    assert not {name for name, _ in reads} & set(acts.data_vars)
    reads.clear()
    np.testing.assert_array_equal(last.post_mlp.values[:, 0], padded.post_mlp.sel(sample=2).values[:, -1])
    assert reads == [("post_mlp", 1), ("post_mlp", 5)]


def test_by_sample_pads(acts, in_memory):
    padded = acts.wb.by_sample()
    assert padded.attn_probs.dims == ("layer", "sample", "position", "head", "key")
    assert (padded.post_mlp.chunks is None) == (acts.post_mlp.chunks is None)
    expected = np.full((2, 6, 5, 4), np.nan, np.float32)
    expected[:, in_memory["sample"], in_memory.position] = in_memory.post_mlp
    np.testing.assert_array_equal(padded.post_mlp[1, [4, 1], 1:, 2], expected[1, [4, 1], 1:, 2], strict=True)
    np.testing.assert_array_equal(padded.post_mlp[:, 1, 2:], expected[:, 1, 2:], strict=True)
    np.testing.assert_array_equal(padded.post_mlp, expected, strict=True)
    assert padded.token_id.values[1].tolist() == [in_memory.token_id[3], -1, -1, -1, -1]
    assert padded.token_text.values[0].tolist() == [*in_memory.token_text.values[:3], "", ""]
    assert padded.odd.values.tolist() == [False, True] * 3


def test_by_sample_keeps_true_positions(in_memory):
    padded = in_memory.post_mlp.wb.select(sample=[2, 0], position=-1).wb.by_sample()
    assert padded.name == "post_mlp"
    assert (padded["sample"].values.tolist(), padded.position.values.tolist()) == ([2, 0], [2, 4])
    assert padded.token_id.dims == ("sample", "position")


@quick(30)
@given(lengths, st.sampled_from([1, 250, None]), st.booleans())
def test_pool_is_each_samples_mean(lengths, step, shuffle):
    acts = make_piece(lengths)
    if shuffle:
        acts = acts.isel(token=np.random.default_rng(0).permutation(sum(lengths)))
    pooled = acts.wb.pool("mean") if step is None else regroup.mean(acts, step)
    for name, array in acts.data_vars.items():
        for sample in range(len(lengths)):
            expected = array.values.compress(acts["sample"] == sample, array.get_axis_num("token"))
            expected = expected.mean(array.get_axis_num("token"))
            np.testing.assert_allclose(pooled[name].sel(sample=sample), expected, atol=1e-6)


def test_pool_keeps_labels_and_drops_what_belongs_to_tokens(acts, in_memory):
    pooled = acts.assign_coords(tag=("token", np.arange(17))).wb.pool("mean")
    assert set(pooled.coords) == {"layer", "sample", "topic", "odd", "score"}
    assert pooled.post_mlp.dims == ("layer", "sample", "hidden")
    assert_same(pooled, in_memory.wb.pool("mean"))
    assert "token_id" not in acts.wb.select(position=0).wb.pool("mean").coords


def test_pool_skips_nan_and_sums_in_float64():
    loss = np.concatenate([np.full(100_000, 0.1), [np.nan, np.nan]]).astype(np.float32)
    array = xr.DataArray(np.stack([loss, loss], 1), {"sample": ("token", [0] * 100_001 + [1])}, ("token", "hidden"))
    np.testing.assert_array_equal(array.wb.pool("mean")[:, 0], np.array([0.1, np.nan], np.float32), strict=True)


def test_pool_streams(store, reads):
    wide = open_store(store).post_mlp.isel(hidden=np.zeros(1 << 20, int))  # 8 MB a row
    wide.wb.select(sample=[0, 1]).wb.pool("mean")
    assert max(rows for name, rows in reads if name == "post_mlp") == 2


def test_an_empty_selection_pads_and_pools(acts):
    nothing = acts.wb.select(sample=[])
    assert nothing.wb.by_sample().post_mlp.values.shape == (2, 0, 0, 4)
    assert nothing.wb.pool("mean").post_mlp.shape == (2, 0, 4)


def test_pool_points_to_select_for_the_last_token(in_memory):
    with pytest.raises(ValueError, match=r"select\(position=-1\)"):
        in_memory.wb.pool("last")


@pytest.mark.parametrize("sample", [4, [5, 0, 5], [-1, 2], []])
def test_samples_of_a_long_store_are_found_block_by_block(acts, sample):
    shuffled = acts.isel(token=np.random.default_rng(0).permutation(acts.sizes["token"]))
    for source, position in itertools.product((acts, shuffled), (None, -1)):
        rows, _ = selected_rows(source, sample, position, rows_at_once=5)
        assert_same(source.isel(token=rows), source.wb.select(sample, position))
    with pytest.raises(KeyError, match="no sample 9"):
        selected_rows(acts, [1, 9], None, rows_at_once=5)


def test_without_lengths_a_negative_position_needs_each_samples_end(acts):
    for partial in (acts.wb.select(position=slice(2)), acts.isel(token=acts["position"].values != 0)):
        with pytest.raises(ValueError, match="to count back from"):
            partial.wb.select(position=-1)
    assert pairs(acts.wb.select(sample=2, position=-1)) == [(2, 4)]
