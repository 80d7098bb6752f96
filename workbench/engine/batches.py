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
from .packing import Bank, Keeping, Packing


@dataclass
class Batch:
    rows: Sequence[Row]
    tokens: Tokens
    slots: list[np.ndarray]  # of each row's every position
    attention: Packing | Keeping | None = None  # None: the model's own
    extras: Mapping[str, Any] = field(default_factory=dict)

    @property
    def packing(self) -> Packing | None:
        return self.attention if isinstance(self.attention, Packing) else None

    def tokens_at(self, position: Callable[[Row], int]) -> Tensor:
        """One token of each row, as an index into the flattened batch."""
        slots = [own[position(row)] for row, own in zip(self.rows, self.slots, strict=True)]
        return torch.tensor(slots) - (self.packing.bank.size if self.packing else 0)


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
