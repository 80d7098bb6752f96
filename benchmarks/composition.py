"""All of GPT-2's composition scores, against TransformerLens: `python benchmarks/composition.py`.

Its `all_composition_scores` broadcasts every pair of heads at once, which takes about 9 GB for GPT-2. "Layer by layer"
does the steps of its `composition_scores` on only the pairs that have a path, which fits anywhere.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import psutil
from harness import MODELS, Worker, print_table, race

_BYTES_AT_ONCE = 11e9


def rows(model: str, repeats: int) -> Iterator[list[str]]:
    with Worker("workbench", model) as ours, Worker("TransformerLens", model) as theirs:
        first = ours.composition("key")().seconds  # it also finds the variables and the matrices
        theirs.composition("key", at_once=False)()
        has_room = psutil.virtual_memory().available > _BYTES_AT_ONCE
        for into in ("query", "key", "value"):
            calls = {"ours": ours.composition(into), "by layer": theirs.composition(into, at_once=False)}
            results = race(calls, repeats) | race(
                {"at once": theirs.composition(into, at_once=True)} if has_room else {}, 1
            )
            own = results.pop("ours")
            for result in results.values():
                np.testing.assert_allclose(np.nan_to_num(own.value), result.value, atol=1e-5)
            times = {name: f"{r.seconds:.2f} s ({r.seconds / own.seconds:.1f}x)" for name, r in results.items()}
            yield [into, f"{own.seconds:.2f} s", times.get("at once", "too little memory"), times["by layer"]]
        yield ["key, as a model's first call", f"{first:.2f} s", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["GPT-2"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    header = ["into", "workbench", "TransformerLens", "TransformerLens, layer by layer"]
    print_table("Composition scores of all pairs of heads", header, rows(arguments.model, arguments.repeats))


if __name__ == "__main__":
    main()
