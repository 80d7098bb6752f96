"""Patching sweeps and steering sweeps against the peers: `python benchmarks/patch.py [--only TEXT]`.

Every library gets the same cells. Where a whole sweep would take a peer many minutes, they are an evenly spread part.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import prose
from harness import MODELS, PEERS, Worker, print_table, race

STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]


def indirect_objects(ours: Worker) -> dict[str, np.ndarray]:
    """Prompts of Wang et al. (arXiv 2211.00593), whose two sides share their first ten tokens."""
    cases = [(f"<|endoftext|>{story}", *names[::order]) for story, *names in STORIES for order in (1, -1)]
    texts = {
        "clean": [story.format(giver) for story, _, giver in cases],
        "corrupt": [story.format(receiver) for story, receiver, _ in cases],
        "right": [case[1] for case in cases],
        "wrong": [case[2] for case in cases],
    }
    return {name: np.squeeze(ours.facts(values)().value[0]) for name, values in texts.items()}


def unrelated(ours: Worker, pairs: int, length: int) -> dict[str, np.ndarray]:
    """Stretches of prose with nothing in common, so that no token can be skipped for being the same."""
    ids = np.concatenate(ours.facts(prose.passages(40))().value[0])
    clean, corrupt = ids[: 2 * pairs * (length + 1)].reshape(2, pairs, length + 1)
    corrupt[:, 0] += clean[:, 0] == corrupt[:, 0]
    return {"clean": clean[:, :-1], "corrupt": corrupt[:, :-1], "right": clean[:, -1], "wrong": corrupt[:, -1]}


def compare(
    title: str, workers: dict[str, Worker], task: dict, layers: range, sweeps: dict[str, range]
) -> Iterator[list[str]]:
    for axis, indices in sweeps.items():
        calls = {name: worker.patch for name, worker in workers.items()} | {"tuned": workers["nnsight"].patch_tuned}
        race({name: call(axis, layers[-1:], indices[:2], **task) for name, call in calls.items()}, 1)
        results = race({name: call(axis, layers, indices, **task) for name, call in calls.items()}, 1)
        ours = results.pop("workbench")
        for name, result in results.items():
            assert np.abs(result.value - ours.value).max() < 1e-3, name
        times = [f"{result.seconds:.1f} s ({result.seconds / ours.seconds:.1f}x)" for result in results.values()]
        yield [title, f"{len(layers)} layers x {len(indices)} {axis}s", f"{ours.seconds:.2f} s", *times]


def strengths(title: str, ours: Worker) -> list[str]:
    _, layers, width = ours.facts(["x"])().value
    arguments = (prose.passages(1, seed=1)[0], layers // 2, np.random.default_rng(0).standard_normal(width, np.float32))
    together, apart = race(
        {at_once: ours.strengths(*arguments, range(8), at_once) for at_once in (True, False)}, 3
    ).values()
    assert together.value == apart.value
    return [title, f"{together.seconds:.2f} s", f"{apart.seconds:.2f} s ({apart.seconds / together.seconds:.1f}x)"]


def all_sweeps(only: str) -> Iterator[list[str]]:
    for name, model in MODELS.items():
        with ExitStack() as stack:
            workers = {library: stack.enter_context(Worker(library, model)) for library in ("workbench", *PEERS)}
            ours, is_gpt2 = workers["workbench"], name == "GPT-2"
            layers, heads = (range(1, 12, 3), range(12)) if is_gpt2 else (range(2, 30, 5), range(9))
            cases = {
                "8 unrelated pairs of 15 tokens": (unrelated(ours, 8, 15), range(15), heads),
                "1 unrelated pair of 200 tokens": (unrelated(ours, 1, 200), range(12, 200, 25), heads[::2]),
            }
            if is_gpt2:
                cases = {"8 indirect-object pairs of 15 tokens": (indirect_objects(ours), range(15), heads)} | cases
            for case, (task, positions, some_heads) in cases.items():
                if only in (title := f"{name}, {case}"):
                    yield from compare(
                        title,
                        workers,
                        task,
                        range(12) if "indirect" in case else layers,
                        {"position": positions, "head": some_heads},
                    )


def all_strengths(only: str) -> Iterator[list[str]]:
    for name, model in MODELS.items():
        if only in f"{name}, strengths":
            with Worker("workbench", model) as ours:
                yield strengths(name, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose title holds this text")
    only = parser.parse_args().only
    print_table("Patching", ["prompts", "sweep", "workbench", *PEERS, "nnsight, hand-tuned"], all_sweeps(only))
    print_table(
        "Eight steering strengths, 32 new tokens", ["model", "at once", "one after another"], all_strengths(only)
    )


if __name__ == "__main__":
    main()
