"""Bytes moved against agreement with the dense model, on GPT-2 medium: `python benchmarks/neurons.py`."""

import argparse
import inspect
import tempfile
import textwrap
from pathlib import Path

import disk
from harness import MODELS, Worker, print_table, race
from prose import passages
from transformers import AutoTokenizer

import workbench as wb

BUDGET, RANK, NEW_TOKENS = 900_000_000, 512, 16
THRESHOLDS = [0.0005, 0.0007, 0.0008, 0.001, 0.0015]


def rows_of(text: str, count: int) -> list[list[int]]:
    ids = AutoTokenizer.from_pretrained(MODELS["GPT-2"])(" ".join(text.split()), verbose=False)["input_ids"]
    return [ids[start : start + 128] for start in range(0, 128 * count, 128)]


def main() -> None:
    prose = passages(400)
    fitted_on = rows_of(" ".join(prose[:300]), 96) + rows_of(inspect.getsource(argparse), 32)
    held_out = {"prose": rows_of(" ".join(prose[300:]), 16), "code": rows_of(inspect.getsource(textwrap), 8)}
    with tempfile.TemporaryDirectory() as parent:
        checkpoint = disk.downloaded("openai-community/gpt2-medium", parent)
        model = wb.load(checkpoint)
        predictor = wb.fit_predictor(model, wb.capture(model, fitted_on, "pre_mlp"), RANK)
        model = wb.load(checkpoint, memory=BUDGET, neurons=wb.ActiveNeurons(predictor, threshold=0))
        whole = wb.load(checkpoint, memory=BUDGET, draft=False).offloading.streamed
        for kind, rows in held_out.items():
            curve = wb.evaluate_predictor(model, rows, threshold=THRESHOLDS)
            print_table(
                f"{curve.tokens} tokens of {kind}; the dense model moves {whole / 1e6:.0f} MB a token in this budget",
                ["threshold", "top-1 agreement", "KL", "recall", "MLP MB needed", "MB moved"],
                (
                    [
                        f"{row.threshold:g}",
                        *(f"{value:.3f}" for value in (row.agreement, row.kl, row.recall)),
                        f"{row.mlp_bytes / 1e6:.0f} ({curve.dense_mlp_bytes / row.mlp_bytes:.1f}x)",
                        f"{row.bytes_moved / 1e6:.0f} ({whole / row.bytes_moved:.1f}x)",
                    ]
                    for row in curve.to_dataframe().itertuples()
                ),
            )
        predictor.to_netcdf(saved := Path(parent, "predictor.h5"), engine="h5netcdf")
        with (
            Worker("offloaded", checkpoint, BUDGET) as dense,
            Worker("neurons", checkpoint, BUDGET, saved, 0.0008) as few,
        ):
            calls = {
                f"{name}, {'cold' if cold else 'warm'}": worker.decode(prose[-1][:40], NEW_TOKENS, cold, draft=False)
                for name, worker in {"dense": dense, "neurons": few}.items()
                for cold in (False, True)
            }
            times = race(calls, 3)
    print_table("Seconds a token", times, [[f"{result.seconds / NEW_TOKENS:.3f}" for result in times.values()]])


if __name__ == "__main__":
    main()
