"""A capture by a model that is split over ranks: all compute the same pieces, and rank 0 writes them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from ..ranks import on_first
from ..store import StoreWriter

_TOPIC = "capture"


@dataclass(frozen=True)
class SharedWriter:
    """What a capture needs of rank 0's `StoreWriter`, on every rank."""

    path: Path
    samples: int
    digest: str
    own: list[StoreWriter]  # empty on the other ranks

    def append(self, piece: xr.Dataset, digest: str) -> None:
        on_first(_TOPIC, lambda: self.own[0].append(piece, digest))


@contextmanager
def shared_writer(to: Any, settings: dict[str, Any], **options: Any) -> Iterator[SharedWriter]:
    """An error of the writer, on its way in, in between or on its way out, is raised on every rank."""
    own: list[StoreWriter] = []
    with ExitStack() as stack:

        def begin() -> tuple[Path, int, str]:
            own.append(writer := stack.enter_context(StoreWriter(to, settings, **options)))
            return writer.path, writer.samples, writer.digest

        yield SharedWriter(*on_first(_TOPIC, begin), own)
        on_first(_TOPIC, stack.close)
