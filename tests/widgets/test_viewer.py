import json

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import workbench as wb
from tests.widgets.trees import click, nodes, plots, run_code, text_of
from workbench_widgets.viewer import Source, Viewer


def captured(tokens=6, layers=(4, 9), heads=3):
    random = np.random.default_rng(0).random
    variables = {
        "attn_probs": (("layer", "token", "head", "key"), random((len(layers), tokens, heads, tokens), np.float32)),
        "post_mlp": (("layer", "token", "hidden"), random((len(layers), tokens, 4))),
        "unreduced_loss": ("token", random(tokens)),
    }
    along = {"position": np.arange(tokens), "sample": np.zeros(tokens, int), "token_id": np.arange(tokens) % 3}
    along["token_text"] = np.array([f" t{position}" for position in range(tokens)], object)
    return xr.Dataset(variables, {"layer": list(layers)} | {name: ("token", x) for name, x in along.items()})


def sources(acts):
    return {name: Source(lambda name=name: acts[name], f"acts[{name!r}]") for name in acts}


@pytest.fixture
def acts():
    return captured()


@pytest.fixture
def viewer(acts, own_visualizers):
    viewer = Viewer("Nothing yet")
    viewer.show(sources(acts))
    viewer.wait()
    yield viewer
    viewer.close()


def title(viewer):
    return viewer.figure.axes[0].get_title("left")


def test_the_overview_opens_into_a_pattern_and_sliders_move_it(viewer, acts):
    click(viewer.view, "layer 9, head 1")
    viewer.wait()
    viewer.sliders["head"].value = 2
    assert title(viewer) == "attn_probs · layer 9 · head 2"
    (plot,) = plots(viewer.view)
    np.testing.assert_array_equal(np.frombuffer(plot["values"], "<f4"), acts["attn_probs"][1, :, 2].values.ravel())
    assert plot["across"]["labels"][1] == "␣t1"
    click(viewer.view, " t3")
    viewer.wait()
    tips = [node["tip"] for node in nodes(viewer.view) if node.get("action") == ["token", 1]]
    assert tips == [f"␣t1  (position 1)\nattention: {acts['attn_probs'][1, 3, 2, 1]:.4g}"]


def test_every_view_draws_exports_and_has_code_that_runs(viewer, acts, monkeypatch):
    downloads = []
    monkeypatch.setattr(viewer.toolbar, "download", lambda name, content: downloads.append(content))
    for name, array in acts.items():
        for visualizer in wb.views.visualizers(array):
            viewer.choose(name, visualizer.name, layer=9, hidden=2)
            assert isinstance(viewer.figure, Figure)
            assert viewer.view.tree
            assert run_code(viewer.code, wb=wb, acts=acts)[1].axes[0].get_title("left") == title(viewer)
    for kind in ("PNG", "SVG"):
        click(viewer.toolbar, kind)
        viewer.wait()
    assert [content[:5] for content in downloads] == [b"\x89PNG\r", b"<?xml"]


def test_top_tokens_are_the_largest(viewer, acts):
    viewer.choose("unreduced_loss", "top_tokens")
    viewer.wait()
    found = [node["action"][1] for node in nodes(viewer.view) if "action" in node]
    assert found == np.argsort(-acts["unreduced_loss"].values).tolist()


def test_a_long_prompt_sends_only_the_head_on_show(viewer):
    viewer.show(sources(captured(1024, heads=4)))
    for visualizer, most in (("head_overview", 30_000), ("attention_pattern", 4 * 1024**2 + 400_000)):
        viewer.choose("attn_probs", visualizer)
        viewer.wait()
        buffers = []
        assert len(json.dumps(viewer.view.tree, default=buffers.append)) + sum(map(len, buffers)) < most


def test_choices_outlast_a_new_result_and_a_failed_one(viewer, acts):
    viewer.variable.value = "post_mlp"
    viewer.wait()
    viewer.sliders["layer"].value = 1
    viewer.show({})
    assert viewer.figure is None
    viewer.show(sources(acts))
    assert title(viewer) == "post_mlp · layer 9"
    viewer.show(sources(acts.sel(layer=[4])))
    assert title(viewer) == "post_mlp · layer 4"


def test_text_is_shown_as_a_table(viewer):
    viewer.show({"notes": Source(lambda: xr.DataArray(["<b>", "\ud83d"], dims="step"), "")})
    assert viewer.figure is None
    assert text_of(viewer.view) == "stepvalue0<b>1\\ud83d"


def test_a_thousand_updates_and_a_pyplot_visualizer_leave_nothing_behind(viewer):
    @wb.visualizer(dims=["token"])
    def line(array):
        figure, axes = plt.subplots(figsize=(1, 1))
        axes.set_title(array.name, loc="left")
        return figure

    viewer.choose("unreduced_loss", "line")
    assert title(viewer) == "unreduced_loss"
    assert viewer.code == "wb.views.named('line')(acts['unreduced_loss'])"
    viewer.open_head(4, 0)
    viewer.choose("attn_probs", "attention_pattern")
    viewer.wait()
    widgets = len(ipywidgets.widgets.widget._instances)
    for update in range(1000):
        viewer.choose("attn_probs" if update % 200 else "unreduced_loss", head=update % 3)
        viewer.wait()
    assert plt.get_fignums() == []
    assert len(ipywidgets.widgets.widget._instances) == widgets


def test_a_failing_visualizer_is_reported_and_can_be_mended(viewer, shown_errors):
    wb.visualizer(dims=["token"], name="mine")(lambda array: {}["colour"])
    viewer.choose("unreduced_loss", "mine")
    assert viewer.figure is None
    assert viewer.errors.text == "KeyError: 'colour'"
    assert len(shown_errors()) == 1

    mended = Figure()
    wb.visualizer(dims=["token"], name="mine")(lambda array: mended)
    viewer.refresh()
    assert (viewer.figure, viewer.errors.text) == (mended, "")


def test_a_choice_that_is_not_on_offer_is_refused_and_changes_nothing(viewer):
    viewer.choose("post_mlp", layer=9)
    for choice, picks, message in [
        (["post_mpl"], {}, "no 'post_mpl' to show"),
        (["attn_probs"], {"layer": 5}, r"no layer 5, only \[4, 9\]"),
        (["post_mlp", "attention_pattern"], {}, "cannot draw 'post_mlp'.*activation_heatmap"),
    ]:
        with pytest.raises(ValueError, match=message):
            viewer.choose(*choice, **picks)
        assert title(viewer) == "post_mlp · layer 9"
