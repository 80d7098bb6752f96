"""What hooks are told of the pieces in a pass, and the hooks that hold for some of its texts alone."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..anatomy.running import is_out_of_memory
from ..hooks.calling import call_hook
from ..hooks.context import HookContext
from ..hooks.derived import Part
from ..hooks.tokens import HostTokens, Tokens, Wordings
from ..transfers import to_device
from ..variables.variable import Point
from .continuation import Piece


class Pieces:
    """The pieces of one pass: equally long ones as rows, or else packed end to end in one row.

    The last `spare` of them only fill the batch up, and what comes of them is not used.
    """

    def __init__(self, pieces: Sequence[Piece], is_packed: bool, device: torch.device, spare: int = 0) -> None:
        self.pieces, self.is_packed, self._device = pieces, is_packed, device
        self._used = pieces[: len(pieces) - spare]
        self.starts = np.cumsum([0, *(len(piece.ids) for piece in pieces)])  # in the flattened batch

    @cached_property
    def table(self) -> np.ndarray:
        """For each token (5, b, n): its id, its position, and its prompt's number, length and start of the reply."""
        prompts, counts = [piece.text.prompt for piece in self.pieces], np.diff(self.starts)
        of_each = [
            (piece.start - top, prompt.number, len(prompt.ids), prompt.row.reply)
            for piece, prompt, top in zip(self.pieces, prompts, self.starts, strict=False)
        ]
        table = np.concatenate([[[x for piece in self.pieces for x in piece.ids]], np.repeat(of_each, counts, 0).T])
        table[1] += np.arange(self.starts[-1])
        return table.reshape(5, 1 if self.is_packed else len(prompts), -1)

    @cached_property
    def table_on_device(self) -> Tensor:
        return to_device(self.table, self._device)

    @cached_property
    def tokens(self) -> Tokens:
        prompts, table = [piece.text.prompt for piece in self.pieces], self.table
        ids, positions, samples, lengths, replies = self.table_on_device
        if self.is_packed:
            spans, keys = [slice(*self.starts[i : i + 2].tolist()) for i in range(len(prompts))], positions
        else:
            spans, keys = None, torch.arange(max(piece.stop for piece in self.pieces), device=self._device)
            keys = keys.where(keys <= positions[:, -1:], -1)
        prompt_of = {prompt.number: prompt.ids for prompt in prompts}.get
        mask = torch.ones_like(ids, dtype=torch.bool)
        known = HostTokens(table[2], table[3], table[1], table[4], np.ones(table.shape[1:], bool))
        rows = np.arange(len(prompts)).repeat(np.diff(self.starts)).reshape(table.shape[1:])
        return Tokens(
            *(ids, mask, positions, samples, lengths, replies, keys, prompt_of, spans),
            made_from=known,
            wordings=Wordings(rows, [prompt.wording for prompt in prompts].__getitem__),
            is_past_prompts=all(piece.start >= len(piece.text.prompt.ids) for piece in self._used),
        )

    @property
    def wanted(self) -> Tensor:
        """The tokens that need logits, as an index into the flattened batch."""
        ends = zip(self.pieces, self.starts[1:], strict=True)
        places = np.concatenate([np.arange(end - piece.wanted, end) for piece, end in ends])
        return to_device(places, self._device)

    def run_own_hooks(self, x: Tensor, ctx: HookContext) -> Tensor:
        """A hook that calls each text's own hooks on its part of `x`. If they fail, that text alone does."""
        point, result = Point(ctx.variable, ctx.layer), x
        for group, part in self._groups:
            if not (chain := group.pieces[0].text.wiring.chains.get(point)):
                continue
            own = x if part is None else part.of(x, ctx.variable)
            derivations = ctx.derivations if part is None else ctx.derivations.of_part(x, part)
            try:
                for hook, pctx in chain:
                    told = HookContext(pctx, pctx.context, *point, group.tokens, own, derivations=derivations)
                    own, _ = call_hook(hook, own, told)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                for piece in group.pieces:
                    piece.text.error = error
                continue
            if part is None:
                return own
            result = part.put(x.clone() if result is x else result, ctx.variable, own)
            ctx.derivations.merge(derivations, part)
        return result

    @cached_property
    def _groups(self) -> list[tuple[Pieces, Part | None]]:
        """The pieces of each set of own hooks, and their rows, or their tokens if packed. None stands for all."""
        members: dict[int, list[int]] = defaultdict(list)
        for index, piece in enumerate(self.pieces):
            if piece.text.wiring.sites:
                members[id(piece.text.wiring)].append(index)
        groups: list[tuple[Pieces, Part | None]] = []
        for indices in members.values():
            places = np.concatenate([np.arange(*self.starts[i : i + 2]) if self.is_packed else [i] for i in indices])
            group = Pieces([self.pieces[i] for i in indices], self.is_packed, self._device)
            is_all = len(indices) == len(self.pieces)
            groups.append((group, None if is_all else Part(to_device(places, self._device), self.is_packed)))
        return groups
