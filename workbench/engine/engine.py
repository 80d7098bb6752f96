"""Decides which shortcuts a job may take, given the model and the hooks that hold, and runs its batches."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import has_torch_hooks
from ..anatomy.models import has_users_module, input_device
from ..anatomy.parallel import from_all, is_split
from ..anatomy.rounding import agree, tolerance
from ..anatomy.running import is_out_of_memory
from ..hooks.hook import Edit
from ..hooks.passes import Wiring
from ..hooks.scope import active_wiring, note_pass
from ..inputs.rows import Row
from ..variables.names import SCORES, Point, V
from ..weights.lockstep import in_lockstep
from ..weights.offload import streamer_of
from .batches import Bank, Batch, packed_batch, plain_batch
from .forward import Logits, forward
from .shortcuts import Shortcuts

T = TypeVar("T")

# Tokens a batch. On a CPU, larger batches only push the activations out of the processor's cache.
_BATCH_TOKENS = {"cpu": 1024}
_BATCH_TOKENS_ELSEWHERE = 4096
# Under way together on an offloaded model. With so many tokens, computing takes longer than bringing a weight.
_PASSES_AT_ONCE, _TOKENS_AT_ONCE = 48, 16_384
# These give a module other tokens than a plain pass would, or leave it out, so its state and the data can spoil them.
NEED_CONFIRMING = ("packing", "late_start", "last_mlp")
_ROUNDING_ON_REAL_TEXT = 5e-3  # in float32, the last heads of Pythia-70m differ by 0.2% from one batch to another


class Engine:
    """Runs a job that reads or edits `points`, under the hooks that hold when the engine is made.

    A shortcut is taken only if it passed its check on this model, and no hook could tell. Our own hooks treat each
    token alone. A user's function, torch hook or module might do anything: it gets whole rows of plain batches.

    The model's check is on made-up tokens, and is made once. So a job that takes one of `NEED_CONFIRMING` also computes
    one of its own samples the `plain` way, and has the engine `confirm` that both ways agree.
    """

    def __init__(self, model: nn.Module, points: Collection[Point], batch_tokens: int | None = None) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise ValueError(f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.model, self.anatomy = model, anatomy_of(model)
        self.shortcuts = Shortcuts(model, self.anatomy)
        self.device = input_device(model)
        self.batch_tokens = batch_tokens or _BATCH_TOKENS.get(self.device.type, _BATCH_TOKENS_ELSEWHERE)
        self.has_shrunk = False
        self.wiring = active_wiring(model)
        self.users_points = {point for point, hook in self.wiring.hooks() if not isinstance(hook, Edit)}
        self.has_torch_hooks = has_torch_hooks(model)
        self.is_watched = self.has_torch_hooks or bool(self.users_points) or has_users_module(model)
        self.is_plain = self.is_confirmed = False
        self.edits_per_sample = any(isinstance(hook, Edit) and hook.per_sample for _, hook in self.wiring.hooks())
        self.streamer = streamer_of(model)
        # A user's hooks may carry state from one layer to a later one, so they must see one pass at a time.
        self.passes_at_once = 1 if self.streamer is None or self.is_watched else _PASSES_AT_ONCE
        if self.streamer is not None and self.is_watched and batch_tokens is None:
            self.batch_tokens = _TOKENS_AT_ONCE
        self._needs_whole_rows = any(map(_needs_whole_rows, (*points, *self.wiring.sites)))

    def takes(self, shortcut: str) -> bool:
        is_ruled_out = self.is_watched or (self.is_plain and shortcut in NEED_CONFIRMING)
        return not is_ruled_out and self.shortcuts.allows(shortcut)

    def plain(self) -> "Engine":
        """The same engine without the shortcuts that need confirming."""
        twin = copy.copy(self)
        twin.is_plain = True
        return twin

    def confirm(self, results: Iterable[tuple[Tensor, Tensor]]) -> bool:
        """Compare results by the shortcuts with those of the plain way. If they differ, the engine turns plain."""
        limit = max(tolerance(self.model), _ROUNDING_ON_REAL_TEXT)
        agrees = all(
            agree(fast.reshape(len(fast), -1), plain.reshape(len(plain), -1), limit) for fast, plain in results
        )
        self.is_confirmed = all(from_all(agrees)) if is_split(self.model) else agrees
        self.is_plain = not self.is_confirmed
        return self.is_confirmed

    def packs(self, rows: Sequence[Row]) -> list[bool]:
        """Which of the rows go into packed batches."""
        may_pack = not self._needs_whole_rows and self.takes("packing")
        longest = self.shortcuts.longest_packed if may_pack else 0
        return [len(row.ids) <= longest and not row.extras for row in rows]

    @property
    def packed_tokens(self) -> int:
        return min(self.batch_tokens, self.shortcuts.longest_packed)

    def pack(self, rows: Sequence[Row], bank: Bank) -> Batch:
        return packed_batch(rows, self.device, bank, self.shortcuts.earliest)

    def run(
        self,
        batch: Batch,
        *,
        first: Wiring | None = None,
        last: Wiring | None = None,
        start: int = 0,
        stop_early: bool = False,
        logits: Logits | None = None,
    ) -> Tensor | None:
        """One pass, with the job's own functions `first` and `last` around the hooks. See `forward` for the rest.

        `stop_early` ends it once those functions, and the user's, have all been called.
        """
        first, last = first or Wiring(), last or Wiring()
        until = {*first.sites, *last.sites, *self.users_points}
        runs_once = all(isinstance(point.variable, V) or point.variable in self.anatomy.token_axes for point in until)
        output, visited = forward(
            self.model,
            self.anatomy,
            batch,
            first + self.wiring.only(lambda point: point.layer is None or point.layer >= start) + last,
            start=start,
            until=until if stop_early and runs_once and not self.has_torch_hooks else None,
            logits=logits,
            faster_kernels=self.shortcuts.allows("faster_kernels"),
        )
        reached = visited if output is not None and not start else self.wiring.sites
        note_pass(self.model, reached, max(len(row.ids) for row in batch.rows))
        return output

    def in_plain_batches(
        self, rows: Sequence[Row], work: Callable[[Batch, slice], T], size: int | None = None
    ) -> Iterator[T]:
        """`work(batch, which of the rows)` over runs of neighbouring rows of one form, `size` of them if possible."""

        def step(start: int) -> tuple[int, Callable[[], T]]:
            length, stop = len(rows[start].ids), start + 1
            end = min(len(rows), start + (size if size and not self.has_shrunk else self.batch_tokens // length))
            while stop < end and rows[stop].form == rows[start].form:
                stop += 1
            return stop, lambda: work(plain_batch(rows[start:stop], self.device), slice(start, stop))

        return self.in_batches(rows, step)

    def in_packed_batches(self, rows: Sequence[Row], bank: Bank, work: Callable[[Batch, slice], T]) -> Iterator[T]:
        """The same for packed rows, whose known tokens are all in the bank."""
        before = np.cumsum([0, *(len(row.ids) - len(row.known) for row in rows)])

        def step(start: int) -> tuple[int, Callable[[], T]]:
            stop = max(start + 1, int(np.searchsorted(before, before[start] + self.packed_tokens, "right")) - 1)
            return stop, lambda: work(self.pack(rows[start:stop], bank), slice(start, stop))

        return self.in_batches(rows, step)

    def in_batches(self, rows: Sequence[Row], step: Callable[[int], tuple[int, Callable[[], T]]]) -> Iterator[T]:
        """`step(start)` says where a batch ends and how to run it. A batch that runs out of memory is cut smaller."""
        start = 0
        while start < len(rows):
            runs: list[Callable[[], T]] = []
            stop, tokens = start, 0
            while stop < len(rows) and (not runs or (len(runs) < self.passes_at_once and tokens < _TOKENS_AT_ONCE)):
                begin, (stop, run) = stop, step(stop)
                runs.append(run)
                tokens += min(self.batch_tokens, sum(len(row.ids) for row in rows[begin:stop]))
            try:
                results = self.together(runs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(rows[start:stop], len(runs), error)
            else:
                start = stop
                yield from results
                continue
            torch.cuda.empty_cache()  # only now has the error let go of the batch's tensors

    def _shrink(self, rows: Sequence[Row], passes: int, error: Exception) -> None:
        if is_split(self.model):
            raise MemoryError(
                f"A batch of up to {self.batch_tokens} tokens ran out of memory. The other ranks may have gone on, so "
                "it cannot be tried again smaller. Pass a lower batch_tokens=."
            ) from error
        if len(rows) == 1:
            raise MemoryError(
                f"Sample {rows[0].sample} ({len(rows[0].ids)} tokens) alone runs out of memory. "
                "Ask for fewer variables or layers, or cut it with max_length=."
            ) from error
        self.has_shrunk = True
        if passes > 1:
            self.passes_at_once = passes // 2
        else:
            self.batch_tokens = max(1, min(self.batch_tokens, sum(len(row.ids) for row in rows)) // 2)

    def together(self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Independent pieces of work. On an offloaded model they go weight by weight, so that each arrives once."""
        with nullcontext() if self.streamer is None else self.streamer.running():
            size = self.passes_at_once
            return [result for i in range(0, len(works), size) for result in in_lockstep(works[i : i + size])]


def _needs_whole_rows(point: Point) -> bool:
    """Scores and the loss relate tokens to each other, and nothing is known of a module's axes."""
    return point.variable in (*SCORES, V.UNREDUCED_LOSS) or not isinstance(point.variable, V)
