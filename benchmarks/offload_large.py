"""A random checkpoint larger than RAM, in a quarter of its size, with accelerate: `python benchmarks/offload_large.py`.

Linux only. It needs 1.15 times the machine's memory free in the temporary folder, so `TMPDIR` chooses the disk.
"""

import os
import tempfile
from pathlib import Path

import disk
import psutil
import torch
from harness import MODELS, Result, Worker, print_row, print_table, race
from transformers import AutoTokenizer, LlamaConfig

PROMPT, NEW_TOKENS, WIDTH = "The quickest way to learn a language is", 3, 4096


def write(folder: Path) -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODELS["SmolLM2-135M"])
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=round(1.12 * psutil.virtual_memory().total / (64 * WIDTH**2)),
        tie_word_embeddings=True,
    )
    tokenizer.save_pretrained(folder)
    return disk.write_random(config, torch.float32, folder)


def alone(folder: Path, library: str, *arguments: object) -> tuple[float, Result]:
    """The seconds of a first call, and a second one. Each library starts cold, and has the page cache to itself."""
    os.sync()
    for file in folder.glob("*.safetensors"):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with Worker(library, folder, *arguments) as worker:
        first = worker.decode(PROMPT, 1, False)().seconds
        return first, race({library: worker.decode(PROMPT, NEW_TOKENS, False)}, 1)[library]


def compare(folder: Path, size: int) -> None:
    title = f"{size / 1e9:.1f} GB in {size / 4e9:.1f} GB, with {psutil.virtual_memory().total / 1e9:.1f} GB of RAM"
    print_table(title, ["", "first call, s", "s/token after it", "workbench's speed over it"])
    first, ours = alone(folder, "offloaded", size // 4, "no draft")
    print_row(["workbench", f"{first:.1f}", f"{ours.seconds / NEW_TOKENS:.2f}", ""])
    first, peer = alone(folder, "accelerate", size // 4)
    print_row(["accelerate", f"{first:.1f}", f"{peer.seconds / NEW_TOKENS:.2f}", f"{peer.seconds / ours.seconds:.1f}x"])
    assert ours.value == peer.value
    print(f"\nThe idle disk reads these files at {disk.read_rate(str(folder)) / 1e9:.1f} GB/s.")


def main() -> None:
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "model")
        compare(folder, write(folder))


if __name__ == "__main__":
    main()
