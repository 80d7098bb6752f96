"""Activation patching and path patching: copy values from a clean run into a corrupt one, and score the result."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr
from torch import nn

from ...anatomy import anatomy_of
from ...anatomy.places import sites_of
from ...engine.cells import Advance, attributed, exact
from ...engine.paths import Paths
from ...engine.reruns import Baseline
from ...hooks.scope import Hooks
from ...progress import Progress
from ...variables.names import KEYS_AND_VALUES, Point, V, variable_name
from ...variables.selection import Indices, in_range, integers
from ..metrics import AnyMetric
from .grid import Sweep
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
    positions: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    method: Literal["exact", "attribution"] = "exact",
    steps: int | None = None,
    hooks: Hooks = None,
    client: "Client | None" = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """The metric of each corrupt prompt with `variable` copied in from its clean one, for each cell of a sweep.

        effect = patch(model, clean, corrupt, "pre_block", over=["layer", "position"], metric=logit_diff(right, wrong))

    The result has the dims of `over`, then `sample`, and the unpatched metrics as coordinates `clean` and `corrupt`.
    `layers`, `positions`, `heads` and `neurons` narrow an axis; one that is not in `over` is patched all at once.
    `method="attribution"` estimates every cell from one backward pass, or with `steps` by integrated gradients.
    With a Dask `client`, its workers share the sweep.
    """
    variable, over = variable_name(variable), [over] if isinstance(over, str) else list(over)
    sites = dict(sorted(sites_of(model, variable, integers(layers, "layers")).items()))
    if method not in ("exact", "attribution"):
        raise ValueError(f"`method` is 'exact' or 'attribution', not {method!r}.")
    if steps is not None and (method == "exact" or steps < 1):
        raise ValueError(f"steps={steps}: it is a count of integrated-gradient steps, for method='attribution'.")
    if method == "attribution" and len(sites) > 1 and "layer" not in over:
        raise ValueError("Attribution cannot estimate a patch of several layers at once. Put 'layer' in `over`.")
    sweep = Sweep.plan(model, clean, corrupt, sites, over, metric, positions, heads, neurons)

    def score_all(part: Sweep, baseline: Baseline, advance: Advance) -> list[np.ndarray]:
        if method == "attribution":
            estimates = attributed(baseline, part.cells, part.sites, steps)
            advance(len(estimates))
            return list(estimates.values())
        return baseline.engine.together(
            [partial(exact, baseline, part.cells, cell, advance) for cell in part.layer_cells]
        )

    # One backward pass serves all cells, and the steps of integrated gradients all cells of a layer.
    apart = over if method == "exact" else [] if steps is None else ["layer"]
    how = Method(score_all, apart, may_pack=method == "exact")
    return run(model, sweep, how, hooks, client, batch_tokens, progress).assign_attrs(method=method)


def path_patch(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    to: str = "logits",
    heads: Iterable[tuple[int, int]] | None = None,
    *,
    metric: AnyMetric,
    layers: Indices = None,
    positions: Indices = None,
    through_mlps: bool = True,
    hooks: Hooks = None,
    client: "Client | None" = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Each head's effect along the paths that pass through no other head: dims (layer, head, sample).

        path_patch(model, clean, corrupt, metric=metric)                                        # on the logits
        path_patch(model, clean, corrupt, "query_states", [(9, 6), (9, 9)], metric=metric)      # on these queries

    One head gets its clean output while all others keep their corrupt one. What then arrives at `to` (the queries,
    keys or values of the (layer, head) pairs in `heads`) is patched into a fresh corrupt run. MLPs on the way respond,
    unless `through_mlps` is false. `layers` and `positions` narrow the senders.
    """
    to = variable_name(to)
    if to not in (V.LOGITS, *_RECEIVERS) or (to == V.LOGITS) != (heads is None):
        raise ValueError(f"`to` is 'logits', or one of {', '.join(_RECEIVERS)} with heads=[(layer, head), ...].")
    senders = dict(sorted(sites_of(model, V.ATTN_WEIGHTED_VALUES, integers(layers, "layers")).items()))
    frozen = sites_of(model, V.ATTN_WEIGHTED_VALUES, None) | (
        {} if through_mlps else sites_of(model, V.MLP_RESIDUAL, None)
    )
    listed = None if heads is None else list(heads)
    paths = Paths(frozen, None if listed is None else _receivers(model, to, listed))
    sweep = Sweep.plan(model, clean, corrupt, senders, ["layer", "head"], metric, positions, None, None)

    def score_all(part: Sweep, baseline: Baseline, advance: Advance) -> list[np.ndarray]:
        works = [partial(paths.scores, baseline, part.cells, sender, advance) for sender in part.layer_cells]
        return baseline.engine.together(works)

    effect = run(model, sweep, Method(score_all, sweep.over, frozen), hooks, client, batch_tokens, progress)
    return effect.assign_attrs(method=f"path to {to}", receivers=str(listed or ""))


def _receivers(model: nn.Module, variable: str, pairs: list[tuple[int, int]]) -> dict[Point, list[int]]:
    if not pairs or any(np.shape(pair) != (2,) for pair in pairs):
        raise ValueError(f"`heads` is a list of (layer, head) pairs, not {pairs!r}.")
    found: dict[Point, list[int]] = {}
    for layer, head in pairs:
        (point,) = sites_of(model, variable, (int(layer),))
        what = "key-value head" if variable in KEYS_AND_VALUES else "head"
        found[point] = found.get(point, []) + in_range([int(head)], anatomy_of(model).widths[point][0], what)
    return dict(sorted(found.items()))
