"""The edit that puts given values in."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from ...store.samples import Samples
from ...variables.selection import Indices, Positions, RowLike, Selection, TokenChoice
from ..context import HookContext
from ..references import variable_in
from .edit import Edit, maker
from .shapes import chosen_on_host, for_each_token, places_of, token_shape
from .values import ByLayer, as_array, at_layer, by_layer, own_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Replacement(Edit):
    values: ByLayer[Tensor]
    # A capture's values are rows, of which each sample has so many. Any others are (sample, token, ...), or end so.
    counts: tuple[int, ...] | None
    kind = "replace"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._counts()  # it refuses too many axes

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        rows, token_axes = at_layer(self.values, ctx, "array of values"), len(token_shape(x, ctx))
        counts = self._counts(token_axes)
        if self.counts is None:
            rows = rows.reshape(-1, *rows.shape[max(0, rows.ndim - token_axes) :])
        index = None if len(rows) == 1 else self._rows_for(counts, ctx)
        return for_each_token(rows, index, x, ctx, "`values`")

    def _counts(self, token_axes: int | None = None) -> tuple[int, ...]:
        """The rows of each sample. Until it is seen, a module's output is taken to have one axis for a token."""
        if self.counts is not None:
            return self.counts
        is_known = token_axes is not None or self.variable.dims is not None
        if token_axes is None:
            token_axes = 1 if self.variable.dims is None else len(self.variable.dims)
        shape = tuple(next(iter(self.values.values())).shape)
        leading = shape[: max(0, len(shape) - token_axes)]
        if is_known and len(leading) > 2:
            raise ValueError(
                f"`values` has shape {shape}, with more axes than (sample, token, ...) of {self.variable}."
            )
        samples, tokens = (1, 1, *leading)[-2:] if len(leading) < 2 else leading[:2]
        return (tokens,) * samples

    def _rows_for(self, counts: tuple[int, ...], ctx: HookContext) -> np.ndarray:
        """(batch, position): the row that each token gets, if it is chosen."""
        samples, positions, lengths = places_of(ctx)
        if 1 < len(counts) <= samples.max():
            raise ValueError(f"`values` has rows for {len(counts)} samples, but there is a sample {samples.max()}.")
        owners = samples * (len(counts) > 1)
        index, sizes = (np.cumsum(counts) - counts)[owners], np.array(counts)[owners]
        in_turn = (sizes > 1) & chosen_on_host(self.selection.positions, ctx)
        for sample in np.unique(samples[in_turn]).tolist():
            own = in_turn & (samples == sample)
            targets = _targets(self.selection.positions, lengths[own][0], ctx.tokens.row_of(sample))
            index[own] += _turns(targets, positions[own], sizes[own][0], sample)
        return index

    def _options(self) -> dict[str, Any]:
        array = as_array(self.values)
        if self.counts is not None:
            samples = np.repeat(np.arange(len(self.counts)), self.counts)
            array = array.rename(dim_1="token").assign_coords(sample=("token", samples))
        return {"values": array}

    def counts_of_samples(self) -> dict[str, int]:
        return {"values": count} if (count := len(self._counts())) > 1 else {}

    def require_samples(self, count: int) -> None:
        self.selection.positions.require_samples(count)
        # Before it is seen, a module's output may have more axes for a token, which would pass for those of samples.
        is_known = self.counts is not None or self.variable.dims is not None
        if is_known and (own := len(self._counts())) not in (1, count):
            raise ValueError(
                f"`values` has rows for {own} samples, and there are {count}. Select one sample's rows for all, or "
                "give rows for each."
            )

    def differs_by_sample(self) -> bool:
        return super().differs_by_sample() or self._counts() != (1,)

    def is_replayable(self) -> bool:
        return self._counts() == (1,)  # otherwise the host looks up each token's row

    def _variant(self, row: RowLike) -> Hashable:
        counts, positions = self._counts(), self.selection.positions
        owner = row.sample if len(counts) > 1 else None
        if max(counts) == 1 or not positions.differ_by_sample:
            return owner
        return owner, _targets(positions, row.prompt_length, row).tobytes()


def _targets(positions: Positions, length: int, prompt: RowLike | None) -> np.ndarray:
    """The positions that the rows go to in a prompt of this length, in their order."""
    if positions.listed:
        return positions.absolute(np.array(length))
    if positions.given is None:
        return np.arange(length)
    if prompt is None:
        raise ValueError(f"The tokens of {positions} can only be counted from their ids. List the positions.")
    return np.flatnonzero(positions.in_row(prompt)[:length])


