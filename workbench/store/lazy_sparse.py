"""A sparse variable in files. What is read of it is a `SparseArray`, or is dense if it is of only one column."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from ..room import require_array
from .lazy import OuterArray
from .sparse import SparseArray
from .sparse.captured import ReadPart, background_of, read_rows
from .sparse.indexing import gather, take

_ROWS_A_STEP = 1 << 14  # rows are read whole, however few of their columns are kept


class LazySparseArray(OuterArray):
    is_sparse = True

    def __init__(self, shape: Sequence[int], dtype: Any, widths: Any) -> None:
        self.shape, self.dtype, self._widths = tuple(shape), np.dtype(dtype), widths

    @abstractmethod
    def files(self, slab: int, rows: np.ndarray) -> Iterator[tuple[ReadPart, np.ndarray]]:
        """For each file that has some of these ascending rows of a slab: its reader, and its own numbers for them."""

    def read(self, picks: list[np.ndarray]) -> SparseArray:
        *leading, rows, columns = picks
        slabs = np.ravel_multi_index(np.ix_(*leading), self.shape[:-2]).ravel().tolist() if leading else [0]
        order = np.argsort(rows, kind="stable")
        parts, entries = list[csr_array](), 0
        for slab in slabs:
            for read, own in self.files(slab, rows[order]):
                for start in range(0, len(own), _ROWS_A_STEP):
                    whole = read_rows(read, own[start : start + _ROWS_A_STEP], self.shape[-1])
                    parts.append(take(whole, np.arange(whole.shape[0]), columns))
                    entries += parts[-1].nnz
                    require_array([entries], 4 + self.dtype.itemsize, self.remedy, "Reading these active values")
        matrix = vstack(parts, "csr", self.dtype)
        del parts
        places = np.arange(len(slabs))[:, None] * len(rows) + np.argsort(order, kind="stable")
        matrix = take(matrix, places.ravel(), np.arange(len(columns)))
        background = gather(background_of(self._widths, self.shape[-1]), np.ix_(*picks))
        return SparseArray(matrix, list(map(len, picks)), background)
