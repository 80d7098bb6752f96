"""Host memory to GPU, against the pinned copy rate and accelerate: `python benchmarks/offload_gpu.py [--opt-30b]`.

`--opt-30b` writes 60 GB of random float16 weights to the temporary folder, and generates from them in 2 GiB.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import disk
import torch
from harness import Result, print_row, print_table, race
from prose import passages
from transformers import AutoModelForCausalLM, OlmoeConfig, OPTConfig

import workbench as wb

NEW_TOKENS = 16


def timed(work: Callable[[], Any]) -> Result:
    torch.cuda.synchronize()
    started, value = time.perf_counter(), work()
    torch.cuda.synchronize()
    return Result(time.perf_counter() - started, value)


def opt(width: int, layers: int) -> OPTConfig:
    return OPTConfig(hidden_size=width, ffn_dim=4 * width, num_hidden_layers=layers, num_attention_heads=width // 128)


def decode(model: Any, new_tokens: int = NEW_TOKENS, **options: Any) -> list[int]:
    ids = torch.arange(8, device="cuda")[None] + 100
    return model.generate(ids, max_new_tokens=new_tokens, eos_token_id=None, **options)[0].tolist()


def against_accelerate(folder: Path) -> None:
    disk.write_random(opt(4096, 16), torch.float16, folder)
    ours = wb.offload(AutoModelForCausalLM.from_pretrained(folder), "1GB")
    peer = accelerate.cpu_offload(AutoModelForCausalLM.from_pretrained(folder), torch.device("cuda"))
    pinned = torch.empty(ours.offloading.streamed // 8, dtype=torch.uint8, pin_memory=True)
    target = pinned.cuda()
    calls = {
        "workbench": partial(decode, ours),
        "accelerate's cpu_offload": partial(decode, peer),
        "pinned copies alone": lambda: [target.copy_(pinned, non_blocking=True) for _ in range(8 * NEW_TOKENS)],
    }
    results = race({name: partial(timed, call) for name, call in calls.items()}, 3)
    first, second, _ = results.values()
    assert first.value == second.value
    print_table(
        "A random OPT of 3.4 billion weights, in 1 GB",
        ["", "s/token", "workbench's speed over it"],
        ([k, f"{r.seconds / NEW_TOKENS:.3f}", f"{r.seconds / first.seconds:.2f}x"] for k, r in results.items()),
    )


def fewer_bytes(folder: Path) -> None:
    """A small draft, routed experts and active neurons, each against `cpu_offload`."""
    load, medium = AutoModelForCausalLM.from_pretrained, "openai-community/gpt2-medium"
    size = disk.write_random(OlmoeConfig(num_hidden_layers=4), torch.float16, folder)
    small, dense = wb.load("distilbert/distilgpt2", device="cuda"), wb.load(medium, device="cuda")
    predictor = wb.fit_predictor(dense, wb.capture(dense, passages(300), "pre_mlp"), 512)
    neurons = wb.ActiveNeurons(predictor, threshold=0.0008)
    cases = {
        "a small draft": (wb.offload(load(medium), "567MB"), medium, small),
        "64 experts": (wb.offload(load(folder), size // 4), folder, None),
        "neurons, approximate": (wb.offload(load(medium), "900MB", neurons=neurons), medium, None),
    }
    print_table("Fewer bytes", ["", "s/token", "over cpu_offload", "over it with the same draft"])
    prompt = list(range(100, 108))
    for title, (ours, name, draft) in cases.items():
        peer = accelerate.cpu_offload(load(name), torch.device("cuda"))
        own = partial(wb.generate, ours, prompt, draft=draft, max_new_tokens=64, eos_token_id=None)
        calls = [own, partial(decode, peer, 64), partial(decode, peer, 64, assistant_model=draft)]
        first, *others = race(dict(enumerate(partial(timed, call) for call in calls)), 3).values()
        assert first.value.approximate or prompt + first.value.token_ids[0] == others[0].value
        print_row([title, f"{first.seconds / 64:.3f}", *(f"{r.seconds / first.seconds:.1f}x" for r in others)])


def largest(folder: Path) -> None:
    disk.write_random(opt(7168, 48), torch.float16, folder)
    model = wb.load(folder, memory="1.9GiB", device="cuda")
    seconds = timed(partial(decode, model, 4)).seconds / 4
    row = [f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB", f"{seconds:.1f}"]
    print_table("OPT-30B's shape", ["peak GPU memory", "s/token"], [row])


if __name__ == "__main__":
    for benchmark in [largest] if "--opt-30b" in sys.argv else [against_accelerate, fewer_bytes]:
        with tempfile.TemporaryDirectory() as temporary:
            benchmark(Path(temporary))
