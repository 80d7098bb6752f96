"""Where a circuit's nodes and edges lie on the page. A figure and a panel's view are both drawn from this.

The embedding is at the bottom and the logits are at the top. A head keeps its column as the circuit grows, and the MLPs
have a column of their own. Lengths are in pixels, with y running downwards.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..graphs import nodes_fed

NODE_WIDTH, NODE_HEIGHT = 38, 16

_COLUMNS, _COLUMN_WIDTH, _MARGIN = 12, 43, 62  # the rows' names stand in the margin
_MLP_COLUMN = _COLUMNS + 0.2
_LONGEST_NAME = 40
_PORTS = {"q": -11, "k": 0, "v": 11}  # where an edge enters a head
_PARTS_OF_A_LAYER = ("mixer", "kv", "head", "mlp")
_IN_A_LAYER = re.compile(r"(kv|head|mixer|mlp) (\d+)(?:\.(\d+))?")
_IN_A_GROUP = re.compile(r"(feature) (.+) (\d+)|(error|rest|edit) (.+)", re.DOTALL)


@dataclass(frozen=True)
class Node:
    """`kind` is the first word of its name. `index` is the number of a head, a KV head or a feature.

    A node whose name tells no layer has a `group`: its dictionary's name, or the place of an edit of the stream.
    """

    name: str
    kind: str
    label: str
    layer: int | None = None
    index: int | None = None
    group: str | None = None

    @property
    def rounding(self) -> int:
        """The radius of its corners, which sets features apart."""
        return NODE_HEIGHT // 2 if self.kind == "feature" else 3

    @classmethod
    def named(cls, name: str) -> Node:
        if name in ("embed", "logits"):
            return cls(name, name, name)
        if (found := _IN_A_LAYER.fullmatch(name)) and (found[1] in ("kv", "head")) != (found[3] is None):
            label = name.removeprefix("head ").replace("kv ", "kv").replace("mixer", "mix")
            return cls(name, found[1], label, int(found[2]), None if found[3] is None else int(found[3]))
        if (found := _IN_A_GROUP.fullmatch(name)) and found[1]:
            return cls(name, "feature", found[3], index=int(found[3]), group=found[2])
        if found:
            return cls(name, found[4], found[4], group=found[5])
        raise ValueError(f'{name!r} is no node of a circuit. They have names like "embed", "head 9.9" and "mlp 3".')


@dataclass(frozen=True)
class Graph:
    """A circuit, laid out. `places` has the centre of each node, and `rows` each name in the margin with its y.

    A line joins the two nodes in `ends` along the cubic Bézier curve of its four points in `curves`. There is one for
    each edge, and after these a link from each KV head or mixer to the heads that read it. `strengths` run from 0 to 1.
    `tints` run from -1 to 1, by the sum of the edges that leave each node.
    """

    nodes: list[Node]
    places: np.ndarray
    rows: list[tuple[str, float]]
    ends: np.ndarray
    curves: np.ndarray
    strengths: np.ndarray
    tints: np.ndarray
    width: float
    height: float
    node_size: tuple[int, int] = NODE_WIDTH, NODE_HEIGHT

    @property
    def line_widths(self) -> np.ndarray:
        return 0.4 + 4.6 * self.strengths**0.65

    @property
    def opacities(self) -> np.ndarray:
        """The more edges there are, the fainter the weak ones, so that the strong ones still stand out."""
        faintest = np.clip(4 / math.sqrt(len(self.ends) or 1), 0.1, 0.5)
        return faintest + (0.9 - faintest) * self.strengths**0.5


def laid_out(edges: xr.DataArray) -> Graph:
    """`edges` has one dim, and no NaN."""
    senders, receivers = (edges[end].values.tolist() for end in ("sender", "receiver"))
    fed = {receiver: nodes_fed(receiver, edges.attrs) for receiver in receivers}
    entered = {to: _entered(to, is_shared=len(heads) > 1) for to, heads in fed.items()}
    lines = [(sender, entered[to]) for sender, to in zip(senders, receivers, strict=True)]
    ports = [_PORTS[to[-1]] if to.startswith("head ") else 0 for to in receivers]
    names = dict.fromkeys(["embed", "logits", *itertools.chain(*lines)])
    links = dict.fromkeys(
        (hub, head) for to, hub in entered.items() for head in fed[to] if head != hub and head in names
    )
    nodes, number = list(map(Node.named, names)), {name: at for at, name in enumerate(names)}
    ends = np.array([[number[name] for name in line] for line in (*lines, *links)], int).reshape(-1, 2)
    places, rows = _placed(nodes, _depths(nodes, ends))
    scores = _scaled(np.pad(edges.values.astype(float), (0, len(links))))
    totals = _scaled(np.bincount(ends[:, 0], scores, len(nodes)))
    curves = _curves(places[ends[:, 0]], places[ends[:, 1]], np.pad(ports, (0, len(links))))
    width, height = _x(_MLP_COLUMN) + 50, float(places[:, 1].max()) + NODE_HEIGHT
    return Graph(nodes, places, rows, ends, curves, abs(scores), np.sign(totals) * np.sqrt(abs(totals)), width, height)


def _entered(receiver: str, is_shared: bool) -> str:
    """The node at which an edge to this receiver ends."""
    return f"{'kv' if is_shared else 'head'} {receiver.split()[1]}" if receiver.startswith("head ") else receiver


def _scaled(values: np.ndarray) -> np.ndarray:
    """From -1 to 1."""
    return (values / (abs(values[np.isfinite(values)]).max(initial=0) or 1)).clip(-1, 1)


def _depths(nodes: Sequence[Node], ends: np.ndarray) -> list[tuple[float, int]]:
    """A key for each node, which rises along every edge. A group comes just after the last node that feeds it."""
    feeding: dict[str | None, set[int]] = defaultdict(set)
    for sender, receiver in ends.tolist():
        if nodes[sender].group != nodes[receiver].group:
            feeding[nodes[receiver].group].add(sender)

    @functools.cache
    def of_group(name: str) -> tuple[float, int]:
        part, steps = max((depth(nodes[sender]) for sender in feeding[name]), default=(-1, 0))
        return part, steps + 1

    def depth(node: Node) -> tuple[float, int]:
        if node.group is not None:
            return of_group(node.group)
        if node.layer is None:
            return -1 if node.kind == "embed" else math.inf, 0
        return len(_PARTS_OF_A_LAYER) * node.layer + _PARTS_OF_A_LAYER.index(node.kind), 0

    return list(map(depth, nodes))


def _placed(nodes: Sequence[Node], depths: Sequence[tuple[float, int]]) -> tuple[np.ndarray, list[tuple[str, float]]]:
    """The nodes of one depth share a row, or as many rows as they need."""
    groups = defaultdict(list)
    for at in sorted(range(len(nodes)), key=lambda at: (nodes[at].index is None, nodes[at].index, nodes[at].name)):
        groups[depths[at], nodes[at].group or ""].append(at)
    heads = 4 * math.ceil((1 + max((node.index or 0 for node in nodes if node.kind == "head"), default=0)) / 4)
    gap = float(np.clip(620 / len(groups), 24, 46))
    places, named, y = np.zeros((len(nodes), 2)), {}, NODE_HEIGHT - gap
    for key in sorted(groups, reverse=True):
        first, count = nodes[groups[key][0]], math.ceil(len(groups[key]) / _COLUMNS)
        y += gap * (1.5 if first.group else 1)
        for offset, row in enumerate(np.array_split(groups[key], count)):
            places[row, 0] = _x(_columns([nodes[at] for at in row], heads if count == 1 else None))
            places[row, 1] = y + offset * (NODE_HEIGHT + 6)
        name = first.group if first.layer is None else f"layer {first.layer}"
        if name is not None and (name not in named or first.kind == "head"):
            named[name] = y - NODE_HEIGHT * bool(first.group)  # such a name is too long for the margin
        y += (count - 1) * (NODE_HEIGHT + 6) + gap / 2 * bool(first.group)
    return places, [(name[:_LONGEST_NAME] + "…" * (len(name) > _LONGEST_NAME), y) for name, y in named.items()]


def _columns(row: Sequence[Node], heads: int | None) -> np.ndarray:
    """Heads stand by their number among `heads`, pushed apart where they would touch. Others are spread evenly."""
    if row[0].kind == "mlp":
        return np.array([_MLP_COLUMN])
    order = np.arange(len(row))
    if row[0].kind != "head" or heads is None:
        return (order + 0.5) * _COLUMNS / len(row) - 0.5
    wanted = (np.array([node.index for node in row]) + 0.5) * _COLUMNS / heads - 0.5
    return np.maximum.accumulate(wanted - order).clip(0, _COLUMNS - len(row)) + order


def _x[Columns: (float, np.ndarray)](columns: Columns) -> Columns:
    return _MARGIN + (columns + 0.5) * _COLUMN_WIDTH


def _curves(senders: np.ndarray, receivers: np.ndarray, ports: np.ndarray) -> np.ndarray:
    """From the top of a sender to the bottom of a receiver. Within a column a line bows, to pass the nodes between."""
    start, stop = senders - (0, NODE_HEIGHT / 2), receivers + np.stack([ports, np.full(len(ports), NODE_HEIGHT / 2)], 1)
    rise = start[:, 1] - stop[:, 1]
    bow = np.where((senders[:, 0] == receivers[:, 0]) & (rise > 46), np.minimum(28 + rise / 12, 62), 0)
    pull = np.where(bow > 0, 0.1, 0.4) * rise
    return np.stack([start, start + np.stack([bow, -pull], 1), stop + np.stack([bow, pull], 1), stop], 1)
