"""The Circuit tab, through its controls: its results equal the public calls, and so do those of its code."""

import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from transformers import AutoTokenizer

import workbench as wb
from tests.tiny import tiny_model
from tests.views.made_up_edges import made_up_edges, pairs_of
from tests.widgets.trees import click, eventually, find, plots, run_code, text_of
from workbench.features.dictionary import Dictionary
from workbench_widgets import ArtifactBrowser, Workbench

CLEAN, CORRUPT, SIZES = "One two three", "One six three", [4, 25, 60]
PAIRS = pd.DataFrame({"clean": ["A b c", "D e", "F g h"], "corrupt": ["A x c", "Y e", "F g z"], "correct": list("abc")})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has grouped queries, and a checkpoint for code to load."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained("openai-community/gpt2")
    tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return wb.load(str(folder))


@pytest.fixture
def panel(model):
    panel = Workbench(model, capture=[])
    tab = panel.circuit
    tab.clean.value, tab.corrupt.value, tab.steps.value, tab.sizes.value = CLEAN, CORRUPT, 2, "60, 4, 25"
    yield panel
    panel.close()


def expected_edges(model, **options):
    return wb.edge_attribution(model, CLEAN, CORRUPT, metric=wb.logit_diff(" Mary", " John"), steps=2, **options)


def drawn_edges(viewer):
    viewer.wait()
    (plot,) = plots(viewer.view)
    senders = np.frombuffer(plot["ends"], "<u4")[::2]
    return [(plot["nodes"][at]["name"], receiver) for at, receiver in zip(senders, plot["receivers"], strict=False)]


def test_the_slider_shows_each_tested_circuit_here_and_in_the_browser(panel, model):
    tab, edges = panel.circuit, expected_edges(model)
    curve = wb.faithfulness(model, CLEAN, CORRUPT, edges, metric=wb.logit_diff(" Mary", " John"), sizes=SIZES)
    panel.find_circuit()
    xr.testing.assert_allclose(panel.wait(), edges)
    for index, size in enumerate(SIZES):
        tab.viewer.sliders["size"].value = index
        assert set(drawn_edges(tab.viewer)) == set(pairs_of(wb.top_edges(edges, size)))
        assert f"Faithfulness {curve.sel(size=size):.2f} at size {size}" in text_of(tab.aside)
    run = panel.save()
    names, figure = run_code(run.load("code").item())
    for found in (names["curve"], run.load("faithfulness")):
        xr.testing.assert_allclose(found, curve, atol=1e-4)
    assert figure.axes[0].texts[0].get_text() == f"{curve.kept[-1].item()} edges"
    browser = ArtifactBrowser("runs")
    browser.choose(run.path)
    browser.wait()
    browser.viewer.choose("circuits", size=60)
    assert drawn_edges(browser.viewer) == drawn_edges(tab.viewer)
    browser.viewer.choose("faithfulness", "faithfulness_curve")
    browser.close()
    tab.steps.value = 0
    assert "steps was 2" in tab.notice.text


def test_the_browser_overlays_curves_of_unlike_sizes_and_keeps_graphs_apart():
    graphs, sizes, runs = [made_up_edges(1, 2), made_up_edges(2, 1)], [[2, 8], [4, 8, 9]], []
    for at, (edges, own) in enumerate(zip(graphs, sizes, strict=True)):
        with wb.Run({"at": at}) as run:
            run.save("edges", edges)
            run.save("faithfulness", xr.DataArray(np.divide(own, 10), {"size": own}, "size", "faithfulness"))
        runs.append(run)
    browser = ArtifactBrowser("runs")
    browser.choose(*runs)
    browser.wait()
    names = [name for _, name in browser.viewer.variable.options if name.startswith("edges")]
    for name, edges in zip(names, graphs, strict=True):
        browser.viewer.choose(name)
        assert set(drawn_edges(browser.viewer)) == set(pairs_of(edges))
    browser.viewer.choose("faithfulness")
    axes = run_code(browser.code)[1].axes[0]
    assert [line.get_xdata().tolist() for line in axes.lines[2:]] == sizes
    assert axes.get_xticks().tolist() == [2, 4, 8]
    browser.close()


