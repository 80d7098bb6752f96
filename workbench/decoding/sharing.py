"""What several texts have in common, and so is computed once.

Two prompts share a token if they are equal up to it, and every hook does the same to both that far. Where hooks tell
them apart, they still share the layers below the first such hook.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.hook import Hook
from ..hooks.wiring import Wiring
from ..variables.names import V
from ..variables.variable import Point
from .continuation import Continuation

# A prefix that is held apart costs each step some operations in every layer. So it must spare the reading of so many
# keys, and be so long. A smaller one is computed once too, but copied into each text's own row of the cache.
LEAST_SPARED, LEAST_SPARED_ELSEWHERE, SHORTEST = 512, 8192, 16

_numbers = itertools.count()


@dataclass(eq=False)
class Prefix:
    """The keys and values (kv_heads, position, c) of some positions, by layer, held once for all texts with them."""

    start: int
    stop: int
    number: int = field(default_factory=_numbers.__next__)
    states: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Path:
    """A prompt's way through the tree of all prompts. Tokens with equal `nodes` have equal values everywhere."""

    nodes: Sequence[int] = ()
    prefixes: Sequence[Prefix] = ()
    kind: Hashable = None  # equal for texts that the hooks treat alike
    early_nodes: Sequence[int] = ()  # the same for the first `early_blocks` blocks
    early_blocks: int = 0

    @property
    def held(self) -> int:
        """How many positions lie in its prefixes."""
        return self.prefixes[-1].stop if self.prefixes else 0


def paths_of(
    texts: Sequence[Continuation], common: Wiring, blocks: int, most_rows: int, device: torch.device
) -> list[Path]:
    """For texts under the hooks of `common` and their own, in a model of so many blocks."""
    effects, first_block = _effects(texts, common, blocks)
    keys = [{place: key for place, (_, key) in own.items()} for own in effects]
    varying = {place for own in keys for place in own.keys() ^ keys[0].keys()}
    varying |= {place for own in keys for place, key in own.items() if keys[0].get(place) != key}
    early_blocks = min((first_block[place] for place in varying), default=0)
    nodes = list(_walks(texts, effects, keeps_records=True))
    alike = [{place: effect for place, effect in own.items() if place not in varying} for own in effects]
    early = _walks(texts, alike, keeps_records=False) if early_blocks else itertools.repeat(())
    users = Counter(node for own in nodes for node in own[:-1])  # a text reads its last token itself, for the logits
    prefixes: dict[int, Prefix] = {}
    least = LEAST_SPARED if device.type == "cpu" else LEAST_SPARED_ELSEWHERE

    def prefixes_of(own: list[int]) -> Iterator[Prefix]:
        start = stop = 0
        for count, run in itertools.groupby(own[:-1], users.get):
            stop += len(list(run))
            if stop - start >= SHORTEST and (stop - start) * (min(count or 0, max(2, most_rows)) - 1) >= least:
                yield prefixes.setdefault(own[stop - 1], Prefix(start, stop))
                start = stop

    return [
        Path(own, list(prefixes_of(own)), tuple(kind.items()), early_nodes, early_blocks)
        for own, kind, early_nodes in zip(nodes, keys, early, strict=False)
    ]


_Effects = dict[Hashable, tuple[np.ndarray, Hashable]]  # `Hook.effects` by the hook and its place in the order


def _effects(texts: Sequence[Continuation], common: Wiring, blocks: int) -> tuple[list[_Effects], dict[Hashable, int]]:
    """What the hooks do to each text, and the first block that each hook reaches."""
    effects: list[_Effects] = [{} for _ in texts]
    first_block: dict[Hashable, int] = {}
    members: dict[int, list[int]] = {}
    for index, text in enumerate(texts):
        members.setdefault(id(text.wiring) if text.wiring.sites else 0, []).append(index)
    for indices in members.values():
        rows, points = [texts[index].prompt.row for index in indices], dict[int, tuple[Hook, list[Point]]]()
        for point, hook in common.hooks() + texts[indices[0]].wiring.hooks():
            points.setdefault(id(hook), (hook, []))[1].append(point)
        for order, (hook, where) in enumerate(points.values()):
            place = order, id(hook), len(where)
            first_block[place] = min(_first_block(point, blocks) for point in where)
            for index, effect in zip(indices, hook.effects(rows), strict=True):
                effects[index][place] = effect
    return effects, first_block


def _first_block(point: Point, blocks: int) -> int:
    if point.layer is None:
        return blocks if point.variable.is_after_blocks else 0
    return point.layer + (point.variable == V.POST_MLP)


def _walks(texts: Sequence[Continuation], effects: Sequence[_Effects], keeps_records: bool) -> Iterator[list[int]]:
    """The nodes of each prompt. If their records are shared too, they must be of the same capture."""
    tree: dict[Hashable, int] = {}
    for text, own in zip(texts, effects, strict=True):
        node: Any = (text.layout, text if text.scores_prompt else None) if keeps_records else None
        keys = [(place, key) for place, (_, key) in own.items()]
        chosen = np.array([tokens for tokens, _ in own.values()], bool).reshape(len(own), len(text.ids)).T
        patterns, inverse = np.unique(chosen, axis=0, return_inverse=True)
        marks = [_number(tree, ("hooks", *itertools.compress(keys, pattern))) for pattern in patterns]
        steps = zip(text.ids, inverse.ravel().tolist(), strict=True)
        yield [node := _number(tree, (node, token, marks[pattern])) for token, pattern in steps]


def _number(table: dict[Hashable, int], key: Hashable) -> int:
    """Numbers are never used twice, since prompts that were added at different times meet in one pass."""
    return table.setdefault(key, next(_numbers))
