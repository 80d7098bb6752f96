"""Which values a chart's scale has a place for. A line breaks at all others, and the chart says how many they are."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

import workbench as wb

PRESENT = "is_present"  # a coordinate that is False where an array was padded with NaN to line it up with others
_MOST_NAMED = 3


def unpadded(array: xr.DataArray) -> tuple[list[np.ndarray], list[np.ndarray] | np.ndarray]:
    """The values of each line along the last dim, and their x. Padding is no value, so a line goes on across it."""
    along = array[array.dims[-1]].values
    rows = list(array.values.reshape(-1, len(along)))
    if PRESENT not in array.coords or along.dtype.kind not in "iuf":
        return rows, along
    masks = array[PRESENT].variable.set_dims(dict(array.sizes)).values.reshape(-1, len(along))
    return [row[mask] for row, mask in zip(rows, masks, strict=True)], [along[mask] for mask in masks]


def points(x: np.ndarray, y: np.ndarray, log: bool, most: int) -> tuple[np.ndarray, np.ndarray]:
    """About `most` points that draw the same line, with a NaN wherever it breaks."""
    is_placed = np.isfinite(y) & (y > 0 if log else True)
    kept = wb.views.thinned(np.where(is_placed, y, np.nan), most)
    breaks = np.flatnonzero(np.diff(np.cumsum(~is_placed)[kept])) + 1
    return np.insert(x[kept], breaks, x[kept[breaks]]), np.insert(y[kept].astype(float), breaks, np.nan)


def left_out(labels: Sequence[str], values: Sequence[np.ndarray], log: bool) -> list[str]:
    """A sentence for each cause. Lines that share a label, as a raw and a smoothed one do, count once."""
    causes = {"NaN or infinite": [~np.isfinite(y) for y in values]}
    if log:
        causes["at or below 0, on this log scale"] = [np.isfinite(y) & (y <= 0) for y in values]
    sentences = []
    for cause, masks in causes.items():
        counts: dict[str, int] = {}
        for label, mask in zip(labels, masks, strict=True):
            counts[label] = max(counts.get(label, 0), int(mask.sum()))
        if total := sum(counts.values()):
            named = [label for label, count in counts.items() if label and count]
            where = f" ({'; '.join(named[:_MOST_NAMED])}{'; …' * (len(named) > _MOST_NAMED)})" * bool(named)
            sentences.append(f"Not drawn: {total:,} value{'s' * (total > 1)} {cause}{where}.")
    return sentences
