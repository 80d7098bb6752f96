"""The prompts that start in one pass, packed end to end without the tokens that are known already."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch

from ..engine.packing import Bank, Packing
from .continuation import Continuation, Piece
from .sharing import Path, Prefix


class Prefill:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.paths: list[Path] = []
        self.size = 0  # in tokens
        self.places: list[list[int]] = []  # for each piece, where in this pass its tokens after the held ones are
        self._place_of: dict[int, int] = {}
        self._early: set[int] = set()

    def known(self, text: Continuation, path: Path) -> tuple[int, int]:
        """How many first tokens of a prompt are held from earlier passes, and how many with those of this one."""
        held = known = max((prefix.stop for prefix in path.prefixes if prefix.states), default=0)
        while known < len(path.nodes) - 1 and path.nodes[known] in self._place_of:
            known += 1
        return held, known

    def has_room(self, text: Continuation, path: Path, usual: int, most: int) -> bool:
        """A prompt that shares its early layers with one that is in may fill the pass beyond its `usual` size."""
        has_twin = bool(path.early_nodes) and path.early_nodes[len(path.early_nodes) // 2] in self._early
        return self.size + len(text.ids) - self.known(text, path)[1] <= (most if has_twin else min(usual, most))

    def add(self, text: Continuation, path: Path) -> None:
        held, known = self.known(text, path)
        ids = text.ids[known:]
        own = range(self.size, self.size + len(ids))
        self.places.append([*(self._place_of[node] for node in path.nodes[held:known]), *own])
        self._place_of.update(zip(path.nodes[known:], own, strict=False))
        self._early.update(path.early_nodes)
        self.pieces.append(Piece(text, known, ids, len(ids) if text.scores_prompt else 1))
        self.paths.append(path)
        self.size += len(ids)

    def held_prefixes(self, index: int) -> list[Prefix]:
        held = self.pieces[index].stop - len(self.places[index])
        return [prefix for prefix in self.paths[index].prefixes if prefix.stop <= held]

    def packing(self, earliest: Mapping[int, np.ndarray], device: torch.device) -> tuple[Packing, list[np.ndarray]]:
        """Attention for these prompts, and the slots of each. The bank is made of the prefixes that are held."""
        held = [self.held_prefixes(index) for index in range(len(self.pieces))]
        banked = list(dict.fromkeys(itertools.chain(*held)))
        starts = np.cumsum([0, *(prefix.stop - prefix.start for prefix in banked)])
        slots_of = {prefix: np.arange(*starts[i : i + 2]) for i, prefix in enumerate(banked)}
        slots = [
            np.concatenate([*map(slots_of.__getitem__, own), starts[-1] + np.array(places)])
            for own, places in zip(held, self.places, strict=True)
        ]
        counts, kinds = [len(piece.ids) for piece in self.pieces], [path.kind for path in self.paths]
        bank = Bank(int(starts[-1]), _Joined(banked))
        return Packing(slots, counts, bank, earliest, device, kinds), slots

    def twins(self) -> tuple[int, np.ndarray]:
        """In so many first blocks, each token has the values of the token of this pass at its entry."""
        blocks = min((path.early_blocks for path in self.paths if path.early_nodes), default=0)
        first: dict[int, int] = {}
        twins, top = np.arange(self.size), 0
        for piece, path in zip(self.pieces, self.paths, strict=True):
            for place, node in enumerate(path.early_nodes[piece.start :], top):
                twins[place] = first.setdefault(node, place)
            top += len(piece.ids)
        return blocks, twins


class _Joined(dict[int, tuple[torch.Tensor, torch.Tensor]]):
    """The states of several prefixes end to end. They are joined for one layer at a time, so never all held twice."""

    def __init__(self, prefixes: list[Prefix]) -> None:
        self._prefixes = prefixes

    def __missing__(self, layer: int) -> tuple[torch.Tensor, ...]:
        parts = zip(*(prefix.states[layer] for prefix in self._prefixes), strict=True)
        return tuple(torch.cat(states, 1)[None] for states in parts)
