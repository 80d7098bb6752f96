"""Lay rows of tokens out for one forward pass, with no padding.

A plain batch stacks rows of one length. A packed batch puts rows of any length end to end, as one long row. All but
attention treats each token alone, so the model's own blocks can run on that; attention is then done here, row by row.

A packed row may leave out its first tokens, if their keys and values are known from another row of the batch or from
a *bank* kept from an earlier pass. Every token, in the bank or the batch, has a *slot*: the bank's come first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.attention import InterfaceCall
from ..hooks.tokens import Tokens
from ..inputs.rows import NO_SLOTS, Row

# What one more call of the attention kernel costs, in the query-key pairs that it could score meanwhile.
_CALL_COST = {"cpu": 2_000}
_CALL_COST_ELSEWHERE = 1_000_000


@dataclass(frozen=True)
class Bank:
    size: int = 0
    states: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values (1 h size c) by layer


@dataclass
class Batch:
    rows: Sequence[Row]
    tokens: Tokens
    slots: list[np.ndarray]  # of each row's every position
    packing: "Packing | None" = None
    extras: Mapping[str, Any] = field(default_factory=dict)


def plain_batch(rows: Sequence[Row], device: torch.device) -> Batch:
    ids = np.stack([row.ids for row in rows])
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    tokens = _tokens(rows, ids, positions, lambda values: np.array(values)[:, None], device)
    extras = {
        name: torch.tensor(np.stack([row.extras[name] for row in rows]), device=device) for name in rows[0].extras
    }
    return Batch(rows, tokens, list(np.arange(ids.size).reshape(ids.shape)), extras=extras)


def packed_batch(rows: Sequence[Row], device: torch.device, bank: Bank, earliest: Mapping[int, np.ndarray]) -> Batch:
    """`earliest[layer][position]` is the first position that a query may see, in the layers that limit it."""
    counts = [len(row.ids) - len(row.known) for row in rows]
    starts = bank.size + np.cumsum([0, *counts])
    slots = [np.concatenate([row.known, np.arange(*starts[i : i + 2])]) for i, row in enumerate(rows)]
    tokens = _tokens(
        rows,
        np.concatenate([row.ids[len(row.known) :] for row in rows])[None],
        np.concatenate([np.arange(len(row.known), len(row.ids)) for row in rows])[None],
        lambda values: np.repeat(values, counts)[None],
        device,
    )
    groups = _groups(slots, counts, _CALL_COST.get(device.type, _CALL_COST_ELSEWHERE))
    return Batch(rows, tokens, slots, Packing(groups, bank, earliest, sum(counts), device))


def _tokens(
    rows: Sequence[Row],
    ids: np.ndarray,
    positions: np.ndarray,
    spread: Callable[[list[int]], np.ndarray],
    device: torch.device,
) -> Tokens:
    """`spread` lays one value for each row out to broadcast against `ids`."""

    def of_each(value: Callable[[Row], int]) -> Tensor:
        return torch.tensor(spread(list(map(value, rows))), device=device)

    return Tokens(
        ids=torch.tensor(ids, device=device),
        mask=torch.ones(ids.shape, dtype=torch.bool, device=device),
        positions=(places := torch.tensor(positions, device=device)),
        samples=of_each(lambda row: row.sample),
        prompt_lengths=of_each(lambda row: len(row.ids)),
        reply_starts=of_each(lambda row: row.reply),
        key_positions=places,
        prompt_of={row.sample: row.ids for row in rows}.get,
    )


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


def _groups(slots: list[np.ndarray], counts: list[int], call_cost: int) -> list[_Group]:
    groups: list[_Group] = []
    for own, count in zip(slots, counts, strict=True):
        if groups:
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
        self, groups: list[_Group], bank: Bank, earliest: Mapping[int, np.ndarray], size: int, device: torch.device
    ) -> None:
        self.bank, self.keep = bank, NO_SLOTS
        self._groups, self._earliest = groups, earliest
        self._states: dict[int, tuple[Tensor, Tensor]] = {}
        self._plans: dict[tuple[int, int | None, torch.device], list[tuple[slice | Tensor, Tensor | None]]] = {}
        # transformers passes a 4-D mask on as it is, so this stops it from building one. It takes no memory.
        self.placeholder_mask = torch.zeros((), device=device).expand(1, 1, size, size)

    @property
    def kept(self) -> Bank:
        return Bank(len(self.keep), self._states)

    def attend(self, layer: int, call: InterfaceCall) -> Tensor:
        """The weighted values (1 h n c)."""
        attention = call.unmasked()
        states = [attention.key, attention.value]
        if self.bank.size:
            states = [
                torch.cat([known, new], dim=2) for known, new in zip(self.bank.states[layer], states, strict=True)
            ]
        key, value = states
        if len(self.keep):
            self._states[layer] = key[:, :, self.keep], value[:, :, self.keep]
        results, top = [], 0
        for group, (keys, mask) in zip(self._groups, self._plan(layer, call), strict=True):
            query = attention.query[:, :, top : (top := top + group.queries)]
            part = replace(
                attention, query=query, key=_take(key, keys), value=_take(value, keys), mask=mask, causal=mask is None
            )
            results.append(part.fused().transpose(1, 2))
        return torch.cat(results, dim=1).transpose(1, 2)

    def _plan(self, layer: int, call: InterfaceCall) -> list[tuple[slice | Tensor, Tensor | None]]:
        """Each group's keys and mask. Layers that see equally far share them."""
        earliest, device = self._earliest.get(layer), call.query.device
        # Flash and flex attention are told the window, where the others find it in their mask.
        window = None if call.implementation in ("eager", "sdpa") else call.options.get("sliding_window")
        kind = id(earliest), window, device
        if kind not in self._plans:
            if window is not None:
                earliest = np.maximum(np.arange(max(len(group.keys) for group in self._groups)) - window + 1, 0)
            masks = [group.mask(earliest) for group in self._groups]
            self._plans[kind] = [
                (_index(group.keys, device), None if mask is None else torch.from_numpy(mask).to(device)[None, None])
                for group, mask in zip(self._groups, masks, strict=True)
            ]
        return self._plans[kind]


def _index(slots: np.ndarray, device: torch.device) -> slice | Tensor:
    is_run = slots[-1] - slots[0] == len(slots) - 1
    return slice(slots[0], slots[-1] + 1) if is_run else torch.from_numpy(slots).to(device)


def _take(states: Tensor, index: slice | Tensor) -> Tensor:
    return states[:, :, index] if isinstance(index, slice) else states.index_select(2, index)
