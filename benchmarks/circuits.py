"""Edge attribution and a faithfulness curve: `python benchmarks/circuits.py [--pairs N] [--only TEXT]`.

Edges are scored against a literal batched version in plain torch, and against TransformerLens. That goes a pair at a
time, so it gets one pair, and it refuses SmolLM2's grouped queries. For a curve it needs a call for each size and each
pair, which takes seconds whatever the size. So it gets one pair and one of the ten sizes, and its time is scaled up.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
from harness import MODELS, Result, Worker, check_equal, print_table, race
from patch import unrelated

SIZES = [50, 100, 200, 300, 500, 1000, 2000, 3000, 5000, 10000]

type Task = dict[str, np.ndarray]


def tasks(ours: Worker, pairs: int, length: int) -> dict[str, Task]:
    task, half = unrelated(ours, pairs, length), length // 2
    shared = np.concatenate([task["clean"][:, :half], task["corrupt"][:, half:]], axis=1)
    return {"their first half": task | {"corrupt": shared}, "nothing": task}


def first(task: Task, count: int = 1) -> Task:
    return {name: values[:count] for name, values in task.items()}


def against(seconds: float, ours: float) -> str:
    return f"{seconds:.3g} s ({seconds / ours:.1f}x)"


def edge_rows(name: str, ours: Worker, theirs: Worker | None, cases: dict[str, Task]) -> Iterator[list[str]]:
    one = first(cases["nothing"])
    warm = race({"ours": ours.edges(**one), "literal": ours.literal_edges(**one)}, 1)
    peer: Result | None = None
    if theirs is not None:
        check_equal(warm | {"TransformerLens": (peer := theirs.edges(**one)())}, 1e-3)
    for case, task in cases.items():
        results = race({"ours": ours.edges(**task), "literal": ours.literal_edges(**task)}, 1)
        check_equal(results, 1e-3)
        own, literal = (result.seconds / len(task["clean"]) for result in results.values())
        yield [name, case, f"{own:.3g} s", against(literal, own), against(peer.seconds, own) if peer else "refused"]


def curve_rows(name: str, ours: Worker, theirs: Worker | None, task: Task) -> Iterator[list[str]]:
    alone, some = ours.curve(SIZES, **first(task))(), first(task, 8)
    (curve, circuits), middle, peer = alone.value, len(SIZES) // 2, 0.0
    if theirs is not None:
        result = theirs.faithfulness(circuits[middle], **first(task))()
        np.testing.assert_allclose(result.value, curve[middle], atol=2e-3)
        peer = result.seconds * len(SIZES)
    for pairs, own in ((1, alone.seconds), (len(some["clean"]), ours.curve(SIZES, **some)().seconds)):
        yield [name, str(pairs), f"{own:.3g} s", against(pairs * peer, own) if peer else "refused"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the models whose name holds this text")
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--length", type=int, default=16)
    arguments, edges, curves = parser.parse_args(), [], []
    for name, model in ((name, model) for name, model in MODELS.items() if arguments.only in name):
        with ExitStack() as stack:
            ours = stack.enter_context(Worker("workbench", model))
            theirs = stack.enter_context(Worker("TransformerLens", model)) if name == "GPT-2" else None
            cases = tasks(ours, arguments.pairs, arguments.length)
            edges += edge_rows(name, ours, theirs, cases)
            curves += curve_rows(name, ours, theirs, cases["their first half"])
    header = ["model", "pairs share", "workbench", "literal, batched", "TransformerLens"]
    print_table(f"All edges, for each of {arguments.pairs} pairs of {arguments.length} tokens", header, edges)
    print_table("A faithfulness curve of ten sizes", ["model", "pairs", "workbench", "TransformerLens"], curves)


if __name__ == "__main__":
    main()
