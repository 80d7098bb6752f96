"""The feature panel by keyboard, in which no key may reach the notebook and no typed label may be lost."""

from playwright.sync_api import expect

import workbench as wb
from tests.browser.lab import open_notebook, run_cell
from tests.experiments.features.test_examples import made_up, write

CELL = "from workbench_widgets import FeatureBrowser\nFeatureBrowser('neurons')"


def test_keys_and_labels(page, lab):
    write(lab.root / "neurons", made_up())
    open_notebook(page, lab, "features", CELL)
    panel = run_cell(page, 0, ".wb-panel")
    heading, label = panel.get_by_role("heading"), panel.get_by_label("Label", exact=True)
    panel.get_by_role("button", name="Open 1").first.click()
    expect(heading).to_have_text("Neuron 1")
    for key, number in [("j", 2), ("d", 2), ("d", 2), ("ArrowDown", 3), ("ArrowLeft", 2)]:
        page.keyboard.press(key)
        expect(heading).to_have_text(f"Neuron {number}")

    page.keyboard.type("l<b>jk")
    expect(panel.locator(".wb-saved")).to_have_text("Saved")
    page.keyboard.type(" and more")  # after a redraw, and with no pause before the click
    panel.get_by_role("button", name="Open 0").first.click()
    expect(heading).to_have_text("Neuron 0")
    expect(label).to_have_value("")
    page.keyboard.type("/AND MORE\n")
    expect(label).to_have_value("<b>jk and more")
    acts = wb.open_store(lab.root / "neurons").sel(layer=3)
    assert wb.feature_labels(acts, lab.root / "feature_labels") == {2: "<b>jk and more"}
    page.keyboard.press("ArrowLeft")
    expect(heading).to_have_text("Neuron 0")
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(1)
    assert panel.get_by_role("alert").all_inner_texts() == []
