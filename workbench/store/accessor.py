"""`acts.wb`: methods for ragged samples and sparse features, on which plain xarray is clumsy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
import xarray as xr
from scipy.sparse import csr_array, vstack

from . import regroup
from .lazy import is_sparse
from .schema import row_dim
from .selection import TOKENS_HELD, Span, selected_rows
from .sparse.array import BLOCK
from .sparse.captured import as_matrix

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

    @property
    def is_sparse(self) -> bool:
        """Whether this array, or any variable of this Dataset, holds only its active values. Nothing is read."""
        acts = self._acts
        return any(is_sparse(x.variable) for x in (acts.values() if isinstance(acts, xr.Dataset) else [acts]))

    def to_csr(self) -> csr_array:
        """Give one layer of one variable as a sparse matrix of SciPy's. Features are never made dense on the way.

        Returns
        -------
        scipy.sparse.csr_array
            A new matrix of the values that are not zero, with a row for each token, or for each sample if they are
            pooled. Its columns are the array's one other dim, in the array's order. Dims of size 1 do not count.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> acts = wb.capture(model, "The cat sat", "post_act", layers=[0])
        >>> acts["post_act"].wb.to_csr().shape
        (3, 3072)
        """
        if not isinstance(array := self._acts, xr.DataArray):
            raise TypeError(f"to_csr takes one variable, as in acts[name].wb.to_csr(). There are {list(array)}.")
        rows = row_dim(array)
        others = [dim for dim in array.dims if dim != rows]
        wide = [dim for dim in others if array.sizes[dim] != 1] or others[-1:]
        if len(wide) != 1:
            raise ValueError(
                f"A matrix has the dim {rows!r} and one other, but this array has {dict(array.sizes)}. "
                "Select a part first, as with .sel(layer=...)."
            )
        variable = array.variable.isel(dict.fromkeys(set(others) - set(wide), 0))
        count = max(1, array.sizes[rows])
        step = count if is_sparse(variable) else max(1, BLOCK // max(1, array.sizes[wide[0]]))
        blocks = (variable.isel({rows: slice(start, start + step)}).compute() for start in range(0, count, step))
        matrix = vstack([as_matrix(block.transpose(rows, ...).data) for block in blocks], "csr")
        matrix.eliminate_zeros()
        return matrix

    def _apply(self, function: Callable[[xr.Dataset], xr.Dataset]) -> Activations:
        acts = self._acts
        if isinstance(acts, xr.Dataset):
            return function(acts)
        slot = object()  # the array's own name may be None, or that of a coordinate
        result = function(acts.to_dataset(name=slot))[slot]
        result.name = acts.name
        return result
