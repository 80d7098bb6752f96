"""`acts.wb`: three methods for ragged samples, on which plain xarray is clumsy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import xarray as xr

from . import regroup
from .schema import row_dim
from .selection import TOKENS_HELD, Span, selected_rows

Wanted = int | Sequence[int] | np.ndarray | slice | None


@xr.register_dataset_accessor("wb")
@xr.register_dataarray_accessor("wb")
class WorkbenchAccessor[Activations: (xr.Dataset, xr.DataArray)]:
    """`acts.wb` selects, pads and pools activations that have one row for each token.

    Parameters
    ----------
    acts
        The Dataset or DataArray, which xarray passes in.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat", "post_mlp", layers=[0])
    >>> acts.wb.select(position=-1)["token_text"].item()
    ' cat'
    """

    def __init__(self, acts: Activations) -> None:
        self._acts: Activations = acts

    def select(self, sample: Wanted = None, position: Wanted | Span = None) -> Activations:
        """Select the rows of some samples and positions, in the order asked for.

        A number that is not there raises a KeyError, while a slice takes what is there. See docs/data-layout.md.

        Parameters
        ----------
        sample
            A sample's number, a list of them or a slice. By default all are taken.
        position
            A position, a list of them, a slice or a `wb.span`. Negative ones count from each sample's own end.

        Returns
        -------
        xarray.Dataset or xarray.DataArray
            Those rows, still along `token`. A store's activations stay unread.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> acts = wb.capture(model, ["The cat sat", "A dog"], "post_mlp", layers=[0])
        >>> acts.wb.select(position=-1)["token_text"].values.tolist()
        [' sat', ' dog']
        """
        rows, held = selected_rows(self._acts, sample, position)
        is_run = rows.size and (np.diff(rows) == 1).all()
        chosen = self._acts.isel({row_dim(self._acts): slice(rows[0], rows[-1] + 1) if is_run else rows})
        if held is not None:
            chosen = chosen.copy(deep=False)
            chosen["position"].encoding[TOKENS_HELD] = held
        return chosen

    def by_sample(self, align: Literal["start", "end"] = "start") -> Activations:
        """Arrange the rows by sample and position, with padding for the shorter samples.

        Parameters
        ----------
        align
            With "end", the samples' last tokens line up, at position -1, and the padding comes first.

        Returns
        -------
        xarray.Dataset or xarray.DataArray
            The dims (sample, position) stand in the place of `token`. The padding is NaN, and its `token_id` is -1.
            A store's activations stay unread.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> acts = wb.capture(model, ["The cat sat", "A dog"], "post_mlp", layers=[0])
        >>> dict(acts["post_mlp"].wb.by_sample().sizes)
        {'layer': 1, 'sample': 2, 'position': 3, 'hidden': 768}
        >>> acts.wb.by_sample(align="end")["token_text"].sel(position=-1).values.tolist()
        [' sat', ' dog']
        """
        if align not in ("start", "end"):
            raise ValueError(f"`align` is 'start' or 'end', not {align!r}.")
        return self._apply(partial(regroup.pad, align=align))

    def pool(self, method: str = "mean") -> Activations:
        """Average each sample over its tokens. A store is read in bounded memory.

        Parameters
        ----------
        method
            Only "mean". For each sample's last token, use `select(position=-1)`.

        Returns
        -------
        xarray.Dataset or xarray.DataArray
            In memory, with `sample` in the place of `token`, and with the samples' labels.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> acts = wb.capture(model, ["The cat sat", "A dog"], "post_mlp", layers=[0])
        >>> dict(acts["post_mlp"].wb.pool("mean").sizes)
        {'layer': 1, 'sample': 2, 'hidden': 768}
        """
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
