"""The KV cache of many texts: a row for each text's own tokens, with room ahead, beside their shared prefixes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..anatomy.attention import InterfaceCall
from ..anatomy.taps import Steps
from ..transfers import to_device
from .continuation import Continuation, Piece
from .prefill import Prefill
from .sharing import Path, Prefix
from .step_attention import FixedStepAttention, StepAttention

# Positions of room at the least. Beyond that a row grows by half, as most texts end far short of `most`.
_AHEAD_ON_CPU, _AHEAD_ELSEWHERE = 32, 256


class SharedCache:
    """Rows have no gaps, so a step reads the first few of them as they lie. Unused room holds zeros."""

    def __init__(self, earliest: Mapping[int, np.ndarray], device: torch.device) -> None:
        self.earliest, self.device = earliest, device
        self.texts: list[Continuation] = []  # by row
        self.paths: dict[Continuation, Path] = {}
        self._states: dict[int, list[Tensor]] = {}  # keys and values (row, kv_heads, position, c) by layer
        self.room = 0, 0  # rows and positions
        self.moves = 0  # how often the room has changed, and so the keys and values have moved

    def admit(self, text: Continuation, path: Path) -> None:
        self.texts.append(text)
        self.paths[text] = path

    def release(self, text: Continuation) -> None:
        """The last row moves into the gap. What it leaves is cleared, since a masked NaN would still spread."""
        row, last = self.texts.index(text), len(self.texts) - 1
        self.texts[row] = self.texts[last]
        del self.texts[last], self.paths[text]
        for states in (x for pair in self._states.values() for x in pair if last < len(x)):
            states[row] = states[last]
            states[last] = 0

    def make_room(self, stops: Mapping[Continuation, int]) -> None:
        """For each text up to its position in `stops`."""
        rows, length = len(self.texts), max(stop - self.paths[text].held for text, stop in stops.items())
        if rows > self.room[0] or length > self.room[1]:
            longest = max(text.longest - path.held for text, path in self.paths.items())
            more = rows + rows // 2 if self.room[0] and rows > self.room[0] else rows  # they come one by one
            ahead = max(_AHEAD_ON_CPU if self.device.type == "cpu" else _AHEAD_ELSEWHERE, length // 2)
            self.room, self.moves = (more, max(length, min(longest, length + ahead))), self.moves + 1

    def states(self, layer: int, call: InterfaceCall) -> list[Tensor]:
        """Made when a layer is first met, since only then are its sizes known."""
        rows, length = self.room
        old = self._states.get(layer)
        if old is None or (len(old[0]), old[0].shape[2]) != self.room:
            self._states[layer] = [x.new_zeros(rows, x.shape[1], length, x.shape[3]) for x in (call.key, call.value)]
            for new, kept in zip(self._states[layer], old or (), strict=False):
                new[: len(kept), :, : kept.shape[2]] = kept[:rows, :, :length]
        return self._states[layer]


class CachedAttention:
    """Attention for one pass, which writes its keys and values into the cache.

    The pass has `steps` for the cache's first rows, or a `prefill`, or both packed into one row with the steps first.
    """

    def __init__(self, cache: SharedCache, steps: Sequence[Piece], prefill: Prefill | None) -> None:
        self._cache, self._count = cache, len(steps)
        paths = [cache.paths[piece.text] for piece in steps]
        self._steps = StepAttention(steps, paths, cache.earliest) if steps else None
        self._prompts = None if prefill is None else _PromptAttention(cache, prefill)

    def attend(self, layer: int, call: InterfaceCall, scores: Collection[str], by_steps: Steps) -> Tensor:
        states = self._cache.states(layer, call)
        if self._prompts is None:
            assert self._steps is not None
            return self._steps.attend(layer, call, states, by_steps if scores else None)
        if self._steps is None:
            return self._prompts.attend(layer, call, states, scores, by_steps)
        parts = {name: getattr(call, name) for name in ("query", "key", "value")}
        stacked = replace(call, **{name: x[:, :, : self._count].transpose(0, 2) for name, x in parts.items()})
        packed = replace(call, **{name: x[:, :, self._count :] for name, x in parts.items()})
        first = self._steps.attend(layer, stacked, states, None).transpose(0, 2)
        return torch.cat([first, self._prompts.attend(layer, packed, states, scores, by_steps)], 2)


class FixedAttention:
    """Attention for a pass that can be replayed, with one token at `positions` (b 1) for each of the first rows."""

    def __init__(self, cache: SharedCache, positions: Tensor) -> None:
        self._cache = cache
        self._steps = FixedStepAttention(positions, cache.paths[cache.texts[0]], cache.earliest)

    def attend(self, layer: int, call: InterfaceCall, *_: object) -> Tensor:
        return self._steps.attend(layer, call, self._cache.states(layer, call))


class _PromptAttention:
    def __init__(self, cache: SharedCache, prefill: Prefill) -> None:
        self._packing, slots = prefill.packing(cache.earliest, cache.device)
        fresh: dict[Prefix, np.ndarray] = {}
        for path, own in zip(prefill.paths, slots, strict=True):
            fresh |= {prefix: own[prefix.start : prefix.stop] for prefix in path.prefixes if not prefix.states}
        own_slots = [own[path.held :] for path, own in zip(prefill.paths, slots, strict=True)]
        self._fresh, self._sizes = list(fresh), [*map(len, fresh.values()), sum(map(len, own_slots))]
        self._packing.keep = np.concatenate([*fresh.values(), *own_slots])
        rows = np.repeat([cache.texts.index(piece.text) for piece in prefill.pieces], list(map(len, own_slots)))
        columns = np.concatenate([np.arange(len(own)) for own in own_slots])
        self._places = to_device(np.stack([rows, columns]), cache.device)

    def attend(
        self, layer: int, call: InterfaceCall, states: list[Tensor], scores: Collection[str], by_steps: Steps
    ) -> Tensor:
        weighted = self._packing.attend(layer, replace(call, mask=self._packing.placeholder_mask), scores, by_steps)
        keys, values = (x[0].split(self._sizes, 1) for x in self._packing.take_kept(layer))
        for prefix, key, value in zip(self._fresh, keys, values, strict=False):
            prefix.states[layer] = key.clone(), value.clone()
        rows, columns = self._places.to(call.key.device)
        for held, new in zip(states, (keys[-1], values[-1]), strict=True):
            held[rows, :, columns] = new.transpose(0, 1)
        return weighted
