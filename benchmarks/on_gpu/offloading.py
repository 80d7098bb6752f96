"""Weights that stream to the GPU, against accelerate's `cpu_offload`, on random float16 models."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import disk
import torch
from harness import print_row, print_table
from torch import Tensor
from transformers import AutoModelForCausalLM

import workbench as wb

from .bench import Bench, by_transformers, check_greedy, random_ids, speed_over, timed, warm_race

_PROMPT, _TOKENS_OF_LARGEST = 8, 3
_SHARE_FOR_WEIGHTS = 0.93  # of the most memory; the rest is for activations and cuBLAS


def _on_host(config: Any, weights: Mapping[str, Tensor]) -> Any:
    """A model on these very tensors, so that several cost the memory of one."""
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return model.eval()


def _peer(bench: Bench, config: Any, weights: Mapping[str, Tensor]) -> Any:
    return accelerate.cpu_offload(_on_host(config, weights), torch.device(bench.streaming_device))


def _link_rate(bench: Bench) -> float:
    """Bytes a second, from pinned memory."""
    source = torch.zeros(bench.most_memory // 4, dtype=torch.uint8, pin_memory=bench.streaming_device == "cuda")
    target = torch.empty_like(source, device=bench.streaming_device)
    (copying,) = warm_race({"copy": partial(target.copy_, source, non_blocking=True)}, 5).values()
    return source.nbytes / copying.seconds


def largest(bench: Bench, _: Path) -> None:
    """OPT-30B's shape, from host memory. Each side runs alone, once, after a first token."""
    config, device, rate = bench.largest, bench.streaming_device, _link_rate(bench)
    weights = dict(disk.random_weights(config, torch.float16))
    prompt, size = random_ids(config, 1, _PROMPT).to(device), sum(x.nbytes for x in weights.values())
    print_table(
        f"{size / 1e9:.1f} GB of weights in {bench.most_memory / 2**30:.1f} GiB",
        ["", "s/token", "peak GPU memory, GiB", "workbench's speed over it"],
    )

    def measure(name: str, model: Any, held: int, ours: Any = None) -> tuple[Any, int]:
        torch.accelerator.reset_peak_memory_stats()
        by_transformers(model, prompt, 1)
        result = timed(partial(by_transformers, model, prompt, _TOKENS_OF_LARGEST))
        peak, seconds = torch.accelerator.max_memory_allocated() - held, result.seconds / _TOKENS_OF_LARGEST
        print_row([name, f"{seconds:.2f}", f"{peak / 2**30:.2f}", speed_over(result, ours or result)])
        return result, peak

    budget, held = int(_SHARE_FOR_WEIGHTS * bench.most_memory), torch.accelerator.memory_allocated()
    model = wb.offload(_on_host(config, weights), budget, device=device, draft=False, progress=False)
    ours, peak = measure("workbench", model, held)
    least = model.offloading.streamed / rate
    print_row(
        ["the limit: pinned copies alone", f"{least:.2f}", "", f"{least * _TOKENS_OF_LARGEST / ours.seconds:.2f}x"]
    )
    held = torch.accelerator.memory_allocated()  # the workbench's model is still there
    theirs, _ = measure("accelerate's cpu_offload", _peer(bench, config, weights), held, ours)
    assert ours.value == theirs.value, f"The tokens differ: {ours.value} and {theirs.value}"  # the kernels are the same
    assert peak <= bench.most_memory, f"The peak was {peak:,} bytes"


def fewer_bytes(bench: Bench, folder: Path) -> None:
    """A checkpoint on disk, a draft, active neurons and routed experts, each in a part of the model's size."""
    device, count = bench.streaming_device, bench.offloaded_tokens
    options: dict[str, Any] = {"device": device, "draft": False, "progress": False}
    print_table("Offloading smaller models", ["", "s/token", "cpu_offload, s/token", "workbench's speed over it"])

    def compare(title: str, model: Any, peer: Any, draft: Any = None) -> None:
        prompt = random_ids(model.config, 1, _PROMPT).to(device)
        own = partial(wb.generate, model, prompt.tolist(), draft=draft, max_new_tokens=count, eos_token_id=None)
        other = partial(by_transformers, peer, prompt, count)
        ours, theirs = warm_race({"workbench": own, "accelerate": other}, 1).values()
        print_row([title, *(f"{each.seconds / count:.3f}" for each in (ours, theirs)), speed_over(theirs, ours)])
        if not ours.value.approximate:
            check_greedy(f"The workbench, with {title},", peer, prompt, ours.value.token_ids, count)

    config, size = bench.medium, disk.write_random(bench.medium, torch.float16, folder)
    weights = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).state_dict()
    model, peer = wb.load(folder, memory=size // 3, dtype="float16", **options), _peer(bench, config, weights)
    compare("a checkpoint on disk", model, peer)
    whole = wb.load(folder, device=device, dtype="float16")
    compare("a resident copy as its draft", model, peer, whole)  # no random model would guess another's tokens

    acts = wb.capture(whole, random_ids(config, bench.prompts, bench.longest // 2), "pre_mlp", progress=False)
    neurons = wb.ActiveNeurons(wb.fit_predictor(whole, acts, config.hidden_size // 16, progress=False), top_k=0.1)
    sparse = wb.offload(_on_host(config, weights), size * 2 // 3, neurons=neurons, **options)
    compare("a tenth of the neurons (approximate)", sparse, peer)

    config, weights = bench.experts, dict(disk.random_weights(bench.experts, torch.float16))
    mixture = wb.offload(_on_host(config, weights), sum(x.nbytes for x in weights.values()) // 3, **options)
    compare(f"{config.num_experts} experts", mixture, _peer(bench, config, weights))
