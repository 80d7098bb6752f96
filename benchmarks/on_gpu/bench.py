"""The sizes of the benchmark, and how its parts time calls and check their results."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from harness import Result, race
from torch import Tensor
from transformers import LlamaConfig, OlmoeConfig, OPTConfig

# Two orders of summing in 16 bits differ by a few percent after many layers. Unrelated values differ by over 100%.
ROUNDING_IN_16_BITS = 0.15


def opt(width: int, layers: int, **more: Any) -> OPTConfig:
    heads = max(1, width // 128)
    return OPTConfig(hidden_size=width, ffn_dim=4 * width, num_hidden_layers=layers, num_attention_heads=heads, **more)


def llama_8b() -> LlamaConfig:
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig(vocab_size=128_256, num_hidden_layers=32, max_position_embeddings=8192, **sizes)


@dataclass(frozen=True)
class Bench:
    """The defaults are the real benchmark. The tests run it on toys."""

    device: str = "cuda"
    streaming_device: str = "cuda"  # where offloaded models compute
    repeats: int = 3
    workflows: Sequence[str] = ()  # all of them, unless some are named
    llama: LlamaConfig = field(default_factory=llama_8b)
    rows: int = 512  # to capture, of up to `longest` tokens
    longest: int = 256
    batch_tokens: Sequence[int] = (4096, 16_384)  # for plain torch to choose from
    prompts: int = 32
    new_tokens: int = 128
    largest: OPTConfig = field(default_factory=partial(opt, 7168, 48))
    most_memory: int = 2 << 30  # for `largest`, with its activations
    medium: OPTConfig = field(default_factory=partial(opt, 2048, 24))
    experts: OlmoeConfig = field(default_factory=partial(OlmoeConfig, num_hidden_layers=4))
    offloaded_tokens: int = 8


def random_ids(config: Any, rows: int, length: int) -> Tensor:
    return torch.randint(4, config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(length))


def timed(work: Callable[[], Any]) -> Result:
    torch.accelerator.synchronize()
    started, value = time.perf_counter(), work()
    torch.accelerator.synchronize()
    return Result(time.perf_counter() - started, value)


def warm_race(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, Result]:
    """Median times, after a first round in which kernels are chosen and the workbench checks the model."""
    for call in calls.values():
        call()
    return race({name: partial(timed, call) for name, call in calls.items()}, repeats)


def speed_over(other: Result, ours: Result) -> str:
    return "" if other is ours else f"{other.seconds / ours.seconds:.2f}x"


def check_close(name: str, found: Tensor, expected: Tensor, limit: float) -> None:
    """Each vector along the last axis, to within a fraction of its length."""
    assert found.shape == expected.shape, f"{name} has the shape {found.shape}, not {expected.shape}"
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    assert error <= limit, f"{name} differs by {error:.2g} of a vector's length"


@torch.no_grad()
def check_greedy(name: str, reference: Any, prompts: Tensor, replies: Sequence[Sequence[int]], count: int) -> None:
    """Each of `count` new tokens is the reference model's likeliest, but for rounding.

    In 16 bits the best logits often tie, and two texts that part there stay apart. So the reference reads each text.
    """
    new = torch.tensor(replies, device=prompts.device)
    assert new.shape == (len(prompts), count), f"{name} gave {tuple(new.shape)} tokens"
    logits = reference(torch.cat([prompts, new[:, :-1]], 1), logits_to_keep=count).logits.float()
    best, chosen = logits.amax(-1), logits.gather(-1, new[..., None])[..., 0]
    error = float(((best - chosen) / (best - logits.mean(-1))).max())
    assert error <= ROUNDING_IN_16_BITS, f"{name} chose a token {error:.0%} of the way from the best to the average"


def by_transformers(model: Any, prompts: Tensor, count: int) -> list[list[int]]:
    options = {"attention_mask": torch.ones_like(prompts), "eos_token_id": None, "pad_token_id": 0}
    return model.generate(prompts, max_new_tokens=count, do_sample=False, **options)[:, prompts.shape[1] :].tolist()
