"""What hooks cost: `python benchmarks/hooks.py`. A forward pass with none, and generation with a steering vector."""

import numpy as np
import prose
from harness import MODELS, Worker, check_equal, print_table, race

NEW_TOKENS = 32


def main() -> None:
    prompt = prose.passages(1, seed=1)[0]
    for title, model in MODELS.items():
        with Worker("workbench", model) as ours, Worker("TransformerLens", model) as peer:
            (ids,), layers, width = ours.facts([prompt])().value
            vector = np.random.default_rng(0).standard_normal(width, np.float32)
            steering = (prompt, layers // 2, vector, NEW_TOKENS)
            passes = race({is_plain: ours.forward(ids, is_plain) for is_plain in (True, False)}, 101)
            check_equal(passes, 0)
            calls = {
                "ours": ours.steered(*steering),
                "plain": ours.unhooked(prompt, NEW_TOKENS),
                "peer": peer.steered(*steering),
            }
            race(calls, 1)
            runs = race(calls, 11)
            assert runs["ours"].value == runs["peer"].value
            rows = {
                "forward pass without hooks, against plain transformers": (passes[False], passes[True]),
                "steered generation, against unhooked `generate`": (runs["ours"], runs["plain"]),
                "steered generation, against TransformerLens": (runs["ours"], runs["peer"]),
            }
            print_table(
                f"{title}: a prompt of {len(ids)} tokens, {NEW_TOKENS} new ones",
                ["", "workbench", "other", "workbench's speed over it"],
                (
                    [k, f"{a.seconds:.3f} s", f"{b.seconds:.3f} s", f"{b.seconds / a.seconds:.2f}x"]
                    for k, (a, b) in rows.items()
                ),
            )


if __name__ == "__main__":
    main()
