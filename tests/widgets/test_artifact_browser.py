import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.tiny import random_ids
from tests.widgets.trees import click, lines_of, nodes, plots, run_code, text_of
from workbench.store.shard_reader import ShardReader
from workbench_widgets import ArtifactBrowser, slicing
from workbench_widgets.search import matches


@pytest.fixture
def runs(tmp_path):
    made = []
    for lr in (0.1, 0.01, 0.001):
        with wb.Run({"model": "<b>m</b>", "optimizer": {"lr": lr}}, tmp_path) as run:
            for step in range(3):
                run.log(step, loss=lr + step)
            run.save("curve", xr.DataArray([lr, 1], dims="frequency"))
            run.save("plot", wb.views.line_plot(run.load("curve")))
        made.append(run)
    return made


@pytest.fixture
def browser(runs, tmp_path):
    browser = ArtifactBrowser(tmp_path)
    browser.wait()
    yield browser
    browser.close()


def listed(browser):
    browser.wait()
    return [text_of([node]) for node in nodes(browser.listing) if node.get("action", [""])[0] == "only"]


@pytest.mark.parametrize(
    ("query", "holds"),
    [("GPT2 lr<0.01", True), ("lr = 1e-3, bias=true", True), ("lr>1", False), ("r=0.001", False), ("lr<", True)],
)
def test_search_terms(query, holds):
    assert matches(query, {"model": "gpt2", "optimizer.lr": 0.001, "bias": True}) == holds


def test_search_sort_compare_and_overlay(browser, runs):
    browser.search.value = "lr>0.005"
    assert listed(browser) == [runs[1].label, runs[0].label]
    for _ in range(2):
        browser.listing.act("order", "optimizer.lr")
    assert listed(browser) == [runs[0].label, runs[1].label]
    click(browser.listing, runs[0].label)
    click(browser.listing, f"Compare {runs[1].label}")
    browser.wait()
    assert "optimizer.lr" in text_of(browser.details)
    assert "model" not in text_of(browser.details)
    assert [y for _, y in lines_of(plots(browser.viewer.view)[0])] == [
        pytest.approx([x, x + 1, x + 2]) for x in (0.1, 0.01)
    ]
    for name in ("log: loss", "curve"):
        browser.viewer.choose(name)
        figure = run_code(browser.code)[1]
        assert [line.get_ydata()[0] for line in figure.axes[0].lines] == pytest.approx([0.1, 0.01])


def test_damage_is_marked_and_the_rest_still_shows(browser, runs, shown_errors):
    next((runs[2].path / "artifacts").glob("*.h5")).write_bytes(b"broken")
    (runs[0].path / "run.json").write_text("{")
    browser.refresh()
    assert len(listed(browser)) == 3
    assert "damaged" in text_of(browser.listing)
    assert [value for _, value in browser.viewer.variable.options] == ["log: loss", "⚠ curve (damaged)", "plot"]
    browser.viewer.choose("plot")
    assert browser.array.png.startswith(b"\x89PNG")
    browser.viewer.choose("⚠ curve (damaged)")
    with pytest.raises(OSError, match="damaged"):
        browser.wait()


def test_a_store_is_read_no_further_than_the_slice_on_show(tmp_path, llama, monkeypatch):
    acts = wb.capture(llama, random_ids(400, 5), "post_mlp", labels={"half": np.arange(400) / 2}, to=tmp_path / "acts")
    counts, read = [], ShardReader.read
    monkeypatch.setattr(slicing, "_SEARCHED_FROM", 100)
    monkeypatch.setattr(ShardReader, "read", lambda self, *args: counts.append(args[-1].size) or read(self, *args))
    browser = ArtifactBrowser(tmp_path)
    browser.wait()
    browser.viewer.choose(sample=123, layer=2)
    shown = browser.array
    assert sum(counts) < 2000
    np.testing.assert_array_equal(shown, acts.wb.select(sample=123)["post_mlp"][2])
    assert run_code(browser.code)[1].axes[0].get_title("left") == "post_mlp · layer 2"
    assert browser.viewer.note.text == "Sample 123: 5 of 2,000 tokens · half: 61.5"
    monkeypatch.setattr(slicing, "_RANKED_TOKENS", 300)
    browser.viewer.choose(visualizer="top_tokens")
    assert browser.viewer.note.text == "Among 300 of 2,000 tokens, from sample 123 on."
    browser.close()


def test_browsing_imports_no_torch(runs, tmp_path):
    code = "import sys, workbench_widgets as w; w.ArtifactBrowser(sys.argv[1]).wait(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "False\n"


def test_empty_arrays_and_uneven_overlays_are_explained(tmp_path, shown_errors):
    paths = []
    for size in (2, 3):
        with wb.Run({"size": size}, tmp_path) as run:
            run.log(0, none=np.zeros(0))
            run.save("uneven", np.ones((2, size)))
            run.save("even", np.ones((2, 2, 2)))
        paths.append(run.path)
    browser = ArtifactBrowser(tmp_path)
    browser.choose(*paths)
    browser.viewer.choose("log: none", "history_lines")
    browser.wait()
    assert "is empty" in browser.viewer.note.text
    browser.viewer.choose("even")
    browser.wait()
    browser.viewer.choose("uneven")
    with pytest.raises(ValueError, match="no labels to line it up"):
        browser.wait()
    assert {slider.layout.display for slider in browser.viewer.sliders.values()} == {"none"}
    browser.close()


def test_the_first_sample_is_found_without_a_walk_through_all():
    assert [slicing.index_of(label, range(5, 10**15)) for label in (None, 7, 2)] == [0, 2, 0]


def test_choosing_by_run_name_or_path_and_what_is_not_there(browser, runs, tmp_path):
    with wb.Run({"model": "new"}, tmp_path) as new:
        new.log(0, loss=1)
    (tmp_path / ".link").symlink_to(runs[2].path)
    browser.choose(new, runs[1].label, tmp_path / ".link")
    assert browser.chosen == [str(run.path) for run in (new, runs[1], runs[2])]
    with pytest.raises(ValueError, match="'nowhere' is no run or store under"):
        browser.choose(new, "nowhere")
    assert browser.array.sizes["run"] == 3
