"""What a chart says of the values for which its scale has no place."""

from collections.abc import Sequence

import numpy as np

_MOST_NAMED = 3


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
