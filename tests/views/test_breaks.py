import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb

VALUES = st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0, -1, 0.5, 1, 2, 3]), min_size=1, max_size=60)


@given(VALUES, st.booleans(), st.sampled_from([4, 100]))
def test_a_line_breaks_exactly_where_the_scale_has_no_place(values, log, most):
    y = np.array(values, float)
    placed = [bool(np.isfinite(value) and (value > 0 or not log)) for value in y]
    xs, ys = wb.views.line_points(np.arange(len(y)), y, log, most)
    real = np.flatnonzero(~np.isnan(ys))
    assert all(placed[x] and y[x] == value for x, value in zip(xs[real], ys[real], strict=True))
    assert most < sum(placed) or len(real) == sum(placed)
    for first, second in itertools.pairwise(real):
        assert (second == first + 1) == all(placed[xs[first] : xs[second]])


def test_a_history_goes_across_its_gaps_and_breaks_at_a_nan_that_is_marked(tmp_path):
    with wb.Run({}, tmp_path) as run:
        for step in range(5):
            run.log(step, {"loss": np.nan if step == 2 else 1.0} | ({} if step % 2 else {"accuracy": 0.5}))
    (line,) = wb.views.history_lines(run.history()["accuracy"]).axes[0].lines
    assert line.get_xydata().tolist() == [[0, 0.5], [2, 0.5], [4, 0.5]]
    (axes,) = wb.views.history_lines(wb.views.mark_present(run.history("loss")["loss"])).axes
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), [1, 1, np.nan, 1, 1])
    assert axes.get_title("left") + axes.get_title() == "loss"


def test_a_point_between_two_breaks_gets_a_dot():
    values = np.ones(100)
    values[[49, 51]] = np.nan
    figure = wb.views.line_plot(xr.DataArray(values, dims="layer"))
    (line,) = figure.axes[0].lines
    assert (line.get_marker(), line.get_xdata()[line.get_markevery()].tolist()) == (".", [50])
    assert wb.views.to_png(figure)


def test_there_must_be_a_part_for_each_run():
    joined = xr.DataArray(np.ones((2, 3)), dims=("run", "step"))
    with pytest.raises(ValueError, match="2 runs, but 1 of the parts"):
        wb.views.mark_present(joined, [joined[0]])
