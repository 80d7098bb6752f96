"""Examples for 1,000 features against sae-dashboard, and a click in the panel: `python benchmarks/feature_examples.py`.

Each side finds 20 strongest and up to 50 weaker examples with 5 tokens on either side, the histogram, and 10 promoted
and suppressed tokens. sae-dashboard also finds correlated neurons and features, which cannot be switched off. Its
defaults run the model once for every 256 features, and "tuned" takes all the features at once.

The dictionary is a random top-k one of GPT-2's stream, with 12,288 features of which 32 are active.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import prose
import torch
import xarray as xr
from harness import MODELS, Result, Worker, check_equal, print_table

import workbench as wb
from workbench.features.dictionary import Dictionary
from workbench.store import StoreWriter
from workbench_widgets import FeatureBrowser

_LENGTH, _WIDTH, _K = 128, 12_288, 32


def timed(call: Callable[[], Any]) -> Result:
    started = time.perf_counter()
    value = call()
    return Result(time.perf_counter() - started, value)


def against_the_peer(model: Any, sae: wb.Features, ids: np.ndarray, count: int, folder: Path) -> Iterator[list[str]]:
    def from_store() -> np.ndarray:
        found = wb.top_examples(folder / "acts", features=range(count), top=20, spread=50, context=5, progress=False)
        tokens = wb.unembed(model, sae.directions[:count])
        return np.array([found["maximum"].values[0], tokens["top_logit"].values[:, 0]])

    capture = timed(partial(wb.capture, model, torch.from_numpy(ids), sae, to=folder / "acts", progress=False))
    ours = timed(from_store)
    weights = {name: getattr(sae.module, name).detach().numpy() for name in ("W_enc", "b_enc", "W_dec", "b_dec")}
    with Worker("sae-dashboard", model.name_or_path) as peer:
        peer.take(weights, _K, sae.layer)()
        tuned = peer.examples(ids, count, str(folder / "cache"), minibatch_size_features=count)
        results = {"ours": ours, "default": peer.examples(ids, count)(), "tuned": tuned(), "cached": tuned()}
    check_equal(results, 2e-3)
    for start, own, peers in (
        ("tokens", capture.seconds + ours.seconds, [results["default"], results["tuned"]]),
        ("what each keeps on disk", ours.seconds, [None, results["cached"]]),
    ):
        yield [start, f"{own:.2f} s", *(f"{x.seconds:.1f} s ({x.seconds / own:.1f}x)" if x else "" for x in peers)]


def repeated(acts: xr.Dataset, tokens: int, path: Path) -> Path:
    """A store of at least so many tokens. Each copy of the capture has its token ids shuffled, so that none repeats."""
    samples, chance = int(acts["sample"].max()) + 1, np.random.default_rng(0)
    with StoreWriter(path, {}) as writer:
        for copy in range(-(-tokens // acts.sizes["token"])):
            order = chance.permutation(acts.sizes["token"])
            words = {name: acts[name].variable[order] for name in ("token_id", "token_text")}
            writer.append(acts.assign_coords(sample=acts["sample"] + copy * samples, **words), "")
    return path


def in_the_panel(model: Any, sae: wb.Features, sizes: list[int], folder: Path) -> Iterator[list[str]]:
    def opened(store: Path) -> FeatureBrowser:
        panel = FeatureBrowser(store, sae, model, labels=folder / "labels")
        while panel.examples is None or not panel.view.tree:
            time.sleep(0.002)
        return panel

    def click(panel: FeatureBrowser) -> None:
        """Until all of the page is ready to be sent."""
        panel.bar.act("step", 1)
        panel.wait()
        json.dumps(
            [part.tree for part in (panel.bar, panel.list, panel.header, panel.activity, panel.effects, panel.view)]
        )

    with torch.no_grad():
        forward = statistics.median(timed(lambda: model(torch.arange(512)[None])).seconds for _ in range(3))
    acts = wb.open_store(folder / "acts").load()
    for tokens in sizes:
        store = repeated(acts, tokens, folder / str(tokens))
        first = timed(partial(opened, store))
        whole = first.seconds + timed(first.value.wait).seconds
        again = timed(partial(opened, store))
        each = statistics.median(timed(partial(click, again.value)).seconds for _ in range(21))
        for panel in (first.value, again.value):
            panel.close()
        times = (f"{seconds:.2f} s" for seconds in (first.seconds, whole, again.seconds))
        yield [f"{wb.open_store(store).sizes['token']:,}", *times, f"{each * 1000:.0f} ms", f"{each / forward:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=48, help=f"each of {_LENGTH} tokens")
    parser.add_argument("--features", type=int, default=1000)
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--large", type=int, default=1_000_000, help="the tokens in the panel's large store")
    arguments = parser.parse_args()
    model = wb.load(MODELS["GPT-2"])
    sae = wb.Features(Dictionary.random(model.config.hidden_size, _WIDTH, k=_K), "post_mlp", layer=arguments.layer)
    words = [token for row in model.tokenizer(prose.passages(600))["input_ids"] for token in row]
    ids = np.resize(words, (arguments.samples, _LENGTH))
    wb.capture(model, "A first call finds the variables.", sae)
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            f"Examples for {arguments.features:,} features in {ids.size:,} tokens",
            ["from", "workbench", "sae-dashboard", "sae-dashboard, tuned"],
            against_the_peer(model, sae, ids, arguments.features, Path(folder)),
        )
        print_table(
            f"The feature panel, on {_WIDTH:,} features",
            ["tokens", "first page", "whole pass", "opened again", "a click", "of a forward pass on 512 tokens"],
            in_the_panel(model, sae, [ids.size, arguments.large], Path(folder)),
        )


if __name__ == "__main__":
    main()
