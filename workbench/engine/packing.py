"""Attention for a packed batch: each row attends to its own tokens, wherever their keys and values lie."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..anatomy.attention import Attention, InterfaceCall
from ..anatomy.taps import Steps
from ..inputs.rows import NO_SLOTS
from ..variables.names import V

# What one more call of the attention kernel costs, in the query-key pairs that it could score meanwhile.
_CALL_COST = {"cpu": 2_000}
_CALL_COST_ELSEWHERE = 1_000_000


@dataclass(frozen=True)
class Bank:
    size: int = 0
    states: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values (1 h size c) by layer


@dataclass
class _Group:
    """Neighbouring rows that share one call of the attention kernel, with a mask to keep them apart."""

    rows: list[tuple[np.ndarray, int]]  # slots, and how many of the last are queries
    queries: int
    keys: np.ndarray  # slots, ascending

    def mask(self, earliest: np.ndarray | None) -> np.ndarray | None:
        """(queries, keys), or None where plain causal attention does it."""
        limited = earliest is not None and any(earliest[len(slots) - 1] for slots, _ in self.rows)
        if len(self.rows) == 1 and self.queries == len(self.keys) and not limited:
            return None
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
        groups.append(_Group([(own, count)], count, own))
    return groups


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
        self._groups = _groups(slots, counts, _CALL_COST.get(device.type, _CALL_COST_ELSEWHERE), kinds)
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self._plans: dict[tuple[int, int | None, torch.device], list[tuple[slice | Tensor, Tensor | None]]] = {}
        # transformers passes a 4-D mask on as it is, so this stops it from building one. It takes no memory.
        self.placeholder_mask = torch.zeros((), device=device).expand(1, 1, size, size)

    @property
    def kept(self) -> Bank:
        return Bank(len(self.keep), self._states)

    def take_kept(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._states.pop(layer)

    def attend(self, layer: int, call: InterfaceCall, scores: Collection[str], by_steps: Steps) -> Tensor:
        """The weighted values (1 h n c). Where `scores` are to be read, no row may have known tokens."""
        placeholder = self.placeholder_mask
        if not isinstance(call.mask, Tensor) or call.mask.shape != placeholder.shape or _is_changed(call.mask):
            raise RuntimeError("attention makes a mask of its own")
        attention = call.unmasked()
        states = [attention.key, attention.value]
        if self.bank.size:
            states = [
                torch.cat([known, new], dim=2) for known, new in zip(self.bank.states[layer], states, strict=True)
            ]
        key, value = states
        if len(self.keep):
            self._states[layer] = key[:, :, self.keep], value[:, :, self.keep]
        if scores:
            rows = _SideBySide(attention, self._slots, self._earliest_seen(layer, call), scores)
            if (weighted := by_steps(rows)[0]) is not None:
                return weighted
        results, top = [], 0
        for group, (keys, mask) in zip(self._groups, self._plan(layer, call), strict=True):
            query = attention.query[:, :, top : (top := top + group.queries)]
            part = replace(
                attention, query=query, key=_take(key, keys), value=_take(value, keys), mask=mask, causal=mask is None
            )
            results.append(part.fused().transpose(1, 2))
        return torch.cat(results, dim=1).transpose(1, 2)

    def _earliest_seen(self, layer: int, call: InterfaceCall) -> np.ndarray | None:
        if (window := told_window(call)) is None:
            return self._earliest.get(layer)
        return np.maximum(np.arange(max(map(len, self._slots))) - window + 1, 0)

    def _plan(self, layer: int, call: InterfaceCall) -> list[tuple[slice | Tensor, Tensor | None]]:
        """Each group's keys and mask. Layers that see equally far share them."""
        kind = id(self._earliest.get(layer)), told_window(call), (device := call.query.device)
        if kind not in self._plans:
            earliest = self._earliest_seen(layer, call)
            masks = [group.mask(earliest) for group in self._groups]
            self._plans[kind] = [
                (_index(group.keys, device), None if mask is None else torch.from_numpy(mask).to(device)[None, None])
                for group, mask in zip(self._groups, masks, strict=True)
            ]
        return self._plans[kind]


class Keeping:
    """Attention for a plain batch of one row, by the model's own kernel. Its first `size` tokens become a bank."""

    def __init__(self, size: int) -> None:
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self.kept = Bank(size, self._states)

    def attend(self, layer: int, call: InterfaceCall, *_: object) -> Tensor:
        self._states[layer] = call.key[:, :, : self.kept.size].clone(), call.value[:, :, : self.kept.size].clone()
        return call.run()[0].transpose(1, 2)


class _SideBySide:
    """The steps of attention for packed rows. Scores are shown as (1 h n keys), with each row's own keys from 0."""

    def __init__(
        self, packed: Attention, slots: list[np.ndarray], earliest: np.ndarray | None, shown: Collection[str]
    ) -> None:
        lengths, device = np.array(list(map(len, slots))), packed.query.device
        at = np.arange(lengths.max())
        visible = (at <= at[:, None]) & (at >= (0 if earliest is None else earliest[at, None]))
        self._is_real, self._shown = torch.tensor(at < lengths[:, None], device=device), shown
        self._slots = torch.tensor(np.stack([np.resize(own, len(at)) for own in slots]), device=device)
        query, key, value = map(self._apart, (packed.query, packed.key, packed.value))
        self._rows = replace(packed, query=query, key=key, value=value, mask=torch.tensor(visible, device=device))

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
        return x.transpose(0, 1)[:, self._is_real][None]


def told_window(call: InterfaceCall) -> int | None:
    """Flash and flex attention are told the window, where the others find it in their mask."""
    return None if call.implementation in ("eager", "sdpa") else call.options.get("sliding_window")


def _is_changed(mask: Tensor) -> bool:
    # A move to another device fills the placeholder out, with its zeros.
    return any(mask.stride()[2:]) and (mask.is_cpu or bool(mask.any()))


def _index(slots: np.ndarray, device: torch.device) -> slice | Tensor:
    is_run = slots[-1] - slots[0] == len(slots) - 1
    return slice(slots[0], slots[-1] + 1) if is_run else torch.from_numpy(slots).to(device)


def _take(states: Tensor, index: slice | Tensor) -> Tensor:
    return states[:, :, index] if isinstance(index, slice) else states.index_select(2, index)
