"""A model's graph as the names of its edges give it: which node an edge enters, and which edges form a circuit.

It needs no model, so a picture of a saved circuit shows the very edges that `faithfulness` scored.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

_HEAD_INPUT = re.compile(r"head (\d+)\.(\d+) ([qkv])")


def top_edges(edges: xr.DataArray, size: int | Sequence[int]) -> xr.DataArray:
    """Take the circuit of a size: the strongest edges, less those that lie on no path from the embedding to the logits.

    Parameters
    ----------
    edges
        The result of `wb.edge_attribution`, or a selection from it. Scores by position are summed for the ranking.
    size
        How many edges to take by their magnitude, before those that lead nowhere are dropped. NaN is never taken.
        A list of sizes gives all their circuits in one array, which panels show with a slider.

    Returns
    -------
    xarray.DataArray
        At most `size` of the edges, the strongest first. For a list it has the dim `size` too, and NaN where an
        edge is not in that circuit.

    Examples
    --------
    >>> import xarray as xr
    >>> ends = {"sender": ["embed", "mlp 0", "embed"], "receiver": ["mlp 0", "logits", "mlp 1"]}
    >>> edges = xr.DataArray([1.0, -2.0, 3.0], {name: ("edge", x) for name, x in ends.items()}, "edge")
    >>> wb.top_edges(edges, 3)["receiver"].values.tolist()
    ['logits', 'mlp 0']
    """
    if not isinstance(edges, xr.DataArray) or "edge" not in edges.dims or not {"sender", "receiver"} <= {*edges.coords}:
        raise TypeError("edges must be the result of wb.edge_attribution, or a selection from it along edge.")
    scores = summed(edges)
    sizes = np.ravel(size).tolist()
    if not sizes or not all(type(each) is int and each >= 0 for each in sizes):
        raise ValueError(f"size is a whole number of edges, or a list of one or more, so it cannot be {size!r}.")
    strengths = abs(scores.values)
    ranked = np.argsort(-strengths, kind="stable")[: np.count_nonzero(~np.isnan(strengths))]
    circuits = [ranked[:each][_on_a_path(edges, ranked[:each])] for each in sizes]
    largest = max(circuits, key=len)  # it holds all the others
    if not np.ndim(size):
        return edges.isel(edge=largest)
    is_in = xr.DataArray([np.isin(largest, circuit) for circuit in circuits], {"size": sizes}, ["size", "edge"])
    return edges.isel(edge=largest).where(is_in).transpose("size", ...)


def summed(edges: xr.DataArray) -> xr.DataArray:
    """One score for each edge. Those of its positions add up, while those along any other dim do not."""
    if others := [dim for dim in edges.dims if dim not in ("edge", "position")]:
        raise ValueError(f"These edges have a score for each {others[0]}. Pick one first, with .sel({others[0]}=...).")
    return edges.sum("position", min_count=1, keep_attrs=True) if "position" in edges.dims else edges


def nodes_fed(receiver: str, attrs: Mapping[Any, Any]) -> list[str]:
    """The nodes that read a receiver. The keys and values of one KV head serve a whole group of heads."""
    if receiver.startswith("mixer ") and "heads" in attrs:  # attention may read as one, and still write head by head
        layer = int(receiver.removeprefix("mixer "))
        return [f"head {layer}.{each}" for each in range(int(np.atleast_1d(attrs["heads"])[layer]))] or [receiver]
    if (head := _HEAD_INPUT.fullmatch(receiver)) is None:
        return [receiver]
    layer, index, sizes = int(head[1]), int(head[2]), attrs.get("group_size", 1)
    group = 1 if head[3] == "q" else int(sizes[layer] if np.ndim(sizes) else sizes)
    return [f"head {layer}.{each}" for each in range(index * group, (index + 1) * group)]


def _on_a_path(edges: xr.DataArray, chosen: np.ndarray) -> np.ndarray:
    """A mask of the `chosen` edges. Those with a loose end are dropped, again and again until none has one."""
    sender_of, senders = pd.factorize(edges["sender"].values[chosen])
    receiver_of, receivers = pd.factorize(edges["receiver"].values[chosen])
    fed = [nodes_fed(receiver, edges.attrs) for receiver in receivers]
    kept = np.ones(len(chosen), bool)
    while True:
        reached = {"embed"}.union(*(fed[at] for at in np.unique(receiver_of[kept])))
        heard = {"logits", *senders[np.unique(sender_of[kept])]}
        has_input = np.array([name in reached for name in senders], bool)
        has_output = np.array([not heard.isdisjoint(nodes) for nodes in fed], bool)
        if (still := kept & has_input[sender_of] & has_output[receiver_of]).sum() == kept.sum():
            return kept
        kept = still
