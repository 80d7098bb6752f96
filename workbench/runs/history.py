"""From a log's chunks to one Dataset over `step`: what a resume hides, and how uneven values line up.

Numbers and texts are read at once. Arrays are lazy, since one that is logged every tenth step is mostly gaps.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ..store.errors import unknown_name
from ..store.lazy import OuterArray, outer_index
from .log import Chunk
from .resumes import NEVER, abandoned_from

REPEAT = "repeat"


@dataclass(frozen=True)
class Part:
    """Some rows of a chunk, and where they go: their `keys` along the first dim, and labels along the others."""

    chunk: Chunk
    rows: np.ndarray
    keys: np.ndarray
    run: str | None = None


def by_name(chunks: Iterable[Chunk], names: str | Iterable[str] | None = None) -> dict[str, list[Chunk]]:
    found = defaultdict(list)
    for chunk in chunks:
        found[chunk.name].append(chunk)
    wanted = list(found) if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if name not in found:
            raise unknown_name("series", name, found, "The log has")
    return {name: found[name] for name in wanted}


def current(chunks: Sequence[Chunk], names: str | Iterable[str] | None = None) -> dict[str, list[Part]]:
    """For each name, the rows that no resume has abandoned and no later value of the same step has replaced."""
    ends, found = abandoned_from(chunks), {}
    for name, own in by_name(chunks, names).items():
        steps, order = np.concatenate([chunk.steps for chunk in own]), _order(own)
        kept = np.concatenate([chunk.steps < ends.get((chunk.segment[0], name), NEVER) for chunk in own])
        order = order[kept[order]]
        order = order[np.argsort(steps[order], kind="stable")]
        kept[order[:-1][np.diff(steps[order]) == 0]] = False
        rows = map(np.flatnonzero, _split(kept, own))
        found[name] = [Part(chunk, at, chunk.steps[at]) for chunk, at in zip(own, rows, strict=True) if len(at)]
    return {name: parts for name, parts in found.items() if parts or names is not None}


def _order(chunks: Sequence[Chunk]) -> np.ndarray:
    """The rows of all the chunks together, in the order in which they were logged."""
    ranks = {segment: rank for rank, segment in enumerate(sorted({chunk.segment for chunk in chunks}))}
    return np.argsort(np.concatenate([chunk.lines + (ranks[chunk.segment] << 40) for chunk in chunks]), kind="stable")


def _split(values: np.ndarray, chunks: Sequence[Chunk]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(chunk.steps) for chunk in chunks])[:-1])


def last_values(chunks: Sequence[Chunk]) -> tuple[int | None, dict[str, Any]]:
    """The last step, and the last value of each series of numbers or texts."""
    lasts = {name: max(parts, key=lambda part: part.keys.max()) for name, parts in current(chunks).items()}
    plain = {name: part for name, part in lasts.items() if not part.chunk.dims and part.chunk.values.dtype.kind != "c"}
    values = {name: part.chunk.values[part.rows[[part.keys.argmax()]]].item() for name, part in plain.items()}
    return max((int(part.keys.max()) for part in lasts.values()), default=None), values


def over_steps(series: dict[str, list[Part]]) -> xr.Dataset:
    """With the coordinate `time`, unless the parts are those of several runs."""
    history = _lined_up(series, "step")
    parts = [part for own in series.values() for part in own]
    if any(part.run is not None for part in parts):
        return history
    times, steps = np.zeros(history.sizes["step"]), history["step"].values
    for part in parts:
        at = np.searchsorted(steps, part.keys)
        earlier, own = times[at], part.chunk.times[part.rows]
        times[at] = np.maximum(earlier, own)
    return history.assign_coords({_unused("time", {*history.variables, *history.dims}): ("step", _dates(times))})


def every_record(chunks: Sequence[Chunk], name: str) -> xr.DataArray:
    own = by_name(chunks, name)[name]
    order, shown = _order(own), {id(part.chunk): part.rows for part in current(chunks, name)[name]}
    numbers = _split(np.argsort(order), own)
    parts = [Part(chunk, np.arange(len(at)), at) for chunk, at in zip(own, numbers, strict=True)]
    array = _lined_up({name: parts}, dim := _unused("record", {name}))[name]
    coords = {
        "step": [chunk.steps for chunk in own],
        "time": [_dates(chunk.times) for chunk in own],
        "hidden": [~np.isin(part.rows, shown.get(id(part.chunk), ())) for part in parts],
    }
    return array.assign_coords({key: (dim, np.concatenate(values)[order]) for key, values in coords.items()})


def of_run(series: dict[str, list[Part]], run: str) -> dict[str, list[Part]]:
    return {name: [replace(part, run=run) for part in parts] for name, parts in series.items()}


def _lined_up(series: dict[str, list[Part]], first: str) -> xr.Dataset:
    """Dims of one name are shared: their labels are joined, or else the longest sets their size."""
    parts = [part for own in series.values() for part in own]
    keys = np.unique(np.concatenate([np.empty(0, np.int64), *(part.keys for part in parts)]))
    runs = list(dict.fromkeys(part.run for part in parts if part.run is not None))
    coords: dict[str, Any] = {first: keys} | ({_unused("run", series): runs} if runs else {})
    leading, labelled = list(coords), {dim for part in parts for dim in part.chunk.labels}
    met: dict[str, dict[Any, None]] = defaultdict(dict)
    for part in parts:
        for dim, labels in _labels(part.chunk).items():
            met[dim] |= dict.fromkeys(labels)
    joined = {dim: sorted(all_) if all(type(x) is int for x in all_) else list(all_) for dim, all_ in met.items()}
    places = {dim: {label: index for index, label in enumerate(labels)} for dim, labels in joined.items()}
    names = {dim: _unused(dim, {*series, *leading}) for dim in joined}
    variables = {}
    for name, own in series.items():
        if len({(part.chunk.dims, part.chunk.values.dtype == object) for part in own}) > 1:
            raise ValueError(f"{name!r} has other dims, or is text, in only some of these runs. Leave it out.")
        dims = own[0].chunk.dims if own else ()
        pieces = []
        for part in own:
            where = [np.array([places[dim][x] for x in along], int) for dim, along in _labels(part.chunk).items()]
            pieces.append(_Piece(part, np.searchsorted(keys, part.keys), part.run and runs.index(part.run), where))
        array = _Gathered(pieces, (*map(len, list(coords.values())[: len(leading)]), *(len(joined[d]) for d in dims)))
        data = array.lazily() if dims else array.read([np.arange(size) for size in array.shape])
        variables[name] = xr.Variable([*leading, *(names[dim] for dim in dims)], data, fastpath=True)
        # `watch` gives all that hooks log this dim, and most are logged once a step.
        if REPEAT in dims and all(len(_labels(part.chunk)[REPEAT]) == 1 for part in own) and REPEAT not in labelled:
            variables[name] = variables[name].isel({names[REPEAT]: 0})
    return xr.Dataset(variables, coords | {names[dim]: joined[dim] for dim in joined if dim in labelled})


def _labels(chunk: Chunk) -> dict[str, Sequence[Any]]:
    sizes = zip(chunk.dims, chunk.values.shape[1:], strict=True)
    return {dim: chunk.labels.get(dim, range(size)) for dim, size in sizes}


@dataclass(frozen=True)
class _Piece:
    part: Part
    at: np.ndarray  # of its rows, along the first dim
    run: Any  # its index along the second, if that is the dim of runs
    where: list[np.ndarray]  # of its values, along the others


class _Gathered(OuterArray):
    """Pieces at their places, with NaN between them."""

    def __init__(self, pieces: list[_Piece], shape: tuple[int, ...]) -> None:
        self._pieces, self.shape = pieces, shape
        dtype = np.result_type(*({piece.part.chunk.values.dtype for piece in pieces} or {np.dtype(float)}))
        filled = sum(len(piece.at) * np.prod([len(along) for along in piece.where]) for piece in pieces)
        self._has_gaps = filled < np.prod(shape)
        self.dtype = np.dtype(float) if self._has_gaps and dtype.kind in "biu" else dtype

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        distinct, back = zip(*(np.unique(pick, return_inverse=True) for pick in picks), strict=True)
        out = np.full([len(pick) for pick in distinct], np.nan if self._has_gaps else 0, self.dtype)
        slots = [np.full(size, -1) for size in self.shape]  # where in `out` each index goes
        for slot, pick in zip(slots, distinct, strict=True):
            slot[pick] = np.arange(len(pick))
        for piece in self._pieces:
            has_run = piece.part.run is not None
            indices = [piece.at, *([np.array([piece.run])] * has_run), *piece.where]
            targets = [slot[index] for slot, index in zip(slots, indices, strict=True)]
            sources = [np.flatnonzero(target >= 0) for target in targets]
            if all(map(len, sources)):
                values = piece.part.chunk.values[outer_index([piece.part.rows[sources[0]], *sources[1 + has_run :]])]
                out[outer_index([target[target >= 0] for target in targets])] = values[:, None] if has_run else values
        return out[outer_index(back)]


def _unused(name: str, taken: Collection[Any]) -> str:
    """Users' names come first."""
    return _unused(name + "_", taken) if name in taken else name


def _dates(seconds: np.ndarray) -> np.ndarray:
    return (seconds * 1e6).astype("datetime64[us]")
