"""Gather the results of a generation's jobs, in memory or in a store, and keep what is finished after Ctrl-C."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from .. import store
from ..execution.session import Session
from ..results.layout import Layout
from ..results.origin import as_attrs
from .jobs import Generated, take_finished


class Results:
    """Gathers what the jobs give. With a `path`, their activations go to a store there, one shard for each."""

    def __init__(self, session: Session, layout: Layout | None, path: Any, overwrite: bool) -> None:
        self._session, self._path, self._overwrite = session, path, overwrite
        self._origin = {} if layout is None else session.origin(layout)
        self._dtype = "float64" if layout is not None and layout.is_float64 else "float32"
        self._pieces: list[xr.Dataset] = []
        self._written = 0  # samples
        self.parts: list[Generated] = []
        self.seconds = 0.0

    def collect(self, running: AbstractContextManager[Iterator[Generated]]) -> BaseException | None:
        """Gives the Ctrl-C or the error that ended the work, if one did."""
        started, writing = time.perf_counter(), self._writer()
        try:
            with writing as writer, running as parts:
                try:
                    for part in parts:
                        self._add(part, writer)
                except BaseException as error:
                    if (finished := take_finished(error)) is not None:
                        self._add(finished, writer)
                    raise
        except KeyboardInterrupt as interrupt:
            self._written *= not self._overwrite  # the earlier store stays
            return interrupt
        except Exception as error:
            self._written, self._pieces = 0, []  # only the texts are kept
            return error
        finally:
            self.seconds = time.perf_counter() - started
        return None

    def _writer(self) -> AbstractContextManager[Any]:
        if self._path is None:
            return nullcontext()
        try:
            return self._session.writer(self._path, self._origin, dtype=self._dtype, overwrite=self._overwrite)
        except FileExistsError:  # the writer's own message offers to resume
            raise FileExistsError(
                f"{self._path} exists. Choose another path, or pass overwrite=True if it is a store to be replaced."
            ) from None

    def _add(self, part: Generated, writer: Any) -> None:
        self.parts.append(replace(part, activations=None))
        if (piece := part.activations) is None:
            return
        if writer is None:
            self._pieces.append(piece)
            return
        # A store has no gaps, so after Ctrl-C it ends before the first text that was not finished.
        count = sum(reply.number == number for number, reply in enumerate(part.replies, self._written))
        if count < len(part.replies):
            piece = piece.isel(token=slice(np.searchsorted(piece["sample"].values, self._written + count)))
        writer.append(piece, "")
        self._written += count

    def activations(self) -> xr.Dataset | None:
        if self._written:
            return store.open_store(self._path)
        return store.concat(self._pieces).assign_attrs(as_attrs(self._origin)) if self._pieces else None
