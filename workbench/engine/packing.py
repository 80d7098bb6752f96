"""Attention for a packed batch: each row attends to its own tokens, wherever their keys and values lie."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..anatomy.attention import Attention, InterfaceCall
from ..anatomy.taps import Steps
from ..inputs.rows import NO_SLOTS
from ..transfers import to_device
from ..variables.names import V
from .placeholder import is_blank, placeholder_mask

# What one more call of the attention kernel costs, in the query-key pairs that it could score meanwhile.
_CALL_COST_ON_CPU = 2_000
_CALL_COST_ELSEWHERE = 1_000_000
_MOST_STACKED_KEYS = 32_768  # in one call, for which they are copied


@dataclass(frozen=True)
class Bank:
    size: int = 0
    states: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values (1 h size c) by layer


@dataclass
class _Group:
    """Neighbouring rows that the attention kernel gets as one sequence, with a mask to keep them apart."""

    rows: list[tuple[np.ndarray, int]]  # slots, and how many of the last are queries
    queries: int
    keys: np.ndarray  # slots, ascending
    top: int  # its first query among those of the batch

    def is_causal(self, earliest: np.ndarray | None) -> bool:
        """Whether plain causal attention does it, with no mask."""
        return len(self.rows) == 1 and self.queries == len(self.keys) and not self._is_limited(earliest)

    def _is_limited(self, earliest: np.ndarray | None) -> bool:
        return earliest is not None and any(earliest[len(slots) - 1] for slots, _ in self.rows)

    def mask(self, earliest: np.ndarray | None) -> np.ndarray:
        """(queries, keys)."""
        limited = self._is_limited(earliest)
        mask, top = np.zeros((self.queries, len(self.keys)), bool), 0
        for slots, count in self.rows:
            visible = np.tri(count, len(slots), len(slots) - count, bool)
            if limited and earliest is not None:
                visible &= np.arange(len(slots)) >= earliest[len(slots) - count : len(slots), None]
            mask[top : top + count, np.searchsorted(self.keys, slots)] = visible
            top += count
        return mask


def _groups(slots: list[np.ndarray], counts: list[int], call_cost: int, kinds: Sequence[Hashable]) -> list[_Group]:
    groups: list[_Group] = []
    for row, (own, count) in enumerate(zip(slots, counts, strict=True)):
        if groups and not (kinds and kinds[row] != kinds[row - 1]):
            last = groups[-1]
            keys = np.union1d(last.keys, own)
            wasted = (last.queries + count) * len(keys) - last.queries * len(last.keys) - count * len(own)
            if wasted < call_cost + 8 * (len(own) - count):  # a call of its own also gathers the known keys again
                last.rows.append((own, count))
                last.queries, last.keys = last.queries + count, keys
                continue
        groups.append(_Group([(own, count)], count, own, groups[-1].top + groups[-1].queries if groups else 0))
    return groups


def _stacks(groups: list[_Group], earliest: np.ndarray | None) -> list[list[_Group]]:
    """Groups of similar size, which a GPU gets in one call as the rows of a padded batch."""
    stacks: list[list[_Group]] = []
    queries = needed = 0
    for group in sorted(groups, key=lambda group: (group.is_causal(earliest), len(group.keys), group.queries)):
        queries, needed = max(queries, group.queries), needed + group.queries * len(group.keys)
        if stacks and stacks[-1][0].is_causal(earliest) == group.is_causal(earliest):
            keys = (len(stacks[-1]) + 1) * len(group.keys)
            if keys <= _MOST_STACKED_KEYS and queries * keys - needed < _CALL_COST_ELSEWHERE:
                stacks[-1].append(group)
                continue
        stacks.append([group])
        queries, needed = group.queries, group.queries * len(group.keys)
    return stacks


class _Plan:
    """The calls of the attention kernel for one packed batch, each on a stack of groups."""

    def __init__(self, stacks: list[list[_Group]], earliest: np.ndarray | None, device: torch.device) -> None:
        self._calls: list[tuple[int, slice | Tensor, slice | Tensor, Tensor | None]] = []
        places, done = np.empty(sum(group.queries for stack in stacks for group in stack), int), 0
        for stack in stacks:
            height, width = max(group.queries for group in stack), max(len(group.keys) for group in stack)
            # A group is padded with its own tokens, so that it cannot get another's NaN.
            queries = np.concatenate([group.top + np.arange(height) % group.queries for group in stack])
            keys = np.concatenate([np.resize(group.keys, width) for group in stack])
            mask = None if stack[0].is_causal(earliest) else to_device(_masks(stack, earliest, height, width), device)
            self._calls.append((len(stack), as_index(queries, device), as_index(keys, device), mask))
            for group in stack:
                places[group.top : group.top + group.queries] = done + np.arange(group.queries)
                done += height
        self._places = as_index(places, device)  # of each query's result, among those of all calls

    def run(self, packed: Attention) -> Tensor:
        results = []
        for count, queries, keys, mask in self._calls:
            query, key, value = (
                _stacked(x, index, count)
                for x, index in ((packed.query, queries), (packed.key, keys), (packed.value, keys))
            )
            part = replace(packed, query=query, key=key, value=value, mask=mask, causal=mask is None)
            results.append(part.fused().transpose(1, 2).flatten(0, 1))
        return torch.cat(results)[None, self._places].transpose(1, 2)


def _masks(stack: list[_Group], earliest: np.ndarray | None, height: int, width: int) -> np.ndarray:
    masks = np.zeros((len(stack), 1, height, width), bool)
    for mask, group in zip(masks[:, 0], stack, strict=True):
        mask[: group.queries, : len(group.keys)] = group.mask(earliest)
        mask[group.queries :, 0] = True  # a query that sees nothing would give NaN
    return masks


class Packing:
    """Attention for a packed batch. Set `keep` to the slots whose keys and values `kept` should hold afterwards."""

    def __init__(
        self,
        slots: list[np.ndarray],
        counts: list[int],
        bank: Bank,
        earliest: Mapping[int, np.ndarray],
        device: torch.device,
        kinds: Sequence[Hashable] = (),
    ) -> None:
        """Each row has `slots` for all its tokens, of which the last `counts` are in the batch.

        Rows of different `kinds` share no call of the kernel, where a mask would not stop NaN.
        """
        self.bank, self.keep = bank, NO_SLOTS
        self._slots, self._earliest, size = slots, earliest, sum(counts)
        # Elsewhere, stacking saves the calls, and rows join only to read the same keys.
        self._groups = _groups(slots, counts, _CALL_COST_ON_CPU if device.type == "cpu" else 0, kinds)
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self._plans: dict[tuple[int, int | None, torch.device], _Plan] = {}
        self.placeholder_mask = placeholder_mask(1, size, device)

    @property
    def kept(self) -> Bank:
        return Bank(len(self.keep), self._states)

    def take_kept(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._states.pop(layer)

    def attend(self, layer: int, call: InterfaceCall, scores: Collection[str], by_steps: Steps) -> Tensor:
        """The weighted values (1 h n c). Where `scores` are to be read, no row may have known tokens."""
        placeholder = self.placeholder_mask
        if not isinstance(call.mask, Tensor) or call.mask.shape != placeholder.shape or not is_blank(call.mask):
            raise RuntimeError("attention makes a mask of its own")
        attention = call.unmasked()
        states = [attention.key, attention.value]
        if self.bank.size:
            states = [
                torch.cat([known, new], dim=2) for known, new in zip(self.bank.states[layer], states, strict=True)
            ]
        key, value = states
        if len(self.keep):
            kept = to_device(self.keep, key.device)
            self._states[layer] = key[:, :, kept], value[:, :, kept]

        def usual() -> Tensor:
            return self._plan(layer, call).run(replace(attention, key=key, value=value))

        if scores:
            rows = _SideBySide(attention, self._slots, self._earliest_seen(layer, call), scores)
            if (weighted := by_steps(rows, usual)[0]) is not None:
                return weighted
        return usual()

    def _earliest_seen(self, layer: int, call: InterfaceCall) -> np.ndarray | None:
        if (window := told_window(call)) is None:
            return self._earliest.get(layer)
        return np.maximum(np.arange(max(map(len, self._slots))) - window + 1, 0)

    def _plan(self, layer: int, call: InterfaceCall) -> _Plan:
        """Layers that see equally far share one."""
        kind = id(self._earliest.get(layer)), told_window(call), (device := call.query.device)
        if kind not in self._plans:
            earliest = self._earliest_seen(layer, call)
            stacks = [[group] for group in self._groups] if device.type == "cpu" else _stacks(self._groups, earliest)
            self._plans[kind] = _Plan(stacks, earliest, device)
        return self._plans[kind]


class Keeping:
    """Attention for a plain batch of one prompt, by the model's own kernel. Its first `size` tokens become a bank."""

    def __init__(self, size: int) -> None:
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self.kept = Bank(size, self._states)

    def attend(self, layer: int, call: InterfaceCall, *_: object) -> Tensor:
        self._states[layer] = call.key[:1, :, : self.kept.size].clone(), call.value[:1, :, : self.kept.size].clone()
        return call.run()[0].transpose(1, 2)


