"""A run's log on disk: segments that are each a journal while they are written, and an HDF5 shard from then on.

A segment is named `<session>-<number>`, where a session is the time from a start or a resume to a close or a kill.
"""

import json
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..store.errors import StoreError
from ..store.journal import Bookmark, read_lines
from ..store.single import Contents, Placed, write_single
from .record import Record
from .values import decoded

JOURNAL, SHARD = ".jsonl", ".h5"
_SEGMENT = re.compile(r"([0-9]+)-([0-9]+)\.(?:jsonl|h5)")
_SCALARS = {float: np.float64, int: np.int64, bool: np.bool_, str: object}


@dataclass(frozen=True)
class Chunk:
    """The values of one name in one segment that have the same shape, dtype and labels, one a row."""

    name: str
    dims: tuple[str, ...]
    labels: dict[str, list[Any]]
    values: np.ndarray | Placed | _Stretch
    lines: np.ndarray
    steps: np.ndarray
    times: np.ndarray
    segment: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class _Stretch:
    """One chunk's values, in a flat array that holds those of several."""

    flat: Placed
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.flat[self.start : self.start + math.prod(self.shape)].reshape(self.shape)[index]


def segment_file(folder: Path, segment: tuple[int, int], suffix: str) -> Path:
    return folder / f"{segment[0]:03d}-{segment[1]:06d}{suffix}"


def segments_in(folder: Path) -> list[tuple[int, int]]:
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (a Path for each file is slow)
    return sorted({(int(found[1]), int(found[2])) for found in map(_SEGMENT.fullmatch, names) if found})


