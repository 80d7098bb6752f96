"""Capture, patching and decoding on a random bfloat16 model of Llama-8B's shape, against plain torch."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import print_row, print_table
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.decoding.checks import replays_alike, shares_cache
from workbench.engine.engine import Engine

from . import plain
from .bench import (
    ROUNDING_IN_16_BITS,
    Bench,
    by_transformers,
    check_close,
    check_greedy,
    random_ids,
    speed_over,
    warm_race,
)

_PROMPT, _ANSWERS = 16, [5, 9]
_LIMIT = "the limit: matrix products alone"
_with_graphs = mock.patch.dict(os.environ, WORKBENCH_CUDA_GRAPHS="1")


def _model(bench: Bench) -> Any:
    torch.manual_seed(0)
    with torch.device(bench.device):
        model = AutoModelForCausalLM.from_config(bench.llama, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def capture(bench: Bench, _: Path) -> None:
    model, layer, width = _model(bench), bench.llama.num_hidden_layers // 2, bench.llama.hidden_size
    lengths = torch.randint(4, bench.longest + 1, (bench.rows,)).tolist()
    mixed = [ids[:n] for ids, n in zip(random_ids(bench.llama, bench.rows, bench.longest), lengths, strict=True)]
    short = list(random_ids(bench.llama, bench.rows // 2, _PROMPT))
    for title, rows in ((f"up to {bench.longest} tokens", mixed), (f"{_PROMPT} tokens", short)):
        tokens, most = sum(map(len, rows)), max(bench.batch_tokens)
        calls = {"workbench": partial(wb.capture, model, [x.tolist() for x in rows], "post_mlp", layer, progress=False)}
        for size in bench.batch_tokens:
            result = torch.empty(tokens, width, pin_memory=model.device.type == "cuda")
            calls[f"plain torch, {size:,} tokens a batch"] = partial(plain.capture, model, rows, layer, size, result)
        batches = [min(most, tokens - start) for start in range(0, tokens, most)]
        results = warm_race(calls | {_LIMIT: plain.products(model.model.layers[: layer + 1], batches)}, bench.repeats)
        ours = results["workbench"]
        print_table(
            f"Capture of layer {layer} into host memory: {len(rows)} rows of {title}",
            ["", "tokens/s", "workbench's speed over it"],
            ([name, f"{tokens / each.seconds:,.0f}", speed_over(each, ours)] for name, each in results.items()),
        )
        found = torch.from_numpy(ours.value["post_mlp"].values[0])
        for name in list(calls)[1:]:
            check_close(f"The capture, against {name},", found, results[name].value, ROUNDING_IN_16_BITS)


def patching(bench: Bench, _: Path) -> None:
    """For float32, plain torch needs a second copy of the model."""
    model, (clean,) = _model(bench), random_ids(bench.llama, 1, _PROMPT)
    corrupt = clean.index_fill(0, torch.tensor(_PROMPT // 4), 3)
    pair, metric = (clean.tolist(), corrupt.tolist()), wb.logit_diff(*_ANSWERS)
    sweep = partial(wb.patch, model, *pair, "attn_weighted_values", ["layer", "head"], metric=metric, progress=False)
    print_table(
        f"Patching every head, for a pair of {_PROMPT} tokens",
        ["precision", "workbench, s", "plain torch, s", "speed over it", "workbench's error", "plain torch's error"],
    )
    exact = None
    for precision, peer in (("float32", copy.deepcopy(model).float()), ("model", model)):
        calls = {"workbench": partial(sweep, precision=precision)}
        calls["plain"] = partial(plain.patch_heads, peer, clean, corrupt, _ANSWERS)
        ours, theirs = warm_race(calls, bench.repeats).values()
        exact = theirs.value if exact is None else exact
        found = torch.from_numpy(ours.value.transpose("layer", "head", ...).values).view_as(exact)
        largest = (exact - exact.median()).abs().max()  # of the effects, against which errors are given
        error, of_plain = (float((x - exact).abs().max() / largest) for x in (found, theirs.value))
        times = [f"{ours.seconds:.2f}", f"{theirs.seconds:.2f}", speed_over(theirs, ours)]
        print_row([precision, *times, f"{error:.1e}", f"{of_plain:.1e}"])
        assert error <= max(0.01, 3 * of_plain), f"With precision={precision!r}, the sweep is off by {error:.0%}"


def decoding(bench: Bench, _: Path) -> None:
    model, layer, count = _model(bench), bench.llama.num_hidden_layers // 2, bench.new_tokens
    stream = wb.capture(model, random_ids(bench.llama, 1, _PROMPT), "post_mlp", layer)["post_mlp"]
    vector = torch.randn(bench.llama.hidden_size) * float(stream.std())  # large enough to change the text
    steering, on_device = wb.steer("post_mlp", vector, layers=layer), vector.to(model.device, model.dtype)

    engine = Engine(model, ())  # a random model in 16 bits rounds so much that it may fail a check
    print(f"Packed: {engine.takes('packing')}. On a shared cache: {shares_cache(engine)}.", end=" ")
    print(f"Replayed: {model.device.type == 'cuda' and _with_graphs(replays_alike)(engine)}.")

    def steered(work: Any, *args: Any) -> Any:
        with model.model.layers[layer].register_forward_hook(lambda _, __, x: x + on_device):
            return work(*args)

    for rows in (1, bench.prompts):
        prompts = random_ids(bench.llama, rows, _PROMPT).to(model.device)
        options = {"max_new_tokens": count, "eos_token_id": None, "batch_size": rows, "progress": False}
        generate = partial(wb.generate, model, prompts.tolist(), steering, **options)
        calls = {
            "workbench": lambda generate=generate: generate().token_ids,
            "workbench, with CUDA graphs": _with_graphs(lambda generate=generate: generate().token_ids),
            "transformers": partial(steered, by_transformers, model, prompts, count),
            "plain torch": partial(steered, plain.decode, model, prompts, count),
        }
        results = warm_race(calls | {_LIMIT: plain.products([model], [rows] * count)}, min(bench.repeats, 2))
        ours = results["workbench"]
        print_table(
            f"Steered decoding of {count} tokens, for a batch of {rows}",
            ["", "tokens/s", "workbench's speed over it"],
            ([name, f"{rows * count / each.seconds:,.1f}", speed_over(each, ours)] for name, each in results.items()),
        )
        for name in calls:
            steered(check_greedy, name, model, prompts, results[name].value, count)
