"""What only a browser can show: that a held click arrives, and that it names what is under the pointer."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import open_notebook, run_cell

PARTS = """
import ipywidgets, numpy as np, threading, time, xarray as xr
from workbench_widgets.markup import Markup, button, node, table
from workbench_widgets.parts import ErrorBox, Part, PlainText, Title
from workbench_widgets.viewer import Source, Viewer

values = np.full((30, 3072), -1.0)
values[:, 437] = -9
values[:, 2000:] = -5  # these set the scale
along = {"sample": [0] * 30, "position": range(30), "token_text": [f"t{at}" for at in range(30)]}
acts = xr.DataArray(values, {name: ("token", list(x)) for name, x in along.items()}, ("token", "neuron"))
cells = acts[:, :40].rename(neuron="layer")
lens = xr.Dataset({"top_prob": cells * 0, "top_text": cells.astype(str)})
ends = {"sender": ["embed", "embed", "head 0.1", "mlp 0"], "receiver": ["head 0.1 v", "mlp 0", "logits", "logits"]}
edges = xr.DataArray([1.0, -2, 3, -4], {name: ("edge", x) for name, x in ends.items()}, "edge", "<b>$x$</b>")
viewer, heard, clicks = Viewer(""), PlainText(role="log"), []
viewer.show({name: Source(globals()[name].copy, "") for name in ("acts", "lens", "edges")})
viewer.on_cell = lambda labels: setattr(heard, "text", str(labels))

def count(*_):
    clicks.append(1)
    heard.text = f"{len(clicks)} clicks"

live, plain = Markup(ErrorBox(), count=count), ipywidgets.Button(description="Plain")
plain.on_click(count)

def redraw():
    for frame in range(10_000):
        wide = table(["a", "b"], [["x " * 150 + "the end", "hidden"]], folded=[1])
        live.show(node("div", frame), node("div", button("Live", "count")), wide)
        time.sleep(0.05)

threading.Thread(target=redraw, daemon=True).start()
Part([Title("Parts"), heard, plain, live, viewer]).add_class("wb-panel")
"""


@pytest.fixture(scope="module")
def panel(page, lab):
    open_notebook(page, lab, "pointing", PARTS)
    return run_cell(page, 0, ".wb-panel")


def middle(part):
    """Measured in the page, in one step: an element that is drawn anew many times a second cannot be held."""
    expect(part).to_be_visible()
    boxes = part.evaluate_all("parts => parts.map((part) => part.getBoundingClientRect().toJSON())")
    return (
        (boxes[0]["x"] + boxes[0]["width"] / 2, boxes[0]["y"] + boxes[0]["height"] / 2)
        if boxes[0]["width"]
        else middle(part)
    )


def test_a_held_click_survives_a_redraw_and_a_shift_and_counts_once(panel, page):
    heard = panel.get_by_role("log")
    for count in (1, 2, 3):
        page.mouse.click(*middle(panel.get_by_role("button", name="Live")), delay=100)
        expect(heard).to_have_text(f"{count} clicks")
    for count, name in enumerate(("Live", "Plain"), 4):
        page.mouse.move(*middle(panel.get_by_role("button", name=name)))
        page.mouse.down()
        panel.evaluate("(panel, count) => (panel.style.paddingTop = `${40 * (count - 3)}px`)", count)
        page.wait_for_timeout(100)
        page.mouse.up()
        expect(heard).to_have_text(f"{count} clicks")


def test_what_a_table_cuts_opens_and_stays_open_through_redraws(panel, page):
    for opener, text in (("1 more column", "hidden"), ("Show all of this text", "the end")):
        expect(panel.get_by_text(text, exact=True)).to_be_hidden()
        page.mouse.click(*middle(panel.get_by_role("button", name=opener)), delay=100)
        page.wait_for_timeout(200)
        expect(panel.get_by_text(text, exact=True)).to_be_visible()


def test_a_bright_pixel_names_its_own_neuron(panel, page):
    cells = panel.locator("canvas")
    box = cells.bounding_box()
    across = cells.evaluate(
        """canvas => {
            const line = canvas.getContext("2d").getImageData(0, 0, canvas.width, 1).data.filter((_, i) => i % 4 > 2);
            return (line.indexOf(Math.max(...line)) + 0.5) / canvas.width;
        }"""
    )
    page.mouse.click(box["x"] + across * box["width"], box["y"] + box["height"] * 2.5 / 30, delay=100)
    expect(page.locator(".wb-tip")).to_contain_text("token: t2  (position 2)\nneuron: 437\nactivation: -9")
    expect(panel.get_by_role("log")).to_have_text("{'neuron': 437}")


def test_a_lens_that_scrolls_keeps_its_tokens_in_sight(panel):
    panel.get_by_label("Show", exact=True).select_option(label="lens")
    grid = panel.get_by_role("img", name="probability by token and layer")
    assert grid.evaluate("box => box.scrollLeft") > 500
    assert 0 < grid.get_by_text("t7", exact=True).bounding_box()["x"] - grid.bounding_box()["x"] < 60


def test_a_graph_lights_and_names_what_is_under_the_pointer(panel, page):
    panel.get_by_label("Show", exact=True).select_option(label="edges")
    graph = panel.get_by_role("img", name="A circuit of 4 edges")
    graph.get_by_text("0.1", exact=True).click()
    expect(panel.get_by_role("log")).to_have_text("{'node': 'head 0.1'}")
    expect(graph.locator(".wb-chosen")).to_have_text("0.1")
    graph.locator(".wb-chosen").hover()  # the log may have pushed the graph down
    expect(page.locator(".wb-tip")).to_have_text("head 0.1\n1 in, together 1\n1 out, together 3")
    expect(graph.locator(".wb-lit > .wb-positive")).to_have_count(2)
    page.mouse.move(*middle(graph.locator(".wb-edges > path").last))
    expect(page.locator(".wb-tip")).to_have_text("mlp 0 → logits\neffect on <b>$x$</b>: -4")
    expect(graph.locator(".wb-lit > path")).to_have_class(["wb-negative"])
