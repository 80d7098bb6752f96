"""Finding the rows of given samples and positions, from their coordinates alone."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xarray as xr

from .samples import Samples, coordinate, find, integers
from .schema import row_dim

LENGTH = "sample_length"  # the coordinate that tells where a sample ends, whichever of its rows are held
# Stores of format 1 lack it. This key of their `position`'s encoding, which follows it into every array, holds
# capture's `tokens=`.
TOKENS_HELD = "tokens_held"
# This key of `sample`'s encoding says how many samples the whole capture has, whichever of them a selection holds.
SAMPLE_COUNT = "sample_count"
_NO_ENDS = f"These activations hold only some of each sample's tokens, and no {LENGTH!r} to count back from."


@runtime_checkable
class Span(Protocol):
    """What a store needs of `wb.span`."""

    def among_labels(self, labels: Iterable[str], sample: int) -> np.ndarray: ...

    def require_samples(self, count: int) -> None: ...


def selected_rows(
    acts: xr.Dataset | xr.DataArray, sample: Any, position: Any, rows_at_once: int = 1 << 22
) -> tuple[np.ndarray, str | None]:
    """The rows. Where positions are chosen of activations without `LENGTH`, also what to note under `TOKENS_HELD`."""
    samples = _chosen_samples(coordinate(acts, "sample", row_dim(acts)), sample, rows_at_once)
    rows = samples.rows()
    if position is None or not rows.size:
        return rows, None
    all_positions = coordinate(acts, "position")
    positions = (all_positions if samples.order is None else all_positions[rows]).values
    if isinstance(position, Span):
        return rows[_find_span(acts, samples, positions, position)], None if LENGTH in acts.coords else "some"
    wanted: Any = position if isinstance(position, slice) else integers("position", position)
    bounds = [wanted.start or 0, wanted.stop or 0] if isinstance(wanted, slice) else wanted
    ends, has_ends = _ends(acts, samples, positions)
    if min(bounds, default=0) < 0 and not has_ends:
        raise ValueError(f"{_NO_ENDS} Select positions that count from 0.")
    lengths = np.repeat(ends, samples.counts)
    is_slice = isinstance(wanted, slice)
    chosen = _in_slice(positions, lengths, wanted) if is_slice else _find_positions(samples, positions, ends, wanted)
    if LENGTH in acts.coords:
        return rows[chosen], None
    keeps_ends = has_ends and np.isin(groups := samples.groups()[chosen], groups[(positions + 1 == lengths)[chosen]])
    return rows[chosen], "last" if np.all(keeps_ends) else "some"


def sample_lengths(acts: xr.Dataset, samples: Samples, positions: np.ndarray) -> np.ndarray:
    """How many tokens each sample has, whichever are held. `positions` are those of `samples.rows()`."""
    if not positions.size:
        return samples.counts
    ends, has_ends = _ends(acts, samples, positions)
    if not has_ends:
        raise ValueError(f"{_NO_ENDS} Align them at the start.")
    return ends


def _ends(acts: xr.Dataset | xr.DataArray, samples: Samples, positions: np.ndarray) -> tuple[np.ndarray, bool]:
    """Where each sample ends, and whether that is known. If not, these are the ends of the rows that are held."""
    if LENGTH in acts.coords:
        return coordinate(acts, LENGTH)[samples.rows()[samples.starts]].values, True
    ends = np.maximum.reduceat(positions, samples.starts) + 1
    return ends, _holds_each_end(acts, samples, ends)


def _holds_each_end(acts: xr.Dataset | xr.DataArray, samples: Samples, held_ends: np.ndarray) -> bool:
    kept = acts["position"].encoding.get(TOKENS_HELD) or acts.attrs.get("tokens", "all")
    if kept == "all":
        return bool((samples.counts >= held_ends).all())
    return kept == "last" or (kept.startswith("[") and -1 in json.loads(kept))


def _chosen_samples(numbers: xr.Variable, sample: Any, rows_at_once: int) -> Samples:
    if sample is not None and not isinstance(sample, slice) and numbers.size > rows_at_once:
        # A few samples of a large store are found without holding a number for each of its tokens.
        wanted, starts = integers("sample", sample), range(0, numbers.size, rows_at_once)
        blocks = (numbers[start : start + rows_at_once].values for start in starts)
        rows = np.concatenate([at + np.flatnonzero(np.isin(x, wanted)) for at, x in zip(starts, blocks, strict=True)])
        found = Samples.of(numbers[rows].values)
        if (groups := find(found.ids, wanted)).min(initial=0) >= 0:
            found = found.take(groups)
            return replace(found, order=rows[found.rows()])
    samples = Samples.of(numbers.values)
    return samples if sample is None else samples.take(_find_samples(samples.ids, sample))


def _find_samples(ids: np.ndarray, sample: Any) -> np.ndarray:
    end = ids.max(initial=-1) + 1
    if isinstance(sample, slice):
        return np.flatnonzero(_in_slice(ids, end, sample))
    wanted = integers("sample", sample)
    groups = find(ids, np.where(wanted < 0, wanted + end, wanted))
    if (groups < 0).any():
        raise KeyError(
            f"There is no sample {wanted[groups < 0][0]}: these activations hold {_range_text('sample', ids)}."
        )
    return groups


def _find_positions(samples: Samples, positions: np.ndarray, ends: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    limits = ends[:, None]
    from_end = wanted + limits
    targets = np.where(wanted < 0, from_end, wanted)  # (sample, wanted)
    stride = ends.max()
    places = find(samples.groups() * stride + positions, np.arange(len(ends))[:, None] * stride + targets)
    if (missing := (places < 0) | (targets < 0) | (targets >= limits)).any():
        group, which = np.argwhere(missing)[0]
        held = positions[samples.starts[group] :][: samples.counts[group]]
        raise KeyError(
            f"Sample {samples.ids[group]} has no position {wanted[which]}: it holds {_range_text('position', held)}. "
            "A slice takes whichever positions each sample has."
        )
    return places.ravel()


def _find_span(acts: xr.Dataset | xr.DataArray, samples: Samples, positions: np.ndarray, span: Span) -> np.ndarray:
    ends, has_ends = _ends(acts, samples, positions)
    labels, found = coordinate(acts, "token_text")[samples.rows()].values, []
    # A generation may have several samples of one prompt, and a span has a text for each prompt.
    is_generation = {"generated", "prompt"} <= acts.coords.keys() and acts["prompt"].dtype.kind == "i"
    prompts = coordinate(acts, "prompt")[samples.rows()].values if is_generation else None
    # A number that is not below the count comes from other captures, which were joined to this one.
    total = acts["sample"].encoding.get(SAMPLE_COUNT, 0)
    if prompts is None and total and total > acts["sample"].values.max():
        span.require_samples(total)
    for sample, start, count, end in zip(samples.ids.tolist(), samples.starts, samples.counts, ends, strict=True):
        own = slice(start, start + count)
        if not (has_ends and np.array_equal(positions[own], np.arange(end))):
            raise ValueError(
                f"A span is looked up in all of a sample's tokens, and these activations hold only some of sample "
                f"{sample}'s, or hold them out of order. Select it first, or pass it to capture as tokens=."
            )
        found.append(start + span.among_labels(labels[own], sample if prompts is None else int(prompts[start])))
    return np.concatenate(found)


def _in_slice(values: np.ndarray, end: Any, span: slice) -> np.ndarray:
    """Whether each value is in `range(end)[span]`, where `end` may differ from value to value."""
    step = 1 if span.step is None else span.step
    if step < 1:
        raise ValueError(f"A slice of samples or positions must step forward, not by {step}.")
    start, stop = (
        default if bound is None else np.maximum(bound + end, 0) if bound < 0 else bound
        for bound, default in ((span.start, 0), (span.stop, end))
    )
    return (values >= start) & (values < stop) & ((values - start) % step == 0)


def _range_text(noun: str, values: np.ndarray) -> str:
    if len(values) < 2:
        return f"only {noun} {values[0]}" if len(values) else f"no {noun}s"
    return f"{len(values)} {noun}s, from {values.min()} to {values.max()}"
