"""Find and test a circuit: score every edge between heads and MLPs, and run the model on some edges alone."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr
from torch import nn

from ...execution.precision import Precision
from ...execution.session import Session
from ...graphs import summed, top_edges
from ...hooks.scope import Hooks
from ...progress import Progress
from ...variables.selection import Indices, integers
from ..metrics import AnyMetric
from ..patching.pairing import Align, Pairing
from ..patching.positions import PositionChoice, position_axis
from .attribution import Attribution
from .building import graph_of
from .exact import Circuits, OneByOne, require_one_question
from .features import Dictionaries, with_features_of, with_strongest_features
from .graph import Edges
from .means import Means
from .positions import with_answers
from .task import Measure, Task

if TYPE_CHECKING:
    from distributed import Client

type Rest = Literal["corrupt", "mean"]

_USUAL_SIZES = 10


def edge_attribution(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    *,
    metric: AnyMetric,
    steps: int | None = None,
    positions: PositionChoice = None,
    by_position: bool = False,
    method: Literal["attribution", "exact"] = "attribution",
    edges: Any = None,
    features: Dictionaries = None,
    keep: int | None = None,
    align: Align = None,
    precision: Precision = "float32",
    hooks: Hooks = None,
    corrupt_hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Score every edge from the embedding, a head or an MLP to a head's query, key or value, an MLP or the logits.

    An edge's score estimates how much the metric rises if, in the corrupt run, that one receiver gets the sender's
    clean output. One backward pass serves all edges.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other whose stream is a sum.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens, unless `align` is given.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    steps : int, optional
        Average the gradient over so many evenly spaced points between the corrupt and the clean embedding (Hanna et
        al., arXiv 2403.17806). Without it, the gradient is that of the corrupt run.
    positions : int, list of int, "prompt", "response", span or dict, optional
        Only these tokens count. They are looked up in each clean prompt. A dict such as
        `{"subject": span(subjects), "last": -1}` gives a score for each name.
    by_position : bool
        Give a score for each position. Those of a long answer's tokens follow the prompt's.
    method : "attribution" or "exact"
        "exact" patches each of `edges` in a run of its own, at all positions, and gives the true change.
    edges : DataArray, table or list, optional
        With "exact", the edges to patch, as for `circuit_score`.
    features : Features, list or dict, optional
        Dictionaries whose features and errors are nodes too (docs/feature-circuits.md). A dict such as
        `{sae: [7, 12]}` names the features, which are otherwise those with the largest attribution.
    keep : int, optional
        How many features of each dictionary are nodes, by default 32. All others together are one node.
    align : None or "end"
        With "end", the two prompts of a pair may differ in length, and their tokens are matched from the end.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`. "model" computes in its own 16 bits.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in every run of this call. Those on the stream become nodes (docs/circuits.md#hooks).
    corrupt_hooks : Hook, list of Hook or PrecomputeContext, optional
        They corrupt the embedding of the corrupt prompts, as `noise` on "post_tok_embeddings" does.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        The mean over the pairs, along `edge`, and along `position` if asked for. The coordinate `sender` has names
        such as "embed", "head 9.9" and "mlp 3", and `receiver` "head 5.0 k", "mlp 3" and "logits". Under grouped
        queries, a k or v receiver is a KV head. The coordinates `clean` and `corrupt` hold the mean unpatched metric.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> metric = wb.logit_diff(" Mary", " John")
    >>> edges = wb.edge_attribution(model, clean, corrupt, metric=metric)
    >>> edges.sizes["edge"]
    32491
    >>> wb.edge_attribution(model, clean, corrupt, metric=metric, method="exact", edges=[("head 9.9", "logits")]).shape
    (1,)
    """
    _require_method(method, steps, edges, positions is not None or by_position)
    if method == "exact" and keep is not None:
        raise ValueError("With method='exact', the features that are nodes are those of `edges`. Leave out `keep`.")
    with Session(model, corrupt_hooks, client, batch_tokens, progress, precision, outer_hooks=hooks) as session:
        task = Task(session, metric, Pairing.of(session, clean, corrupt, metric, align), graph_of(session))
        pairs, is_swept = task.pairing.pairs, by_position or isinstance(positions, Mapping)
        axis = position_axis(positions, pairs, task.pairing.texts, is_swept, from_end=align is not None)
        if by_position and positions is None:
            axis = with_answers(axis, pairs, from_end=align is not None)
        if method == "exact":
            graph = (task := with_features_of(task, features, edges)).graph
            chosen = graph.find(edges)
            measured = task.measure(Measure("edges", OneByOne(chosen), 2 * len(graph.receivers) * graph.hidden))
            sums = measured.sums["effects"][None]
        else:
            how = Attribution(axis.targets, steps)
            graph = (task := with_strongest_features(task, features, keep, how)).graph
            attribution = Measure("edges", how, backward=True)
            chosen, measured = graph.edges(), task.measure(attribution, 32 * len(axis.targets) * graph.size)
            sums = np.concatenate([measured.sums[at].reshape(len(axis.targets), -1) for at in graph.receivers], 1)
        coords = graph.coords(chosen) | dict(zip(("clean", "corrupt"), measured.scores.mean(1), strict=True))
        # The constructor would copy the names one by one.
        array = xr.DataArray((sums.T / len(pairs)).astype(np.float32), dims=("edge", "position")).assign_coords(coords)
        array = array.assign_coords(position=axis.labels) if is_swept else array.squeeze("position")
        return _marked(task, array, **graph.attrs, method=method, steps=steps, align=align)


