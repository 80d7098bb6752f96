"""Make the pictures in docs/images: `python docs/screenshots.py`, or name some, as in `... dashboard browser`.

It needs the test extra and GPT-2. Each panel is set up by code, in a real JupyterLab, and photographed in Chromium.
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, expect, sync_playwright

import workbench as wb

sys.path.insert(0, str(Path(__file__).parents[1]))
import bootstrap
from tests.browser.lab import PATIENCE, open_notebook, run_cell, running_lab

IMAGES = Path(__file__).parent / "images"
SET_UP = """
import functools, pathlib, shutil
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import workbench as wb
from workbench_widgets import ArtifactBrowser, Dashboard, FeatureBrowser, Workbench

model = wb.load("openai-community/gpt2")
prose = pathlib.Path(shutil.copy("notebooks/prose.csv", "."))
text = torch.tensor(list(prose.read_bytes()))

def train(run):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_layer": 2, "n_head": 2, "n_embd": run.config["width"]}
    small = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    small.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(small.parameters(), run.config["lr"])
    with run.watch(small, optimizer, every=5, histograms=True):
        for step in range(120):
            ids = text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)]
            loss = small(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(step, loss=loss)

@functools.cache
def swept():
    return wb.sweep(train, {"name": "bytes"}, {"lr": [0.001, 0.01], "width": [16, 32]}, progress=False)

@functools.cache
def trained():
    blocks = {" ".join(block.split()) for topic in topics.values() for block in topic.split("\\n\\n")}
    texts = sorted(block for block in blocks if block[:1].isupper() and block.endswith("."))[::3]
    stream = wb.capture(model, texts, "post_mlp", layers=3, progress=False)
    sae = wb.train_features(stream, "post_mlp", 3, width=1024, k=16, steps=200, name="python", progress=False)
    acts = wb.capture(model, texts, sae, to="features", progress=False)
    found = wb.top_examples(acts, progress=False).sel(layer=3)
    number = int(found["value"].where(found["token_text"] == " raised").sum("example").argmax("feature"))
    wb.feature_labels(sae)[number] = "a verb in the passive"
    return sae, acts, number
"""
# Each cell leaves its panel in `panel`. `act` does what a click does.
CELLS = {
    "workbench": """
panel = Workbench(model)
panel.generate()
panel.wait()
panel.viewer.view.act("ablate", [[5, 5]])
panel.wait()
""",
    "panel-prompts": """
panel = Workbench(model, capture=["post_mlp"])
panel.run_file("prose.csv", capture=True)
panel.wait()
panel.viewer.choose(sample=2)
""",
    "panel-patching": """
panel = Workbench(model)
panel.patch()
panel.wait()
panel.viewer.view.act("cell", 9, 9)
panel.wait()
""",
    "panel-span": """
panel = Workbench(model, prompt="Tiger Woods plays the sport of", capture=["post_mlp"])
form = panel.hook_form
form.edit()
form.action.value, form.layers.value, form.text.value = "replace", "1", "Michael Jordan"
form.edited.kind.value = "a span's last token"
form.edited.picker.strip.act("pick", 0, 2)
form.attach_button.click()
panel.generate(new_tokens=2)
panel.wait()
panel.viewer.choose("logit lens")
form.edit(form.list.entries[-1])
""",
    "panel-tracing": """
panel = Workbench(model, capture=[])
panel.patching.experiment.value = "Causal tracing"
panel.patch()
panel.wait()
""",
    "panel-circuit": """
panel = Workbench(model, capture=[])
panel.find_circuit()
panel.wait()
panel.viewer.choose(size=500)
panel.viewer.view.act("node", "head 9.9")
panel.wait()
""",
    "feature-panel": """
sae, acts, number = trained()
panel = FeatureBrowser(acts, sae, model, feature=number)
panel.wait()
""",
    "panel-features": """
sae, acts, number = trained()
panel = Workbench(model, prompt="If the key is missing, an error is raised", capture=[], features={sae: acts})
panel.generate()
panel.wait()
panel.generating.texts.act("steer", sae.name, number, 40)
panel.wait()
""",
    "browser": """
paths = swept()["path"]
panel = ArtifactBrowser("runs")
panel.choose(paths[3], paths[1])
panel.wait()
""",
    "dashboard": """
swept()
panel = Dashboard("runs", ["loss", "activations/std", "gradients/norm", "weights/histogram"])
panel.smoothing.value, panel.log_scale = 0.8, {"activations/std", "gradients/norm"}
""",
}
DARK = {"dashboard", "panel-features"}


def settled(panel: Locator) -> bytes:
    """Its picture, once it has a plot or a list, and has stopped changing."""
    expect(panel.locator(".wb-plot, .wb-entry").first).to_be_attached()
    before = None
    while (picture := panel.screenshot()) != before:
        before = picture
        panel.page.wait_for_timeout(1500)
    assert panel.get_by_role("alert").all_inner_texts() == []
    return picture


def photograph(names: list[str]) -> None:
    expect.set_options(timeout=PATIENCE * 1000)
    with tempfile.TemporaryDirectory() as home, running_lab(Path(home)) as lab, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=bootstrap.find_chromium())
        page = browser.new_page(viewport={"width": 1400, "height": 2400})
        open_notebook(page, lab, "pictures", f"{SET_UP}print('ready')", *(f"{CELLS[name]}panel" for name in names))
        run_cell(page, 0, '[data-mime-type="application/vnd.jupyter.stdout"]')
        for index, name in enumerate(names, 1):
            page.emulate_media(color_scheme="dark" if name in DARK else "light")
            panel = run_cell(page, index, ".wb-panel")
            page.mouse.move(0, 0)
            (IMAGES / f"{name}.png").write_bytes(settled(panel))


def draw_patching() -> None:
    clean, corrupt = (f"When John and Mary went to the shops, {name} gave the bag to" for name in ("John", "Mary"))
    model, metric = wb.load("openai-community/gpt2"), wb.logit_diff(" Mary", " John")
    effect = wb.patch(model, [clean], [corrupt], "pre_block", over=["layer", "position"], metric=metric)
    (IMAGES / "patching.png").write_bytes(wb.views.to_png(wb.views.patching_effect(effect)))


if __name__ == "__main__":
    known = [*CELLS, "patching"]
    wanted = sys.argv[1:] or known
    if unknown := [name for name in wanted if name not in known]:
        sys.exit(f"There is no picture {unknown[0]!r}. Choose from {', '.join(known)}.")
    if panels := [name for name in CELLS if name in wanted]:
        photograph(panels)
    if "patching" in wanted:
        draw_patching()
