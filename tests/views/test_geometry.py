import matplotlib as mpl
import numpy as np
import pytest

import workbench as wb


@pytest.fixture
def acts(along_tokens):
    values = np.random.default_rng(0).normal(size=(2, 30, 3, 4))
    array = along_tokens(values, ("layer", "token", "head", "head_dim"), lengths=[1] * 30)
    kinds = np.array(["$\\x$", "_b", ""] * 10, object)
    return array.assign_coords(layer=[4, 8], kind=("token", kinds), high=("token", values[1, :, 2, 0] > 0))


def test_each_row_is_drawn_at_its_scores_in_the_colour_of_its_label(acts):
    found = wb.pca(acts, "kind", components=3)
    figure = wb.views.pca_scatter(found, components=(2, 0))
    assert [axes.get_title("left") for axes in figure.axes] == ["layer 4", "layer 8"]
    assert figure.axes[1].get_xlabel() == f"component 2 ({found.explained[1, 2].item():.0%})"
    (legend,), (dots,) = figure.legends, figure.axes[1].collections
    assert [text.get_text() for text in legend.get_texts()] == ["$\\x$", "_b", "missing"]
    for start, handle in enumerate(legend.legend_handles):
        is_own = (dots.get_facecolor()[:, :3] == mpl.colors.to_rgb(handle.get_color())).all(1)
        assert sorted(dots.get_offsets()[is_own].tolist()) == sorted(
            found.scores.values[1, start::3][:, [2, 0]].tolist()
        )
    assert wb.views.to_png(figure).startswith(b"\x89PNG")  # as a formula, the label would not parse


def test_a_quantity_gets_a_colour_bar_and_rare_texts_share_a_colour(acts):
    found = wb.pca(acts.sel(layer=8))
    bar = wb.views.pca_scatter(found, label="sample").axes[1]
    assert (bar.get_ylabel(), bar.get_ylim()) == ("sample", (0, 29))
    assert wb.views.pca_scatter(found, label="token_text").legends[0].get_texts()[12].get_text() == "other"
    assert wb.views.pca_scatter(found).legends == []
    with pytest.raises(ValueError, match="no label 'mood'"):
        wb.views.pca_scatter(found, label="mood")
    with pytest.raises(ValueError, match=r"which are \[0, 1\]; got \[0, 2\]"):
        wb.views.pca_scatter(found, components=(0, 2))


def test_similarity_is_drawn_on_a_scale_that_ends_at_one(acts):
    alike = wb.similarity(acts, acts.isel(head=0).sel(layer=[8]).rename("one head"))
    axes = wb.views.layer_similarity(alike).axes[0]
    np.testing.assert_allclose(axes.images[0].get_array(), alike, rtol=1e-6)
    assert (axes.images[0].get_clim(), axes.get_title("left")) == ((0, 1), "acts against one head · 30 rows")
    assert wb.views.layer_similarity(alike.sel(layer=4)).axes[0].images[0].get_array().shape == (1, 1)


def test_probes_of_heads_are_a_heatmap_in_which_the_planted_head_stands_out(acts):
    probes = wb.probe(acts, "high", by="head", folds=3)
    cells = wb.views.probe_scores(probes).axes[0].images[0].get_array()
    np.testing.assert_allclose(cells, probes.score.mean("fold") - probes.baseline, atol=1e-6)
    assert np.unravel_index(cells.argmax(), cells.shape) == (1, 2)
    assert wb.views.probe_scores(probes.sel(head=2)).axes[0].get_title("left") == "probe for high · acts · head 2"
