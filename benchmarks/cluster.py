"""Two one-thread workers against one, on a cluster of local processes: `python benchmarks/cluster.py`.

Each job has run before it is timed, so the workers hold the model. The time is that of the whole call.
"""

import argparse
import itertools
import tempfile
import time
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


def local_client(stack: ExitStack, workers: int, **options: Any) -> Client:
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        **options,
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
    with ExitStack() as stack:
        folder, rows = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        sides = {"no client": None, "one worker": local_client(stack, 1), "two workers": local_client(stack, 2)}
        model = wb.load(MODELS["GPT-2"])
        for job, client in itertools.product(jobs(model, folder / "first", 0.06).values(), sides.values()):
            job(client)
        for name, job in jobs(model, folder, options.scale).items():
            results = race({side: partial(timed, job, client) for side, client in sides.items()}, options.repeats)
            check_equal(results, 1e-3)
            seconds = [result.seconds for result in results.values()]
            rows.append([name, *(f"{each:.1f} s" for each in seconds), f"{seconds[1] / seconds[2]:.2f}x"])
    print_table("GPT-2, one thread a process", ["", *sides, "two over one"], rows)


if __name__ == "__main__":
    main()
