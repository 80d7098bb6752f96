"""A temporary file for weights that are in no checkpoint, or are not laid out there as they are read."""

import mmap
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from ..room import require_disk
from .checkpoint import File, Stored
from .hashing import bytes_of
from .recipes import Recipe
from .streamer import Weight


class SpillFile(File):
    """A file without a name, so the system frees it however the process ends, and a forked child cannot delete it.

    It is closed when no weight is read from it any more. Each reader opens it anew, through its descriptor.
    """

    def __init__(self) -> None:
        self._stream = tempfile.TemporaryFile(prefix="workbench-weights-")  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._stream.close)
        super().__init__(Path(f"/dev/fd/{self._stream.fileno()}"))

    def store(self, tensor: Tensor) -> Stored:
        """Append the tensor, at the start of a page."""
        _require_room(tensor.nbytes)
        offset = self._stream.seek(-(-self._stream.tell() // mmap.PAGESIZE) * mmap.PAGESIZE)
        self._stream.write(bytes_of(tensor))
        self._stream.flush()
        return Stored(self, offset, tensor.to("meta"))

    def check(self, descriptor: int | None = None) -> None:
        """No other program can replace it, and it only grows."""


def spill(weights: list[Weight], device: torch.device) -> None:
    """Move weights that are in no checkpoint one tier down: to host memory from a GPU, else to a temporary file."""
    file = SpillFile() if weights and device.type == "cpu" else None
    if file is not None:
        _require_room(sum(weight.recipe.meta.nbytes for weight in weights))
    for weight in weights:
        values = weight.recipe.source.cpu().contiguous()
        source = values if file is None else file.store(values)
        weight.recipe, weight.sources = Recipe(weight.recipe.meta, source), [source]


def _require_room(size: int) -> None:
    require_disk(
        size, tempfile.gettempdir(), "A temporary copy of weights", "Start Python with TMPDIR on a larger disk."
    )
