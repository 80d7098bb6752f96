"""Activation patching and path patching: copy values from a clean run into a corrupt one, and score the result."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr
from torch import nn

from ...anatomy import anatomy_of
from ...anatomy.places import sites_of
from ...engine.cells import exact, to_first_order
from ...engine.paths import Paths, Receivers
from ...engine.reruns import Baseline
from ...execution.precision import Precision
from ...execution.session import Session
from ...hooks.scope import Hooks
from ...progress import Advance, Progress
from ...variables.names import KEYS_AND_VALUES, V, as_variable
from ...variables.selection import Indices, Selection, TokenChoice, in_range, integers
from ...variables.variable import Variable
from ..metrics import AnyMetric
from .grid import Grid
from .pairing import Align
from .positions import PositionChoice
from .running import Method, run

if TYPE_CHECKING:
    from distributed import Client

_INPUTS_OF_HEADS = (V.QUERY_STATES, *KEYS_AND_VALUES)
_SENDERS = {"heads": V.ATTN_WEIGHTED_VALUES, "mlps": V.MLP_RESIDUAL}


def patch(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    variable: str,
    over: str | Sequence[str] = ("layer", "position"),
    *,
    metric: AnyMetric,
    layers: Indices = None,
    positions: PositionChoice = None,
    heads: Indices = None,
    neurons: Indices = None,
    features: Indices = None,
    window: int = 1,
    align: Align = None,
    method: Literal["exact", "attribution"] = "exact",
    steps: int | None = None,
    precision: Precision = "float32",
    hooks: Hooks = None,
    corrupt_hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Copy a variable from a clean run into a corrupt one, once for each cell of a grid, and compute a metric.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens, unless `align` is given.
    variable : str or Features
        A name such as "pre_block", a module's path, or a dictionary.
    over : str or list of str
        The axes of the grid, among "layer", "position", "head", "neuron" and "feature". Any other is patched all at
        once.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    layers : int or list of int, optional
        They narrow the layers.
    positions : int, list of int, "prompt", "response", span or dict, optional
        They narrow the positions, and are looked up in each clean prompt. Negative ones count from its end. A dict such
        as `{"subject": span(subjects), "last": -1}` gives one cell for each name, which patches all of those tokens.
    heads, neurons, features : int or list of int, optional
        They narrow the heads, the neurons or a dictionary's features.
    window : int
        Each cell patches so many layers around its own, as far as the model has them.
    align : None or "end"
        With "end", the two prompts of a pair may differ in length, and their tokens are matched from the end.
    method : "exact" or "attribution"
        "attribution" estimates every cell from one backward pass.
    steps : int, optional
        With "attribution", the number of steps of integrated gradients.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in every run of this call.
    corrupt_hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in the corrupt and the patched runs, after `hooks` and before the patch. With `noise` here, and the
        same prompts on both sides, the sweep is a causal trace.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        The metric, with the dims of `over` and then `sample`. The coordinates `clean` and `corrupt` hold it unpatched.
        The attribute `precision` names the type in which the model computed. A cell's effect is its value less
        `corrupt`. For a dictionary, the coordinate `error` holds the metric with the reconstruction error patched in
        place of features. So the features' effects do not add up to that of the whole variable without the error's:
        by attribution, that is `(result - result.corrupt).sum("feature") + (result.error - result.corrupt)`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> wb.patch(model, clean, corrupt, "pre_block", layers=[0, 11], metric=wb.logit_diff(" Mary", " John")).shape
    (2, 11, 1)
    """
    selection = Selection.of(variable, layers, None, heads, neurons, features=features)
    over = [over] if isinstance(over, str) else list(over)
    if method not in ("exact", "attribution"):
        raise ValueError(f"`method` is 'exact' or 'attribution', not {method!r}.")
    if steps is not None and (method == "exact" or steps < 1):
        raise ValueError(f"steps={steps}: it is a count of integrated-gradient steps, for method='attribution'.")

    def score_all(part: Grid, baseline: Baseline, advance: Advance) -> list[np.ndarray]:
        if method == "attribution":
            estimates = to_first_order(baseline, part.cells, part.sites, steps)
            advance(len(estimates))
            return list(estimates.values())
        return baseline.engine.together(
            [partial(exact, baseline, part.cells, cell, advance) for cell in part.layer_cells]
        )

    # One backward pass serves all cells, and the steps of integrated gradients all cells of a layer.
    apart = over if method == "exact" else [] if steps is None else ["layer"]
    with Session(model, corrupt_hooks, client, batch_tokens, progress, precision, outer_hooks=hooks) as session:
        grid = Grid.plan(session, clean, corrupt, selection, positions, over, metric, align, window)
        if method == "attribution" and max(map(len, grid.layer_cells)) > 1:
            remedy = "Leave `window` out." if window > 1 else "Put 'layer' in `over`."
            raise ValueError(f"Attribution cannot estimate a patch of several layers at once. {remedy}")
        how = Method(score_all, apart, may_pack=method == "exact", backward=method != "exact")
        return run(session, grid, how).assign_attrs(method=method)


