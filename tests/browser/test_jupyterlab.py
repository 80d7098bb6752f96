"""The tour and the panel as a user meets them. The tests share one server and one GPT-2, to stay quick."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

REPEATED = "Pack: lamp, fig, rope, drum, wool, ink. Pack: lamp, fig,"
CELL = """
import workbench as wb
from workbench_widgets import Workbench

Workbench(wb.load("openai-community/gpt2"), capture=[])
"""


def test_the_lab_command_asks_for_a_token(browser, lab):
    with browser.new_context() as stranger:
        assert stranger.request.get(f"{lab.url}api/contents").status == 403


def test_the_lab_command_opens_the_tour(page, lab):
    page.goto(f"{lab.url}?token={lab.token}")
    expect(page.locator(".jp-Notebook h1")).to_contain_text("A tour of the workbench")


@pytest.fixture(scope="module")
def shared_panel(page, lab):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL.strip())], metadata=kernel)
    nbformat.write(notebook, lab.root / "panel.ipynb")
    page.goto(f"{lab.url}lab/workspaces/panel/tree/panel.ipynb?token={lab.token}")
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.locator(".jp-Notebook .cm-content").click()
    page.keyboard.press("Control+Enter")
    traceback = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]:has(.ansi-red-fg)')
    expect(page.locator(".wb-panel").or_(traceback).first).to_be_visible()
    assert traceback.all_inner_texts() == []
    return page.locator(".wb-panel")


@pytest.fixture
def panel(shared_panel):
    hooks = shared_panel.locator(".wb-hook")
    for left in reversed(range(hooks.count())):
        hooks.last.get_by_role("button").click()
        expect(hooks).to_have_count(left)
    return shared_panel


def attach(panel, action, variable, layers):
    count = panel.locator(".wb-hook").count()
    panel.get_by_label("Action").select_option(action)
    panel.get_by_label("Variable").select_option(variable)
    panel.get_by_label("Layers").fill(layers)
    panel.get_by_role("button", name="Attach").click()
    expect(panel.locator(".wb-hook")).to_have_count(count + 1)


def generate(panel, prompt, new_tokens):
    panel.get_by_placeholder("Type a prompt").fill(prompt)
    panel.get_by_label("New tokens").fill(str(new_tokens))
    panel.get_by_role("button", name="Generate").click()


def finish(panel, status):
    """Wait for this status or for an error, and fail at once on the error."""
    errors = panel.get_by_role("alert")
    expect(panel.get_by_role("status").filter(has_text=status).or_(errors).first).to_be_visible()
    expect(panel.get_by_role("button", name="Generate")).to_be_enabled()
    assert errors.all_inner_texts() == []


def test_attach_a_hook_generate_and_see_the_plot(panel):
    generated, plot = panel.locator(".wb-generated"), panel.locator("img.wb-figure")
    attach(panel, "capture", "attn_probs", "5")
    generate(panel, REPEATED, 5)
    finish(panel, "5 tokens")
    assert generated.text_content() == " rope, drum, wool"
    expect(plot).to_be_visible()
    plot.evaluate("image => image.decode()")  # fails unless the browser can read the picture

    first_head = plot.get_attribute("src")
    panel.get_by_role("slider").press("ArrowRight")
    expect(plot).not_to_have_attribute("src", first_head)

    attach(panel, "ablate", "attn_weighted_values", "5-7")
    generate(panel, REPEATED, 6)
    finish(panel, "6 tokens")
    assert "rope" not in generated.text_content()


def test_text_streams_until_stop(panel):
    generate(panel, "one two three one two three one two three", 1000)
    expect(panel.locator(".wb-generated")).to_contain_text("one two three")
    panel.get_by_role("button", name="Stop").click()
    finish(panel, re.compile(r"Stopped after \d{1,3} tokens"))


def test_a_prompt_is_shown_as_plain_text(panel):
    prompt = "<b>bold</b> $x^2$ &amp;\n  日本語 🦜"
    generate(panel, prompt, 2)
    finish(panel, re.compile("^2 tokens"))
    assert panel.locator(".wb-output > span").first.text_content() == prompt
    assert panel.locator("b, mjx-container").count() == 0


def test_an_error_shows_in_the_panel_until_the_next_run(panel):
    generate(panel, "", 3)
    expect(panel.get_by_role("alert")).to_contain_text("The prompt is empty")
    generate(panel, "Hello", 3)
    expect(panel.get_by_role("alert")).to_have_count(0)
    finish(panel, re.compile("^3 tokens"))
