import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

import workbench as wb

pytestmark = pytest.mark.usefixtures("own_visualizers")


def zeros(**sizes):
    return xr.DataArray(np.zeros(tuple(sizes.values())), dims=tuple(sizes))


def names(array):
    return [each.name for each in wb.views.visualizers(array)]


def test_lists_the_visualizers_that_fit():
    assert names(zeros(layer=2, token=5, hidden=3)) == [
        "activation_heatmap",
        "power_spectrum",
        "token_values",
        "token_norms",
        "top_tokens",
    ]
    assert "attention_pattern" in names(zeros(layer=2, token=5, head=3, key=5))
    assert names(zeros(token=5)) == ["token_values", "top_tokens"]
    assert names(zeros(a=2, b=3)) == ["array_heatmap", "line_plot"]


def test_dims_left_over_are_the_ones_to_pick():
    queries = zeros(layer=2, token=5, head=3, head_dim=4)
    assert wb.views.activation_heatmap.dims_to_pick(queries) == ["layer", "head"]
    assert wb.views.power_spectrum.dims_to_pick(queries) == ["head"]


def test_the_function_gets_exactly_its_dims_in_order():
    seen = []

    @wb.visualizer(dims=["layer", "frequency"])
    def spectrum(array, colour="red"):
        """Mine."""
        seen.append((array.dims, colour))
        return Figure()

    spectrum(zeros(frequency=4, sample=1, layer=2), colour="blue")
    assert seen == [(("layer", "frequency"), "blue")]
    assert spectrum.__doc__ == "Mine."


def test_running_a_cell_again_replaces_the_visualizer():
    for _ in range(2):

        @wb.visualizer(dims=["frequency"])
        def spectrum(array):
            return Figure()

    assert wb.views.visualizers(zeros(frequency=3)) == [wb.views.line_plot, spectrum]


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (zeros(token=3, hidden=2), ValueError, r"draws the dims \(token, key\), but this array has \(token, hidden\)"),
        (zeros(layer=2, token=3, key=3).assign_coords(layer=[4, 5]), ValueError, r"array.sel\(layer=4\)"),
        (zeros(token=0, key=3), ValueError, "empty along token"),
        (xr.Dataset({"attn_probs": zeros(token=3, key=3)}), TypeError, r"acts\['attn_probs'\]"),
        (np.zeros((3, 3)), TypeError, "not a ndarray"),
    ],
)
def test_an_array_that_does_not_fit_is_explained(array, error, message):
    with pytest.raises(error, match=message):
        wb.views.attention_pattern(array)


def test_a_badly_written_visualizer_is_explained():
    with pytest.raises(TypeError, match="list of dim names"):
        wb.visualizer(lambda array: Figure())
    with pytest.raises(TypeError, match="list of dim names"):
        wb.visualizer(dims="token")
    with pytest.raises(ValueError, match="each dim once"):
        wb.visualizer(dims=["token", "token"])
    with pytest.raises(TypeError, match="must return a matplotlib Figure"):
        wb.visualizer(dims=["token"])(lambda array: None)(zeros(token=2))


def test_a_returned_figure_shows_as_an_image_without_pyplot():
    figure = wb.visualizer(dims=["token"])(lambda array: Figure())(zeros(token=2))
    formats, _ = DisplayFormatter().format(figure)
    assert formats["image/png"].startswith(b"\x89PNG")


def test_drawing_needs_no_model_widget_or_pyplot():
    script = """
import sys, numpy, xarray, workbench as wb
wb.views.to_png(wb.views.activation_heatmap(xarray.DataArray(numpy.eye(3), dims=["token", "hidden"])))
print(sorted({"torch", "transformers", "ipywidgets", "matplotlib.pyplot"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
