"""The kinds of term that metrics are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...anatomy import anatomy_of
from ...anatomy.models import context_length
from ...engine.terms import Entries, Question, Seen, Term
from ...inputs.answers import Spelling, answer_position, require_answer_for
from ...inputs.rows import Row
from ...transfers import to_device
from ...variables.selection import Positions

type Locator = Callable[[Row], int]


def one_position(position: Any) -> Positions:
    """What `position=` was given. Whether a span is one token is known only in a prompt."""
    chosen = Positions.of(position, "position")
    if len(chosen.listed) > 1 or isinstance(chosen.given, str):
        raise ValueError(
            f"`position` is one token, as an integer or a span, and not {position!r}. For several, add up a metric "
            "for each, or use wb.loss(positions=)."
        )
    return chosen


def locator(model: nn.Module, position: Any, count: int | None) -> Locator:
    """The function from a row to the token whose logits are read."""
    if position is None:
        return answer_position(model)
    chosen = one_position(position)
    if count is not None:
        chosen.require_samples(count)
    return chosen.one_in


class AnswerTerm(Term):
    """The log-probability of an answer, or without `normalised` its logit."""

    def __init__(self, model: nn.Module, answers: list[tuple[Spelling, ...]], at: Locator, normalised: bool) -> None:
        self._answers, self._at, self._normalised, self._context = answers, at, normalised, context_length(model)
        runs = [run for answer in answers for run in answer]
        if not normalised:
            self.vocabulary = np.concatenate(runs)
        if (longest := max(map(len, runs))) > 1 and not anatomy_of(model).causal:
            raise ValueError(
                f"An answer has {longest} tokens, and this model does not predict a token from those before it alone, "
                "so an answer must be one. Mind its leading space."
            )

    def question(self, row: Row) -> Question:
        require_answer_for(row.sample, len(self._answers))
        runs, place = self._answers[row.sample % len(self._answers)], self._at(row)
        if (longest := max(map(len, runs))) > 1:
            self._require_room(row, place, longest)
        return Question.of_answers(place, runs)

    def _require_room(self, row: Row, place: int, tokens: int) -> None:
        if place != len(row.ids) - 1:
            raise ValueError(
                f"An answer of {tokens} tokens goes on from the prompt's end, but it is asked for at position {place} "
                f"of the {len(row.ids)} tokens of sample {row.sample}. Cut the prompt there. For words that are in the "
                "prompt, use wb.loss(positions=wb.span(...))."
            )
        if self._context is not None and len(row.ids) + tokens - 1 > self._context:
            raise ValueError(
                f"Sample {row.sample} has {len(row.ids)} tokens and its answer {tokens}, and the model's context "
                f"holds {self._context}. Shorten one of them."
            )

    def values(self, seen: Seen) -> Tensor:
        return seen.of_targets(self._normalised)


@dataclass(frozen=True)
class LossTerm(Term):
    """The mean loss of predicting the `chosen` tokens, or with `at` the token after that one."""

    chosen: Positions
    at: Locator | None = None

    def question(self, row: Row) -> Question:
        targets = self._predicted(row)
        return Question(targets - 1, row.ids[targets], np.array([len(targets)]))

    def _predicted(self, row: Row) -> np.ndarray:
        if self.at is not None:
            if (place := self.at(row) + 1) == row.prompt_length:
                raise ValueError(
                    f"No token follows position {place - 1} of sample {row.sample}, so it has no loss. For the loss "
                    "of predicting that token itself, use positions=."
                )
            return np.array([place])
        places = self.chosen.indices_in(row)
        if self.chosen.listed and places[0] == 0:
            raise ValueError(f"Nothing predicts the first token of sample {row.sample}, so it has no loss.")
        # "response" also holds the token before the reply, which belongs to the prompt.
        first = max(1, row.reply) if self.chosen.given == "response" else 1
        if not len(places := places[places >= first]):
            what = "token" if self.chosen.given is None else f"token of {self.chosen.given!r}"
            raise ValueError(f"Sample {row.sample} has no {what} that follows another, so it has no loss.")
        return places

    def values(self, seen: Seen) -> Tensor:
        return -seen.of_targets(normalised=True)

    def total(self, values: Tensor, entries: Entries) -> Tensor:
        return super().total(values, entries) / to_device(entries.counts, values.device)


@dataclass(frozen=True)
class DivergenceTerm(Term):
    at: Locator
    needs_clean = True

    def question(self, row: Row) -> Question:
        return Question.at(self.at(row))

    def values(self, seen: Seen) -> Tensor:
        reference, own = ((each or seen).logits.log_softmax(-1) for each in (seen.clean, seen))
        return (reference.exp() * (reference - own).where(reference.isfinite(), 0)).sum(-1)


class FunctionTerm(Term):
    """`fn(logits, samples)`, of the logits `at` one token, or else of the model's whole output for the prompts."""

    def __init__(self, fn: Callable[[Tensor, Tensor], Tensor], at: Locator | None) -> None:
        self._fn, self._at, self.reads_all_positions = fn, at, at is None

    def question(self, row: Row) -> Question:
        return Question.at(row.prompt_length - 1 if self._at is None else self._at(row))

    def values(self, seen: Seen) -> Tensor:
        logits, samples = seen.output.whole if self._at is None else seen.logits, torch.from_numpy(seen.samples)
        assert logits is not None
        scores = self._fn(logits, samples)
        if not isinstance(scores, Tensor) or scores.shape != samples.shape:
            found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise ValueError(
                f"The metric returned {found} for logits of shape {tuple(logits.shape)}. It must return a tensor "
                "with one number for each row. If it differs from sample to sample, use wb.Metric."
            )
        return to_device(scores, logits.device)
