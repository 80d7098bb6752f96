import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import workbench as wb
from workbench_widgets.viewer import Viewer


@pytest.fixture
def arrays():
    random = np.random.default_rng(0).random
    variables = {
        "attn_probs": (("layer", "token", "head", "key"), random((2, 6, 3, 6))),
        "post_mlp": (("layer", "token", "hidden"), random((2, 6, 4))),
        "unreduced_loss": ("token", random(6)),
    }
    return dict(xr.Dataset(variables, coords={"layer": [4, 9]}))


@pytest.fixture
def viewer(arrays, monkeypatch):
    monkeypatch.setattr(wb.views.registry, "_registered", dict(wb.views.registry._registered))
    viewer = Viewer("Nothing yet")
    viewer.show(arrays)
    return viewer


def title(viewer):
    return viewer.figure.axes[0].get_title("left")


def test_sliders_pick_the_slice_on_show(viewer, arrays):
    assert viewer.visualizer.value == "Attention pattern"
    viewer.sliders["layer"].value = 9
    viewer.sliders["head"].value = 2
    assert title(viewer) == "attn_probs · layer 9 · head 2"
    np.testing.assert_allclose(viewer.figure.axes[0].images[0].get_array(), arrays["attn_probs"][1, :, 2], rtol=1e-6)


def test_choices_outlast_a_new_result_and_a_failed_one(viewer, arrays):
    viewer.variable.value = "post_mlp"
    viewer.sliders["layer"].value = 9
    viewer.show({})
    assert viewer.figure is None
    viewer.show(arrays)
    assert title(viewer) == "post_mlp · layer 9"
    viewer.show({"post_mlp": arrays["post_mlp"].sel(layer=[4])})
    assert title(viewer) == "post_mlp · layer 4"


def test_says_when_no_visualizer_fits(viewer):
    viewer.variable.value = "unreduced_loss"
    assert viewer.figure is None
    assert "@wb.visualizer(dims=['token'])" in viewer.note.text


def test_a_users_pyplot_visualizer_is_offered_and_leaves_nothing_behind(viewer):
    @wb.visualizer(dims=["token"])
    def line(array):
        figure, axes = plt.subplots(figsize=(1, 1))
        axes.set_title(array.name, loc="left")
        return figure

    viewer.variable.value = "unreduced_loss"
    assert title(viewer) == "unreduced_loss"
    widgets = len(ipywidgets.widgets.widget._instances)
    for name in ["post_mlp", "unreduced_loss"] * 3:
        viewer.variable.value = name
    assert plt.get_fignums() == []
    assert len(ipywidgets.widgets.widget._instances) == widgets


def test_a_failing_visualizer_is_reported_and_can_be_mended(viewer, shown_errors):
    wb.visualizer(dims=["token"], name="mine")(lambda array: {}["colour"])
    viewer.variable.value = "unreduced_loss"
    assert viewer.errors.text == "KeyError: 'colour'"
    assert viewer.figure is None
    assert len(shown_errors()) == 1

    mended = Figure()
    wb.visualizer(dims=["token"], name="mine")(lambda array: mended)
    viewer.refresh()
    assert (viewer.errors.text, viewer.figure) == ("", mended)