def _turns(targets: np.ndarray, positions: np.ndarray, rows: int, sample: int) -> np.ndarray:
    """The place of each position among the targets."""
    if len(targets) != rows:
        raise ValueError(
            f"`values` has {rows} rows for sample {sample}, and `positions` chooses {len(targets)} of its tokens. Give "
            "one row for each of them, or one for all. A row for each sample has the shape (sample, 1, ...)."
        )
    if not np.isin(positions, targets).all():
        raise ValueError(
            f"`values` has rows for the prompt of sample {sample}, and none for the tokens after it. Pass "
            "positions='prompt', or list the positions."
        )
    order = np.argsort(targets, kind="stable")
    return order[np.searchsorted(targets, positions, "right", order) - 1]


@maker
def replace(
    variable: str,
    values: float | Tensor | np.ndarray | xr.DataArray | xr.Dataset,
    layers: Indices = None,
    positions: TokenChoice = None,
    *,
    heads: Indices | Iterable[tuple[int, int]] = None,
    neurons: Indices | Iterable[tuple[int, int]] = None,
    features: Indices = None,
) -> Edit:
    """Make a hook that puts given values in the place of a variable's own.

    Parameters
    ----------
    variable : str or Features
        A name such as "post_mlp", a module's path, or a dictionary.
    values : float, tensor, array, DataArray or Dataset
        A number or one token's worth for every chosen token; (token, ...) with a row for each chosen token, in order;
        or (sample, token, ...). Rows of a capture, from any prompt, layer or model, count alike: those of one sample
        go to every sample, and of several, the n-th sample's go to sample n. With several layers, each layer gets its
        own. The values are copied, unless they require a gradient, which they then get.
    layers : int or list of int, optional
        By default, those of the values' `layer` coordinate, or else all.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    heads, neurons : int, list of int, or list of (layer, index), optional
        The part of each token's values that is put in. By default, all. Pairs name their own layers.
    features : int or list of int, optional
        Those of a dictionary. By default, all.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> source = wb.capture(model, "One, two, three,", "post_mlp", layers=11, tokens="last")
    >>> wb.generate(model, "Hello", hooks=wb.replace("post_mlp", source, positions=-1), max_new_tokens=1).texts
    [' four']
    """
    selection, counts = Selection.of(variable, layers, positions, heads, neurons, features), None
    if isinstance(values, xr.Dataset | xr.DataArray):
        values, counts = _by_sample(variable_in(values, selection.variable, "`values`"))
    parts, selection = by_layer(values, selection)
    parts = {None: next(iter(parts.values()))} if len(parts) == 1 else parts  # one layer's values may go to any
    tensors = {layer: own_tensor(part, "values", is_finite=False) for layer, part in parts.items()}
    # A capture holds NaN past the end of a sample's keys, of a narrow layer and of the losses.
    may_lack = counts is not None and (selection.variable.has_keys or selection.variable.looks_ahead)
    if not may_lack and any(_has_gaps(tensor, is_captured=counts is not None) for tensor in tensors.values()):
        raise ValueError("`values` holds NaN.")
    return Replacement(selection, tensors, counts)


def _has_gaps(values: Tensor, is_captured: bool) -> bool:
    missing = values.isnan()
    return bool(missing.all() or (missing & ~missing.all(0)).any() if is_captured else missing.any())


def _by_sample(values: xr.DataArray) -> tuple[xr.DataArray, tuple[int, ...] | None]:
    """A capture with its rows first and grouped by sample, and the number that each sample has."""
    if "token" not in values.dims and "sample" in values.dims:
        if "position" in values.dims:
            return values.transpose("sample", "position", ...), None
        return values.transpose("sample", ...), (1,) * values.sizes["sample"]
    if "token" not in values.dims:
        return values, None
    if not values.sizes["token"]:
        raise ValueError("`values` is empty.")
    if "sample" not in values.coords or values["sample"].dims != ("token",):
        if "sample" in values.dims:
            return values.transpose("sample", "token", ...), None
        return values.transpose("token", ...), (values.sizes["token"],)
    samples = Samples.of(values["sample"].values)
    return values.isel(token=samples.rows()).transpose("token", ...), tuple(samples.counts.tolist())
