import shutil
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
from workbench_widgets.catalogue import Item
from workbench_widgets.search import found_by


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
    item = Item("run", "a/0", "", "finished", config={"model": "gpt2", "optimizer.lr": 0.001, "bias": True})
    assert bool(found_by(query, [item])) == holds


def test_search_sort_compare_and_overlay(browser, runs):
    browser.search.value = "lr>0.005"
    assert listed(browser) == [runs[1].label, runs[0].label]
    for _ in range(2):
        browser.listing.act("order", "config.optimizer.lr")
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
    assert text_of(browser.listing).count("damaged") == 2
    assert [value for _, value in browser.viewer.variable.options] == ["log: loss", "⚠ curve (damaged)", "plot"]
    browser.viewer.choose("plot")
    assert browser.array.png.startswith(b"\x89PNG")
    browser.viewer.choose("⚠ curve (damaged)")
    with pytest.raises(OSError, match="damaged"):
        browser.wait()


def test_a_store_is_read_no_further_than_the_slice_on_show(tmp_path, llama, monkeypatch):
    ids, labels = random_ids(1, 50).repeat(2000, 1), {"half": np.arange(2000) / 2}
    ids[:, -1] = random_ids(2000, 1)[:, 0]  # they share the rest, which is computed once
    acts = wb.capture(llama, ids, "post_mlp", layers=[1, 2], labels=labels, to=tmp_path / "acts")
    counts, read = [], ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, *args: counts.append(args[-1].size) or read(self, *args))
    browser = ArtifactBrowser(tmp_path)
    browser.wait()
    browser.viewer.choose(sample=123, layer=2)
    shown = browser.array
    assert sum(counts) < 10_000
    np.testing.assert_array_equal(shown, acts.wb.select(sample=123)["post_mlp"].sel(layer=2))
    assert run_code(browser.code)[1].axes[0].get_title("left") == "post_mlp · layer 2"
    assert browser.viewer.note.text == "Sample 123: 50 of 100,000 tokens · half: 61.5"
    browser.viewer.choose(visualizer="top_tokens")
    assert browser.viewer.note.text == "Among 50,000 of 100,000 tokens, from sample 123 on."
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


def cells(markup):
    """The rows of its first table, with the header."""
    body = next(node for node in nodes(markup) if node["tag"] == "table")
    return [[text_of([cell]) for cell in row["children"]] for row in nodes([body]) if row["tag"] == "tr"]


def drawn(browser):
    browser.wait()
    (plot,) = plots(browser.viewer.view)
    return {line["label"]: points for line, points in zip(plot["lines"], lines_of(plot), strict=True)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for config, loss in (
        ({"lr": 0.1, "seed": 1234567, "warmup": None, "layers": [4, 5]}, float("nan")),
        ({"lr": 0.001, "seed": 1234568, "warmup": 10, "layers": ["A b"]}, 0.5),
        ({"layers": [4]}, 2.0),
    ):
        with wb.Run(config, root) as run:
            run.log(0, lr=1e-5, loss=loss)
    browser = ArtifactBrowser(root)
    yield browser
    browser.close()


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("lr<0.01", [1]),
        ("config.lr<0.01", [1]),
        ("last.lr<0.01", [2, 1, 0]),
        ("warmup=None", [0]),
        ("warmup!=None", [1]),
        ("warmup<20", [1]),
        ("layers=[4,5]", [0]),
        ("layers = [4, 5] lr>0", [0]),
        ("layers=['a b']", [1]),
        ("layers!=[4]", [1, 0]),
        ("layers=[4,", []),
        ("seed=1234568", [1]),
        ("loss=nan", [0]),
        ("loss<1", [1]),
    ],
)
def test_a_search_finds_settings_before_logged_values(sweep, query, found):
    sweep.search.value = ""
    oldest_first = listed(sweep)[::-1]
    sweep.search.value = query
    assert listed(sweep) == [oldest_first[at] for at in found]


def test_the_list_shows_each_value_as_it_is(sweep):
    sweep.search.value = ""
    sweep.wait()
    assert [row[3:] for row in cells(sweep.listing)] == [
        ["layers", "lr", "seed", "warmup", "step", "last.lr", "loss"],
        ["[4]", "", "", "", "0", "1e-05", "2.0"],
        ["['A b']", "0.001", "1234568", "10", "0", "1e-05", "0.5"],
        ["[4, 5]", "0.1", "1234567", "None", "0", "1e-05", "NaN"],
    ]


