"""Two one-thread workers against one, on a cluster of local processes: `python benchmarks/cluster.py`.

Each job has run before it is timed, so the workers hold the model. The time is that of the whole call. One cluster is
up at a time, since each idle process of Dask takes about 3% of a core.
"""

import argparse
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import prose
import torch
from distributed import Client, LocalCluster
from harness import MODELS, Result, check_equal, print_table, race

import workbench as wb


def local_client(stack: ExitStack, workers: int) -> Client:
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    return stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))


def timed(job: Callable[..., Any], *arguments: Any) -> Result:
    started = time.perf_counter()
    value = job(*arguments)
    seconds = time.perf_counter() - started
    return Result(seconds, np.asarray(value))


def train(run: wb.Run) -> dict[str, float]:
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    optimizer, x = torch.optim.SGD(net.parameters(), run.config["lr"]), torch.randn(512, 256)
    for step in range(run.config["steps"]):
        optimizer.zero_grad()
        (loss := (net(x) - x).square().mean()).backward()
        optimizer.step()
        run.log(step, loss=loss.item())
    return {"final": loss.item()}


def jobs(model: Any, folder: Path, scale: float) -> dict[str, Callable[[Client | None], Any]]:
    paths = (folder / str(number) for number in itertools.count())
    texts, steps = prose.passages(round(384 * scale)), round(80 * scale)
    tokens = sum(map(len, model.tokenizer(texts)["input_ids"]))
    rows = torch.randint(1000, 9000, (2, max(1, round(10 * scale)), 15), generator=torch.Generator().manual_seed(0))
    quiet, rates = {"progress": False}, {"lr": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}
    return {
        f"`capture` of layer 6 to disk, {tokens:,} tokens": lambda client: wb.capture(
            model, texts, "post_mlp", 6, to=next(paths), client=client, **quiet
        )["post_mlp"],
        f"`patch` of 12 x 12 heads, {len(rows[0])} unrelated pairs": lambda client: wb.patch(
            model,
            *rows,
            "attn_weighted_values",
            ["layer", "head"],
            metric=wb.logit_diff(11, 13),
            client=client,
            **quiet,
        ),
        "`sweep` of 6 small training runs": lambda client: wb.sweep(
            train, {"steps": steps}, rates, root=next(paths), client=client, **quiet
        )["final"].astype(float),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the work in each job")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, sides = wb.load(MODELS["GPT-2"]), {"no client": 0, "one worker": 1, "two workers": 2}
    results: defaultdict[str, dict[str, Result]] = defaultdict(dict)
    for side, workers in sides.items():
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            client = local_client(stack, workers) if workers else None
            for job in jobs(model, folder / "first", 0.06).values():
                job(client)
            calls = {name: partial(timed, job, client) for name, job in jobs(model, folder, options.scale).items()}
            for name, result in race(calls, options.repeats).items():
                results[name][side] = result
    rows = []
    for name, by_side in results.items():
        check_equal(by_side, 1e-3)
        seconds = [result.seconds for result in by_side.values()]
        rows.append([name, *(f"{each:.1f} s" for each in seconds), f"{seconds[1] / seconds[2]:.2f}x"])
    print_table("GPT-2, one thread a process", ["", *sides, "two over one"], rows)


if __name__ == "__main__":
    main()
