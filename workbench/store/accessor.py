"""`acts.wb`: three methods for ragged samples, on which plain xarray is clumsy."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import xarray as xr

from . import regroup
from .schema import row_dim
from .selection import TOKENS_HELD, selected_rows

Activations = TypeVar("Activations", xr.Dataset, xr.DataArray)
Wanted = int | Sequence[int] | np.ndarray | slice | None


@xr.register_dataset_accessor("wb")
@xr.register_dataarray_accessor("wb")
class WorkbenchAccessor(Generic[Activations]):
    """Select, pad and pool activations that have one row for each token."""

    def __init__(self, acts: Activations) -> None:
        self._acts: Activations = acts

    def select(self, sample: Wanted = None, position: Wanted = None) -> Activations:
        """The rows of these samples and positions, in the order asked for: `acts.wb.select(sample=3, position=-1)`.

        Negative positions count from each sample's true end. An integer that is not there raises a KeyError, while a
        slice takes what is there. The `token` dim is always kept, and a store's activations stay unread.
        """
        rows, held = selected_rows(self._acts, sample, position)
        is_run = rows.size and (np.diff(rows) == 1).all()
        chosen = self._acts.isel({row_dim(self._acts): slice(rows[0], rows[-1] + 1) if is_run else rows})
        if held is not None:
            chosen = chosen.copy(deep=False)
            chosen["position"].encoding[TOKENS_HELD] = held
        return chosen

    def by_sample(self) -> Activations:
        """The dims (sample, position) in the place of `token`, padded with NaN. `token_id` is -1 in the padding.

        A store's activations stay unread.
        """
        return self._apply(regroup.pad)

    def pool(self, method: str = "mean") -> Activations:
        """Each sample's mean over its tokens, with its labels. A store is read in bounded memory."""
        if method != "mean":
            raise ValueError(
                f"pool takes 'mean', not {method!r}. For each sample's last token, use select(position=-1)."
            )
        return self._apply(regroup.mean)

    def _apply(self, function: Callable[[xr.Dataset], xr.Dataset]) -> Activations:
        acts = self._acts
        if isinstance(acts, xr.Dataset):
            return function(acts)
        slot = object()  # the array's own name may be None, or that of a coordinate
        result = function(acts.to_dataset(name=slot))[slot]
        result.name = acts.name
        return result
