"""The active values of one sparse variable in a capture, gathered batch by batch and never dense beyond a block."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from ..room import require_array
from ..store.sparse.captured import narrow_indices, sums
from ..store.sparse.indexing import compressed, ranges, starts_of
from ..transfers import Arrivals, to_device, wide
from ..variables.derived import Derived, nonzero_entries

TO_DISK = "Write it to disk with to=, or capture fewer layers or tokens."
LEAST_FOR_AN_ESTIMATE = 256  # rows, from which the size of all is estimated
_VALUES_A_BLOCK = 1 << 23  # dense ones, on a CPU. A GPU gets 16 times as many.
_LEAST_BLOCK = 32
_BYTES_AN_ENTRY = 10  # at the peak, while the batches are put in order


class SparseRows:
    """`count` rows, each of which is set once."""

    def __init__(self, variable: Derived, count: int, arrivals: Arrivals) -> None:
        self._variable, self._arrivals = variable, arrivals
        self._counts = np.zeros(count, np.int64)
        self._rows, self._indices, self._values = list[np.ndarray](), list[np.ndarray](), list[np.ndarray]()
        self._rows_set = self._entries = 0

    @torch.no_grad()
    def put(
        self, rows: np.ndarray, values: Tensor, is_source: bool, tokens: np.ndarray, runs: Sequence[int] | None
    ) -> None:
        """Set `rows` to these `tokens` of `values`, or to the mean of each run of so many of them.

        The values are (token, ...): the variable's own, or those of its source, which are then encoded.
        """
        distinct, repeats = np.unique(tokens, return_inverse=True)  # samples may share their first tokens
        step = max(_LEAST_BLOCK, _VALUES_A_BLOCK * (1 if values.is_cpu else 16) // self._variable.width)
        waiting, blocks = list[Tensor](), list[csr_array]()

        def arrive(is_last: bool, amounts: Tensor) -> None:
            blocks.append(self._compressed(waiting.pop().numpy(), amounts.numpy()))
            if is_last:
                matrix = vstack(blocks, "csr")[repeats]
                self.put_matrix(rows, matrix if runs is None else _means(matrix, np.array(runs)))

        parts = np.array_split(distinct, -(-len(distinct) // step))
        for part in parts:
            block = values.index_select(0, to_device(part, values.device))
            indices, amounts = self._encoded(block) if is_source else nonzero_entries(block)
            self._arrivals.add(indices, waiting.append)
            self._arrivals.add(wide(amounts), partial(arrive, part is parts[-1]))

    def _encoded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The variable reads them as a hook's tensor of one row."""
        indices, amounts = self._variable.read_sparse(rows[None].movedim(1, self._variable.source.token_axis))
        return indices[0], amounts[0]

    def _compressed(self, indices: np.ndarray, amounts: np.ndarray) -> csr_array:
        is_active, width = amounts != 0, self._variable.width
        indices = indices[is_active]
        if indices.size and not 0 <= indices.min() <= indices.max() < width:
            raise ValueError(f"The encode_sparse of {self._variable} gave indices that are not from 0 to {width - 1}.")
        matrix = compressed(amounts[is_active], indices, starts_of(is_active.sum(1)), width)
        matrix.sum_duplicates()
        return matrix

    def put_matrix(self, rows: np.ndarray, matrix: csr_array) -> None:
        self._counts[rows] = np.diff(matrix.indptr)
        self._rows.append(rows)
        self._indices.append(narrow_indices(matrix))
        self._values.append(matrix.data)
        self._rows_set, self._entries = self._rows_set + len(rows), self._entries + matrix.nnz
        if self._rows_set >= LEAST_FOR_AN_ESTIMATE:
            active = self._entries / self._rows_set
            needed = int(_BYTES_AN_ENTRY * active * len(self._counts)) - 6 * self._entries
            what = f"The capture of {self._variable}, with {active:,.0f} active values a row so far,"
            require_array([needed], 1, TO_DISK, what)

    def matrix(self, before: int, after: int, width: int) -> csr_array:
        """All rows in order, with so many empty ones around them. It can be asked for once."""
        starts = starts_of(self._counts)

        def in_order(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
            joined = np.empty(starts[-1], dtype)
            for rows in reversed(self._rows):  # each part is let go once it is copied
                joined[ranges(starts[rows], self._counts[rows])] = parts.pop()
            return joined

        values = in_order(self._values, self._values[0].dtype)
        indices = in_order(self._indices, np.dtype(np.int32))
        return compressed(values, indices, np.pad(starts, (before, after), "edge"), width)


def _means(matrix: csr_array, runs: np.ndarray) -> csr_array:
    totals = sums(matrix, runs)
    totals.data /= np.repeat(runs, np.diff(totals.indptr))
    return totals.astype(matrix.dtype)
