"""CUDA graphs: a GPU's work is noted down once, and then started again with a single call."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch


def are_available(device: torch.device) -> bool:
    """A graph that fails can leave CUDA unusable, and this code has never run on a GPU. So the user must ask for it.

    While a graph is made, another thread's use of the GPU can fail. So background work never makes one.
    """
    is_wanted = os.environ.get("WORKBENCH_CUDA_GRAPHS") == "1"
    return is_wanted and device.type == "cuda" and threading.current_thread() is threading.main_thread()


def makes_the_host_wait(work: Callable[[], object]) -> bool:
    """Such work cannot become a graph, and torch does not recover from the attempt."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def make[T](work: Callable[[], T], device: torch.device) -> tuple[T, Callable[[], None]]:
    """The result of `work`, with tensors that are not computed yet, and a call that computes them anew each time.

    All graphs of a device share their memory, so copy the result before another graph runs.
    """
    stream, first = _shared(device)
    result, graph = _noted(work, stream, first.pool())
    return result, graph.replay


@functools.cache
def _shared(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A graph that lives on keeps its pool in use. Otherwise every graph would leave a pool of its own behind."""
    stream = torch.cuda.Stream(device)
    return stream, _noted(lambda: torch.zeros(1, device=device), stream, None)[1]


def _noted[T](work: Callable[[], T], stream: torch.cuda.Stream, pool: Any) -> tuple[T, torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` would first empty the allocator's cache, which takes longer than many steps."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return work(), graph
        finally:
            graph.capture_end()
