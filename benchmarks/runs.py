"""Logging against TensorBoard, and what `watch` adds to training: `python benchmarks/runs.py`."""

import math
import statistics
import tempfile
import time

import torch
from harness import Result, Worker, check_equal, print_table, race
from transformers import GPT2Config, GPT2LMHeadModel

import workbench as wb

STEPS = 100_000
SIZES = {"4 layers of 128, 16 x 128 bytes": (4, 128, 16), "6 layers of 384, 8 x 128 bytes": (6, 384, 8)}


def logging(root: str) -> None:
    with Worker("run", f"{root}/ours") as ours, Worker("TensorBoard", f"{root}/theirs") as peer:
        workers = {"workbench": ours, "TensorBoard": peer}
        written = race({name: worker.write(STEPS) for name, worker in workers.items()}, 1)
        read = race({name: worker.read() for name, worker in workers.items()}, 1)
        check_equal(read, 1e-6)
        rows = {"log ten scalars, µs": (written, 1e6 / STEPS), f"read {STEPS:,} steps, ms": (read, 1e3)}
        print_table(
            "Logging",
            ["", *workers, "workbench's speed over it"],
            (
                [k, *(f"{r.seconds * scale:,.1f}" for r in both.values()), f"{_ratio(*both.values()):.0f}x"]
                for k, (both, scale) in rows.items()
            ),
        )
        files, size = ours.write(1_000_000)().value
        row = [str(files), f"{size / 1e6:.0f} MB", f"{ours.read()().seconds:.2f} s"]
        print_table("A million steps of ten scalars", ["files", "size", "read"], [row])


def _ratio(ours: Result, theirs: Result) -> float:
    return theirs.seconds / ours.seconds


def watching(root: str, layers: int, width: int, rows: int) -> list[str]:
    """Plain and watched steps take turns, on two models, so that the machine's drift reaches both alike."""
    config = GPT2Config(vocab_size=256, n_layer=layers, n_embd=width, n_head=4, bos_token_id=0, eos_token_id=0)
    ids, hook = torch.randint(256, (rows, 128)), wb.Hook("post_mlp", lambda x, ctx: ctx.log(norm=x.norm()))
    found = []
    for options in ({"pctx": hook}, {"stats": True, "histograms": True}):
        models = [GPT2LMHeadModel(config) for _ in range(2)]
        optimizers, seconds = [torch.optim.AdamW(model.parameters()) for model in models], [[], []]
        with wb.Run({}, root) as run, run.watch(models[1], optimizers[1], every=10, **options):
            for step in range(100):
                for which in (step % 2, 1 - step % 2):
                    started = time.perf_counter()
                    models[which](ids, labels=ids).loss.backward()
                    optimizers[which].step()
                    optimizers[which].zero_grad()
                    seconds[which].append(time.perf_counter() - started)
        plain, watched = ([math.fsum(times[i : i + 10]) for i in range(10, 100, 10)] for times in seconds)
        found.append(f"{statistics.median(b / a - 1 for a, b in zip(plain, watched, strict=True)):+.1%}")
    return [f"{statistics.median(plain) * 100:.0f} ms", *found]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        logging(folder)
        print_table(
            "`watch` at every tenth step",
            ["GPT-2 of", "a plain step", "a hook that logs", "all statistics and histograms"],
            [[name, *watching(folder, *size)] for name, size in SIZES.items()],
        )
