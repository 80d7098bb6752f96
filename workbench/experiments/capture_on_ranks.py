"""A capture by a model that is split over ranks: all compute the same pieces, and rank 0 writes them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from ..anatomy.parallel import keep_in_step, whole
from ..ranks import on_first
from ..store import StoreWriter

_TOPIC = "capture"


def check_request(client: Any, *destination: Any) -> None:
    if client is not None:
        raise ValueError("A model that is split over ranks cannot also go to Dask workers. Leave client= out.")
    keep_in_step(destinations=destination)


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


class Gathered(nn.Module):
    """Gives a model's weights whole, one at a time, so that a store resumes on any number of ranks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return map(whole, super().parameters(recurse))
