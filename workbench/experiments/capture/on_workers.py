"""A capture on a cluster. The client reads the inputs and commits the shards; workers compute and write them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import xarray as xr

from ... import cluster
from ...engine.engine import Engine
from ...engine.reading import Reader
from ...inputs.samples import Sample
from ...store import StoreWriter
from ...store.drop_box import DropBox
from ..metrics import AnyMetric
from .windows import Job, Target, compute

if TYPE_CHECKING:
    from distributed import Client


class OnWorkers:
    def __init__(self, client: "Client", job: Job, metric: AnyMetric | None) -> None:
        self._workers, self._job, self._metric = cluster.Workers(client, job.reader.engine.model), job, metric

    def pieces(self) -> list[xr.Dataset]:
        pieces: list[xr.Dataset] = []
        self._run(self._job.windows(threads=self._workers.threads), None, lambda piece, _: pieces.append(piece))
        return pieces

    def write(self, writer: StoreWriter, target: Target) -> None:
        windows = self._job.windows(target, threads=self._workers.threads)
        with writer.drop_box() as box:
            self._run(windows, box, lambda written, digest: writer.adopt(box, written, digest))

    def _run(
        self, windows: Iterable[tuple[list[Sample], str]], box: DropBox | None, take: Callable[[Any, str], None]
    ) -> None:
        """`take` gets each window's piece, or its shard in the box, with its digest."""
        # `work` takes along all that it names, and the inputs must stay here.
        layout, choice, reader = self._job.layout, self._job.choice, self._job.reader
        model, batch_tokens, scorer = reader.engine.model, reader.engine.batch_tokens, reader.objective
        under_way: deque[tuple[int, str]] = deque()

        def work(window: list[Sample], check: Callable[..., None]) -> Any:
            if box is not None:
                box.check()
            own_reader = Reader(Engine(model, layout.sites, batch_tokens), layout.sites, scorer)
            piece = compute(own_reader, layout, choice, window, check)
            return piece if box is None else box.write(piece)

        def items() -> Iterator[list[Sample]]:
            for window, digest in windows:
                under_way.append((sum(len(sample.ids) for sample in window), digest))
                yield window

        with (
            self._job.reporting() as advance,
            self._workers.map("capture", work, items(), self._metric) as results,
        ):
            for result in results:
                tokens, digest = under_way.popleft()
                take(result, digest)
                advance(tokens)
