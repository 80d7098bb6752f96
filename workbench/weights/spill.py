"""Temporary files for weights that are in no checkpoint, or are not laid out there as they are read."""

import itertools
import shutil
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


class TemporaryFolder:
    """Deleted when no weight is read from it any more."""

    def __init__(self) -> None:
        self._path, self._names = tempfile.mkdtemp(prefix="workbench-weights-"), itertools.count()
        weakref.finalize(self, shutil.rmtree, self._path, ignore_errors=True)

    def store(self, tensor: Tensor) -> Stored:
        _require_room(tensor.nbytes)
        path = Path(self._path, str(next(self._names)))
        path.write_bytes(bytes_of(tensor))
        file = File(path)
        file.keeps = self
        return Stored(file, 0, tensor.to("meta"))


def spill(weights: list[Weight], device: torch.device) -> None:
    """Move weights that are in no checkpoint one tier down: to host memory from a GPU, else to a temporary folder."""
    folder = TemporaryFolder() if weights and device.type == "cpu" else None
    if folder is not None:
        _require_room(sum(weight.recipe.meta.nbytes for weight in weights))
    for weight in weights:
        values = weight.recipe.source.cpu().contiguous()
        source = values if folder is None else folder.store(values)
        weight.recipe, weight.sources = Recipe(weight.recipe.meta, source), [source]


def _require_room(size: int) -> None:
    require_disk(
        size, tempfile.gettempdir(), "A temporary copy of weights", "Start Python with TMPDIR on a larger disk."
    )
