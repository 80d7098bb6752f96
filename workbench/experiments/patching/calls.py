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
from ...engine.paths import Paths
from ...engine.reruns import Baseline
from ...execution.precision import Precision
from ...execution.session import Session
from ...hooks.scope import Hooks
from ...progress import Advance, Progress
from ...variables.names import KEYS_AND_VALUES, V, as_variable
from ...variables.selection import Indices, Selection, TokenChoice, in_range
from ...variables.variable import Point, Variable
from ..metrics import AnyMetric
from .grid import Grid
from .running import Method, run

if TYPE_CHECKING:
    from distributed import Client

_RECEIVERS = (V.QUERY_STATES, *KEYS_AND_VALUES)


def patch(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    variable: str,
    over: str | Sequence[str] = ("layer", "position"),
    *,
    metric: AnyMetric,
    layers: Indices = None,
    positions: TokenChoice = None,
    heads: Indices = None,
    neurons: Indices = None,
    method: Literal["exact", "attribution"] = "exact",
    steps: int | None = None,
    precision: Precision = "float32",
    hooks: Hooks = None,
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
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens.
    variable : str
        A name such as "pre_block", or a module's path.
    over : str or list of str
        The axes of the grid, among "layer", "position", "head" and "neuron". Any other is patched all at once.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    layers, positions, heads, neurons : int or list of int, optional
        They narrow an axis. Negative positions count from each pair's end, and "prompt" or "response" is that part.
    method : "exact" or "attribution"
        "attribution" estimates every cell from one backward pass.
    steps : int, optional
        With "attribution", the number of steps of integrated gradients.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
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
        The attribute `precision` names the type in which the model computed.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> wb.patch(model, clean, corrupt, "pre_block", layers=[0, 11], metric=wb.logit_diff(" Mary", " John")).shape
    (2, 11, 1)
    """
    selection = Selection.of(variable, layers, positions, heads, neurons)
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
    with Session(model, hooks, client, batch_tokens, progress, precision) as session:
        grid = Grid.plan(session, clean, corrupt, selection, over, metric)
        if method == "attribution" and len(grid.layer_cells[0]) > 1:
            raise ValueError("Attribution cannot estimate a patch of several layers at once. Put 'layer' in `over`.")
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
    layers: Indices = None,
    positions: TokenChoice = None,
    through_mlps: bool = True,
    precision: Precision = "float32",
    hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Find each head's effect along the paths that pass through no other head (Wang et al., arXiv 2211.00593).

    One head gets its clean output while all others keep their corrupt one. What then arrives at the receivers is
    patched into a fresh corrupt run.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens.
    to : "logits", "query_states", "key_states" or "value_states"
        What receives the effect.
    heads : list of (layer, head), optional
        The receiving heads, unless `to` is "logits".
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    layers, positions : int or list of int, optional
        They narrow the senders, as in `patch`.
    through_mlps : bool
        Whether MLPs on the way respond to the patch.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`, and autocast is off. "model" computes in
        its own 16 bits, which is faster but can round by as much as a head's effect (docs/patching.md#precision).
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        The metric, with the dims (layer, head, sample) of the senders, and coordinates and `precision` as from `patch`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> wb.path_patch(model, clean, corrupt, layers=11, metric=wb.logit_diff(" Mary", " John")).shape
    (1, 12, 1)
    """
    to = as_variable(to)
    if to not in (V.LOGITS, *_RECEIVERS) or (to == V.LOGITS) != (heads is None):
        raise ValueError(f"`to` is 'logits', or one of {', '.join(_RECEIVERS)} with heads=[(layer, head), ...].")
    senders = Selection.of(V.ATTN_WEIGHTED_VALUES, layers, positions)
    with Session(model, hooks, client, batch_tokens, progress, precision) as session:
        frozen = sites_of(model, V.ATTN_WEIGHTED_VALUES, None) | (
            {} if through_mlps else sites_of(model, V.MLP_RESIDUAL, None)
        )
        listed = None if heads is None else list(heads)
        paths = Paths(frozen, None if listed is None else _receivers(model, to, listed))

        def score_all(part: Grid, baseline: Baseline, advance: Advance) -> list[np.ndarray]:
            works = [partial(paths.scores, baseline, part.cells, sender, advance) for sender in part.layer_cells]
            return baseline.engine.together(works)

        grid = Grid.plan(session, clean, corrupt, senders, ["layer", "head"], metric)
        effect = run(session, grid, Method(score_all, grid.over, frozen))
    return effect.assign_attrs(method=f"path to {to}", receivers=str(listed or ""))


def _receivers(model: nn.Module, variable: Variable, pairs: list[tuple[int, int]]) -> dict[Point, list[int]]:
    if not pairs or any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"`heads` is a list of (layer, head) pairs, not {pairs!r}.")
    anatomy = anatomy_of(model)
    from_first = [(*in_range([layer], len(anatomy.blocks), "layer"), head) for layer, head in pairs]
    chosen = Selection.of(variable, heads=from_first)
    return {p: chosen.units_at(p.layer, anatomy.widths[p][0]) for p in sites_of(model, variable, chosen.layers)}
