"""The panels, timed in Chromium against a real JupyterLab: `python benchmarks/panels.py`. It needs the test extra.

With `--kernel`, it times the kernel's side of each action instead, on the small and ten-times inputs of scaling.py.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import scaling
from harness import HERE, print_table
from playwright.sync_api import Page, expect, sync_playwright

from workbench_widgets import ArtifactBrowser, Dashboard, Workbench

sys.path.insert(0, str(HERE.parent))
import bootstrap
from tests.browser.lab import Lab, open_notebook, run_cell, running_lab

STDOUT = '[data-mime-type="application/vnd.jupyter.stdout"]'
SET_UP = f"""
import json, statistics, sys, time
import numpy as np, torch, xarray as xr
import workbench as wb
from workbench_widgets import *
sys.path.insert(0, {str(HERE)!r})
import prose
"""
WORKBENCH = """
model = wb.load("openai-community/gpt2")
ids = model.tokenizer(" ".join(prose.passages(16)), return_tensors="pt").input_ids[:, :511]
seconds = []
for _ in range(5):
    started = time.perf_counter()
    with torch.no_grad():
        model(ids)
    seconds.append(time.perf_counter() - started)
panel = Workbench(model, prompt=model.tokenizer.decode(ids[0]))
panel.generate(new_tokens=1)
patterns = panel.wait().activations["attn_probs"]
# Both peers send the pattern of every head that they offer, as a JSON list.
as_json = sum(len(json.dumps(patterns[layer].values.tolist())) for layer in (0, 6, 11)) * 4
display(panel)
print(json.dumps([statistics.median(seconds), as_json]))
"""
FILLING = """
from workbench.store import StoreWriter
for name, shards in (("small", 1), ("large", 100)):
    with StoreWriter(f"{name}/acts", {}) as writer:
        for rows in np.arange(shards * 6400).reshape(shards, -1):
            along = {"sample": ("token", rows // 64), "position": ("token", rows % 64)}
            writer.append(xr.Dataset({"post_mlp": (("token", "hidden"), np.ones((6400, 256), "f4"))}, along), "")
for number in range(1000):
    with wb.Run({"lr": number}, "many") as run:
        run.log(0, loss=1.0)
ArtifactBrowser("small").wait()
print("filled")
"""
TRAINING = """
from transformers import GPT2Config, GPT2LMHeadModel
panel.close()
small = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_layer=4, n_embd=128, n_head=4, bos_token_id=0, eos_token_id=0))
optimizer, batch, seconds = torch.optim.AdamW(small.parameters()), torch.randint(256, (8, 128)), ([], [])
with wb.Run({}, "live") as run, run.watch(small, optimizer, every=10, stats="gradients"):
    for stretch in range(12):  # with a dashboard and without, by turns
        if is_on := stretch % 2:
            display(dashboard := Dashboard("live", ["clock", "loss", "gradients/norm", "gradients/std"]))
        for step in range(stretch * 70, (stretch + 1) * 70):
            started = time.perf_counter() if step % 70 == 20 else started  # once it has opened
            loss = small(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(step, loss=loss, clock=time.time() % 1000)
        seconds[is_on].append(time.perf_counter() - started)
        if is_on:
            dashboard.close()
print(json.dumps(statistics.median(on / off - 1 for off, on in zip(*seconds))))
"""
# From an action until the frame after the view has changed.
REDRAW = """([view, action]) => new Promise((done) => {
  const started = performance.now();
  new MutationObserver((_, observer) => {
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => done((performance.now() - started) / 1000)));
  }).observe(view, { childList: true });
  action.role === "slider" ? action.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" })) : action.click();
})"""
# Just before each update, how old the newest value on show is.
LAGS = """() => {
  window.lags = [];
  let shown;
  new MutationObserver(() => {
    const chart = document.querySelector('[role=figure][aria-label=clock] .wb-spacer');
    const clock = chart && parseFloat(chart.textContent);
    if (clock && shown && clock !== shown) lags.push((Date.now() / 1000 - shown) % 1000);
    shown = clock;
  }).observe(document.body, { childList: true, subtree: true });
}"""
OPENING = """(part) => new Promise((done) => {
  let started;
  document.addEventListener("keydown", () => (started = performance.now()), { capture: true });
  const before = document.querySelectorAll(part).length;
  const isShown = () => document.querySelectorAll(part).length > before;
  new MutationObserver(() => isShown() && done((performance.now() - started) / 1000))
    .observe(document.body, { childList: true, subtree: true });
})"""


def measure(page: Page, lab: Lab) -> list[list[str]]:
    received = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(len(frame))))
    roots = {"a store of 6 MB": "small", "a store of 650 MB": "large", "1,000 runs": "many"}
    opening = [f"ArtifactBrowser({root!r})" for root in roots.values()]
    open_notebook(page, lab, "timing", SET_UP + WORKBENCH, FILLING, *opening, TRAINING)
    forward, as_json = json.loads(run_cell(page, 0, STDOUT).inner_text())
    panel, rows = page.locator(".wb-panel"), [["forward pass, 512 tokens", f"{forward:.2f} s", ""]]
    view = panel.locator(".wb-markup:has(.wb-tiles)").element_handle()
    panel.get_by_role("button", name="layer 0, head 0").click()
    panel.locator(".wb-grid").wait_for()
    sliders, tokens = (
        panel.locator(".wb-stack").first.get_by_role("slider"),
        panel.locator(".wb-stack .wb-tokens > span"),
    )
    for name, action in {
        "layer": lambda _: sliders.nth(0),
        "head": lambda _: sliders.nth(1),
        "token": tokens.nth,
    }.items():
        times = []
        for turn in range(9):
            page.wait_for_timeout(300)
            received.clear()
            times.append(page.evaluate(REDRAW, [view, action(turn).element_handle()]))
        seconds = statistics.median(times)
        rows.append([f"another {name}", f"{seconds:.3f} s", f"{seconds / forward:.0%} of the forward pass"])
    page.wait_for_timeout(300)
    rows.append(
        [
            "bytes for one view",
            f"{sum(received) / 1e6:.1f} MB",
            f"{sum(received) / as_json:.2%} of all as JSON",
        ]
    )

    run_cell(page, 1, STDOUT)
    for index, name in enumerate(roots, 2):
        page.evaluate(f"() => {{ window.opened = ({OPENING})('.wb-plot svg'); }}")
        run_cell(page, index, ".wb-plot svg")
        rows.append([f"open the browser on {name}", f"{page.evaluate('window.opened'):.2f} s", ""])
    page.evaluate(LAGS)
    slowdown = json.loads(run_cell(page, 5, STDOUT).inner_text())
    lags = page.evaluate("lags")
    rows.append(["dashboard's lag, at its greatest", f"{max(lags):.1f} s", f"of {len(lags)} updates"])
    return [*rows, ["training with a dashboard on show", f"{slowdown:+.1%}", "the browser shares the cores"]]


def actions(x: scaling.Inputs) -> Iterator[scaling.Case]:
    panel, text = Workbench(x.model), x.model.tokenizer.decode(x.long)
    tab, file = panel.from_file, x.path().with_suffix(".csv")
    x.table.to_csv(file, index=False)
    tab.new_tokens.value = 2

    def done(action: Any, *args: Any, **options: Any) -> None:
        action(*args, **options)
        panel.wait()

    def browse(root: Path) -> None:
        with closing(ArtifactBrowser(root)) as browser:
            browser.wait()

    def follow(root: Path) -> None:
        with closing(Dashboard(root)) as dashboard:
            while not dashboard.legend.tree:  # it is drawn after the charts
                assert not dashboard.errors.text, dashboard.errors.text
                time.sleep(0.002)

    yield "Generate, after 50 tokens", lambda: done(panel.generate, prompt=text, new_tokens=1)
    yield "Save to a run, 50 tokens", lambda: x.in_a_run(panel.save)
    yield "Generate, 10 new tokens", lambda: done(panel.generate, prompt="A", new_tokens=10 * x.times)
    panel.show_tab("Prompts file")
    tab.path.value = str(x.csv)
    yield "Prompts file: show 10,000 rows", lambda: done(tab.preview)
    yield "Prompts file: Generate, 100 rows", lambda: done(panel.run_file, file)
    yield "Prompts file: Capture, 100 rows", lambda: done(panel.run_file, file, capture=True)
    panel.show_tab("Patching")
    pairs = {"clean": "John gave it to", "corrupt": "Mary gave it to", "correct": " Mary", "wrong": " John"}
    pd.DataFrame([pairs] * 4 * x.times).to_csv(file := x.path().with_suffix(".csv"), index=False)
    panel.patching.path.value = str(file)
    yield "Patch, a file of 4 pairs", lambda: done(panel.patch)
    panel.close()
    yield "open the browser on 100 runs", lambda: browse(x.runs)
    yield "open a dashboard on 100 runs", lambda: follow(x.runs)
    yield "open a dashboard on 5,000 steps", lambda: follow(x.run.path)


if __name__ == "__main__" and "--kernel" in sys.argv:
    with tempfile.TemporaryDirectory() as home:
        scaling.compare([actions], Path(home), [])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, running_lab(Path(home)) as server, sync_playwright() as playwright:
        expect.set_options(timeout=600_000)
        browser = playwright.chromium.launch(executable_path=bootstrap.find_chromium())
        print_table(
            "Panels", ["", "measured", ""], measure(browser.new_page(viewport={"width": 1400, "height": 1400}), server)
        )
