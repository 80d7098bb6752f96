import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workbench_widgets import scales

VALUES = st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0, -1, 0.5, 1, 2, 3]), min_size=1, max_size=60)


@given(VALUES, st.booleans(), st.sampled_from([4, 100]))
def test_a_line_breaks_exactly_where_the_scale_has_no_place(values, log, most):
    y = np.array(values, float)
    placed = [bool(np.isfinite(value) and (value > 0 or not log)) for value in y]
    xs, ys = scales.points(np.arange(len(y)), y, log, most)
    real = np.flatnonzero(~np.isnan(ys))
    assert all(placed[x] and y[x] == value for x, value in zip(xs[real], ys[real], strict=True))
    assert most < sum(placed) or len(real) == sum(placed)
    for first, second in itertools.pairwise(real):
        assert (second == first + 1) == all(placed[xs[first] : xs[second]])


def test_what_is_not_drawn_is_counted_by_its_cause():
    raw, smooth = np.array([1, 0, -2, np.nan]), np.array([1, 0.5, -0.1, np.nan])
    assert scales.left_out(["a", "a", "b"], [raw, smooth, np.ones(2)], True) == [
        "Not drawn: 1 value NaN or infinite (a).",
        "Not drawn: 2 values at or below 0, on this log scale (a).",
    ]
    assert scales.left_out([""], [raw[:3]], False) == []