def test_a_tick_that_the_search_hides_is_left_out_until_it_shows_again(browser, runs):
    browser.search.value = "lr>0.005"
    for run in runs[:2]:
        browser.wait()
        click(browser.listing, f"Compare {run.label}")
    assert list(drawn(browser)) == ["optimizer.lr=0.1", "optimizer.lr=0.01"]
    assert "1 ticked, but hidden" in text_of(browser.details)
    browser.search.value = ""
    assert len(drawn(browser)) == 3
    browser.search.value = "lr>0.005"
    browser.choose(runs[2])
    assert (browser.chosen, browser.search.value) == ([str(runs[2].path)], "")


def test_an_overlay_breaks_at_a_logged_nan_and_not_at_other_runs_steps(browser, tmp_path):
    with wb.Run({"every": 2}, tmp_path) as sparse, wb.Run({"every": 1}, tmp_path) as dense:
        for step in range(5):
            dense.log(step, loss=np.nan if step == 2 else 1.0, own=1)
            sparse.log(step, {"loss": 2.0} if step % 2 == 0 else {"other": 0})
    browser.choose(sparse, dense)
    lines = drawn(browser)
    assert lines["every=2"] == ([0, 2, 4], [2, 2, 2])
    np.testing.assert_array_equal(lines["every=1"][1], [1, 1, np.nan, 1, 1])
    assert "Not drawn: 1 value NaN or infinite (every=1)." in text_of(browser.viewer.view)
    browser.viewer.choose("log: own")
    assert f"From {dense.label}, out of 2 ticked" in text_of(browser.footer)


@pytest.mark.parametrize("name", ["log: loss", "curve"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_export_and_the_code_break_where_the_chart_does(browser, tmp_path, name, count):
    values, made = [{0: 1, 1: 1, 2: np.nan, 3: 1, 4: 1}, {0: 2, 2: 2, 4: 2}][:count], []
    for own in values:
        with wb.Run({"points": len(own)}, tmp_path) as run:
            for step, loss in own.items():
                run.log(step, loss=loss)
            run.save("curve", xr.DataArray([*own.values()], {"frequency": [*own]}).astype(float))
        made.append(run)
    browser.choose(*made)
    browser.viewer.choose(name)
    for figure in (browser.viewer.figure, run_code(browser.code)[1]):
        lines = [line.get_ydata().tolist() for line in figure.axes[0].lines]
        np.testing.assert_equal(lines, [[*own.values()] for own in values])


@pytest.mark.parametrize("harm", ["deleted", "cut log", "changed value", "bad index line"])
def test_harm_to_one_ticked_run_leaves_the_others(browser, runs, harm, shown_errors):
    browser.viewer.choose("curve")
    browser.choose(*runs)
    browser.wait()
    (log,), index = runs[0].path.glob("log/*"), runs[0].path / "artifacts" / "index.jsonl"
    log.chmod(0o644)
    if harm == "deleted":
        shutil.rmtree(runs[0].path)
    elif harm == "cut log":
        log.write_bytes(log.read_bytes()[:-99])
    elif harm == "changed value":
        log.write_bytes(log.read_bytes().replace(np.float64(1.1).tobytes(), np.float64(7).tobytes()))
    else:
        index.write_bytes(index.read_bytes().replace(b"curve-v0", b"curve-v1"))
        browser.refresh()
        assert len(drawn(browser)) == 2
        assert len(browser.viewer.variable.options) == 3
    browser.viewer.prefer("log: loss")
    expected = [0.1] * (harm == "bad index line") + [0.01, 0.001]
    assert [y[0] for _, y in drawn(browser).values()] == pytest.approx(expected)
    status = {"deleted": "deleted", "changed value": "finished"}.get(harm, "damaged")
    assert [row[2] for row in cells(browser.listing)[1:]] == ["finished", "finished", status]
    if harm == "changed value":
        assert browser.viewer.variable.options[-1][0] == f"⚠ log: loss (damaged) in {runs[0].label}"


def test_a_pooled_store_shows_its_labels_and_is_marked_once_it_is_deleted(tmp_path, llama):
    labels = {"kind": [f"kind {n}" for n in range(25)]}
    wb.capture(llama, random_ids(25, 5), "post_mlp", labels=labels, tokens="mean", to=tmp_path / "acts")
    browser = ArtifactBrowser(tmp_path)
    browser.wait()
    assert cells(browser.footer)[:2] == [["sample", "kind"], ["0", "kind 0"]]
    click(browser.footer, "Next")
    assert cells(browser.footer)[1] == ["10", "kind 10"]
    browser.viewer.on_cell({"sample": 24})
    browser.viewer.choose(layer=1)
    assert cells(browser.footer)[-1] == ["24", "kind 24"]
    browser.viewer.choose(visualizer="line_plot", sample=7)
    assert cells(browser.footer) == [["sample", "kind"], ["7", "kind 7"]]
    shutil.rmtree(tmp_path / "acts")
    click(browser.listing, "acts")
    browser.wait()
    assert (cells(browser.listing)[1][2], browser.array) == ("store, deleted", None)
    browser.close()
