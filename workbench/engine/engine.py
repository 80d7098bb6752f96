"""Decides which shortcuts a job may take, given the model and the hooks that hold, and runs its batches."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.models import input_device
from ..anatomy.overrides import Wrapper
from ..anatomy.parallel import is_split, true_on_all
from ..anatomy.rounding import agree, tolerance
from ..anatomy.running import is_out_of_memory
from ..hooks.demands import Demands
from ..hooks.scope import Scope, note_pass, wiring_of
from ..hooks.wiring import Wiring
from ..inputs.rows import Row
from ..variables.variable import Point
from ..weights.lockstep import in_lockstep
from ..weights.offload import streamer_of
from .batches import Batch, packed_batch, plain_batch
from .forks import is_forked, plain_shape
from .forward import Logits, forward
from .packing import Bank
from .shortcuts import Shortcuts
from .sizes import fitting_tokens, free_for_batches, saved_for_backward, usually_kept, width

_BATCH_TOKENS_ON_A_CPU = 1024  # larger batches only push the activations out of the processor's cache
_KEPT_ON_A_CPU = 512 << 20  # bytes
_SAVED_OVER_LEAST = 3  # a gated MLP saves three tensors of neurons for the backward pass, and each norm two streams
# Under way together on an offloaded model. With so many tokens, computing takes longer than bringing a weight.
_PASSES_AT_ONCE, _TOKENS_AT_ONCE = 48, 16_384
# These give a module other tokens than a plain pass would, or leave it out, so its state and the data can spoil them.
NEED_CONFIRMING = ("packing", "late_start", "last_mlp")
_LEAVE_BLOCKS_OUT = ("late_start", "last_mlp")
_ROUNDING_ON_REAL_TEXT = 5e-3  # in float32, the last heads of Pythia-70m differ by 0.2% from one batch to another


class Engine:
    """Runs a job's passes under the hooks of `scopes`.

    A shortcut is taken only if it passed its check on this model, and no hook could tell (see `Demands`). That check is
    on made-up tokens, and is made once. So a job that takes one of `NEED_CONFIRMING` also computes one of its own
    samples the `plain` way, and has the engine `confirm` that both ways agree.
    """

    def __init__(self, model: nn.Module, scopes: Sequence[Scope], batch_tokens: int | None = None) -> None:
        self.model, self.anatomy, self.device = model, anatomy_of(model), input_device(model)
        self.shortcuts, self.streamer = Shortcuts(model, self.anatomy), streamer_of(model)
        self._scopes, self.wiring = scopes, wiring_of(scopes, model)
        self.demands = Demands(model, self.wiring)
        self.is_plain = self.is_confirmed = self.has_shrunk = False
        # A user's code may carry state from one layer to a later one, so it must see one pass at a time.
        takes_turns = self.streamer is not None and self.demands.sees_every_pass
        self.passes_at_once = 1 if self.streamer is None or takes_turns else _PASSES_AT_ONCE
        self.free = free_for_batches(model)  # bytes on the GPU, or None on a CPU
        self._is_size_chosen, self._is_size_settled = bool(batch_tokens), bool(batch_tokens) or takes_turns
        self.batch_tokens = batch_tokens or (_TOKENS_AT_ONCE if takes_turns else _BATCH_TOKENS_ON_A_CPU)
        self.size_batches()

    def size_batches(
        self, points: Collection[Point] = (), keys: int = 0, backward: bool = False, stops_early: bool = False
    ) -> None:
        """On a GPU, fit the batches to a job that keeps these points, in rows of up to `keys` tokens.

        Each point counts twice: one run's values are still there while the next run's, or its gradients, are made. A
        job that `stops_early` keeps nothing else. A size stays if the user chose it, or if a batch ran out of memory.
        """
        if self.free is None or self._is_size_settled or self.has_shrunk:
            return
        kept = 2 * sum(width(self.anatomy, point, keys) for point in points)
        kept += _SAVED_OVER_LEAST * saved_for_backward(self.anatomy, points) if backward else 0
        kept += 0 if stops_early else usually_kept(self.anatomy)
        self.batch_tokens = fitting_tokens(self.anatomy, self.free, kept)

    def limit_batches(self, kept: int) -> None:
        """On any device, make the batches smaller for a job that keeps so many further values for each token."""
        if not self._is_size_chosen:
            room = _KEPT_ON_A_CPU if self.free is None else self.free // 4
            self.batch_tokens = max(1, min(self.batch_tokens, room // (4 * max(1, kept))))

    def takes(self, shortcut: str) -> bool:
        is_ruled_out = self.demands.has_code_inside or (self.is_plain and shortcut in NEED_CONFIRMING)
        is_noticed = shortcut in _LEAVE_BLOCKS_OUT and self.demands.sees_every_pass
        return not (is_ruled_out or is_noticed) and self.shortcuts.allows(shortcut)

    def plain(self, with_functions: bool = True) -> Engine:
        """The same engine without the shortcuts that need confirming and, on request, without users' functions."""
        twin = copy.copy(self)
        twin.is_plain = True
        if not with_functions:
            twin.wiring, twin._scopes = self.wiring.of_tokenwise_hooks(), ()
            twin.demands = Demands(self.model, twin.wiring)
        return twin

    def confirm(self, results: Iterable[tuple[Tensor, Tensor]]) -> bool:
        """Compare results by the shortcuts with those of the plain way. If they differ, the engine turns plain."""
        limit = max(tolerance(self.model), _ROUNDING_ON_REAL_TEXT)
        rows = ([x.reshape(len(x), -1).nan_to_num(0, 0, 0) for x in pair] for pair in results)
        self.is_confirmed = true_on_all(self.model, all(agree(fast, plain, limit) for fast, plain in rows))
        self.is_plain = not self.is_confirmed
        return self.is_confirmed

    def packs(self, rows: Sequence[Row], read: Collection[Point] = (), edited: Iterable[Point] = ()) -> list[bool]:
        """Which of the rows go into packed batches, in a job that has these points besides the hooks'."""
        axes = self.anatomy.token_axes
        may_pack = (
            all(point.variable.stands_alone(axes) for point in (*edited, *self.wiring.sites))
            and all(point.variable.dims is not None or point.variable.stands_alone(axes) for point in read)
            and self.takes("packing")
            and self.demands.allows_row_by_row
            # With one pass at a time, confirming would bring an offloaded model's weights once more.
            and not (self.streamer is not None and self.demands.sees_every_pass)
        )
        longest = self.shortcuts.longest_packed if may_pack else 0
        # A second continuation leaves its prompt out, but scores are read, and functions called, on whole rows.
        may_fork = not self.demands.function_points and not any(point.variable.has_keys for point in read)
        return [len(row.ids) <= longest and not row.extras and (may_fork or not is_forked(row)) for row in rows]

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
        wrappers: Mapping[str, Wrapper] | None = None,
    ) -> Tensor | None:
        """One pass, with the job's own functions `first` and `last` around the hooks. See `forward` for the rest.

        `stop_early` ends it once those functions, and the user's, have all been called.
        """
        first, last = first or Wiring(), last or Wiring()
        until = {*first.sites, *last.sites, *self.demands.function_points}
        runs_once = all(p.variable.dims is not None or p.variable in self.anatomy.token_axes for p in until)
        output, visited = forward(
            self.model,
            self.anatomy,
            batch,
            first + self.wiring.only(lambda point: point.layer is None or point.layer >= start) + last,
            start=start,
            until=until if stop_early and runs_once and not self.demands.has_torch_hooks else None,
            logits=logits,
            wrappers=wrappers,
            faster_kernels=self.shortcuts.allows("faster_kernels"),
        )
        reached = visited if output is not None and not start else self.wiring.sites
        self.note(reached, max(plain_shape(row)[1] for row in batch.rows))
        return output

    def note(self, reached: Iterable[Point], longest: int) -> None:
        """Tell the hooks' scopes of a pass, so that they can complain of a hook that had no effect."""
        note_pass(self._scopes, self.model, reached, longest)

    def in_plain_batches[T](
        self, rows: Sequence[Row], work: Callable[[Batch, slice], T], size: int | None = None
    ) -> Iterator[T]:
        """`work(batch, which of the rows)` over runs of neighbouring rows of one form, `size` of them if possible."""

        def step(start: int) -> tuple[int, Callable[[], T]]:
            length, stop = math.prod(plain_shape(rows[start])), start + 1
            end = min(len(rows), start + (size if size and not self.has_shrunk else self.batch_tokens // length))
            while stop < end and rows[stop].form == rows[start].form:
                stop += 1
            return stop, lambda: work(plain_batch(rows[start:stop], self.device), slice(start, stop))

        return self.in_batches(rows, step)

    def in_packed_batches[T](self, rows: Sequence[Row], bank: Bank, work: Callable[[Batch, slice], T]) -> Iterator[T]:
        """The same for packed rows, whose known tokens are all in the bank."""
        before = np.cumsum([0, *(len(row.ids) - len(row.known) for row in rows)])

        def step(start: int) -> tuple[int, Callable[[], T]]:
            stop = max(start + 1, int(np.searchsorted(before, before[start] + self.packed_tokens, "right")) - 1)
            return stop, lambda: work(self.pack(rows[start:stop], bank), slice(start, stop))

        return self.in_batches(rows, step)

    def in_batches[T](
        self, rows: Sequence[Row], step: Callable[[int], tuple[int, Callable[[], T]]], alone: bool = False
    ) -> Iterator[T]:
        """`step(start)` says where a batch ends and how to run it. A batch that runs out of memory is cut smaller.

        Batches that hold too much to be under way together, even on an offloaded model, are run `alone`.
        """
        start = 0
        while start < len(rows):
            runs: list[Callable[[], T]] = []
            stop, tokens = start, 0
            most = 1 if alone else self.passes_at_once
            while stop < len(rows) and (not runs or (len(runs) < most and tokens < _TOKENS_AT_ONCE)):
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
                "Ask for fewer variables or layers, or have capture cut it with max_length=."
            ) from error
        self.has_shrunk = True
        if passes > 1:
            self.passes_at_once = passes // 2
        else:
            self.batch_tokens = max(1, min(self.batch_tokens, sum(len(row.ids) for row in rows)) // 2)

    def together[T](self, works: Sequence[Callable[[], T]]) -> list[T]:
        """Independent pieces of work. On an offloaded model they go weight by weight, so that each arrives once."""
        with nullcontext() if self.streamer is None else self.streamer.running():
            size = self.passes_at_once
            return [result for i in range(0, len(works), size) for result in in_lockstep(works[i : i + size])]