def circuit_score(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    edges: Any,
    *,
    metric: AnyMetric,
    rest: Rest = "corrupt",
    features: Dictionaries = None,
    align: Align = None,
    precision: Precision = "float32",
    hooks: Hooks = None,
    corrupt_hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Run the model with exactly these edges clean, and all others corrupt or at their mean.

    It runs on the clean prompts. Each given edge carries what its sender computes in this run, so the clean prompt
    reaches the logits only along paths that lie wholly in the circuit.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other whose stream is a sum.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens, unless `align` is given.
    edges : DataArray, table or list
        A selection from the result of `edge_attribution`, a table with the columns `sender` and `receiver`, or a list
        of such pairs of names. An edge whose value is NaN or False is left out, as by `edges.where(edges > 0)`.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`.
    rest : "corrupt" or "mean"
        What the other edges carry: their value in the pair's corrupt run, or its mean over all corrupt prompts at the
        same position.
    features : Features, list or dict, optional
        The dictionaries that the edges were scored with (docs/feature-circuits.md).
    align : None or "end"
        With "end", the two prompts of a pair may differ in length, and their tokens are matched from the end.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`. "model" computes in its own 16 bits.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in every run of this call. Those on the stream become nodes (docs/circuits.md#hooks).
    corrupt_hooks : Hook, list of Hook or PrecomputeContext, optional
        They corrupt the embedding of the corrupt prompts, as `noise` on "post_tok_embeddings" does.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        The metric along `sample`. The coordinates `clean` and `corrupt` hold it unpatched.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> metric = wb.logit_diff(" Mary", " John")
    >>> score = wb.circuit_score(model, clean, corrupt, [("embed", "mlp 0"), ("mlp 0", "logits")], metric=metric)
    >>> score.dims
    ('sample',)
    """
    with Session(model, corrupt_hooks, client, batch_tokens, progress, precision, outer_hooks=hooks) as session:
        task = Task(session, metric, Pairing.of(session, clean, corrupt, metric, align), graph_of(session))
        task = with_features_of(task, features, edges)
        of_clean, of_corrupt, scores = _circuit_scores(task, [task.graph.find(edges)], rest, align)
        coords = {"sample": np.arange(len(scores)), "clean": ("sample", of_clean), "corrupt": ("sample", of_corrupt)}
        return _marked(task, xr.DataArray(scores, coords | task.pairing.labels, "sample"), rest=rest, align=align)


def faithfulness(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    edges: xr.DataArray,
    *,
    metric: AnyMetric,
    sizes: Indices = None,
    rest: Rest = "corrupt",
    features: Dictionaries = None,
    align: Align = None,
    precision: Precision = "float32",
    hooks: Hooks = None,
    corrupt_hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.DataArray:
    """Measure how much of the effect the strongest edges recover alone, for circuits of several sizes.

    Each circuit is `top_edges(edges, size)`, which drops the edges that lead nowhere. To test on held-out pairs, give
    other pairs here than those that the edges were scored on.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other whose stream is a sum.
    clean, corrupt : str, list, table or iterable
        Inputs as for `capture`, which go in pairs. The two of a pair have equally many tokens, unless `align` is given.
    edges : DataArray
        The result of `edge_attribution`, or a selection from it. Edges are ranked by their magnitude.
    metric : Metric or callable
        Such as `logit_diff(correct, wrong)`, with the answers of the pairs that are given here.
    sizes : int or list of int, optional
        How many edges to take. By default there are ten sizes in equal ratios, from ten edges to all.
    rest : "corrupt" or "mean"
        What the other edges carry: their value in the pair's corrupt run, or its mean over all corrupt prompts at the
        same position.
    features : Features, list or dict, optional
        The dictionaries that the edges were scored with (docs/feature-circuits.md).
    align : None or "end"
        With "end", the two prompts of a pair may differ in length, and their tokens are matched from the end.
    precision : "float32" or "model"
        With "float32", a 16-bit model gives the results of `model.float()`. "model" computes in its own 16 bits.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold in every run of this call. Those on the stream become nodes (docs/circuits.md#hooks).
    corrupt_hooks : Hook, list of Hook or PrecomputeContext, optional
        They corrupt the embedding of the corrupt prompts, as `noise` on "post_tok_embeddings" does.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        Along `size`: the circuit's mean metric, on a scale on which the corrupt prompts have 0 and the clean ones 1.
        The coordinate `score` holds that mean itself, and `kept` the number of edges that were not dropped.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> clean, corrupt = "John and Mary met, and John gave a cake to", "John and Mary met, and Mary gave a cake to"
    >>> metric = wb.logit_diff(" Mary", " John")
    >>> edges = wb.edge_attribution(model, clean, corrupt, metric=metric)
    >>> wb.faithfulness(model, clean, corrupt, edges, metric=metric, sizes=[0, len(edges)]).values.round(2).tolist()
    [0.0, 1.0]
    """
    top_edges(edges, 0)  # it refuses what holds no edges
    total = max(1, edges.sizes["edge"])
    usual = np.unique(np.geomspace(min(10, total), total, _USUAL_SIZES).round().astype(int))
    listed = list(integers(sizes, "sizes") or usual)
    with Session(model, corrupt_hooks, client, batch_tokens, progress, precision, outer_hooks=hooks) as session:
        task = Task(session, metric, Pairing.of(session, clean, corrupt, metric, align), graph_of(session))
        task = with_features_of(task, features, edges)
        # Which heads a receiver feeds is in the attributes, which the user's arithmetic may have dropped.
        ranked = summed(edges).assign_attrs(task.graph.attrs)
        chosen = [top_edges(ranked, size) for size in listed]
        means = _circuit_scores(task, list(map(task.graph.find, chosen)), rest, align).mean(1, dtype=np.float64)
        of_clean, of_corrupt, scores = means[0], means[1], means[2:]
        if np.isclose(of_clean, of_corrupt, rtol=1e-5, atol=0):
            raise ValueError(
                f"The clean and the corrupt prompts both have a mean metric of {of_clean:.6g}, so there is no effect "
                "to recover. Check the metric and the pairs, or use wb.circuit_score."
            )
        coords = {"size": listed, "kept": ("size", [each.sizes["edge"] for each in chosen]), "score": ("size", scores)}
        recovered = ((scores - of_corrupt) / (of_clean - of_corrupt)).astype(np.float32) + 0  # never -0
        array = xr.DataArray(recovered, coords | {"clean": of_clean, "corrupt": of_corrupt}, "size")
        return _marked(task, array, metric=task.pairing.scorer.name, rest=rest, align=align).rename("faithfulness")


def _require_method(method: str, steps: int | None, edges: Any, has_positions: bool) -> None:
    if method not in ("attribution", "exact"):
        raise ValueError(f"`method` is 'attribution' or 'exact', not {method!r}.")
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1):
        raise ValueError(f"`steps` is a count of integrated-gradient steps, from 1, and not {steps!r}.")
    if method == "exact" and (edges is None or steps is not None or has_positions):
        raise ValueError("method='exact' patches the given `edges` at all positions. It takes no steps or positions.")
    if method == "attribution" and edges is not None:
        raise ValueError("Attribution scores all edges at once. `edges` goes with method='exact'.")


def _circuit_scores(task: Task, circuits: Sequence[Edges], rest: Rest, align: Align) -> np.ndarray:
    """(clean and corrupt and each circuit, sample)."""
    if rest not in ("corrupt", "mean"):
        raise ValueError(f"`rest` is 'corrupt' or 'mean', not {rest!r}.")
    require_one_question(task.pairing.pairs, task.pairing.scorer.name)
    means = None
    if rest == "mean":
        first, task = task.halves()
        means = Means.of(first, from_end=align is not None)
    vectors = 2 * len(task.graph.receivers) + max(len(np.unique(circuit.senders)) for circuit in circuits)
    kept = vectors * task.graph.hidden
    measure = Measure("circuit", Circuits(circuits, means), kept, whole_rows=rest == "mean", on_clean=True)
    return task.measure(measure).scores


def _marked(task: Task, array: xr.DataArray, **attrs: Any) -> xr.DataArray:
    given = {name: value for name, value in attrs.items() if value is not None}
    return task.session.marked(array.rename(task.pairing.scorer.name).assign_attrs(given))
