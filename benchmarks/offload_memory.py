"""Peak memory on a random-weight checkpoint ten times the budget: `python benchmarks/offload_memory.py [GIGABYTES]`.

Linux only. Name more gigabytes than the machine has, to see a cyclic scan that the page cache cannot hold.
"""

import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import disk
import torch
from harness import print_table
from transformers import LlamaConfig

import workbench as wb


def run(folder: Path, budget: int) -> tuple[int, float, float]:
    """Peak resident set with mapped pages; then seconds a token, and bytes moved a token, once under way."""
    model = wb.load(folder, memory=budget, device="cpu", progress=False)
    wb.capture(model, list(range(16)), "post_mlp", layers=-1, progress=False)
    found = wb.profile(model, 16, 4, repeats=1, progress=False).squeeze()
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return peak, float(found.per_token), float(found.bytes_moved) / 4


def measure(width: int, layers: int, share: float) -> tuple[int, int, float, float]:
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        size = disk.write_random(config, torch.float32, Path(folder))
        return size, *process.submit(run, Path(folder), int(size * share)).result()


def main() -> None:
    gigabytes = float(sys.argv[1]) if sys.argv[1:] else 4
    width = 2048 if gigabytes < 16 else 4096
    # The interpreter, activations and the kernels' own buffers: a resident model of the same width, less its weights.
    weights, bare, *_ = measure(width, 1, 2)
    bare -= weights
    size, peak, seconds, moved = measure(width, round(gigabytes * 1e9 / (64 * width**2)), 0.1)
    sizes = {"checkpoint": size, "budget": size // 10, "peak without weights": bare, "peak above that": peak - bare}
    print_table(
        "A random Llama in float32",
        [*sizes, "s/token", "GB/s"],
        [[*(f"{x / 1e6:,.0f} MB" for x in sizes.values()), f"{seconds:.2f}", f"{moved / seconds / 1e9:.1f}"]],
    )


if __name__ == "__main__":
    main()
