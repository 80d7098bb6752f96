"""Attention for the newest tokens of many texts, over each one's row of the cache and the prefixes that it shares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..anatomy.attention import Attention, InterfaceCall
from ..anatomy.internals import attention_with_totals
from ..anatomy.taps import Steps
from ..engine.packing import told_window
from ..transfers import to_device
from .continuation import Piece
from .sharing import Path, Prefix

# What one more call of attention costs, in the keys that it could read meanwhile.
_CALL_COST = {"cpu": 4_000}
_CALL_COST_ELSEWHERE = 1_000_000

Rows = slice | Tensor


@dataclass(frozen=True)
class _Run:
    """Neighbouring rows that share one call. Their keys are `shared` columns for prefixes, and then `own` columns."""

    rows: slice
    shared: int
    own: int
    users: list[tuple[Prefix, Rows]]
    mask: Tensor | None  # b 1 n keys
    sees_whole_prefixes: bool
    dtype: torch.dtype

    @cached_property
    def own_bias(self) -> Tensor | None:
        """The mask of the own columns, as a term to add to the scores."""
        return None if self.mask is None else torch.where(self.mask[..., self.shared :], 0.0, -torch.inf).to(self.dtype)


class StepAttention:
    """`pieces` are equally long, and belong to the first rows of the cache in their order."""

    def __init__(self, pieces: Sequence[Piece], paths: Sequence[Path], earliest: Mapping[int, np.ndarray]) -> None:
        self._paths, self._earliest = paths, earliest
        self._positions = np.array([piece.start for piece in pieces])[:, None] + np.arange(len(pieces[0].ids))
        self._held = np.array([path.held for path in paths])[:, None]
        self._columns = self._positions - self._held
        is_level = (self._columns == self._columns[0]).all()
        self._level = slice(int(self._columns[0, 0]), int(self._columns[0, -1]) + 1) if is_level else None
        self._places: dict[torch.device, Tensor] = {}
        self._plans: dict[Any, list[_Run]] = {}

    def attend(self, layer: int, call: InterfaceCall, states: list[Tensor], by_steps: Steps | None) -> Tensor:
        """The weighted values (b h n c). `by_steps` shows the scores, and then no row may have a prefix."""
        keys, values = states
        self._write(keys, call.key)
        self._write(values, call.value)
        kind = id(self._earliest.get(layer)), told_window(call), keys.device, by_steps is None
        if kind not in self._plans:
            self._plans[kind] = [self._run(rows, layer, call) for rows in self._spans(keys.device, by_steps is None)]
        results, runs = [], self._plans[kind]
        for run in runs:
            query = call.query if len(runs) == 1 else call.query[run.rows]
            attention = call.over(query, keys[run.rows, :, : run.own], values[run.rows, :, : run.own], run.mask)
            if run.users:
                attention = _WithPrefixes(**vars(attention), run=run, layer=layer)
                results.append(attention.fused())
            elif by_steps is not None:
                weighted, probs = by_steps(attention)
                results.append(attention.weigh(probs) if weighted is None else weighted)
            else:
                results.append(attention.fused())
        return results[0] if len(results) == 1 else torch.cat(results)

    def _write(self, held: Tensor, new: Tensor) -> None:
        if self._level is not None:
            held[: len(new), :, self._level] = new
            return
        if held.device not in self._places:
            places = np.stack(np.broadcast_arrays(np.arange(len(new))[:, None], self._columns))
            self._places[held.device] = to_device(places, held.device)
        rows, columns = self._places[held.device]
        held[rows, :, columns] = new.transpose(1, 2)

    def _spans(self, device: torch.device, may_split: bool) -> Iterator[slice]:
        """Rows are padded to the longest of their run, so a run ends where another call is the cheaper."""
        cost, start, longest, total = _CALL_COST.get(device.type, _CALL_COST_ELSEWHERE), 0, 0, 0
        for row, length in enumerate(self._columns[:, -1].tolist()):
            if may_split and (row + 1 - start) * max(longest, length) - total - length > cost:
                yield slice(start, row)
                start, longest, total = row, 0, 0
            longest, total = max(longest, length), total + length
        yield slice(start, len(self._columns))

    def _run(self, rows: slice, layer: int, call: InterfaceCall) -> _Run:
        held, queries, device = self._held[rows], self._positions[rows, :, None], call.key.device
        shared, own = int(held.max()), int(self._columns[rows].max()) + 1
        of_prefixes = np.where(np.arange(shared) < held, np.arange(shared), -1)
        keys = np.concatenate([of_prefixes, held + np.arange(own)], 1)[:, None]
        first: np.ndarray | int
        if (window := told_window(call)) is not None:
            first = np.maximum(queries - window + 1, 0)
        else:
            first = self._earliest[layer][queries] if layer in self._earliest else 0
        visible = (keys >= first) & (keys <= queries)
        members: dict[Prefix, list[int]] = defaultdict(list)
        for row, path in enumerate(self._paths[rows]):
            for prefix in path.prefixes:
                members[prefix].append(row)
        users = [(prefix, _index(own_rows, device)) for prefix, own_rows in members.items()]
        mask = None if visible.all() else to_device(visible[:, None], device)
        return _Run(rows, shared, own, users, mask, not np.any(first), call.query.dtype)


class FixedStepAttention:
    """The same for rows that all have the prefixes of `path`, with shapes that do not depend on their `positions`."""

    def __init__(self, positions: Tensor, path: Path, earliest: Mapping[int, np.ndarray]) -> None:
        self._positions, self._path, self._earliest = positions, path, earliest
        self._columns = (positions - path.held)[:, :, None, None]
        self._runs: dict[Any, _Run] = {}

    def attend(self, layer: int, call: InterfaceCall, states: list[Tensor]) -> Tensor:
        keys, values = (
            held[: len(new)].scatter_(2, self._columns.expand_as(new), new)
            for held, new in zip(states, (call.key, call.value), strict=True)
        )
        kind = id(self._earliest.get(layer)), told_window(call)
        if kind not in self._runs:
            self._runs[kind] = self._run(layer, call, keys.shape[2])
        run = self._runs[kind]
        if run.users:
            return _WithPrefixes(**vars(call.over(call.query, keys, values, run.mask)), run=run, layer=layer).fused()
        return call.over(call.query, keys, values, run.own_bias).fused()

    def _run(self, layer: int, call: InterfaceCall, own: int) -> _Run:
        queries, shared = self._positions[:, :, None, None], self._path.held
        keys = torch.arange(shared + own, device=queries.device)
        visible = keys <= queries
        if (window := told_window(call)) is not None:
            visible &= keys > queries - window
        elif layer in self._earliest:
            visible &= keys >= to_device(self._earliest[layer][: len(keys)], keys.device)[queries]
        users: list[tuple[Prefix, Rows]] = [(prefix, slice(None)) for prefix in self._path.prefixes]
        return _Run(slice(None), shared, own, users, visible, sees_whole_prefixes=False, dtype=call.query.dtype)


def _index(rows: list[int], device: torch.device) -> Rows:
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else to_device(rows, device)


@dataclass(frozen=True, kw_only=True)
class _WithPrefixes(Attention):
    """`key` and `value` are the rows' own. Before them come the run's `shared` columns, each prefix at its positions.

    All the queries that see a prefix meet it in one matrix product, so that it is read once.
    """

    run: _Run
    layer: int

    def fused(self) -> Tensor:
        """A CPU attends to each part by its fused kernel, and mixes the results by the weight that each part has."""
        is_plain = self.soft_cap is None and self.sinks is None and self.bias is None and self.run.sees_whole_prefixes
        is_usual = self.query.dtype == self.value.dtype == torch.float32 and self.key.shape == self.value.shape
        if not (is_plain and is_usual and self.query.is_cpu and self.query.shape[2] == 1):
            return self.weigh(self.pattern())
        query = self.by_kv_head(self.query).contiguous()
        weighted, totals = attention_with_totals(query, self.key, self.value, self.run.own_bias, self.scale)
        for prefix, rows in self.run.users:
            key, value = prefix.states[self.layer]
            queries = query[rows].transpose(0, 1)
            part, total = attention_with_totals(queries.flatten(1, 2)[None], key[None], value[None], None, self.scale)
            part, total = (x[0].unflatten(1, queries.shape[1:3]).transpose(0, 1) for x in (part, total))
            weighted[rows] = weighted[rows].lerp(part, (total - totals[rows]).sigmoid_()[..., None])
            if len(self.run.users) > 1:
                totals[rows] = totals[rows].logaddexp(total)
        return weighted.reshape(self.query.shape)

    def products(self, dtype: torch.dtype) -> Tensor:
        query, shared = self.by_kv_head(self.query).to(dtype), self.run.shared
        scores = query.new_empty(*query.shape[:-1], shared + self.key.shape[2])  # the mask covers what stays empty
        scores[..., shared:] = query @ self.key.to(dtype).mT
        for prefix, rows in self.run.users:
            key = prefix.states[self.layer][0].to(dtype)
            scores[rows, :, :, prefix.start : prefix.stop] = _for_all_rows(query[rows], key.mT)
        return scores.view(*self.query.shape[:-1], -1)

    def weigh(self, probs: Tensor) -> Tensor:
        probs = self.by_kv_head(probs)
        weighted = probs[..., self.run.shared :] @ self.value
        for prefix, rows in self.run.users:
            weighted[rows] += _for_all_rows(probs[rows, :, :, prefix.start : prefix.stop], prefix.states[self.layer][1])
        return weighted.view(*self.query.shape[:-1], -1)


def _for_all_rows(x: Tensor, matrices: Tensor) -> Tensor:
    """(b, kv_heads, n, i) times (kv_heads, i, j)."""
    return (x.transpose(0, 1).flatten(1, 2) @ matrices).unflatten(1, (len(x), -1)).transpose(0, 1)
