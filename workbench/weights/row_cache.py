"""A fixed pool on the compute device for those rows of a weight, its experts or neurons, that are asked for most."""

import numpy as np
import torch
from torch import Tensor

from .plan import ALIGNMENT
from .slots import placed

_HALF_LIFE = 10  # requests for each row, so that the pool follows a change of topic


class RowCache:
    """A row replaces another only if it has been asked for more often, so one scan of all rows evicts none."""

    def __init__(self, rows: int, pool: Tensor) -> None:
        self.pool, self._requests = pool, np.zeros(rows)
        self.places = np.full(rows, -1)  # of each row in the pool, or -1; good until the next `offer`

    def __contains__(self, row: int) -> bool:
        return bool(self.places[row] >= 0)

    def count(self, rows: np.ndarray) -> None:
        """Note that these distinct rows are wanted."""
        self._requests *= 0.5 ** (len(rows) / (_HALF_LIFE * len(self._requests)))
        self._requests[rows] += 1

    def offer(self, rows: np.ndarray, values: Tensor) -> None:
        """Of these distinct rows, which it lacks, the most wanted take the places of the least wanted."""
        holders, held = np.full(len(self.pool), -1), np.flatnonzero(self.places >= 0)
        holders[self.places[held]] = held
        worth = np.where(holders >= 0, self._requests[holders] + 1, -1)
        places = np.argsort(worth, kind="stable")[: len(rows)]
        best = np.argsort(-self._requests[rows], kind="stable")[: len(places)]
        wins = self._requests[rows[best]] > worth[places]
        if wins.any():
            places, best = places[wins], best[wins]
            leaving = holders[places]
            self.places[leaving[leaving >= 0]] = -1  # first, or an interrupt could leave a row with another's values
            self.pool[torch.from_numpy(places)] = values if len(values) == 1 else values[torch.from_numpy(best)]
            self.places[rows[best]] = places


def share_out(size: int, tables: list[tuple[Tensor, int]], device: torch.device) -> list[RowCache]:
    """Split `size` bytes into a cache for each table (its meta tensor and alignment), with the same share of each."""
    size -= ALIGNMENT * len(tables)
    left, caches = sum(meta.nbytes for meta, _ in tables), []
    for meta, alignment in tables:
        held = meta[: max(0, size * len(meta) // left)]
        size, left = size - held.nbytes, left - meta.nbytes  # what rounding leaves over goes to the next
        with torch.inference_mode(False):  # it is written to in any mode
            buffer = torch.empty(held.nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
            caches.append(RowCache(len(meta), placed(buffer, held, alignment) if len(held) else held))
    return caches
