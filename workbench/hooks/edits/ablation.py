"""The edit that knocks a variable out: with zeros, or with values from a reference."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from torch import Tensor

from ...variables.names import V
from ...variables.selection import Indices, RowLike, Selection, TokenChoice
from ..context import HookContext
from ..references import Reference
from .edit import Edit, maker
from .shapes import along_tokens, chosen_on_host, for_each_token, places_of

_METHODS = ("zero", "mean", "resample", "paired")
_BY_SAMPLE = ("resample", "paired")


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Edit):
    method: str
    reference: Reference | None
    by: str | None = None
    kind = "ablate"

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        if self.reference is None:
            return x.new_zeros(())
        if self.method == "mean" and self.by is None:
            return self._means(self.reference, x, ctx)
        if self.by is not None:
            rows, index = self.reference.means_by_position(ctx.layer), self._of_positions(self.reference, ctx)
        else:
            find = self._of_donors if self.method == "resample" else self._of_pairs
            rows, index = self.reference.read(ctx.layer, find(self.reference, ctx))
        return for_each_token(rows, index, x, ctx, "the reference")

    def _means(self, reference: Reference, x: Tensor, ctx: HookContext) -> Tensor:
        first, later = (
            for_each_token(mean[None], None, x, ctx, "the reference") for mean in reference.means(ctx.layer)
        )
        if ctx.variable.has_token_axes(x, ctx.tokens.shape) or x.shape[:-1] == (ctx.tokens.mask.numel(),):
            return first.where(along_tokens(ctx.positions == 0, x, ctx), later)
        return later

    def _of_positions(self, reference: Reference, ctx: HookContext) -> np.ndarray:
        return self._required(reference.among_positions(places_of(ctx)[1]), "at position {position}", ctx)

    def _of_donors(self, reference: Reference, ctx: HookContext) -> np.ndarray:
        samples, positions, _ = places_of(ctx)
        return reference.rows_of_donors(samples, positions, ctx.tokens.prompt_of)

    def _of_pairs(self, reference: Reference, ctx: HookContext) -> np.ndarray:
        samples, positions, lengths = places_of(ctx)
        rows = reference.rows_at(samples, positions)
        theirs, listed = reference.lengths_of(rows), self.selection.positions.listed
        # Only positions that are given by number are known to be meant in both.
        if theirs is not None and min(listed, default=-1) < 0 and (unequal := (rows >= 0) & (theirs != lengths)).any():
            raise ValueError(
                f"Sample {samples[unequal][0]} has {lengths[unequal][0]} tokens, and its pair in the reference has "
                f"{theirs[unequal][0]}. List the positions, counted from 0, or put chosen rows in with wb.replace."
            )
        return self._required(rows, "of sample {sample} at position {position}", ctx)

    def _required(self, rows: np.ndarray, where: str, ctx: HookContext) -> np.ndarray:
        """A token has -1 if the reference lacks its row, which only those may that are not chosen."""
        if (rows < 0).any() and (lacking := (rows < 0) & chosen_on_host(self.selection.positions, ctx)).any():
            sample, position, length = (each[lacking][0] for each in places_of(ctx))
            remedy = "Capture it" if position < length else "That is after the prompt. Pass positions='prompt'"
            raise ValueError(
                f"The reference has no token {where.format(sample=sample, position=position)}. {remedy}, or list "
                "the positions to ablate."
            )
        return np.maximum(rows, 0)

    def _options(self) -> dict[str, Any]:
        if self.reference is None:
            return {}
        seed = {"seed": self.reference.seed} if self.method == "resample" else {}
        return {"method": self.method, "reference": self.reference.values} | seed | ({"by": self.by} if self.by else {})

    def differs_by_sample(self) -> bool:
        return super().differs_by_sample() or self.method in _BY_SAMPLE

    def is_replayable(self) -> bool:
        return self.method not in _BY_SAMPLE and self.by is None  # otherwise the host looks up each token's row

    def _variant(self, row: RowLike) -> Hashable:
        if self.method == "resample":  # the donor is one whose tokens are not the row's own
            return row.sample, row.ids[: row.prompt_length].tobytes()
        return row.sample if self.method == "paired" else None

    def may_lift_the_mask(self) -> bool:
        if self.reference is None:
            return self.variable == V.POST_MASK_ATTN_WEIGHTS  # a pattern of zeros shows nothing
        return super().may_lift_the_mask()


@maker
def ablate(
    variable: str,
    layers: Indices = None,
    heads: Indices | Iterable[tuple[int, int]] = None,
    neurons: Indices | Iterable[tuple[int, int]] = None,
    positions: TokenChoice = None,
    method: Literal["zero", "mean", "resample", "paired"] = "zero",
    reference: xr.Dataset | xr.DataArray | None = None,
    seed: int = 0,
    *,
    by: Literal["position"] | None = None,
    features: Indices = None,
) -> Edit:
    """Make a hook that knocks out a variable, or some of its heads, neurons or features.

    Parameters
    ----------
    variable : str or Features
        A name such as "attn_weighted_values" for heads or "post_act" for neurons, a module's path, or a dictionary.
    layers : int or list of int, optional
        By default, all that have the variable.
    heads, neurons : int, list of int, or list of (layer, index), optional
        By default, all. Pairs name their own layers.
    positions : int, list of int, span, role, "prompt" or "response", optional
        By default, all tokens. Negative positions count from the prompt's end.
    method : "zero", "mean", "resample" or "paired"
        What is put in. "mean" gives first tokens the mean of the reference's first tokens, and the others that of its
        others. "resample" gives each sample another sample's values, position by position. "paired" gives it
        those of the sample with its own number, such as its corrupt twin.
    reference : Dataset or DataArray, optional
        A capture of the variable, for every method but "zero".
    seed : int
        It picks the samples for "resample".
    by : "position", optional
        With it, "mean" gives each token the mean of the reference's tokens at its position.
    features : int or list of int, optional
        Those of a dictionary. By default, all.

    Returns
    -------
    Edit
        A hook for any call's `hooks=`.

    Examples
    --------
    >>> wb.ablate("attn_weighted_values", layers=9, heads=[6, 9])
    ablate('attn_weighted_values', layers=[9], heads=[6, 9])
    """
    selection = Selection.of(variable, layers, positions, heads, neurons, features)
    if method not in _METHODS:
        raise ValueError(f"`method` is 'zero', 'mean', 'resample' or 'paired', not {method!r}.")
    if by is not None and (by, method) != ("position", "mean"):
        raise ValueError(f"by='position' goes with method='mean'. There is no by={by!r} for method={method!r}.")
    if seed != 0 and method != "resample":
        raise ValueError(f"`seed` picks the samples for method='resample'. Nothing is drawn for method={method!r}.")
    if (method == "zero") != (reference is None):
        raise ValueError(
            f"All methods but 'zero', and only they, take reference=wb.capture(model, texts, '{variable}')."
        )
    if reference is None:
        return Ablation(selection, method, None)
    if selection.variable.has_keys and method != "paired":
        raise ValueError(
            f"{variable} has an axis of keys, which differs from sample to sample. "
            "Only method='zero' and 'paired' apply."
        )
    source = Reference(reference, selection.variable, int(seed))
    needed = {"paired": ("sample", "position"), "resample": ("sample", "position", "token_id")}
    source.require(("position",) if by else needed.get(method, ()))
    if method == "mean" and by is None and source.has_only_first_tokens and selection.positions.given != (0,):
        raise ValueError(
            "The reference holds only first tokens, whose mean is unlike that of any others. Capture later tokens too, "
            "or pass positions=0."
        )
    return Ablation(selection, method, source, by)
