"""The work of a capture, a window of samples at a time.

The engine may run a window's samples in any order. Their values go into one table in input order, which becomes one
shard while the next window is computed.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...anatomy.models import float_size
from ...anatomy.parallel import least_on_all
from ...engine.kernels import faster_products
from ...engine.reading import Reader, Reading, VariableReader
from ...engine.scoring import Scorer
from ...execution.fitting import require_count
from ...execution.session import Session, count_tokens
from ...inputs.samples import Sample, in_groups
from ...progress import Advance
from ...results.layout import GRADIENT, Layout
from ...results.sparse_rows import LEAST_FOR_AN_ESTIMATE, TO_DISK
from ...results.table import Table
from ...room import free_memory, require_disk, require_memory
from ...store.lazy import is_sparse
from ...transfers import to_device
from ...variables.selection import Positions
from ...variables.variable import Variable

# A window ends at either limit. A kill loses the work on one window at most.
_WINDOW_BYTES = 64 << 20
_WINDOW_TOKENS = 1 << 15
_BATCH_BYTES = 256 << 20  # of values read in one pass on a CPU
_WINDOWS_IN_MEMORY = 8  # a window takes no more than this part of the host's free memory
_MORE_DISK = "Free some, choose a narrower dtype=, or capture fewer layers or tokens."

Window = tuple[list[Sample], str]  # with a digest of the inputs up to its end


@dataclass(frozen=True)
class Activity:
    """How many values the sparse variables of some samples hold, which cannot be known before they are computed."""

    values: int
    rows: int

    @classmethod
    def of(cls, piece: xr.Dataset) -> Activity:
        return cls(sum(x.data.matrix.nnz for x in piece.variables.values() if is_sparse(x)), piece["sample"].size)

    def require_disk(self, times: float, dtype: str, folder: Path) -> None:
        """For so many times as much. An index takes two bytes at least."""
        if self.values and self.rows >= LEAST_FOR_AN_ESTIMATE:
            size = int((2 + getattr(torch, dtype).itemsize) * self.values * times)
            what = f"The capture, with {self.values / self.rows:,.0f} active values a row so far,"
            require_disk(size, folder, what, _MORE_DISK)


@dataclass
class Plan:
    """What is captured: the `positions` of each sample, or their mean, and with a `scorer` its gradients."""

    layout: Layout
    positions: Positions
    is_mean: bool
    scorer: Scorer | None
    latest: Activity | None = None  # of the window that came back last

    def kept(self, sample: Sample) -> np.ndarray:
        return self.positions.indices_in(sample.row)

    def rows(self, sample: Sample) -> int:
        kept = self.kept(sample)  # which raises where the sample lacks them, also for a mean
        return 1 if self.is_mean else len(kept)

    def values_per_row(self, keys: int) -> int:
        """That it is sure to hold. A sparse variable has only the start of its row in each layer."""
        layout = self.layout
        gradients = 0 if self.scorer is None else layout.dense_values(keys, of_sparse_too=True)
        return layout.dense_values(keys) + len(layout.sparse) * max(1, len(layout.layers)) + gradients

    def _likely_active(self) -> float:
        """The values of a row's sparse variables. Until some are seen, all may be active."""
        if self.latest is not None:
            return self.latest.values / self.latest.rows
        return sum(attrs["width"] for variable, attrs in self.layout.attrs.items() if variable.is_sparse)

    def require_room(self, session: Session, rows: int, longest: Sample) -> None:
        """For a table of so many rows in memory, and the pass over its longest sample."""
        table, backward = self._table_bytes(session, rows, longest), self.scorer is not None
        remedy = (
            "A pass holds its variables for every token, whichever are kept. Capture fewer layers, or pass max_length=."
        )
        session.require_pass(self.layout.sites, longest.row, remedy, table, copies=1 + backward, backward=backward)

    def _table_bytes(self, session: Session, rows: int, longest: Sample) -> int:
        return rows * self.values_per_row(len(longest.ids)) * max(4, float_size(session.model))

    def survey(self, session: Session, samples: Iterable[Sample], dtype: str, folder: Path | None = None) -> int:
        """Meet bad inputs and a lack of room, in `folder` or else in memory, before any long work. Gives the tokens."""
        tokens = rows = keys = 0
        longest, itemsize = None, getattr(torch, dtype).itemsize
        for sample in samples:
            length, own_rows = len(sample.ids), self.rows(sample)
            tokens, rows, keys = tokens + length, rows + own_rows, keys + own_rows * length
            longest = sample if longest is None or length > len(longest.ids) else longest
        if longest is None:
            return 0
        self.positions.require_samples(sample.number + 1)
        if folder is not None:
            size = rows * self.values_per_row(keys // rows) * itemsize  # a shard has only its own longest sample's keys
            require_disk(size, folder, "The capture", _MORE_DISK)
        else:
            is_copied = not session.is_local or itemsize != max(4, float_size(session.model))  # joined, or rounded
            require_memory(self._table_bytes(session, rows, longest) * (1 + is_copied), "The capture", TO_DISK)
        self.require_room(session, rows if folder is None else self.rows(longest), longest)
        return tokens

    def windows(self, session: Session, samples: Iterable[Sample], total: int | None) -> Iterator[list[Sample]]:
        engine, before, tokens, rows, longest = session.engine, 0, 0, 0, 0
        room = least_on_all(session.model, free_memory()) // _WINDOWS_IN_MEMORY
        # Streamed weights arrive once for each window, so there it is as large as memory allows.
        most_bytes = min(_WINDOW_BYTES if engine.streamer is None else math.inf, room)
        width = functools.cache(self.values_per_row)

        def is_full(window: list[Sample]) -> bool:
            nonlocal before, tokens, rows, longest
            if len(window) == 1:
                before, tokens, rows, longest = before + tokens, 0, 0, 0
            length = len(window[-1].ids)
            tokens, rows, longest = tokens + length, rows + self.rows(window[-1]), max(longest, length)
            fills_a_batch = tokens >= engine.batch_tokens or engine.streamer is not None
            size = rows * (4 * width(longest) + 8 * self._likely_active())
            # A GPU may hold a larger batch than the host does.
            is_large = (fills_a_batch and size >= most_bytes) or (engine.free is not None and size >= room)
            return is_large or tokens >= min(_WINDOW_TOKENS, session.share(before, total))

        return in_groups(self._checked(session, samples), is_full)

    def _checked(self, session: Session, samples: Iterable[Sample]) -> Iterator[Sample]:
        """A stream had no survey, so its samples are checked as they come, and their number at its end."""
        count = 0
        for sample in samples:
            count = sample.number + 1
            if self.rows(sample):  # which raises where the sample lacks a position
                yield sample
        if count:
            self.positions.require_samples(count)
            require_count(session.own_hooks, count)

    def begin(self, session: Session) -> Callable[[Sequence[Sample], Advance], xr.Dataset]:
        """The function that computes a window."""
        engine = session.engine
        if session.batch_tokens is None and engine.streamer is None and engine.free is None:
            dense_in_pass = sum(math.prod(point.variable.shape or (0,)) for point in self.layout.sites)
            values = self.layout.values_per_token(256) + dense_in_pass
            engine.batch_tokens = max(1, min(engine.batch_tokens, _BATCH_BYTES // (4 * values)))
        return functools.partial(self._compute, session, VariableReader(engine, self.layout.sites, self.scorer))

    def _compute(self, session: Session, reader: Reader, window: Sequence[Sample], advance: Advance) -> xr.Dataset:
        positions = list(map(self.kept, window))
        rows = len(window) if self.is_mean else sum(map(len, positions))
        longest, backward = max(window, key=lambda sample: len(sample.ids)), self.scorer is not None
        self.require_room(session, rows, longest)  # a stream had no survey
        stops_early = not backward and not any(point.variable.is_after_blocks for point in self.layout.sites)
        reader.engine.size_batches(self.layout.sites, len(longest.ids), backward, stops_early)
        table = Table(self.layout, window, None if self.is_mean else positions)
        encodes_faster = bool(self.layout.sparse) and reader.engine.shortcuts.allows("faster_kernels")
        for reading in reader.read([sample.row for sample in window]):
            with faster_products(session.model) if encodes_faster else nullcontext():
                _fill(table, reading, positions, window[0].number, self.is_mean)
            advance(count_tokens(reading.rows))
        return table.dataset()


class InputsDigest:
    """Of the samples so far, with their labels. `ends` are the first and the latest."""

    def __init__(self) -> None:
        self._seen = hashlib.sha256()
        self.ends: list[Sample] = []

    def add(self, samples: Iterable[Sample]) -> str:
        for sample in samples:
            self._seen.update(ascii((len(sample.ids), sample.labels)).encode() + sample.ids.tobytes())
            for name, values in sorted(sample.extras.items()):
                self._seen.update(name.encode() + values.tobytes())
            self.ends[1:] = [sample]
        return self._seen.hexdigest()


def _fill(table: Table, reading: Reading, positions: list[np.ndarray], first: int, is_mean: bool) -> None:
    indices = [row.sample - first for row in reading.rows]
    rows = np.concatenate([np.arange(*table.starts[index : index + 2]) for index in indices])
    slots = [own[positions[index]] for own, index in zip(reading.slots, indices, strict=True)]
    wanted = torch.from_numpy(np.concatenate(slots))
    has_ends = [positions[index][-1] == len(row.ids) - 1 for row, index in zip(reading.rows, indices, strict=True)]
    is_in_order = torch.equal(wanted, torch.arange(len(wanted), device="cpu"))
    for suffix, tensors in (("", reading.values), (GRADIENT, reading.gradients)):
        for point, values in tensors.items():
            if not suffix:
                table.put_sparse(point, rows, values, wanted.numpy(), list(map(len, slots)) if is_mean else None)
            if not table.is_dense(point, suffix):
                continue
            if not (is_in_order and len(wanted) == len(values)):
                values = values.index_select(0, to_device(wanted, values.device))
            if is_mean:
                parts = zip(values.split(list(map(len, slots))), has_ends, strict=True)
                values = torch.stack([_mean(point.variable, *part) for part in parts])
            table.put_dense(point, rows, values, suffix)


def _mean(variable: Variable, values: Tensor, has_end: bool) -> Tensor:
    """A sample's last token has no loss, so it does not count towards the mean of that."""
    values = values[: len(values) - variable.looks_ahead] if has_end else values
    return values.mean(0, dtype=torch.promote_types(values.dtype, torch.float32))
