"""A steered chat with a real chat model, as a user meets it."""

from playwright.sync_api import expect

from tests.browser.lab import open_notebook, run_cell

PANEL = """
import torch
import workbench as wb
from workbench_widgets import Workbench

v = torch.ones(576)
Workbench(wb.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=False), prompt="Hi", capture=[])
"""


def test_a_steered_chat_goes_on_and_says_when_it_is_out_of_date(page, lab):
    def press(name, times=1):
        panel.get_by_role("button", name=name, exact=True).click(delay=100, click_count=times)

    open_notebook(page, lab, "chat", PANEL, "v = -v; 'turned'")
    panel = run_cell(page, 0, ".wb-panel")
    press("+ Add a hook")
    panel.get_by_label("Action").select_option(label="steer")
    panel.get_by_label("Layers", exact=True).fill("15")
    press("Attach")
    panel.get_by_label("New tokens").fill("2")
    press("Generate")
    expect(panel.locator(".wb-baseline")).to_have_text("Hello!")
    panel.get_by_label("Reply").fill("Why?")
    press("Send", times=2)
    expect(panel.locator(".wb-turns .wb-label")).to_have_text(["User", "Assistant", "User"])
    expect(panel.locator(".wb-baseline")).to_be_in_viewport()
    expect(panel).not_to_contain_text("<|im_start|>")

    notice = panel.locator(".wb-notice:visible")
    run_cell(page, 1, ".jp-RenderedText")
    expect(notice).to_contain_text("v has changed in the notebook")
    panel.locator(".wb-strengths").get_by_role("slider").press("ArrowRight")
    expect(panel.locator(".wb-edit")).to_contain_text("1.1 \u00d7 v")
    expect(notice).to_contain_text("1 \u00d7 v")
    press("Save to a run", times=2)
    expect(panel.get_by_text("Saved in")).to_be_visible()
    assert (len(list(lab.root.glob("runs/*/*/run.json"))), panel.get_by_role("alert").count()) == (1, 0)
