"""Refuse work that cannot fit in memory or on disk, before it starts, with the size that it would need.

Linux grants memory that it does not have and kills the process later, so trying is no way to find out. Callers count
only what they are sure to hold: what passes may still run out, but what is refused would have.
"""

import functools
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

_OVERRIDE = "WORKBENCH_FREE_MEMORY"
_UNCHECKED_BYTES = 16 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups 2 and 1


def free_memory(limit_files: tuple[str | Path, ...] = _CONTAINER_LIMITS) -> int:
    """The bytes that this process can take without swapping, or passing its container's limit."""
    if stated := os.environ.get(_OVERRIDE):
        from dask.utils import parse_bytes  # here, so that browsing a store does not load Dask

        try:
            return parse_bytes(stated)
        except ValueError:
            raise ValueError(f"{_OVERRIDE} is a size such as '40GB', not {stated!r}.") from None
    available = psutil.virtual_memory().available
    if (limit := _container_limit(limit_files)) is None:
        return available
    own = psutil.Process().memory_info()
    return max(0, min(available, limit - (own.rss - own.shared)))  # mapped files give way


def free_memory_on(device: Any) -> int:
    """The same for a torch device. What torch's allocator holds there and does not use counts as free."""
    if device.type == "cpu":
        return free_memory()
    from torch import accelerator, mps  # here, so that browsing a store does not load torch

    if device.type == "mps":  # it shares the host's memory, and in torch 2.11 `accelerator` knows nothing of it
        held = mps.current_allocated_memory()
        return max(0, min(mps.recommended_max_memory() - held, free_memory() + mps.driver_allocated_memory() - held))
    unused = accelerator.memory_reserved(device) - accelerator.memory_allocated(device)
    return accelerator.get_memory_info(device)[0] + unused


def require_memory(needed: int, what: str, remedy: str, free: int | None = None) -> None:
    """`what` begins the message. `free` is for memory other than the host's."""
    free = free_memory() if free is None else free
    if needed > free:
        raise MemoryError(f"{what} needs {_size(needed)} of memory, with {_size(free)} free. {remedy}")


def require_array(shape: Sequence[int], itemsize: int, remedy: str, what: str = "") -> None:
    """The same for one array. A small one is not checked, since asking what is free would slow it down."""
    if (needed := math.prod(shape) * itemsize) > _UNCHECKED_BYTES:
        require_memory(needed, what or f"An array of the shape {tuple(shape)}", remedy)


def require_disk(needed: int, folder: str | os.PathLike[str], what: str, remedy: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"{what} needs {_size(needed)} on the disk of {folder}, with {_size(free)} free. {remedy}")


@functools.cache
def _container_limit(files: tuple[str | Path, ...]) -> int | None:
    texts = (file.read_text().strip() for file in map(Path, files) if os.access(file, os.R_OK))
    return next((int(text) for text in texts if text != "max"), None)


def _size(count: int) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next((f"{count / scale:,.1f} {unit}" for unit, scale in units if count >= scale), f"{count} bytes")