class _Columns:
    """A journal's lines, `[step, time, {name: value}]`, sorted into columns as far as they have been read."""

    def __init__(self, file: Path) -> None:
        self._file, self._mark = file, Bookmark()
        self._clear()

    def _clear(self) -> None:
        self._steps: list[int] = []
        self._times: list[float] = []
        self._columns: dict[tuple[str, Any], tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._chunks: list[Chunk] = []

    def chunks(self) -> list[Chunk]:
        lines, self._mark = read_lines(self._file, self._mark)
        if len(lines) == self._mark.lines:
            self._clear()
        if not lines:
            return self._chunks
        for number, (step, time, entries) in enumerate(lines, len(self._steps)):
            self._steps.append(step)
            self._times.append(time)
            for name, value in entries.items():
                kind: Any = type(value)
                if kind is dict:
                    kind, value = json.dumps(value | {"data": None}), decoded(value)
                numbers, values = self._columns[name, kind]
                numbers.append(number)
                values.append(value)
        steps, times, chunks = np.array(self._steps, np.int64), np.array(self._times), []
        for (name, kind), (numbers, values) in self._columns.items():
            form: Any = {"dims": (), "labels": {}, "dtype": _SCALARS[kind]} if kind in _SCALARS else json.loads(kind)
            at, stacked = np.array(numbers), np.array(values, form["dtype"])
            chunks.append(Chunk(name, tuple(form["dims"]), form["labels"], stacked, at, steps[at], times[at]))
        self._chunks = chunks
        return chunks


def seal(journal: Path) -> None:
    """Turn a finished journal into a shard. Series that were logged together share their steps and times."""
    series = defaultdict(list)
    for chunk in _Columns(journal).chunks():
        series[chunk.name, chunk.values.dtype].append(chunk)
    variables, coords, groups = {}, dict[str, Any](), dict[bytes, int]()
    for number, chunks in enumerate(series.values()):
        lines, steps, times = map(np.concatenate, zip(*((c.lines, c.steps, c.times) for c in chunks), strict=True))
        group = groups.setdefault(lines.tobytes(), len(groups))
        line, name = f"line{group}", f"value{number}"
        coords |= {line: (line, lines), f"step{group}": (line, steps), f"time{group}": (line, times)}
        attrs: dict[str, Any] = {"series": chunks[0].name, "dims": chunks[0].dims}
        if len(chunks) == 1:
            dims, values = [line, *(f"{name}_dim{axis}" for axis in range(len(chunks[0].dims)))], chunks[0].values
            attrs["labels"] = chunks[0].labels
        else:  # a variable for each shape and set of labels would take milliseconds, and they may change at each step
            dims, values = [f"{name}_flat"], np.concatenate([chunk.values[...].ravel() for chunk in chunks])
            attrs |= {"along": line, "forms": [{"shape": c.values.shape, "labels": c.labels} for c in chunks]}
        variables[name] = xr.Variable(dims, values, attrs, fastpath=True)
    if variables:
        write_single(journal.with_suffix(SHARD), xr.Dataset(variables, coords))
    journal.unlink()


def _sealed_chunks(shard: Path) -> list[Chunk]:
    contents, chunks = Contents.read(shard), []
    along = {name: contents.arrays[name][...] for name in contents.coords}
    for placed in (placed for name, placed in contents.arrays.items() if name not in along):
        attrs, top = placed.attrs, 0
        group = attrs.get("along", placed.dims[0]).removeprefix("line")
        for labels, values in _forms(placed):
            rows = slice(top, top := top + values.shape[0])
            lines, steps, times = (along[coord + group][rows] for coord in ("line", "step", "time"))
            chunks.append(Chunk(attrs["series"], tuple(attrs["dims"]), labels, values, lines, steps, times))
    return chunks


def _forms(placed: Placed) -> Iterator[tuple[dict[str, list[Any]], Placed | _Stretch]]:
    """The labels and values of each chunk in a shard's variable."""
    if "forms" not in placed.attrs:
        yield placed.attrs["labels"], placed
    start = 0
    for form in placed.attrs.get("forms", ()):
        yield form["labels"], _Stretch(placed, start, tuple(form["shape"]), placed.dtype)
        start += math.prod(form["shape"])


class LogReader:
    """Follows a log, which may be growing or be replaced by another. Each call reads only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sealed: dict[tuple[int, int], tuple[Any, list[Chunk]]] = {}  # each with its file's stamp
        self._open: dict[tuple[int, int], _Columns] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return LogReader, (self.folder,)

    def segments(self) -> list[tuple[int, int]]:
        # A listing can miss a segment that is sealed just then, but two listings cannot.
        return sorted({*segments_in(self.folder), *segments_in(self.folder)})

    def sealed(self) -> list[tuple[int, int]]:
        return [segment for segment in self.segments() if segment_file(self.folder, segment, SHARD).exists()]

    def missing(self) -> list[str]:
        """A message for each segment that is gone, although the run's record lists it or a later one follows it."""
        record = Record({})
        with suppress(FileNotFoundError):  # the run is only being begun
            record = Record.read(self.folder.parent)
        found = set(self.segments())
        expected = {(session, number) for session, number in record.segments}
        expected |= {(session, number - 1) for session, number in found if number}
        paths = [segment_file(self.folder, segment, SHARD) for segment in sorted(expected - found)]
        if record.step is not None and not found:
            paths = [self.folder]
        return [f"The log is damaged: {path} is missing. Restore it from a copy." for path in paths]

    def chunks(self) -> list[Chunk]:
        if missing := self.missing():
            raise StoreError(missing[0])
        with self._lock:
            return [replace(chunk, segment=segment) for segment in self.segments() for chunk in self._read(segment)]

    def check(self, segment: tuple[int, int]) -> None:
        """Raise if a segment is cut short or cannot be made sense of. Of a shard, only the description is read."""
        if (shard := segment_file(self.folder, segment, SHARD)).exists():
            Contents.read(shard)
        else:
            with self._lock:
                self._read(segment)

    def _read(self, segment: tuple[int, int]) -> list[Chunk]:
        shard = segment_file(self.folder, segment, SHARD)
        try:
            if not shard.exists():
                return self._open.setdefault(segment, _Columns(shard.with_suffix(JOURNAL))).chunks()
        except FileNotFoundError:  # sealed just now, or dropped because it was empty
            if not shard.exists():
                return []
        stamp = stamp_of(shard.stat())
        if self._sealed.get(segment, (None,))[0] != stamp:
            self._sealed[segment] = stamp, _sealed_chunks(shard)
            self._open.pop(segment, None)
        return self._sealed[segment][1]


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns
