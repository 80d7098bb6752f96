"""Integer labels come back exactly, whatever their size and whatever the other pieces hold, or are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st

from tests.store.pieces import quick, write
from workbench.store import concat, open_store, shuffled_batches
from workbench.store.single import Contents, write_single

LABELS = [
    *map(np.int64, [0, -1, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)]),
    *map(np.uint64, [1, 2**53 + 1, 2**63, 2**64 - 1]),
    np.int8(-3),
    np.float32(0.5),
    np.float64(-2.5),
]


def pieces(labels):
    columns = ({"sample": [number], "position": [0], "id": np.array([label])} for number, label in enumerate(labels))
    return [xr.Dataset({"x": ("token", [0.5])}, {name: ("token", x) for name, x in each.items()}) for each in columns]


def one_type_holds(values):
    if any(isinstance(value, float) for value in values):
        return all(abs(value) <= 2**53 for value in values)
    return max(values) < 2**63 or min(values) >= 0


@quick(25)
@given(labels=st.lists(st.sampled_from(LABELS), min_size=1, max_size=3))
@example(labels=[np.int64(2**53 + 1), np.uint64(2**64 - 1)])
@example(labels=[np.uint64(1), np.int64(-1), np.uint64(2**53 + 1)])
@example(labels=[np.int64(0), np.uint64(2**63), np.int64(-1)])
def test_labels_are_exact_or_refused(tmp_path_factory, labels):
    path, values = tmp_path_factory.mktemp("acts"), [label.item() for label in labels]
    if not one_type_holds(values):
        for join in (concat, lambda parts: write(path, parts)):
            with pytest.raises(TypeError, match=r"label 'id'.*no type holds both exactly"):
                join(pieces(labels))
        kept = open_store(path)["id"].values.tolist()
        assert kept == values[: len(kept)]
        return
    write(path, pieces(labels)[:1])
    write(path, pieces(labels)[1:], resume=True)
    for acts in (concat(pieces(labels)), open_store(path), open_store(path, chunks={})):
        for view in (acts, acts.wb.by_sample(), acts.wb.pool("mean")):
            assert view["id"].values.tolist() == values
        assert (acts["id"].dtype.kind == "f") == any(isinstance(value, float) for value in values)
    [(_, shuffled)] = shuffled_batches(path, "x", labels="id", batch_size=3)
    assert sorted(shuffled.tolist()) == sorted(values)


def test_a_single_file_refuses_to_round_integers_with_gaps(tmp_path):
    def save(*values):
        write_single(tmp_path / "x.h5", pd.DataFrame({"id": pd.array(values, "Int64")}).to_xarray())
        return Contents.read(tmp_path / "x.h5").dataset()["id"].values

    assert save(2**53 + 1, 1).tolist() == [2**53 + 1, 1]
    np.testing.assert_array_equal(save(2**53, None), [2**53, np.nan])
    with pytest.raises(ValueError, match=f"'id' has gaps.*{2**53 + 1}"):
        save(2**53 + 1, None)