@pytest.mark.parametrize("kind", ["head", "mlp"])
def test_a_click_opens_a_node_and_one_more_ablates_it(panel, model, kind):
    tab = panel.circuit
    panel.find_circuit()
    panel.wait()
    node = next(node for node in tab.viewer.sketch.graph.nodes if node.kind == kind)
    tab.viewer.view.act("node", node.name)
    panel.wait()
    assert plots(tab.viewer.view)[0]["chosen"] == node.name
    hook = wb.ablate("mlp_residual", node.layer)
    if kind == "head":
        pattern = wb.capture(model, CLEAN, "attn_probs")["attn_probs"].sel(layer=node.layer, head=node.index)
        xr.testing.assert_allclose(tab.pattern.array, pattern)
        hook = wb.ablate("attn_weighted_values", heads=[(node.layer, node.index)])
    click(tab.aside, f"Ablate {node.name}")
    tab.aside.act("ablate", node.name)  # a double click
    edges = panel.wait()
    xr.testing.assert_allclose(edges, expected_edges(model, hooks=hook), atol=1e-6)
    assert not edges[edges.sender == node.name].any()
    assert len(panel.hooks) == 1


def test_a_feature_opens_its_page_and_is_ablated_and_the_code_loads_its_dictionary(model):
    sae = wb.Features(Dictionary.random(model.config.hidden_size, 20, k=6), "post_mlp", layer=0, name="<b>it's 1")
    panel = Workbench(model, capture=[], features=sae)
    tab = panel.circuit
    tab.clean.value, tab.corrupt.value, tab.steps.value, tab.keep.value = CLEAN, CORRUPT, 2, 3
    panel.find_circuit()
    xr.testing.assert_allclose(panel.wait(), expected_edges(model, features=sae, keep=3))
    node = next(node for node in tab.viewer.sketch.graph.nodes if node.kind == "feature")
    tab.viewer.view.act("node", node.name)
    panel.wait()
    assert tab.bench.features.browser.feature == node.index
    page = tab.bench.features.browser
    page.wait()
    page.header.act(*find(page.header, **{"aria-label": "Label"})["typed"], "$x$")
    panel.wait()
    assert f"feature {node.index} ($x$)" in text_of(tab.aside)
    click(tab.aside, f"Ablate {node.name}")
    ablated = expected_edges(model, features=sae, keep=3, hooks=wb.ablate(sae, features=[node.index]))
    for found in (panel.wait(), run_code(panel.code)[0]["edges"]):
        xr.testing.assert_allclose(found, ablated, atol=1e-6)
    assert "sae = wb.load_features(" in panel.code
    with torch.no_grad():
        sae.module.b_dec += 1
    tab.compare()
    assert "dictionaries was" in tab.notice.text
    panel.close()


def test_the_last_pairs_of_a_file_are_held_out(panel, model, shown_errors):
    tab = panel.circuit
    Path("it's.csv").write_text(PAIRS.to_csv(index=False))
    tab.path.value, tab.held_out.value, tab.rest.value, tab.steps.value = "it's.csv", 3, "mean", 0
    panel.find_circuit()
    with pytest.raises(ValueError, match="3 of 3 pairs leaves none"):
        panel.wait()
    tab.held_out.value = 1
    panel.find_circuit()
    first, last = ([list(part[name]) for name in PAIRS] for part in (PAIRS[:2], PAIRS[2:]))
    edges = wb.edge_attribution(model, *first[:2], metric=wb.log_prob(first[2]))
    curve = wb.faithfulness(model, *last[:2], edges, metric=wb.log_prob(last[2]), sizes=SIZES, rest="mean")
    xr.testing.assert_allclose(panel.wait(), edges)
    for found in (tab.curve, run_code(panel.code)[0]["curve"]):
        xr.testing.assert_allclose(found, curve, atol=1e-4)
    assert "held-out" in text_of(tab.aside)


def test_the_graph_stays_if_its_test_is_stopped(panel, monkeypatch):
    tab, stopped = panel.circuit, threading.Event()
    monkeypatch.setattr(wb, "faithfulness", lambda *_, progress, **__: (stopped.wait(30), progress(0)))
    panel.find_circuit()
    eventually(lambda: tab.status.text.startswith("Testing"))
    tab.stop_button.click()
    stopped.set()
    assert panel.wait() is panel.edges is not None
    assert drawn_edges(tab.viewer)
    assert "faithfulness" not in panel.code + text_of(tab.aside).lower()


def test_sizes_that_give_no_picture_are_explained(panel, shown_errors):
    tab = panel.circuit
    for sizes, message in {"": "from 1 to 50 sizes", "1-500": "These are 500", "ten": "as numbers"}.items():
        tab.sizes.value = sizes
        panel.find_circuit()
        with pytest.raises(ValueError, match=message):
            panel.wait()
    tab.sizes.value = "0"
    panel.find_circuit()
    panel.wait()
    assert "no path" in tab.viewer.note.text
    assert "Faithfulness" in text_of(tab.aside)
