"""Score a batch, computing only the logits that the metric reads."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..hooks.wiring import Wiring
from ..inputs.rows import Row
from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point
from .batches import Batch
from .engine import Engine
from .forward import Logits
from .terms import Entries, Output, ScoredRow, Seen, Term, starts_of


@dataclass(frozen=True)
class Outcome:
    """What a metric made of one batch. `scores` has a number for each row.

    The rest serves later runs of the same samples: each term's entries with their values, and the logits that were
    read, row after row. A metric that only takes the model's whole output keeps none of it.
    """

    scores: Tensor
    entries: list[Entries]
    values: list[Tensor]
    logits: Tensor | None
    samples: np.ndarray
    counts: np.ndarray  # of each row's logits

    @cached_property
    def _row_of(self) -> dict[int, int]:
        return {sample: row for row, sample in enumerate(self.samples.tolist())}

    @cached_property
    def logits_by_row(self) -> Sequence[Tensor]:
        return () if self.logits is None else self.logits.detach().split(self.counts.tolist())

    def logits_of(self, sample: int) -> Tensor:
        """(token that was read, vocab)."""
        return self.logits_by_row[self._row_of[sample]]

    def counterparts(self, term: int, entries: Entries) -> np.ndarray:
        """For entries of a term in another batch, the indices of the same ones here."""
        if np.array_equal(entries.row_samples, self.samples):  # a row that confirms the shortcuts repeats a number
            return np.arange(len(entries.targets))
        firsts = starts_of(self.entries[term].counts)[[self._row_of[sample] for sample in entries.row_samples.tolist()]]
        return (firsts - starts_of(entries.counts)).repeat(entries.counts) + np.arange(len(entries.targets))


@dataclass(frozen=True)
class Scorer:
    """A metric made ready for a model. Each term gives one number a row, and `combine` makes the score of these.

    Rows are `prepared` first. Then `logits` runs a batch of them, and `outcome` scores what it gave.
    """

    name: str
    fingerprint: str
    terms: tuple[Term, ...]
    combine: Callable[[Sequence[Tensor]], Tensor] = operator.itemgetter(0)

    @property
    def needs_clean(self) -> bool:
        return any(term.needs_clean for term in self.terms)

    @property
    def reads_all_positions(self) -> bool:
        return any(term.reads_all_positions for term in self.terms)

    @cached_property
    def vocabulary(self) -> np.ndarray | None:
        """The ids whose logits are enough, ascending, or None if all are needed."""
        known = [term.vocabulary for term in self.terms if term.vocabulary is not None]
        return np.unique(np.concatenate(known)) if len(known) == len(self.terms) else None

    def prepared(self, row: Row) -> ScoredRow:
        """The row with the first tokens of its long answers appended, and with what each term reads in it."""
        return ScoredRow.asking(row, [term.question(row) for term in self.terms])

    def reads(self, row: Row) -> np.ndarray:
        """The indices of the row's tokens whose logits are read, ascending."""
        return _scored(row).reads

    def tokens(self, batch: Batch) -> np.ndarray:
        """The tokens that are read, as indices into the flattened batch. Those of an earlier pass are left out."""
        return batch.tokens_at([_scored(row).own_reads for row in batch.rows])

    def logits(
        self,
        engine: Engine,
        batch: Batch,
        first: Wiring | None = None,
        last: Wiring | None = None,
        last_mlp: bool = False,
        needs_read_only: bool = False,
        **options: Any,
    ) -> Tensor:
        """Run the batch, for the logits (token, `vocabulary`) of its `tokens`, or all with `reads_all_positions`.

        `last_mlp` is for jobs that confirm shortcuts. A job that `needs_read_only` has it even if `first` or `last` see
        that MLP, whose output is then zero for the tokens that are not read.
        """
        if any(row.appended for row in batch.rows):
            for hook in (hook for _, hook in engine.wiring.hooks() if not hook.is_users and hook.may_lift_the_mask()):
                raise ValueError(
                    f"{hook} may let the prompt see the later tokens of a long answer. Use an answer of one token, or "
                    "edit 'pre_mask_attn_weights' or 'attn_weighted_values'."
                )
        tokens, ids = torch.from_numpy(self.tokens(batch)), self.vocabulary
        hooked = {point for wiring in (first, engine.wiring, last) if wiring is not None for point in wiring.sites}
        wanted = None
        if not self.reads_all_positions and may_trim_logits(engine, hooked):
            vocabulary = torch.from_numpy(ids) if ids is not None and engine.takes("few_logits") else None
            seen = engine.wiring.sites if needs_read_only else hooked
            trims = last_mlp and not any(_sees_last_mlp(engine, point) for point in seen) and engine.takes("last_mlp")
            wanted = Logits(tokens, vocabulary, engine.shortcuts.last_mlp if trims else ())
        logits = engine.run(batch, first=first, last=last, logits=wanted, **options)
        assert logits is not None
        if not self.reads_all_positions:
            if wanted is None:
                logits = logits.flatten(0, 1)[to_device(tokens, logits.device)]
            if ids is not None and (wanted is None or wanted.vocabulary is None):
                logits = logits[:, to_device(ids, logits.device)]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def outcome(
        self, logits: Tensor, batch: Batch, clean: Outcome | None = None, before: Outcome | None = None
    ) -> Outcome:
        """Score what `logits` gave. Without a `clean` run of the same samples, this run counts as the clean one.

        A packed row may leave out tokens that are read. Their values come from `before`, the run that computed them.
        """
        rows = list(map(_scored, batch.rows))
        samples, counts = np.array([row.sample for row in rows]), np.array([len(row.own_reads) for row in rows])
        output = self._output(logits, batch)
        entries, values = [Entries.of(rows, index, counts) for index in range(len(self.terms))], []
        for index, (term, own) in enumerate(zip(self.terms, entries, strict=True)):
            seen = Seen(output, own.samples[own.is_here], own.logit_rows[own.is_here], own.targets[own.is_here])
            if term.needs_clean and clean is not None:
                theirs = clean.entries[index].logit_rows[clean.counterparts(index, own)[own.is_here]]
                seen = replace(seen, clean=replace(seen, output=Output(clean.logits), logit_rows=theirs))
            if own.is_here.all():
                values.append(term.values(seen))
                continue
            assert before is not None
            found = before.values[index][to_device(before.counterparts(index, own), before.values[index].device)]
            if own.is_here.any():
                found = found.index_copy(0, to_device(np.flatnonzero(own.is_here), found.device), term.values(seen))
            values.append(found)
        totals = [term.total(found, own) for term, found, own in zip(self.terms, values, entries, strict=True)]
        return Outcome(self.combine(totals), entries, values, output.read, samples, counts)

    def _output(self, logits: Tensor, batch: Batch) -> Output:
        if not self.reads_all_positions:
            return Output(logits, self.vocabulary)

        def at(tokens: np.ndarray) -> Tensor:
            return logits.flatten(0, 1)[to_device(tokens, logits.device)]

        read = None if all(term.reads_all_positions for term in self.terms) else at(self.tokens(batch))
        if not any(row.appended for row in batch.rows):
            return Output(read, whole=logits)
        prompts = batch.tokens_at([np.arange(row.prompt_length) for row in batch.rows])
        return Output(read, whole=at(prompts.reshape(len(batch.rows), -1)))


