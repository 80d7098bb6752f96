"""The feature panel, and the Workbench's list of a token's features."""

import subprocess
import sys
import threading
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, eventually, find, nodes, run_code, text_of
from workbench.features.dictionary import Dictionary
from workbench_widgets import ArtifactBrowser, FeatureBrowser, Workbench, feature_source
from workbench_widgets.parts import visible

TEXTS = ["The cat sat on the mat.", "A dog ran after the <b>$ball$</b>.", "My dog sleeps\nall day, 日本."]


@pytest.fixture(scope="module")
def model():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    return wb.load(tiny_model("gpt2", vocab_size=len(tokenizer), n_embd=16, n_layer=2), tokenizer=tokenizer)


def dictionary(seed=0, layer=1):
    return wb.Features(Dictionary.random(16, 50, k=12, seed=seed), "post_mlp", layer=layer, name="words")


@pytest.fixture
def opened():
    panels, before = [], set(ipywidgets.widgets.widget._instances)

    def open_panel(*arguments, kind=FeatureBrowser, **options):
        panels.append(kind(*arguments, **options))
        panels[-1].wait()
        return panels[-1]

    yield open_panel
    for panel in panels:
        panel.close()
    assert set(ipywidgets.widgets.widget._instances) <= before


def of_class(markup, name):
    return [node for node in nodes(markup) if name in node["attributes"].get("class", "").split()]


def offered(markup, action="open"):
    return [node["action"][1] for node in of_class(markup, "wb-entry") if node["action"][0] == action]


def type_label(panel, text):
    panel.header.act(*find(panel.header, **{"aria-label": "Label"})["typed"], text)
    panel.wait()


def label_of(panel):
    return find(panel.header, **{"aria-label": "Label"})["attributes"]["value"]


def test_a_page_shows_what_the_weights_and_the_activations_say(model, opened):
    acts = wb.capture(model, TEXTS, sae := dictionary(), to="acts")
    values = acts["words"].values[0]
    number = int(values.max(0).argmax())
    panel = opened(acts, sae, model, feature=number)
    assert text_of(of_class(panel.view, "wb-peak")[:1]) == acts["token_text"].values[values[:, number].argmax()]
    assert f"of tokens, or {(values[:, number] > 0).sum()}" in text_of(panel.activity)

    directions = sae.module.W_dec.detach()
    logits = (directions[number] - directions[number].mean()) * model.transformer.ln_f.weight @ model.lm_head.weight.T
    words = offered(panel.effects, "search")
    assert [words[0], words[8]] == model.tokenizer.batch_decode([[logits.argmax()], [logits.argmin()]])
    cosines = torch.cosine_similarity(directions, directions[number][None])
    assert offered(panel.effects) == cosines.argsort(descending=True)[1:9].tolist()

    names, figure = run_code(panel.code, model=model, sae=sae)
    assert names["feature"].identical(panel.examples)
    assert names["tokens"]["top_text"].values.tolist() == words[:8]
    assert f"feature {number}" in figure.axes[0].get_title("left")


def test_search_steps_and_history(model, opened):
    panel = opened(acts := wb.capture(model, TEXTS, dictionary()))
    on_dog = wb.top_examples(acts)["token_text"].sel(layer=1) == " dog"
    panel.bar.act("search", "Dog")
    panel.wait()
    found = offered(panel.list)
    assert sorted(found) == np.flatnonzero(on_dog.any("example")).tolist()
    panel.bar.act("entered", "search")
    click(panel.bar, "Next in the list")
    assert panel.feature == found[1]
    for key, expected in [("Back", found[0]), ("Forward", found[1]), ("Forward", found[1])]:
        click(panel.bar, key)
        assert panel.feature == expected
    panel.search(" 49")
    panel.wait()
    assert offered(panel.list) == [49]
    click(panel.list, "Density")
    panel.wait()
    click(panel.list, "Next page")
    panel.wait()
    assert offered(panel.list) == np.argsort(-(acts["words"].values[0] > 0).sum(0), kind="stable")[36:].tolist()
    with pytest.raises(ValueError, match="no feature 50 here"):
        panel.show(50)


def test_a_label_follows_its_dictionary_and_no_other(model, opened):
    wb.capture(model, TEXTS, dictionary(), to="acts")
    panel = opened("acts", feature=7)
    field = find(panel.header, **{"aria-label": "Label"})["typed"]
    panel.show(8)
    panel.header.act(*field, " <i>seven</i> ")  # what was typed arrives after the click
    panel.wait()
    assert (label_of(panel), wb.feature_labels(dictionary())) == ("", {7: "<i>seven</i>"})
    alone = opened(dictionary=dictionary(), feature=7)
    assert label_of(alone) == "<i>seven</i>"
    alone.search("SEVEN")
    alone.wait()
    assert offered(alone.list) == [7]

    wb.capture(model, TEXTS, dictionary(seed=1), to="acts", overwrite=True)
    panel.show(7)
    before = panel.wait()
    panel._cell_has_run()
    assert not panel.wait().equals(before)
    assert label_of(panel) == ""
    with pytest.raises(ValueError, match="not captured with the dictionary"):
        FeatureBrowser("acts", dictionary())


