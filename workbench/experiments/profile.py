"""How fast a model generates, and in how much memory, over a grid of settings."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
import torch
import xarray as xr
from tqdm.auto import tqdm

from ..anatomy.models import accelerators_of, context_length
from ..anatomy.trials import made_up_tokens
from ..digests.simple import digest
from ..hooks.scope import Hooks
from ..results.origin import approximation
from ..variables.selection import Indices, integers
from ..weights.offload import streamer_of
from .generate import generate

_METHODS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False, "num_beams": 1},
    "sampling": {"do_sample": True, "num_beams": 1, "seed": 0},
    "beam": {"do_sample": False, "num_beams": 4},
}
_UNITS = {
    "first_token": "s",
    "per_token": "s",
    "tokens_per_second": "1/s",
    "peak_memory": "B",
    "bytes_moved": "B",
    "waiting": "s",
}
_SAMPLING_SECONDS = 0.005


def profile(
    model: Any,
    prompt_lengths: Indices = (16, 128),
    new_tokens: Indices = 16,
    batch_sizes: Indices = 1,
    *,
    methods: str | Sequence[str] = "greedy",
    repeats: int = 2,
    hooks: Hooks = None,
    progress: bool = True,
) -> xr.Dataset:
    """Time generation from made-up prompts, for each combination of settings. See docs/offloading.md.

    Parameters
    ----------
    model
        A model that generates, offloaded or not.
    prompt_lengths
        The length of the prompts in tokens, or a list of lengths.
    new_tokens
        The number of tokens to generate, or a list of numbers.
    batch_sizes
        The number of prompts in a batch, or a list of numbers.
    methods
        One or more of "greedy", "sampling" and "beam" (four beams).
    repeats
        How often each combination is timed. The repeats must give the same tokens.
    hooks
        Hooks that hold while the model generates.
    progress
        Whether to show a bar.

    Returns
    -------
    xarray.Dataset
        Over (method, prompt_length, new_tokens, batch_size, repeat): the seconds to the `first_token` and `per_token`
        after it, `tokens_per_second`, `peak_memory`, and an offloaded model's `bytes_moved` and seconds `waiting`.
        `digest` is a hash of the generated tokens.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> timings = wb.profile(model, prompt_lengths=[4, 8], new_tokens=2, repeats=1)
    >>> timings["per_token"].attrs
    {'units': 's'}
    """
    chosen = [methods] if isinstance(methods, str) else list(methods)
    if not chosen or not set(chosen) <= _METHODS.keys():
        raise ValueError(f"`methods` lists some of {', '.join(_METHODS)}; got {methods!r}.")
    sizes = {"prompt_length": prompt_lengths, "new_tokens": new_tokens, "batch_size": batch_sizes}
    grid: dict[str, Any] = {name: list(integers(values, name) or ()) for name, values in sizes.items()}
    if repeats < 1 or min(min(values, default=0) for values in grid.values()) < 1:
        raise ValueError("Prompt lengths, new tokens, batch sizes and repeats must all be at least 1.")
    longest, context = max(grid["prompt_length"]) + max(grid["new_tokens"]), context_length(model)
    if context is not None and longest > context:
        raise ValueError(
            f"The longest prompt and its new tokens make {longest}, and the model's context holds {context}."
        )
    grid = {"method": chosen} | grid

    # The check, the making of a draft and other first-use costs are not timed.
    generate(
        model, made_up_tokens(model, 1, 1), hooks, max_new_tokens=min(8, max(grid["new_tokens"])), eos_token_id=None
    )
    measures, digests = [], []
    cases = list(itertools.product(*grid.values()))
    for case in tqdm(cases, "profile", delay=1, disable=not progress):
        runs = [_measure(model, hooks, *case) for _ in range(repeats)]
        if len({output for _, output in runs}) > 1:
            raise RuntimeError(
                f"Repeats of {dict(zip(grid, case, strict=True))} gave different tokens: "
                "the model or a hook is not deterministic."
            )
        measures.append([values for values, _ in runs])
        digests.append(runs[0][1])
    shape = tuple(map(len, grid.values()))
    values = np.moveaxis(np.reshape(measures, (*shape, repeats, -1)), -1, 0)
    data = {
        name: ((*grid, "repeat"), x, {"units": units}) for (name, units), x in zip(_UNITS.items(), values, strict=True)
    }
    return xr.Dataset(data, grid | {"repeat": np.arange(repeats)}, approximation(model)).assign(
        digest=(tuple(grid), np.reshape(digests, shape))
    )


def _measure(model: Any, hooks: Hooks, method: str, length: int, new: int, rows: int) -> tuple[list[float], str]:
    options: dict[str, Any] = _METHODS[method] | {"max_new_tokens": new, "eos_token_id": None, "batch_size": rows}
    prompts, streamer = made_up_tokens(model, rows, length), streamer_of(model)

    def moved() -> np.ndarray:
        return np.array([0, 0] if streamer is None else [streamer.bytes_moved, streamer.seconds_waiting])

    before = moved()
    out, peak = _with_peak_memory(lambda: generate(model, prompts, hooks, progress=False, **options), model)
    timing = out.timing
    per_token = (timing.total - timing.first_token) / (new - 1) if new > 1 else np.nan
    values = [timing.first_token, per_token, timing.tokens_per_second, peak, *(moved() - before)]
    return values, digest(repr(out.token_ids).encode())


def _with_peak_memory(work: Callable[[], Any], model: Any) -> tuple[Any, int]:
    """The sum of the peaks on the model's GPUs, or else the peak of this process, whose memory Apple's GPU shares."""
    if gpus := [device for device in accelerators_of(model) if device.type != "mps"]:
        for device in gpus:
            torch.accelerator.synchronize(device)  # so that earlier work is not timed
            torch.accelerator.reset_peak_memory_stats(device)
        return work(), sum(map(torch.accelerator.max_memory_allocated, gpus))
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            sizes[0] = max(sizes[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch, name="workbench-memory")
    watcher.start()
    try:
        return work(), sizes[0]
    finally:
        done.set()
        watcher.join()
