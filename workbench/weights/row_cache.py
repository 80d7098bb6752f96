"""A fixed pool on the compute device for those rows of a weight, such as its experts, that are asked for most."""

import numpy as np
from torch import Tensor

_FADING = 0.999  # for each request, so that the pool follows a change of topic


class RowCache:
    """A row gets in only by having been asked for more than one that is there, so a scan of all evicts none."""

    def __init__(self, rows: int, pool: Tensor) -> None:
        self._pool, self._requests = pool, np.zeros(rows)
        self._places: dict[int, int] = {}

    def __contains__(self, row: int) -> bool:
        return row in self._places

    def get(self, row: int) -> Tensor | None:
        """Good until the next `offer`."""
        self._requests *= _FADING
        self._requests[row] += 1
        return self._pool[self._places[row]] if row in self._places else None

    def offer(self, row: int, values: Tensor) -> None:
        free = set(range(len(self._pool))) - set(self._places.values())
        if not free and self._places:
            coldest = min(self._places, key=self._requests.__getitem__)
            if self._requests[row] > self._requests[coldest] + 1:
                free.add(self._places.pop(coldest))
        if free and row not in self._places:
            self._pool[place := free.pop()].copy_(values)
            self._places[row] = place
