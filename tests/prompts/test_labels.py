"""Python's own integers are the oracle: a label equals the one that was written, or is its text."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.prompts.labels import are_missing, exact_array, from_cells, from_values

near_a_limit = st.builds(
    lambda sign, power, step: sign * 2**power + step,
    st.sampled_from([1, -1]),
    st.sampled_from([0, 53, 63, 64, 80]),
    st.integers(-2, 2),
)
WAYS_IN = {
    "cells": lambda values: from_cells(["" if x is None else str(x) for x in values], ","),
    "values": from_values,
    "array": lambda values: exact_array([math.nan if x is None else x for x in values]).tolist(),
}


@pytest.mark.parametrize("way", WAYS_IN)
@given(st.lists(near_a_limit | st.sampled_from([None, 0.5]), min_size=1, max_size=4))
def test_no_integer_is_rounded(way, values):
    found = WAYS_IN[way](values)
    assert len(set(map(type, found))) == 1
    assert are_missing(np.array(found, object)).tolist() == [x is None for x in values]
    assert all(x is None or label in (x, str(x)) for x, label in zip(values, found, strict=True))


def test_numbers_that_numpy_holds_stay_numbers():
    for values, kind in (([2**63 - 1, -1], "int64"), ([2**53, 0.5, 1e300], "float64"), ([True, False], "bool")):
        assert (exact_array(values).dtype, exact_array(values).tolist()) == (kind, values)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_kind_of_column_has_one_way_to_be_missing(tmp_path, suffix):
    columns = {"text": [*"abc"], "word": ["x", None, "y"], "n": [1, None, 0], "ok": [True, None, False]}
    table, path = pd.DataFrame(columns | {"id": [2**53 + 1, None, 2]}, dtype=object), tmp_path / f"p.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, table.to_dict("records"))))
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    found = wb.read_prompts(path)
    assert (found.word.tolist(), found.id.tolist()) == (["x", "", "y"], ["9007199254740993", "", "2"])
    np.testing.assert_array_equal(found[["n", "ok"]].to_numpy().T, [[1, np.nan, 0]] * 2)
    assert [are_missing(found[name].to_numpy()).tolist() for name in found.columns[1:]] == [[False, True, False]] * 4
    assert not are_missing(np.array([True, False])).any()
