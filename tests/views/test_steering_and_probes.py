import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Annotation

import workbench as wb


def sweep_of(tokens_by_strength):
    steps = max(map(len, tokens_by_strength.values()))
    texts = np.array([[*tokens, *[""] * (steps - len(tokens))] for tokens in tokens_by_strength.values()])
    ids = np.unique(texts, return_inverse=True)[1].reshape(texts.shape)
    return xr.Dataset(
        {
            "text": ("strength", list(map("".join, texts))),
            "token_id": (("strength", "step"), ids),
            "token_text": (("strength", "step"), texts),
        },
        {"strength": list(tokens_by_strength), "prompt": 0},
    )


def pieces(axes, tinted):
    return [text.get_text() for text in axes.texts if isinstance(text, Annotation) == tinted]


def test_a_text_is_tinted_from_the_first_token_that_differs():
    sweep = sweep_of({-1: ["A", " dark", " day"], 0: ["A", " damp", " day"], 2: ["A", " damp", " $\\x$", "\n"]})
    figure = wb.views.steering_texts(sweep)
    axes = figure.axes[0]
    assert pieces(axes, tinted=False) == ["A", "A damp day", "A damp"]
    assert pieces(axes, tinted=True) == [" dark day", " $\\x$↵"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["-1", "0", "+2"]
    tints = [text.get_bbox_patch().get_facecolor() for text in axes.texts if isinstance(text, Annotation)]
    assert [red > blue for red, _, blue, _ in tints] == [False, True]
    assert wb.views.to_png(figure).startswith(b"\x89PNG")  # as a formula, it would not parse


def test_without_strength_zero_nothing_is_called_unchanged():
    axes = wb.views.steering_texts(sweep_of({1: ["a", "b"], 2: ["a", "c"]})).axes[0]
    assert pieces(axes, tinted=True) == ["ab", "ac"]
    assert "no strength 0" in axes.get_title("left")


def test_long_texts_wrap_inside_the_figure_and_lose_nothing():
    sweep = sweep_of({0: [" word"] * 30, 1: [" word"] * 25 + ["W"] * 200})
    figure = wb.views.steering_texts(sweep)
    figure.draw_without_rendering()
    assert "".join(text.get_text() for text in figure.axes[0].texts) == "".join(sweep.text.values)
    assert "".join(pieces(figure.axes[0], tinted=True)) == "W" * 200
    assert max(text.get_window_extent().x1 for text in figure.axes[0].texts) <= figure.bbox.x1
    with pytest.raises(ValueError, match="too many to draw"):
        wb.views.steering_texts(sweep_of({0: [" word"] * 6000}))


def test_each_prompt_of_a_sweep_has_its_panel(llama):
    sweep = wb.steering_sweep(llama, [[3, 4], [5]], "post_mlp", np.ones(64), [0, 5], layers=1, max_new_tokens=3)
    shown = ["".join(text.get_text() for text in axes.texts) for axes in wb.views.steering_texts(sweep).axes]
    assert shown == list(map("".join, sweep.text.values))
    panels = wb.views.steering_texts(sweep.assign_coords(prompt=["One\n", "Two"])).axes
    assert [axes.get_title("left").split(" · ")[0] for axes in panels] == ["One↵", "Two"]


@pytest.fixture
def probes(along_tokens):
    values = np.random.default_rng(0).normal(size=(2, 30, 4))
    acts = along_tokens(values, ("layer", "token", "hidden"), lengths=[1] * 30)
    return wb.probe(acts.assign_coords(layer=[4, 8], high=("token", values[1, :, 0] > 0.3)), "high", folds=3)


def test_probe_scores_show_the_mean_the_folds_and_the_baseline(probes):
    axes = wb.views.probe_scores(probes).axes[0]
    mean, baseline = axes.lines
    np.testing.assert_allclose(mean.get_xydata().T, [[4, 8], probes.score.mean("fold")])
    assert baseline.get_ydata()[0] == probes.baseline
    corners = {(layer, extreme(probes.score.sel(layer=layer).values)) for layer in (4, 8) for extreme in (min, max)}
    assert set(map(tuple, axes.collections[0].get_paths()[0].vertices)) == corners
    assert (axes.get_title("left"), axes.get_ylabel()) == ("probe for high · acts", "held-out accuracy")


def test_one_layer_keeps_its_spread(probes):
    one = probes.sel(layer=4)
    (spread,) = wb.views.probe_scores(one).axes[0].collections[0].get_segments()
    np.testing.assert_allclose(spread, [[4, one.score.min()], [4, one.score.max()]])
