"""The disk's own read rate, and checkpoints to read from it."""

import json
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PretrainedConfig

_PIECE, _READERS = 8 << 20, 4


def downloaded(name: str, parent: str) -> str:
    files = ["*.json", "merges.txt", "model.safetensors"]
    return snapshot_download(name, local_dir=Path(parent, "model"), allow_patterns=files, ignore_patterns="*/*")


def read_rate(folder: str) -> float:
    """Bytes a second, past the page cache, with several reads in flight and nothing else to do."""
    files = sorted(Path(folder).glob("*.safetensors"))

    def read(first: int) -> None:
        buffer = mmap.mmap(-1, _PIECE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for file in files:
            descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
            for offset in range(first * _PIECE, file.stat().st_size, _READERS * _PIECE):
                os.preadv(descriptor, [buffer], offset)
            os.close(descriptor)

    os.sync()
    started = time.perf_counter()
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, range(_READERS)))
    return sum(file.stat().st_size for file in files) / (time.perf_counter() - started)


def _without_values(config: PretrainedConfig, dtype: torch.dtype) -> torch.nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def random_weights(config: PretrainedConfig, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Each weight with its name. All are cut from one run of noise, which is much faster than drawing each."""
    weights = dict(_without_values(config, dtype).named_parameters())
    noise = torch.randn(max(weight.numel() for weight in weights.values()) + 10_000).mul_(0.02).to(dtype)
    for number, (name, weight) in enumerate(weights.items()):
        yield name, noise[number:][: weight.numel()].view(weight.shape) + ("norm.weight" in name)


def write_random(config: PretrainedConfig, dtype: torch.dtype, folder: Path) -> int:
    """A checkpoint of random weights that is never in memory whole. Returns its bytes."""
    model = _without_values(config, dtype)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    places, shard, weights = {}, {}, list(model.parameters())
    for number, (name, values) in enumerate(random_weights(config, dtype)):
        shard[name] = values
        if sum(x.nbytes for x in shard.values()) > 1e9 or number == len(weights) - 1:
            save_file(shard, folder / f"{number}.safetensors")
            places, shard = places | dict.fromkeys(shard, f"{number}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return sum(weight.nbytes for weight in weights)
