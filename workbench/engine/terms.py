"""The terms of a metric: what each reads of a row's logits, and how that becomes one number for the row.

A term asks each row a `Question`, which is a list of *entries*: a token whose logits are read, and the token that they
should predict. Each entry gets a value, such as a log-probability. Values add up within one answer, and the answers
of a set add up as probabilities do.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..inputs.rows import NO_SLOTS, Row
from ..transfers import to_device
from .forks import ForkedRow, fewest_continuations


@dataclass(frozen=True)
class Question:
    places: np.ndarray  # of each entry, among the row's tokens
    targets: np.ndarray
    lengths: np.ndarray  # the number of entries of each answer
    continuations: Sequence[tuple[int, ...]] = ()  # of each answer: its tokens that must be appended to the prompt

    @classmethod
    def at(cls, place: int) -> Question:
        """For a term that reads all the logits of one token."""
        return cls.of_answers(place, [(0,)])

    @classmethod
    def of_answers(cls, place: int, answers: Sequence[tuple[int, ...]]) -> Question:
        """For answers that follow the token at `place`. The places of their later entries are set by `placed`."""
        targets, lengths = np.array([*itertools.chain(*answers)]), np.array(list(map(len, answers)))
        continuations = [answer[:-1] for answer in answers]  # nothing is predicted from the last token
        return cls(np.full(len(targets), place), targets, lengths, continuations if any(continuations) else ())

    def placed(self, starts: Mapping[tuple[int, ...], int]) -> Question:
        """`starts` says where each continuation begins in the row."""
        places = self.places.copy()
        for first, run in zip(starts_of(self.lengths), self.continuations, strict=False):
            places[first + 1 : first + 1 + len(run)] = starts[run] + np.arange(len(run))
        return replace(self, places=places)


@dataclass(frozen=True)
class ScoredRow(ForkedRow):
    """A row with the question of each term. It is worked out once, however often a sweep runs the row."""

    questions: Sequence[Question] = ()
    reads: np.ndarray = field(default_factory=lambda: NO_SLOTS)  # the places of all questions, each once, ascending

    @classmethod
    def asking(cls, prompt: Row, questions: Sequence[Question]) -> ScoredRow:
        row, runs = prompt, fewest_continuations(run for question in questions for run in question.continuations)
        if runs:
            starts: dict[tuple[int, ...], int] = {}
            for run in runs:
                starts |= {run[:stop]: len(row.ids) for stop in range(len(run) + 1)}
                row = row.followed_by(run)
            questions = [question.placed(starts) for question in questions]
        reads = np.unique(np.concatenate([question.places for question in questions]))
        own = {each.name: getattr(row, each.name) for each in fields(Row)}
        return cls(**own, continuations=tuple(map(len, runs)), questions=questions, reads=reads)

    @property
    def own_reads(self) -> np.ndarray:
        """Those that are not among its `known` tokens."""
        return self.reads[self.reads.searchsorted(len(self.known)) :]


@dataclass(frozen=True)
class Entries:
    """One term's questions for all rows of a batch, end to end."""

    row_samples: np.ndarray
    counts: np.ndarray  # of each row's entries
    answers: np.ndarray  # how many each row has
    lengths: np.ndarray  # of each answer
    targets: np.ndarray
    is_here: np.ndarray  # whether the batch computes the entry's token
    logit_rows: np.ndarray  # if so, its place among the logits that are read

    @classmethod
    def of(cls, rows: Sequence[ScoredRow], term: int, logit_counts: np.ndarray) -> Entries:
        questions = [row.questions[term] for row in rows]
        counts = np.array([len(question.places) for question in questions])
        # Counted back from the end of a row's reads, since it is the first ones that may be left out.
        back = np.concatenate([len(row.reads) - row.reads.searchsorted(row.questions[term].places) for row in rows])
        return cls(
            np.array([row.sample for row in rows]),
            counts,
            np.array([len(question.lengths) for question in questions]),
            np.concatenate([question.lengths for question in questions]),
            np.concatenate([question.targets for question in questions]),
            back <= logit_counts.repeat(counts),
            logit_counts.cumsum().repeat(counts) - back,
        )

    @property
    def samples(self) -> np.ndarray:
        return self.row_samples.repeat(self.counts)


@dataclass(frozen=True)
class Output:
    """The logits of one batch, which its terms share."""

    read: Tensor | None  # (token that is read, vocab)
    vocabulary: np.ndarray | None = None  # the ids of its columns, if it lacks some
    whole: Tensor | None = None  # the model's output for the prompts, if a term takes that

    @cached_property
    def log_probs(self) -> Tensor:
        assert self.read is not None
        return self.read.log_softmax(-1)


@dataclass(frozen=True)
class Seen:
    """What a term is given: the logits of those of its entries that the batch computed."""

    output: Output
    samples: np.ndarray
    logit_rows: np.ndarray
    targets: np.ndarray
    clean: Seen | None = None  # the same entries in the clean run, unless this is it

    @property
    def logits(self) -> Tensor:
        """(entry, vocab). It is a copy, which a user's function may write over."""
        assert self.output.read is not None
        return self.output.read[to_device(self.logit_rows, self.output.read.device)]

    def of_targets(self, normalised: bool) -> Tensor:
        """Each target's log-probability, or else its logit."""
        values, ids = self.output.log_probs if normalised else self.output.read, self.output.vocabulary
        assert values is not None
        columns = self.targets if ids is None else ids.searchsorted(self.targets)
        return values[to_device(self.logit_rows, values.device), to_device(columns, values.device)]


class Term:
    """One part of a metric. A kind of term is a subclass with `question` and `values`."""

    vocabulary: np.ndarray | None = None  # the ids whose logits are enough for it
    needs_clean = False
    reads_all_positions = False

    def question(self, row: Row) -> Question:
        """What it reads in a row that is still the prompt alone."""
        raise NotImplementedError

    def values(self, seen: Seen) -> Tensor:
        """One for each entry."""
        raise NotImplementedError

    def total(self, values: Tensor, entries: Entries) -> Tensor:
        """One number for each row."""
        sums = sums_of_runs(values, entries.lengths)
        return sums if entries.answers.max() == 1 else _side_by_side(sums, entries.answers, -torch.inf).logsumexp(1)


def starts_of(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts


def sums_of_runs(values: Tensor, counts: np.ndarray) -> Tensor:
    """Of each run of so many values. Unlike `index_add`, it rounds alike every time on a GPU."""
    return values if counts.max() == 1 else _side_by_side(values, counts, 0).sum(1)


def _side_by_side(values: Tensor, counts: np.ndarray, fill: float) -> Tensor:
    steps = np.arange(counts.max())
    is_there, places = steps < counts[:, None], starts_of(counts)[:, None] + steps
    index = np.where(is_there, places, len(values))
    return torch.cat([values, values.new_full((1, *values.shape[1:]), fill)])[to_device(index, values.device)]
