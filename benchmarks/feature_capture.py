"""From texts to a dictionary's features on disk, against SAELens: `python benchmarks/feature_capture.py`.

Both libraries load one untrained top-k dictionary from a folder in SAELens's format. The work does not depend on what
it has learnt.
"""

import argparse
import tempfile

import numpy as np
import prose
from harness import MODELS, Result, Worker, print_table, race

BATCH_SIZES = (4, 8, 16)
LAYER, WIDTH, ACTIVE = 6, 16_384, 32
MOST_TIPPED = 1e-3  # the share of features that rounding may move into or out of a token's largest


def check_features(results: dict[str, Result]) -> None:
    """Each result holds the numbers and the values of the active features, both (token, active)."""
    (_, first), *others = results.items()
    for name, result in others:
        places, other_places = (x.value[0] + WIDTH * np.arange(len(x.value[0]))[:, None] for x in (first, result))
        _, ours, theirs = np.intersect1d(places, other_places, return_indices=True)
        assert len(ours) >= (1 - MOST_TIPPED) * places.size, f"{name} has other features"
        np.testing.assert_allclose(result.value[1].flat[theirs], first.value[1].flat[ours], 1e-3, err_msg=name)


def compare(title: str, ours: Worker, peer: Worker, texts: list[str], folder: str, repeats: int) -> None:
    path = f"{folder}/features.pt"
    calls = {"workbench": ours.capture(texts, f"{folder}/store")}
    tokens = len(calls["workbench"]().value[0])  # every library has run before it is timed
    trials = race({size: peer.tuned(texts, path, size) for size in BATCH_SIZES}, 1)
    best = min(trials, key=lambda size: trials[size].seconds)
    calls[f"SAELens, tuned by hand (sorted, batches of {best}, early stop)"] = peer.tuned(texts, path, best)
    results = race(calls, repeats) | race({"SAELens, as its docs show": peer.documented(texts, path, 8)}, 1)
    check_features(results)
    seconds = results["workbench"].seconds
    print_table(
        f"{title}: GPT-2, layer {LAYER}, {ACTIVE} of {WIDTH:,} features, {len(texts)} texts, {tokens:,} tokens",
        ["", "tokens/s", "workbench's speed over it"],
        ([name, f"{tokens / r.seconds:,.0f}", f"{r.seconds / seconds:.2f}x"] for name, r in results.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker("SAELens on TransformerLens", MODELS["GPT-2"]) as peer,
        Worker("feature capture", MODELS["GPT-2"]) as ours,
    ):
        peer.make(f"{folder}/sae", LAYER, WIDTH, ACTIVE)()
        ours.load(f"{folder}/sae")()
        compare("Prose", ours, peer, prose.passages(options.texts), folder, options.repeats)
        compare("A shared prefix", ours, peer, prose.with_shared_prefix(options.texts // 4), folder, options.repeats)


if __name__ == "__main__":
    main()
