"""Training a top-k dictionary on GPT-2's stream, against SAELens and sparsify: `python benchmarks/train_features.py`.

All get the same rows in memory, without the first tokens, and are timed from nothing to a trained dictionary. The
peers' learning rates are the best of a search at a width of 1,536, and they run no auxiliary loss. The workbench
learns more in a step, so it is also timed with the fewest steps that leave no more unexplained than each peer's.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import prose
from harness import MODELS, Result, Worker, print_table, race

import workbench as wb


def write_rows(file: str, texts: int, layer: int) -> int:
    acts = wb.capture(wb.load(MODELS["GPT-2"]), prose.passages(texts), "post_mlp", layers=[layer], progress=False)
    acts = acts.wb.select(position=slice(1, None))
    rows, is_held_out = acts["post_mlp"].values[0], acts["sample"].values % 10 == 0
    np.savez(file, training=rows[~is_held_out], held_out=rows[is_held_out])
    return int((~is_held_out).sum())


def row(name: str, peer: Result, steps: int, ours: dict[int, Result]) -> list[str]:
    """`ours` has the workbench's results by their number of steps."""
    enough = [count for count, result in ours.items() if result.value <= peer.value]
    assert enough, f"{name} leaves less unexplained."
    cells = [name, f"{peer.seconds:.1f} s, {peer.value:.3f}"]
    for count in (steps, min(enough)):
        own = ours[count]
        cells.append(f"{count} steps: {own.seconds:.1f} s, {own.value:.3f} ({peer.seconds / own.seconds:.1f}x)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"texts": 400, "layer": 3, "width": 12288, "k": 32, "steps": 48, "batch-size": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    steps, size = options.steps, options.batch_size
    with ExitStack() as stack:
        file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/rows.npz"
        count = write_rows(file, options.texts, options.layer)
        names = ("train_features", "SAELens", "sparsify")
        ours, sae_lens, sparsify = (stack.enter_context(Worker(name, file)) for name in names)

        def training(worker: Worker, steps: int, **more: bool) -> Callable[[], Result]:
            return worker.train(options.width, options.k, steps, size, **more)

        race({id(worker): training(worker, 1) for worker in (ours, sae_lens, sparsify)}, 1)  # all have run before
        trials = race({is_sparse: training(sae_lens, 3, is_sparse=is_sparse) for is_sparse in (False, True)}, 1)
        is_sparse = min(trials, key=lambda key: trials[key].seconds)
        peers = {
            f"SAELens, use_sparse_activations={is_sparse}": training(sae_lens, steps, is_sparse=is_sparse)(),
            "sparsify": training(sparsify, steps)(),
        }
        own = {}
        for fewer in range(steps, 0, -max(1, steps // 12)):
            own[fewer] = training(ours, fewer)()
            if all(own[fewer].value > peer.value for peer in peers.values()):
                break
    print_table(
        f"GPT-2, layer {options.layer}: {options.width:,} features, k = {options.k}, {count:,} rows, {size:,} a step",
        ["peer", f"its time and held-out error after {steps} steps", "workbench, as many steps", "at equal error"],
        (row(name, result, steps, own) for name, result in peers.items()),
    )


if __name__ == "__main__":
    main()
