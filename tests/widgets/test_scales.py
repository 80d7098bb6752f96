import numpy as np

from workbench_widgets import scales


def test_what_is_not_drawn_is_counted_by_its_cause():
    raw, smooth = np.array([1, 0, -2, np.nan]), np.array([1, 0.5, -0.1, np.nan])
    assert scales.left_out(["a", "a", "b"], [raw, smooth, np.ones(2)], True) == [
        "Not drawn: 1 value NaN or infinite (a).",
        "Not drawn: 2 values at or below 0, on this log scale (a).",
    ]
    assert scales.left_out([""], [raw[:3]], False) == []
