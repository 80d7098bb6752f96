"""Capture of a middle layer to disk, against the peers and the machine's limit: `python benchmarks/capture.py`."""

import argparse
import tempfile
from contextlib import ExitStack

import prose
from harness import MODELS, PEERS, Worker, check_equal, print_table, race

BATCH_SIZES = (2, 4, 8, 16)


def compare(title: str, ours: Worker, peers: dict[str, Worker], texts: list[str], folder: str, repeats: int) -> None:
    rows, layers, _ = ours.facts(texts)().value
    tokens, layer = sum(map(len, rows)), layers // 2
    shared = next(i for i, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)
    calls = {"workbench": ours.capture(texts, layer, f"{folder}/store")}
    calls["workbench"]()  # every library has run before it is timed
    for name, peer in peers.items():
        path = f"{folder}/{name}.h5"
        trials = race({size: peer.capture(texts, layer, path, size, True) for size in BATCH_SIZES}, 1)
        best = min(trials, key=lambda size: trials[size].seconds)
        calls[f"{name}, sorted, best batch ({best})"] = peer.capture(texts, layer, path, best, True)
        if not shared:
            calls[f"{name}, batches of 32"] = peer.capture(texts, layer, path, 32, False)
    limits = {f"weight products alone, {k} kernel": ours.products(tokens, layer, k) for k in ("default", "fastest")}
    results = race(calls | ({} if shared else limits), repeats)
    check_equal({name: results[name] for name in calls}, 1e-3)
    seconds = results["workbench"].seconds
    lengths = sorted(map(len, rows))
    print_table(
        f"{title}: layer {layer}, {len(rows)} texts of {lengths[0]} to {lengths[-1]} tokens, "
        f"{tokens} in all, {shared * len(rows) / tokens:.0%} in a shared prefix",
        ["", "tokens/s", "workbench's speed over it"],
        ([name, f"{tokens / r.seconds:,.0f}", f"{r.seconds / seconds:.2f}x"] for name, r in results.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for title, model in MODELS.items():
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            ours = stack.enter_context(Worker("workbench", model))
            peers = {name: stack.enter_context(Worker(name, model)) for name in PEERS}
            for texts in (prose.passages(options.texts), prose.with_shared_prefix(options.texts // 4)):
                compare(title, ours, peers, texts, folder, options.repeats)


if __name__ == "__main__":
    main()
