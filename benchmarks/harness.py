"""Run each library in a process of its own, take turns, and report medians.

The peers cap the version of transformers, so they get their own environment: `.venv-peers`, made on first use, or the
one whose Python `WORKBENCH_PEERS` names. sae-dashboard needs older ones still, and has `.venv-peers-dashboard` or
`WORKBENCH_DASHBOARD_PEERS`. Run as a script, this file is such a process.
"""

import importlib
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PEERS = {"TransformerLens": "with_transformer_lens", "nnsight": "with_nnsight"}
OTHERS = {"accelerate": "with_accelerate", "fpwap": "with_fpwap", "TensorBoard": "with_tensorboard"}
OURS = {"workbench": "with_workbench", "offloaded": "with_offloading", "neurons": "with_neurons", "run": "with_run"}
OTHERS |= {"SAELens": "with_sae_lens", "sparsify": "with_sparsify"}
OURS |= {"train_features": "with_train_features"}
OTHERS |= {"SAELens on TransformerLens": "with_sae_bridge"}
OURS |= {"feature capture": "with_feature_capture"}
DASHBOARD = {"sae-dashboard": "with_sae_dashboard"}


def peers_python(library: str = "") -> str:
    is_dashboard = library in DASHBOARD
    if chosen := os.environ.get("WORKBENCH_DASHBOARD_PEERS" if is_dashboard else "WORKBENCH_PEERS"):
        return chosen
    name = "peers-dashboard" if is_dashboard else "peers"
    folder = HERE.parent / f".venv-{name}"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True)
        install = [folder / "bin/python", "-m", "pip", "install"]
        subprocess.run([*install, "-r", HERE / f"{name}.txt"], check=True)
        if is_dashboard:
            subprocess.run([*install, "--no-deps", "sae-dashboard==0.8.0"], check=True)
        (folder / "ready").touch()
    return str(folder / "bin/python")


@dataclass(frozen=True)
class Result:
    seconds: float
    value: Any


class Worker:
    """A process that holds one model in one library. `worker.method(...)` is a call that `race` can time."""

    def __init__(self, library: str, *arguments: Any) -> None:
        python = sys.executable if library in OURS else peers_python(library)
        command = [python, __file__, (OURS | PEERS | OTHERS | DASHBOARD)[library], *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: Any) -> None:
        self.process.communicate()

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Result:
            pickle.dump((method, args, kwargs), self.process.stdin)
            self.process.stdin.flush()
            return Result(*pickle.load(self.process.stdout))

        return lambda *args, **kwargs: lambda: call(*args, **kwargs)


def race(calls: Mapping[Any, Any], repeats: int) -> dict[Any, Result]:
    """Each call's median time, and its last value."""
    rounds = [{name: call() for name, call in calls.items()} for _ in range(repeats)]
    return {name: Result(statistics.median(r[name].seconds for r in rounds), rounds[-1][name].value) for name in calls}


def check_equal(results: Mapping[Any, Result], tolerance: float) -> None:
    """To this fraction of the largest value in each vector."""
    (_, first), *others = results.items()
    for name, result in others:
        error = np.abs(result.value - first.value) / np.abs(first.value).max(-1, keepdims=True).clip(min=1)
        assert error.max() <= tolerance, f"{name} differs by {error.max()}"


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]] = ()) -> None:
    """Each row is printed as soon as `rows` gives it, and `print_row` adds more."""
    header = list(header)
    print(f"\n{title}\n", flush=True)
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print_row(row)


def print_row(row: Iterable[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def serve(module: str, *arguments: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print must stay out of the replies
    contender = importlib.import_module(f"contenders.{module}").Contender(*arguments)
    while sys.stdin.buffer.peek(1):
        method, args, kwargs = pickle.load(sys.stdin.buffer)
        started = time.perf_counter()
        value = getattr(contender, method)(*args, **kwargs)
        seconds = time.perf_counter() - started - vars(contender).pop("untimed", 0)
        # A method may leave reading its result back, which is not timed, to a function.
        pickle.dump((seconds, value() if callable(value) else value), replies)
        replies.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