def path_patch(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    to: str = "logits",
    heads: Iterable[tuple[int, int]] | None = None,
    *,
    metric: AnyMetric,
    senders: Literal["heads", "mlps"] = "heads",
    mlps: Indices = None,
    layers: Indices = None,
    positions: TokenChoice = None,
    align: Align = None,
    through_mlps: bool = True,
    precision: Precision = "float32",
    hooks: Hooks = None,
    corrupt_hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Find each head's or MLP's effect along the paths that pass through no other head (Wang et al., arXiv 2211.00593).

    One sender gets its clean output while all other heads keep their corrupt one. What then arrives at the receivers
    is patched into a fresh corrupt run.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens, unless `align` is given.
    to : "logits", "query_states", "key_states", "value_states" or "pre_mlp"
        What receives the effect.
    heads : list of (layer, head), optional
        The heads whose queries, keys or values receive it.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    senders : "heads" or "mlps"
        What is swept over.
    mlps : int or list of int, optional
        With `to="pre_mlp"`, the layers whose MLPs receive the effect.
    layers, positions : int or list of int, optional
        They narrow the senders, as in `patch`. `positions` can also be "prompt", "response" or a span.
    align : None or "end"
        With "end", the two prompts of a pair may differ in length, and their tokens are matched from the end.
    through_mlps : bool
        Whether MLPs on the way respond to the patch.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in every run of this call.
    corrupt_hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in the corrupt and the patched runs, after `hooks` and before the patch. With `noise` here, and the
        same prompts on both sides, the sweep is a causal trace.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        The metric, with the dims (layer, head, sample) for heads as senders, and (layer, sample) for MLPs. Its
        coordinates and `precision` are as from `patch`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> wb.path_patch(model, clean, corrupt, layers=11, metric=wb.logit_diff(" Mary", " John")).shape
    (1, 12, 1)
    >>> wb.path_patch(model, clean, corrupt, "pre_mlp", mlps=3, senders="mlps", metric=wb.logit(" Mary")).shape
    (12, 1)
    """
    to = as_variable(to)
    if to.is_derived or getattr(senders, "is_derived", False):
        raise ValueError(
            "path_patch follows paths between heads and MLPs, and a dictionary's features are neither. For the paths "
            "to and from features, use wb.edge_attribution and wb.circuit_score with features=[...]."
        )
    given = (heads is not None, mlps is not None)
    if to not in (V.LOGITS, V.PRE_MLP, *_INPUTS_OF_HEADS) or given != (to in _INPUTS_OF_HEADS, to == V.PRE_MLP):
        raise ValueError(
            f"`to` is 'logits', or one of {', '.join(_INPUTS_OF_HEADS)} with heads=[(layer, head), ...], or pre_mlp "
            "with mlps=[layer, ...]."
        )
    if not isinstance(senders, str) or senders not in _SENDERS:
        raise ValueError(f"`senders` is 'heads' or 'mlps', not {senders!r}.")
    sending, over = Selection.of(_SENDERS[senders], layers), ["layer", "head"] if senders == "heads" else ["layer"]
    listed = list(integers(mlps, "mlps") or ()) if heads is None else list(heads)
    with Session(model, corrupt_hooks, client, batch_tokens, progress, precision, outer_hooks=hooks) as session:
        frozen = sites_of(model, V.ATTN_WEIGHTED_VALUES, None) | (
            {} if through_mlps else sites_of(model, V.MLP_RESIDUAL, None)
        )
        paths = Paths(frozen, None if to == V.LOGITS else _receivers(model, to, listed))

        def score_all(part: Grid, baseline: Baseline, advance: Advance) -> list[np.ndarray]:
            works = [partial(paths.scores, baseline, part.cells, sender, advance) for sender in part.layer_cells]
            return baseline.engine.together(works)

        grid = Grid.plan(session, clean, corrupt, sending, positions, over, metric, align)
        effect = run(session, grid, Method(score_all, grid.over, frozen))
    return effect.assign_attrs(method=f"path to {to}", receivers=str(listed or ""))


def _receivers(model: nn.Module, variable: Variable, listed: list[Any]) -> Receivers:
    """`listed` holds the layers of MLPs, or the (layer, head) pairs of heads."""
    if variable == V.PRE_MLP:
        return dict.fromkeys(sites_of(model, variable, tuple(listed)))
    if not listed or any(np.shape(pair) != (2,) for pair in listed):
        raise ValueError(f"`heads` is a list of (layer, head) pairs, not {listed!r}.")
    anatomy = anatomy_of(model)
    from_first = [(*in_range([layer], len(anatomy.blocks), "layer"), head) for layer, head in listed]
    chosen = Selection.of(variable, heads=from_first)
    return {p: chosen.units_at(p.layer, anatomy.widths[p][0]) for p in sites_of(model, variable, chosen.layers)}
