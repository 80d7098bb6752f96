"""Lay rows of tokens out for one forward pass, with no padding.

A plain batch stacks rows of one length. A packed batch puts rows of any length end to end, as one long row. All but
attention treats each token alone, so the model's own blocks can run on that; attention is then done row by row.

A packed row may leave out its first tokens, if their keys and values are known from another row of the batch or from
a *bank* kept from an earlier pass. Every token, in the bank or the batch, has a *slot*: the bank's come first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.tokens import NO_LOSS, HostTokens, Tokens, Wordings
from ..inputs.rows import Row
from ..transfers import to_device
from .forks import along, is_forked, packed_paths, paths_of
from .packing import Bank, Keeping, Packing


@dataclass
class Batch:
    rows: Sequence[Row]
    tokens: Tokens
    slots: list[np.ndarray]  # of each row's every position
    attention: Packing | Keeping | None = None  # None: the model's own
    extras: Mapping[str, Any] = field(default_factory=dict)
    # Where a plain batch has a prompt more than once: which of the rows' tokens, end to end, each token is.
    copy_of: np.ndarray | None = None

    @property
    def packing(self) -> Packing | None:
        return self.attention if isinstance(self.attention, Packing) else None

    def tokens_at(self, places: Sequence[np.ndarray]) -> np.ndarray:
        """Some tokens of each row, end to end, as indices into the flattened batch."""
        slots = np.concatenate([own[at] for own, at in zip(self.slots, places, strict=True)])
        return slots - (self.packing.bank.size if self.packing else 0)

    @property
    def origins(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token of the flattened batch: the index of its row, and its own index in that row."""
        places = [np.arange(len(row.known) if self.packing else 0, len(row.ids)) for row in self.rows]
        rows, which = np.repeat(np.arange(len(places)), list(map(len, places))), self.copy_of
        return (rows, np.concatenate(places)) if which is None else (rows[which], np.concatenate(places)[which])

    def once_each(self, values: Tensor) -> Tensor:
        """Of values for the flattened batch, those of one copy of each token, row after row."""
        return values if self.copy_of is None else values[to_device(np.concatenate(self.slots), values.device)]

    def summed(self, gradients: Tensor) -> Tensor:
        """Like `once_each`, but with the sum over a token's copies."""
        if self.copy_of is None:
            return gradients
        sums = gradients.new_zeros(sum(map(len, self.slots)), *gradients.shape[1:])
        return sums.index_add(0, to_device(self.copy_of, gradients.device), gradients)

    @property
    def merged_slots(self) -> list[np.ndarray]:
        """The `slots` in what `once_each` and `summed` give."""
        return self.slots if self.copy_of is None else _end_to_end(self.rows)


def _end_to_end(rows: Sequence[Row]) -> list[np.ndarray]:
    ends = np.cumsum([len(row.ids) for row in rows])
    return np.split(np.arange(ends[-1]), ends[:-1])


def plain_batch(rows: Sequence[Row], device: torch.device) -> Batch:
    if any(map(is_forked, rows)):
        return _plain_batch_of_paths(rows, device)
    ids = np.stack([row.ids for row in rows])
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    tokens = _tokens(rows, ids, positions, lambda values: np.array(values)[:, None], device)
    extras = {
        name: torch.tensor(np.stack([row.extras[name] for row in rows]), device=device) for name in rows[0].extras
    }
    return Batch(rows, tokens, list(np.arange(ids.size).reshape(ids.shape)), extras=extras)


def _plain_batch_of_paths(rows: Sequence[Row], device: torch.device) -> Batch:
    """A shorter path is filled up with its last token, where no earlier token can see it."""
    paths = [(row, own, path) for row, own in zip(rows, _end_to_end(rows), strict=True) for path in paths_of(row)]
    lengths = np.array([len(path) for *_, path in paths])
    filled = [(row, own, np.pad(path, (0, int(lengths.max()) - len(path)), "edge")) for row, own, path in paths]
    batch = plain_batch([along(row, path) for row, _, path in filled], device)
    copy_of = np.concatenate([own[path] for _, own, path in filled])
    first_copies, is_real = np.unique(copy_of, return_index=True)[1], np.arange(lengths.max()) < lengths[:, None]
    mask, known = to_device(is_real, device), replace(batch.tokens.on_host, mask=is_real)
    tokens = replace(batch.tokens, mask=mask, key_positions=batch.tokens.positions.where(mask, -1), made_from=known)
    slots = [first_copies[own] for own in _end_to_end(rows)]
    return replace(batch, rows=rows, tokens=tokens, slots=slots, copy_of=copy_of)


def packed_batch(rows: Sequence[Row], device: torch.device, bank: Bank, earliest: Mapping[int, np.ndarray]) -> Batch:
    """`earliest[layer][position]` is the first position that a query may see, in the layers that limit it."""
    counts = [len(row.ids) - len(row.known) for row in rows]
    starts = bank.size + np.cumsum([0, *counts])
    slots = [np.concatenate([row.known, np.arange(*starts[i : i + 2])]) for i, row in enumerate(rows)]
    if any(map(is_forked, rows)):
        paths = [path for row, own in zip(rows, slots, strict=True) for path in packed_paths(row, own)]
        return replace(packed_batch(paths, device, bank, earliest), rows=rows, slots=slots)
    tokens = _tokens(
        rows,
        np.concatenate([row.ids[len(row.known) :] for row in rows])[None],
        np.concatenate([np.arange(len(row.known), len(row.ids)) for row in rows])[None],
        lambda values: np.repeat(values, counts)[None],
        device,
    )
    spans = [slice(*(starts[i : i + 2] - bank.size).tolist()) for i, row in enumerate(rows) if not row.is_check]
    following = np.concatenate([np.append(row.ids[len(row.known) + 1 :], NO_LOSS) for row in rows])
    tokens = replace(tokens, packed_rows=spans, next_ids=to_device(following, device)[None])
    return Batch(rows, tokens, slots, Packing(slots, counts, bank, earliest, device))


def _tokens(
    rows: Sequence[Row],
    ids: np.ndarray,
    positions: np.ndarray,
    spread: Callable[[list[int]], np.ndarray],
    device: torch.device,
) -> Tokens:
    """`spread` lays one value for each row out to broadcast against `ids`."""
    known = HostTokens(
        samples=spread([row.sample for row in rows]),
        prompt_lengths=spread([row.prompt_length for row in rows]),
        positions=positions,
        reply_starts=spread([row.reply for row in rows]),
        mask=np.ones(ids.shape, bool),
    )
    return Tokens(
        ids=to_device(ids, device),
        mask=torch.ones(ids.shape, dtype=torch.bool, device=device),
        positions=(places := to_device(positions.copy(), device)),
        samples=to_device(known.samples, device),
        prompt_lengths=to_device(known.prompt_lengths, device),
        reply_starts=to_device(known.reply_starts, device),
        key_positions=places,
        prompt_of={row.sample: row.ids[: row.prompt_length] for row in rows}.get,
        made_from=known,
        wordings=Wordings(spread(list(range(len(rows)))), [row.wording for row in rows].__getitem__),
    )
