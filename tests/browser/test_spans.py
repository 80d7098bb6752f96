"""A span is picked with the pointer, in the hook form and for causal tracing."""

from playwright.sync_api import expect

from tests.browser.lab import open_notebook, run_cell

CELL = """
import workbench as wb
from workbench_widgets import Workbench

Workbench(wb.load("openai-community/gpt2"), prompt="The Space Needle is in <b>$x$</b> The Space", capture=[])
"""


def drag(panel, first, last):
    tokens = panel.locator(".wb-pickable:visible > span")
    tokens.nth(first).hover()
    panel.page.mouse.down()
    tokens.nth(last).hover()
    expect(panel.locator(".wb-picked:visible")).to_have_count(abs(last - first) + 1)
    panel.page.mouse.up()


def test_a_drag_over_tokens_becomes_a_span_in_the_code(page, lab):
    open_notebook(page, lab, "spans", CELL)
    panel = run_cell(page, 0, ".wb-panel")
    panel.get_by_role("button", name="+ Add a hook").click()
    panel.get_by_label("Action", exact=True).select_option(label="noise")
    drag(panel, 0, 1)
    expect(panel.get_by_label("Span", exact=True)).to_have_value("The Space")
    expect(panel.get_by_label("Occurrence").first).to_have_value("1")
    drag(panel, 3, 1)
    expect(panel.get_by_label("Span", exact=True)).to_have_value("Space Needle")
    expect(panel.locator(".wb-picked:visible")).to_have_text(["␣Space", "␣Need", "le"])
    panel.get_by_role("button", name="Attach").click()
    panel.get_by_role("button", name="Generate", exact=True).click()
    panel.get_by_role("button", name="Show code").click()
    expect(panel.locator(".wb-code")).to_contain_text("positions=wb.span('Space Needle')")

    panel.get_by_role("button", name="Remove noise").click()
    panel.get_by_role("tab", name="Patching").click()
    panel.get_by_label("Experiment").select_option(label="Causal tracing")
    expect(panel.get_by_label("Subject", exact=True)).to_have_value("Tiger Woods")
    drag(panel, 2, 2)
    expect(panel.get_by_label("Subject", exact=True)).to_have_value("Woods")
    panel.get_by_label("Draws").fill("1")
    panel.get_by_role("button", name="Patch", exact=True).click()
    expect(panel.get_by_role("img", name="by layer and position")).to_be_visible()
    assert panel.get_by_role("alert").all_inner_texts() == []