def test_neurons_of_several_layers_and_selections(model, opened):
    acts = wb.capture(model, TEXTS, ["post_act", "attn_probs"], to="acts")
    panel = opened(acts, model=model, feature=5)
    type_label(panel, "in layer 0")
    panel.layer.value = 1
    assert panel.wait()["maximum"] == acts["post_act"].sel(layer=1, neuron=5).values.max().clip(0)
    assert label_of(panel) == ""
    assert run_code(panel.code, model=model)[0]["tokens"]["top_text"][0] == offered(panel.effects, "search")[0]
    click(panel.bar, "Back")
    panel.wait()
    assert (panel.layer.value, label_of(panel)) == (0, "in layer 0")

    for changed in (acts.wb.select(sample=1).sel(neuron=[9, 5]), acts.assign(post_act=-acts["post_act"])):
        found = wb.top_examples(changed, "post_act", layers=0)
        for given in (changed, found):
            assert opened(given, feature=5).examples.equals(found.sel(layer=0, neuron=5))


def test_the_first_tokens_stand_in_while_a_large_store_is_read(model, opened, monkeypatch):
    wb.capture(model, TEXTS, dictionary(), to="acts")
    may_go_on, read = threading.Event(), feature_source.FeatureSet.read

    def slowly(self, progress, on_preview):
        read(self, progress, lambda: (on_preview(), may_go_on.wait(30)))

    monkeypatch.setattr(feature_source, "_PREVIEW_TOKENS", 5)
    monkeypatch.setattr(feature_source.FeatureSet, "read", slowly)
    panel = FeatureBrowser("acts")
    eventually(lambda: "from the first 5 tokens" in text_of(panel.view))
    may_go_on.set()
    assert panel.wait().attrs["tokens_read"] == wb.open_store("acts").sizes["token"]
    assert "from the first" not in text_of(panel.view)
    panel.close()
    code = "import sys, workbench_widgets as w; w.FeatureBrowser('acts').wait(); print('torch' in sys.modules)"
    kept = {file: file.stat().st_mtime_ns for file in Path("acts/examples").glob("*.h5")}
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert [file.stat().st_mtime_ns for file in Path("acts/examples").glob("*.h5")] == [*kept.values()] != []


def test_the_browser_of_stores_shows_a_dictionary_in_its_own_layer_and_width(model, opened):
    narrow = wb.Features(Dictionary.random(16, 20, k=2), "post_mlp", layer=1, name="narrow")
    wb.capture(model, TEXTS[0], [dictionary(layer=0), narrow], to="stores/acts")
    browser = opened("stores", kind=ArtifactBrowser)
    browser.viewer.choose("narrow")
    np.testing.assert_allclose(browser.array, wb.capture(model, TEXTS[0], narrow)["narrow"][0], atol=1e-6)
    assert "layer 1" in run_code(browser.code)[1].axes[0].get_title("left")


def test_a_token_lists_its_features_and_a_slider_steers_by_one(model, opened):
    sae, other = dictionary(), wb.Features(Dictionary.random(16, 20, k=2), "post_mlp", layer=0)
    acts = wb.capture(model, TEXTS, [sae, other])
    values = acts["words"].sel(layer=1).values[1]
    number = int(values.argmax())
    wb.feature_labels(sae)[number] = "cats"
    panel = opened(model, kind=Workbench, prompt=TEXTS[0], capture=[], features={sae: acts, other: acts})
    panel.generate(new_tokens=2)
    panel.wait()
    (texts := panel.generating.texts).act("token", 1)
    listed = [node["action"][1:] for node in of_class(texts, "wb-entry")]
    assert listed[:9] == [["words", each] for each in np.argsort(-values)[:9].tolist()]
    assert [name for name, _ in listed[9:]] == [other.name] * 2
    assert f"{number}cats" in text_of(texts)

    shelf = panel.tab.bench.features
    shelf.show(other, unlabelled := listed[9][1])
    assert visible(shelf.browser.wait()["token_text"].values[0]) in text_of([shelf.summary(other, unlabelled)])

    click(texts, f"Open {number}")
    page = shelf.browser
    assert page.wait()["maximum"] == acts["words"].sel(layer=1, feature=number).values.max()
    type_label(page, "felines")
    assert f"{number}felines" in text_of(texts)

    click(shelf.tools, "Ablate it")
    assert not panel.wait().activations["words"].sel(layer=1, feature=number).values[1] > values[number] / 2
    (ablation,) = panel.hook_form.list.entries
    panel.hook_form.list.act("switch", str(id(ablation)))
    click(shelf.tools, "Steer by this feature")
    panel.wait()
    assert [entry.strength for entry in panel.hook_form.list.entries] == [None, float(f"{page.wait()['maximum']:.2g}")]

    for _ in range(2):
        click(texts, f"Steer by {number}")
        panel.wait()
    (strength,) = panel.hook_form.sliders.values()
    strength.slider.value = -8
    expected = wb.generate(
        model, TEXTS[0], hooks=wb.steer(sae, features=[number], strength=-8), capture=sae, max_new_tokens=2
    )
    for found in (panel.wait(), run_code(panel.code + "\nout")[1]):
        np.testing.assert_allclose(found.activations["words"].sel(layer=[1]), expected.activations["words"], atol=1e-4)
    with torch.no_grad():
        other.module.b_enc += 1
    panel._cell_has_run()
    assert "dictionaries was" in panel.generating.notice.text
