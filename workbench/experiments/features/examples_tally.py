"""What one pass keeps of each feature: its histogram, its strongest examples, and one example of each strength.

None of it grows with the number of tokens, and none depends on where one block ends and the next begins.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .examples_blocks import Block, Entries, scrambled

BINS = 40
_OCTAVES = 4  # the weaker examples reach down to a sixteenth of the maximum
_LEAST_OCTAVE = -160  # below every positive float32
_LOT_BITS = 40


class Histograms:
    """Bins from 0 up, whose width is a power of two. When a larger value comes, neighbouring bins are joined."""

    def __init__(self, features: int) -> None:
        self.counts = np.zeros((features, BINS), np.int64)
        self.maximum = np.zeros(features, np.float32)
        self._powers = np.full(features, _LEAST_OCTAVE, np.int32)

    @property
    def widths(self) -> np.ndarray:
        return np.where(self.maximum > 0, np.ldexp(1.0, self._powers), 0)

    def add(self, entries: Entries) -> None:
        np.maximum.at(self.maximum, entries.feature, entries.value)
        if np.isinf(self.maximum).any():
            raise ValueError("These activations hold an infinite value. Capture them with a model in a wider dtype.")
        powers = np.where(self.maximum > 0, np.frexp(self.maximum.astype(float) / BINS)[1], _LEAST_OCTAVE)
        grown = np.flatnonzero(powers > self._powers)
        joined = np.arange(BINS) >> (powers - self._powers)[grown, None].clip(max=BINS)
        old, self.counts[grown], self._powers = self.counts[grown], 0, powers
        np.add.at(self.counts, (grown[:, None], joined), old)
        bins = np.ldexp(entries.value, -powers[entries.feature]).astype(np.int64)
        self.counts += np.bincount(entries.feature * BINS + bins, minlength=self.counts.size).reshape(-1, BINS)


@dataclass(frozen=True)
class _Ranked:
    """The strongest examples so far, by feature and then from the strongest down. `slot` is where each is kept."""

    feature: np.ndarray
    value: np.ndarray
    passage: np.ndarray
    slot: np.ndarray


class Examples:
    """Each feature has `top` slots for its strongest peaks, and then `spread` slots for peaks of each strength.

    Strengths fall into bands that are equally wide on a log scale. Since the maximum is not known until the end, a
    band's slot is its number modulo `spread`, and a higher band takes the slot over. Within a band, a lot decides.
    """

    def __init__(self, features: int, top: int, spread: int, context: int) -> None:
        self._top, self._spread, self._context, shape = top, spread, context, (features, top + spread)
        self.samples, self.positions = np.full(shape, -1, np.int64), np.full(shape, -1, np.int32)
        self.ids = np.full((*shape, 2 * context + 1), -1, np.int32)
        self.values = np.full(self.ids.shape, np.nan, np.float32)
        self._passages = np.zeros(shape, np.uint64)
        self._ranked = _Ranked(*(np.zeros(0, kind) for kind in (np.int64, np.float32, np.uint64, np.int64)))
        self._least = np.zeros(features, np.float32)  # what a peak must exceed to be among the strongest
        self._claims = np.zeros((features, spread), np.int64)  # the band and the lot of each weaker example

    def add(self, block: Block, active: np.ndarray, entries: Entries) -> None:
        """`entries` are those of the block at the indices `active`."""
        passages = block.passages()
        self._add_strongest(block, passages, block.peaks(active[entries.value > self._least[entries.feature]]))
        if self._spread:
            slots, claims = self._claims_of(entries, passages)
            self._add_spread(block, passages, block.peaks(active[claims > self._claims.ravel()[slots]]))

    def finish(self, maximum: np.ndarray) -> None:
        """Sort each part from the strongest down, and empty the slots that repeat a passage or are too weak."""
        peaks, top, weaker = self.values[..., self._context], self._top, slice(self._top, None)
        is_kept = ~np.isnan(peaks)
        if self._spread:
            highest = self._bands(maximum.clip(min=np.finfo(np.float32).smallest_subnormal))
            is_kept[:, weaker] &= self._claims >> _LOT_BITS > highest[:, None] - self._spread

        def ranking() -> np.ndarray:
            is_weaker = np.broadcast_to(np.arange(peaks.shape[1]) >= top, peaks.shape)
            return np.lexsort((self.positions, self.samples, np.where(is_kept, -peaks, np.inf), is_weaker))

        order, features = ranking(), np.arange(len(peaks))[:, None]
        marks = np.where(is_kept, self._passages + scrambled(features), 0)[features, order]
        is_kept[features, order] &= ~pd.Index(marks.ravel()).duplicated().reshape(order.shape)
        order = ranking()
        for array, blank in ((self.samples, -1), (self.positions, -1), (self.ids, -1), (self.values, np.nan)):
            array[~is_kept] = blank
            array[...] = array[features, order]

    def _add_strongest(self, block: Block, passages: np.ndarray, peaks: np.ndarray) -> None:
        new, old, top = block.entries[peaks], self._ranked, self._top
        feature, value = np.append(old.feature, new.feature), np.append(old.value, new.value)
        passage = np.append(old.passage, passages[new.row])
        # The bits of positive floats sort as the floats do. The sort is stable, so among equals the earliest wins.
        order = np.argsort((feature << 32) - value.view(np.int32), kind="stable")
        order = order[~pd.Index((passage + scrambled(feature))[order]).duplicated()]
        ranks = _ranks(feature[order])
        last, order = order[ranks == top - 1], order[ranks < top]
        self._least[feature[last]] = value[last]

        is_new = order >= len(old.feature)
        stayed, came = order[~is_new], order[is_new]
        is_taken = np.zeros((len(self._least), top), bool)
        is_taken[feature[stayed], old.slot[stayed]] = True
        slots = np.empty_like(order)
        slots[~is_new] = old.slot[stayed]
        slots[is_new] = np.argsort(is_taken, kind="stable")[feature[came], _ranks(feature[came])]
        self._ranked = _Ranked(feature[order], value[order], passage[order], slots)
        self._keep(block, passages, peaks[came - len(old.feature)], slots[is_new])

    def _add_spread(self, block: Block, passages: np.ndarray, peaks: np.ndarray) -> None:
        slots, claims = self._claims_of(block.entries[peaks], passages)
        np.maximum.at(self._claims.ravel(), slots, claims)
        best = np.flatnonzero(claims == self._claims.ravel()[slots])
        won, first = np.unique(slots[best], return_index=True)
        self._keep(block, passages, peaks[best[first]], self._top + won % self._spread)

    def _bands(self, values: np.ndarray) -> np.ndarray:
        return ((np.log2(values, dtype=float) - _LEAST_OCTAVE) * (self._spread / _OCTAVES)).astype(np.int64)

    def _claims_of(self, entries: Entries, passages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot that each entry could take, counted through all features, and the strength of its claim."""
        bands, lots = self._bands(entries.value), (passages >> np.uint64(64 - _LOT_BITS)).astype(np.int64)
        return entries.feature * self._spread + bands % self._spread, bands << _LOT_BITS | lots[entries.row]

    def _keep(self, block: Block, passages: np.ndarray, chosen: np.ndarray, slots: np.ndarray) -> None:
        at, rows = (block.entries.feature[chosen], slots), block.entries.row[chosen]
        self.samples[at], self.positions[at] = block.samples[rows], block.positions[rows]
        self._passages[at] = passages[rows]
        self.ids[at], self.values[at] = block.contexts(chosen)


def _ranks(ascending: np.ndarray) -> np.ndarray:
    """How many equal numbers come before each one."""
    counts = np.bincount(ascending)
    return np.arange(len(ascending)) - (np.cumsum(counts) - counts)[ascending]