def _scored(row: Row) -> ScoredRow:
    assert isinstance(row, ScoredRow), "a row must be prepared before it is laid out in a batch"
    return row


def may_trim_logits(engine: Engine, hooked: Iterable[Point]) -> bool:
    """Whether a pass with hooks at these points may unembed only some of its tokens."""
    return not any(_sees_logits(engine, point) for point in hooked) and engine.takes("few_positions")


def _sees_logits(engine: Engine, point: Point) -> bool:
    if point.variable.dims is None:  # any module outside the blocks might
        return not any(f"{point.variable}.".startswith(f"{block}.") for block in engine.anatomy.blocks)
    return point.variable in (V.LOGITS, V.UNREDUCED_LOSS)


def _sees_last_mlp(engine: Engine, point: Point) -> bool:
    if point.layer is None:
        return point.variable.dims is None or point.variable.is_after_blocks
    return point.layer == len(engine.anatomy.blocks) - 1 and not (
        point.variable == V.PRE_BLOCK or point.variable.has_heads
    )


def gradients_of(scores: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Rows do not touch one another, so the gradient of their sum is each row's own. No weight's `.grad` changes."""
    if not scores.requires_grad:
        raise ValueError("The metric has no gradient: compute it from the logits with torch operations.")
    # Given tensors in place of edges, torch would run the backward pass outside the mode that widens 16-bit weights.
    total = scores.sum()
    found = torch.autograd.grad([get_gradient_edge(total)], list(map(get_gradient_edge, tensors)), allow_unused=True)
    return tuple(torch.zeros_like(x) if slope is None else slope for x, slope in zip(tensors, found, strict=True))