class _SideBySide:
    """The steps of attention for packed rows. Scores are shown as (1 h n keys), with each row's own keys from 0."""

    def __init__(
        self, packed: Attention, slots: list[np.ndarray], earliest: np.ndarray | None, shown: Collection[str]
    ) -> None:
        lengths, device = np.array(list(map(len, slots))), packed.query.device
        at = np.arange(lengths.max())
        visible = (at <= at[:, None]) & (at >= (0 if earliest is None else earliest[at, None]))
        self._real, self._shown = to_device(np.stack(np.nonzero(at < lengths[:, None])), device), shown
        self._slots = to_device(np.stack([np.resize(own, len(at)) for own in slots]), device)
        query, key, value = map(self._apart, (packed.query, packed.key, packed.value))
        self._rows = replace(packed, query=query, key=key, value=value, mask=to_device(visible, device))

    def pattern(self, visit: Callable[[V, Tensor], Tensor]) -> Tensor:
        def visit_packed(variable: V, x: Tensor) -> Tensor:
            if variable not in self._shown:
                return x
            result = visit(variable, packed := self._together(x))
            return x if result is packed else self._apart(result)

        return self._rows.pattern(visit_packed)

    def weigh(self, probs: Tensor) -> Tensor:
        return self._together(self._rows.weigh(probs))

    def _apart(self, x: Tensor) -> Tensor:
        return x[0][:, self._slots].transpose(0, 1)

    def _together(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1)[:, self._real[0], self._real[1]][None]


def told_window(call: InterfaceCall) -> int | None:
    """Flash and flex attention are told the window, where the others find it in their mask."""
    return None if call.implementation in ("eager", "sdpa") else call.options.get("sliding_window")


def as_index(slots: np.ndarray, device: torch.device) -> slice | Tensor:
    """A slice where they are consecutive, so that nothing is copied."""
    return slice(slots[0], slots[-1] + 1) if (np.diff(slots) == 1).all() else to_device(slots, device)


def _stacked(states: Tensor, index: slice | Tensor, count: int) -> Tensor:
    """Some tokens of (1 h n c) states, as `count` rows."""
    taken = states[:, :, index] if isinstance(index, slice) else states.index_select(2, index)
    return taken if count == 1 else taken[0].unflatten(1, (count, -1)).transpose(0, 1)
