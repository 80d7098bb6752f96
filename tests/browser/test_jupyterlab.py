"""The tour and the panels as a user meets them. The tests share one server and one GPT-2, to stay quick."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.lab import open_notebook, run_cell

NASTY = "<b>bold</b> $x^2$ &amp;\n  日本語 🦜"
WORKBENCH = """
import workbench as wb
from workbench_widgets import ArtifactBrowser, Dashboard, Workbench

def silence(x, ctx):
    return x * 0

panel = Workbench()
panel
"""
TRAINING = f"""
import pathlib, time

display(Dashboard("trained"))
for lr in (0.1, 0.2):
    with wb.Run({{"lr": lr, "note": {NASTY!r}}}, "trained") as run:
        for step in range(1000):
            run.log(step, {{"loss": lr + 1 / (step + 1), {NASTY!r}: step}})
            time.sleep(0.001)
        while not pathlib.Path("go on").exists():
            time.sleep(0.05)
"""
NOTEBOOK_7 = """
import workbench as wb
from workbench_widgets import ArtifactBrowser, Dashboard, Workbench

for lr in (1, 2):
    with wb.Run({"lr": lr}, "seven") as run:
        for step in range(5):
            run.log(step, loss=float("nan") if step == lr == 2 else lr)
Workbench(wb.load("openai-community/gpt2"))
"""


def test_the_lab_command_asks_for_a_token(browser, lab):
    with browser.new_context() as stranger:
        assert stranger.request.get(f"{lab.url}api/contents").status == 403


def test_the_lab_command_opens_the_tour(page, lab):
    page.goto(f"{lab.url}?token={lab.token}")
    expect(page.locator(".jp-Notebook h1")).to_contain_text("A tour of the workbench")


def test_each_panel_works_in_notebook_7(page, lab):
    cells = NOTEBOOK_7, 'Dashboard("seven")', 'ArtifactBrowser("seven")'
    open_notebook(page, lab, "seven", *cells, in_notebook_7=True)
    expect(page.locator("body")).to_have_attribute("data-notebook", "notebooks")
    panel = run_cell(page, 0, ".wb-panel")
    generate(panel, "one two three four", 1)
    expect(panel.locator(".wb-sides .wb-generated")).to_have_text(" five")
    expect(panel.locator(".wb-tile canvas")).to_have_count(144)

    dashboard = run_cell(page, 1, ".wb-panel")
    expect(dashboard.locator(".wb-line")).to_have_count(2)
    assert [line.get_attribute("d").count("M") for line in dashboard.locator(".wb-line").all()] == [1, 2]  # the NaN
    dashboard.get_by_role("checkbox").first.click()
    expect(dashboard.get_by_role("figure", name="loss")).to_contain_text("1 at step 4 in lr=1")

    browser = run_cell(page, 2, ".wb-panel")
    browser.get_by_role("checkbox").last.click()
    expect(browser.locator(".wb-line")).to_have_count(2)


@pytest.fixture(scope="module")
def shared_panel(page, lab):
    open_notebook(page, lab, "panels", WORKBENCH, TRAINING, 'ArtifactBrowser("trained")', "")
    panel = run_cell(page, 0, ".wb-panel")
    press(panel, "Load")
    expect(panel.get_by_text("124M parameters")).to_be_visible()
    return panel


@pytest.fixture
def panel(shared_panel):
    shared_panel.get_by_role("tab", name="Generate").click()
    edits = shared_panel.locator(".wb-edit")
    for left in reversed(range(edits.count())):
        edits.last.get_by_role("button", name="Remove").click()
        expect(edits).to_have_count(left)
    return shared_panel


def press(panel, name):
    panel.get_by_role("button", name=name, exact=True).click()


def choose(panel, label, option):
    panel.get_by_label(label, exact=True).locator("visible=true").first.select_option(label=option.replace(" ", "\xa0"))


def generate(panel, prompt, new_tokens):
    panel.get_by_label("Prompt", exact=True).fill(prompt)
    panel.get_by_label("New tokens").fill(str(new_tokens))
    press(panel, "Generate")


def finish(panel, status):
    """Wait for this status or for an error, and fail at once on the error."""
    errors = panel.get_by_role("alert")
    expect(panel.get_by_role("status").filter(has_text=status).or_(errors).first).to_be_visible()
    assert errors.all_inner_texts() == []


def new_text(panel):
    return "".join(panel.locator(".wb-sides .wb-generated").all_text_contents())


def test_find_an_induction_head_and_ablate_it_with_the_mouse_alone(panel, page):
    press(panel, "Generate")
    finish(panel, "10 tokens")
    assert new_text(panel).startswith(" rope drum wool")
    panel.locator(".wb-aside > div", has_text="Induction heads").get_by_role("button").first.click()
    pattern = panel.get_by_role("img", name="attention by token and key")
    pattern.hover(position={"x": 100, "y": 280})
    expect(page.locator(".wb-tip")).to_contain_text(re.compile(r"query: ␣fig.*key: amp.*attention: \d", re.DOTALL))
    panel.get_by_role("button", name="Ablate head").click()
    expect(panel.locator(".wb-baseline")).to_contain_text(" rope drum wool")
    finish(panel, "10 tokens")
    assert "rope" not in new_text(panel)

    with page.expect_download() as download:
        press(panel, "SVG")
    assert "␣rope" in Path(download.value.path()).read_text()
    press(panel, "Show code")
    code = panel.locator(".wb-code").inner_text()
    page.locator(".jp-CodeCell .cm-content").last.fill(f"{code}print(out.texts == panel.result.texts)")
    expect(run_cell(page, 3, '[data-mime-type="application/vnd.jupyter.stdout"]')).to_contain_text("True")
    press(panel, "Save to a run")
    expect(panel.get_by_text("Saved in")).to_be_visible()


def test_a_notebooks_function_is_attached_from_the_map_and_switched_off(panel):
    press(panel, "+ Add a hook")
    choose(panel, "Action", "function")
    press(panel, "mlp_residual, layer 0")
    expect(panel.get_by_label("Layers", exact=True)).to_have_value("0")
    press(panel, "Attach")
    switch = panel.get_by_role("checkbox", name="function mlp_residual, layer 0, silence")
    expect(switch).to_be_checked()
    generate(panel, "one two three four", 2)
    finish(panel, re.compile("^2 tokens"))
    assert new_text(panel) != panel.locator(".wb-baseline").text_content()
    switch.click()
    generate(panel, "one two three four", 1)
    finish(panel, re.compile("^1 token"))
    assert new_text(panel) == " five"


def test_text_streams_until_stop(panel):
    generate(panel, "one two three one two three one two three", 1000)
    expect(panel.locator(".wb-text > .wb-generated")).to_contain_text("one two three")
    press(panel, "Stop")
    finish(panel, re.compile(r"Stopped after \d{1,3} tokens"))


def test_every_view_shows_tokens_as_plain_text(panel):
    generate(panel, NASTY, 2)
    finish(panel, re.compile("^2 tokens"))
    text = panel.locator(".wb-sides .wb-tokens")
    assert text.text_content().startswith("<b>bold</b> $x^2$ &amp;↵\n  日本語 🦜")
    text.get_by_text("bold").click()
    expect(panel.locator(".wb-card")).to_contain_text(re.compile(r"bold.*position 3.*lens.*%"))
    choose(panel, "Show", "logit lens")
    expect(panel.locator(".wb-cell").first).to_be_visible()
    choose(panel, "Show", "post_mlp")
    for view, part in {
        "Activation heatmap": '[aria-label="activation by token and hidden"] canvas',
        "Power spectrum": ".wb-line",
        "Token norms": ".wb-stack .wb-tokens",
        "Top tokens": ".wb-context",
    }.items():
        choose(panel, "Visualizer", view)
        expect(panel.locator(part).first).to_be_visible()
        assert panel.locator("b, mjx-container").count() == 0


def test_an_error_shows_in_the_panel_until_the_next_run(panel):
    generate(panel, "", 3)
    expect(panel.get_by_role("alert")).to_contain_text("The prompt is empty")
    generate(panel, "Hello", 3)
    expect(panel.get_by_role("alert")).to_have_count(0)
    finish(panel, re.compile("^3 tokens"))


def test_patching_finds_a_name_mover_and_opens_its_pattern(panel, page):
    panel.get_by_role("tab", name="Patching").click()
    expect(panel.locator(".wb-differs:visible")).to_have_text("␣John␣Mary")
    press(panel, "Patch")
    finish(panel, "logit_diff: clean")
    panel.get_by_role("img", name="change in logit_diff").scroll_into_view_if_needed()
    cells = panel.get_by_role("img", name="change in logit_diff").locator("canvas").bounding_box()
    page.mouse.click(cells["x"] + cells["width"] * 9.5 / 12, cells["y"] + cells["height"] * 9.5 / 12)
    expect(page.locator(".wb-tip")).to_contain_text(re.compile(r"layer: 9\s+head: 9\s+change in logit_diff: 1"))
    press(panel, "Ablate head 9.9")
    expect(panel.locator(".wb-edit")).to_contain_text("layer 9, head 9")
    press(panel, "Stop")
    finish(panel, "Stopped")


def test_an_uploaded_file_is_generated_and_captured_with_its_labels(panel, lab):
    panel.get_by_role("tab", name="Prompts file").click()
    content = f'Text;note\none two three four;"{NASTY}"\n' + f"{'a ' * 500};b\n" * 12_000  # past Jupyter's 10 MB
    with panel.page.expect_file_chooser() as chooser:
        press(panel, "Upload…")
    chooser.value.set_files({"name": "many.csv", "mimeType": "text/csv", "buffer": content.encode()})
    finish(panel, "12,001 prompts")
    assert (lab.root / "uploads" / "many.csv").read_bytes() == content.encode()
    panel.get_by_label("First rows").fill("1")
    panel.get_by_label("Tokens to add").fill("1")
    press(panel, "Generate")
    expect(panel.locator(".wb-prompts td")).to_have_text(["0", NASTY, "one two three four", " five"])
    press(panel, "Capture")
    finish(panel, "Captured 1 prompt")
    expect(panel.get_by_text("Induction heads", exact=True).locator("visible=true")).to_be_visible()


def test_a_dashboard_updates_in_its_own_output_while_the_cell_runs(shared_panel, page, lab):
    dashboard = run_cell(page, 1, ".wb-panel")
    expect(dashboard.get_by_role("figure", name="loss")).to_contain_text("0.101 at step 999")
    expect(page.get_by_text("| Busy")).to_be_visible()
    (lab.root / "go on").touch()
    expect(dashboard.locator(".wb-runs .wb-finished")).to_have_count(2)
    press(dashboard, "Log scale for loss")
    expect(dashboard.get_by_role("button", name="Log scale for loss")).to_have_attribute("aria-pressed", "true")
    assert dashboard.locator(".wb-chart-title .wb-strong").last.text_content() == NASTY
    assert (page.locator(".wb-panel").count(), dashboard.locator("b, mjx-container").count()) == (2, 0)
    press(dashboard, "Save")
    expect(dashboard.get_by_role("status")).to_contain_text("Saved")

    browser = run_cell(page, 2, ".wb-panel")
    expect(browser.locator(".wb-settings")).to_contain_text("<b>bold</b> $x^2$")
    browser.get_by_role("checkbox").last.click()
    expect(browser.locator(".wb-differences th")).to_have_text(["what differs", "lr"])
    expect(browser.locator(".wb-line")).to_have_count(2)
    browser.get_by_label("Search").fill("lr>0.15")
    expect(browser.get_by_role("checkbox")).to_have_count(1)
    assert browser.locator("b, mjx-container").count() == 0

    with page.expect_response(lambda response: response.request.method == "PUT" and "panels.ipynb" in response.url):
        page.get_by_role("button", name="Save and create checkpoint").click()
    saved = (lab.root / "panels.ipynb").read_text()
    assert len(saved) < 30_000
    assert len(json.loads(saved)["cells"][1]["outputs"]) == 1
