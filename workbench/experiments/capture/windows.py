"""The work of a capture, a window of samples at a time.

The engine may run a window's samples in any order. Their values go into one table in input order, which becomes one
shard while the next window is computed.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...anatomy.models import float_size
from ...anatomy.parallel import failing_together, is_split
from ...engine.reading import Reader, Reading
from ...execution.footprint import require_pass
from ...inputs.samples import Inputs, Sample, in_groups
from ...progress import Progress, reporting
from ...results.layout import GRADIENT, Layout, Table
from ...room import free_memory, require_disk, require_memory
from ...variables.selection import integers
from .resuming import State

# A window ends at either limit. A kill loses the work on one window at most.
_WINDOW_BYTES = 64 << 20
_WINDOW_TOKENS = 1 << 15
_LEAST_SHARE = 512  # tokens for one task on a worker
_LESS = "capture fewer layers or tokens."
TO_DISK = f"Write it to disk with to=, or {_LESS}"


@dataclass(frozen=True)
class Choice:
    """Which tokens of each sample are kept."""

    positions: tuple[int, ...] | None
    is_mean: bool
    text: str

    @classmethod
    def of(cls, tokens: Any) -> "Choice":
        if not isinstance(tokens, str):
            positions = integers(tokens, "tokens")
            return cls(positions, False, "all" if positions is None else str(list(positions)))
        if tokens not in ("all", "last", "mean"):
            raise ValueError(f"`tokens` takes 'all', 'last', 'mean' or positions, not {tokens!r}.")
        return cls((-1,) if tokens == "last" else None, tokens == "mean", tokens)

    def within(self, sample: Sample) -> np.ndarray:
        length = len(sample.ids)
        if self.positions is None:
            return np.arange(length)
        for position in self.positions:
            if not -length <= position < length:
                raise ValueError(f"Sample {sample.number} has {length} tokens, and so no position {position}.")
        return np.unique(np.array(self.positions) % length)

    def rows(self, sample: Sample) -> int:
        return 1 if self.is_mean else len(self.within(sample))


@dataclass(frozen=True)
class Target:
    """The store that a capture writes into. It holds the first `samples` of the inputs, with this `digest`."""

    path: Path
    state: State
    is_resumed: bool
    samples: int
    digest: str
    stored: xr.Dataset | None


@dataclass
class Job:
    reader: Reader
    layout: Layout
    choice: Choice
    source: Inputs
    progress: Progress
    total_tokens: int | None = None

    def survey(self, dtype: str, is_here: bool, folder: Path | None = None, done: int = 0) -> None:
        """Where the inputs can be read twice, meet bad ones and a lack of room before any long work.

        The result goes into `folder`, or else into memory. `is_here` says that this process runs the model.
        """
        if not self.source.can_be_read_twice:
            return
        self.total_tokens = rows = keys = 0
        longest = None
        for sample in itertools.islice(self.source, done, None):
            length, own_rows = len(sample.ids), self.choice.rows(sample)
            self.total_tokens, rows, keys = self.total_tokens + length, rows + own_rows, keys + own_rows * length
            longest = sample if longest is None or length > len(longest.ids) else longest
        if longest is None:
            return
        reader, layout, itemsize = self.reader, self.layout, getattr(torch, dtype).itemsize
        if folder is not None:
            # Only the keys of a shard's own longest sample are stored.
            size = rows * _values_per_token(reader, layout, keys // rows) * itemsize
            require_disk(size, folder, "The capture", f"Free some, choose a narrower dtype=, or {_LESS}")
        else:
            size = _table_bytes(reader, layout, rows, len(longest.ids))
            is_copied = not is_here or itemsize != max(4, float_size(reader.engine.model))  # joined, or rounded
            require_memory(size * (1 + is_copied), "The capture", TO_DISK)
        if is_here:
            table = (
                size if folder is None else _table_bytes(reader, layout, self.choice.rows(longest), len(longest.ids))
            )
            _require_pass(reader, longest, table)

    def pieces(self, target: Target | None = None, at_once: bool = False) -> Iterator[tuple[xr.Dataset, str]]:
        """Each of `windows` as a Dataset, with its digest."""
        windows = self.windows(target, at_once)
        with self.reporting() as advance:
            for window, digest in windows:
                yield self._compute(window, advance), digest

    def reporting(self) -> AbstractContextManager[Callable[[float], object]]:
        return reporting(self.progress, "capture", self.total_tokens, unit="token", unit_scale=True)

    def windows(
        self, target: Target | None = None, at_once: bool = False, threads: int = 0
    ) -> Iterator[tuple[list[Sample], str]]:
        """The samples in windows, each with a digest of the inputs so far.

        The samples that `target` holds already are only compared. `at_once` makes one window of all, and with
        `threads` there are enough windows to keep that many busy.
        """
        samples, seen = iter(self.source), hashlib.sha256()
        ends: list[Sample] = []

        def note(window: Iterable[Sample]) -> str:
            for sample in window:
                seen.update(ascii((len(sample.ids), sample.labels)).encode() + sample.ids.tobytes())
                for name, values in sorted(sample.extras.items()):
                    seen.update(name.encode() + values.tobytes())
                ends[1:] = [sample]
            return seen.hexdigest()

        if target is not None and (done := target.samples) and note(itertools.islice(samples, done)) != target.digest:
            raise ValueError(
                f"Cannot resume: the store holds {done} samples, and the first {done} of these inputs, or their "
                "labels, are not the same. Pass the same inputs in the same order, or overwrite=True."
            )
        if target is not None and target.is_resumed:
            with failing_together() if is_split(self.reader.engine.model) else nullcontext():
                target.state.require_same(target.path, target.stored, ends, lambda sample: self._compute([sample]))
        return ((window, note(window)) for window in ([list(samples)] if at_once else self._windows(samples, threads)))

    def _windows(self, samples: Iterator[Sample], threads: int) -> Iterator[list[Sample]]:
        engine, before, tokens, rows, longest = self.reader.engine, 0, 0, 0, 0
        # Streamed weights arrive once for each window, so there it is as large as memory allows.
        most_bytes = _WINDOW_BYTES if engine.streamer is None else free_memory() // 8
        width = functools.cache(functools.partial(_values_per_token, self.reader, self.layout))

        def is_full(window: list[Sample]) -> bool:
            nonlocal before, tokens, rows, longest
            if len(window) == 1:
                before, tokens, rows, longest = before + tokens, 0, 0, 0
            length = len(window[-1].ids)
            tokens, rows, longest = tokens + length, rows + self.choice.rows(window[-1]), max(longest, length)
            fills_a_batch = tokens >= engine.batch_tokens or engine.streamer is not None
            most_tokens = min(_WINDOW_TOKENS, self._share(before, threads)) if threads else _WINDOW_TOKENS
            return tokens >= most_tokens or (fills_a_batch and 4 * rows * width(longest) >= most_bytes)

        return in_groups(filter(self.choice.rows, samples), is_full)  # `rows` raises where a sample lacks a position

    def _share(self, before: int, threads: int) -> int:
        """Windows shrink towards the end, so that all threads finish together. A stream may end at any time."""
        to_share = before // 4 if self.total_tokens is None else self.total_tokens - before
        return max(min(_LEAST_SHARE, self.reader.engine.batch_tokens), to_share // (2 * threads))

    def _compute(self, window: Sequence[Sample], advance: Callable[[int], object] = lambda _: None) -> xr.Dataset:
        return compute(self.reader, self.layout, self.choice, window, advance)


def compute(
    reader: Reader, layout: Layout, choice: Choice, window: Sequence[Sample], advance: Callable[[int], object]
) -> xr.Dataset:
    positions = [choice.within(sample) for sample in window]
    longest = max(window, key=lambda sample: len(sample.ids))
    rows = len(window) if choice.is_mean else sum(map(len, positions))
    _require_pass(reader, longest, _table_bytes(reader, layout, rows, len(longest.ids)))  # a stream had no survey
    table = Table(layout, window, None if choice.is_mean else positions)
    for reading in reader.read([sample.row for sample in window]):
        _fill(table, reading, positions, window[0].number, choice.is_mean)
        advance(sum(len(row.ids) for row in reading.rows))
    return table.dataset()


def _values_per_token(reader: Reader, layout: Layout, keys: int) -> int:
    return layout.values_per_token(keys) * (1 if reader.objective is None else 2)


def _table_bytes(reader: Reader, layout: Layout, rows: int, keys: int) -> int:
    return rows * _values_per_token(reader, layout, keys) * max(4, float_size(reader.engine.model))


def _require_pass(reader: Reader, sample: Sample, table: int) -> None:
    backward = reader.objective is not None
    require_pass(
        reader.engine.model,
        reader.engine.anatomy,
        reader.sites,
        len(sample.ids),
        f"The capture, with the pass over sample {sample.number} ({len(sample.ids):,} tokens),",
        "A pass holds its variables for every token, whichever are kept. Capture fewer layers, or pass max_length=.",
        copies=1 + backward,
        backward=backward,
        result=table,
    )


def _fill(table: Table, reading: Reading, positions: list[np.ndarray], first: int, is_mean: bool) -> None:
    indices = [row.sample - first for row in reading.rows]
    rows = np.concatenate([np.arange(*table.starts[index : index + 2]) for index in indices])
    slots = [own[positions[index]] for own, index in zip(reading.slots, indices, strict=True)]
    wanted = torch.from_numpy(np.concatenate(slots))
    is_in_order = torch.equal(wanted, torch.arange(len(wanted)))
    for suffix, tensors in (("", reading.values), (GRADIENT, reading.gradients)):
        for point, values in tensors.items():
            if not (is_in_order and len(wanted) == len(values)):
                values = values.index_select(0, wanted.to(values.device))
            if is_mean:
                values = torch.stack([_mean(point.variable, part) for part in values.split(list(map(len, slots)))])
            table.put(point, rows, values, suffix)


def _mean(variable: str, values: Tensor) -> Tensor:
    values = values[:-1] if variable == "unreduced_loss" else values  # the last token has none
    return values.mean(0, dtype=torch.promote_types(values.dtype, torch.float32))
