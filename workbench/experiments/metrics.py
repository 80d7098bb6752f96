"""Metrics: one number for each sample, from the model's logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.models import text_config
from ..digests.simple import digest, function_digest
from ..engine.scoring import Scorer
from ..inputs.answers import Answers, answer_ids, answer_position, for_samples, listed
from ..variables.names import V


@dataclass(frozen=True)
class Metric:
    """A function that also needs to know which samples it is scoring.

        Metric(lambda logits, samples: logits[:, -1].gather(1, answers[samples, None])[:, 0])

    `logits` is (batch, position, vocab), without padding, and `samples` has each row's number among the inputs. A
    function of the logits alone can be passed as a metric just as it is.
    """

    fn: Callable[[Tensor, Tensor], Tensor]
    name: str = "metric"

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        """The metric made ready for `count` samples (None if that is not known yet)."""

        def score(logits: Tensor, samples: Tensor, _: Tensor | None) -> Tensor:
            scores = self.fn(logits, samples)
            if not isinstance(scores, Tensor) or scores.shape != samples.shape:
                found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
                raise ValueError(
                    f"The metric returned {found} for logits of shape {tuple(logits.shape)}. It must return a tensor "
                    "with one number for each row. If it differs from sample to sample, use wb.Metric."
                )
            return scores

        return Scorer(self.name, f"{self.name} {function_digest(self.fn)}", score, reads_all_positions=True)


@dataclass(frozen=True)
class NextTokenMetric:
    """One of our own metrics, which read the logits at one position of each sample: its last, or its mask token."""

    name: str
    answers: tuple[Any, ...]
    fn: Callable[..., Tensor]  # of the logits, the clean run's, and each answer's column
    is_linear: bool = False  # in the answers' logits, so that no others are needed

    @torch.inference_mode(False)  # a backward pass may keep the indices
    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        if text_config(model) is not None and not anatomy_of(model).has(V.LOGITS):
            raise ValueError(
                f"{self.name} needs next-token logits, and this model has none. Pass a function of its output."
            )
        columns, vocabulary = [answer_ids(model, answers, count) for answers in self.answers], None
        if self.is_linear:
            vocabulary = torch.cat(columns).unique()
            columns = [torch.searchsorted(vocabulary, ids) for ids in columns]

        def score(logits: Tensor, samples: Tensor, clean: Tensor | None) -> Tensor:
            return self.fn(logits, clean, *(for_samples(ids, samples.cpu()).to(logits.device) for ids in columns))

        return Scorer(
            self.name,
            f"{self.name} {digest(ascii(self.answers).encode())}",
            score,
            vocabulary,
            needs_clean=not self.answers,
            position=answer_position(model),
        )


AnyMetric = Metric | NextTokenMetric | Callable[[Tensor], Tensor]


def logit_diff(correct: Answers, wrong: Answers) -> NextTokenMetric:
    """The logit of `correct` less that of `wrong`. Each is one token (text or id) for all samples, or one a sample."""
    answers = listed(correct), listed(wrong)
    return NextTokenMetric("logit_diff", answers, lambda x, _, right, other: _at(x, right) - _at(x, other), True)


def logit(answer: Answers) -> NextTokenMetric:
    """The logit of `answer` as the next token."""
    return NextTokenMetric("logit", (listed(answer),), lambda x, _, column: _at(x, column), True)


def log_prob(answer: Answers) -> NextTokenMetric:
    """The natural log of the probability of `answer` as the next token."""
    return NextTokenMetric("log_prob", (listed(answer),), lambda x, _, column: _at(x.log_softmax(-1), column))


def kl_divergence() -> NextTokenMetric:
    """KL(clean run || this run) of the next token, in nats."""

    def divergence(logits: Tensor, clean: Tensor) -> Tensor:
        reference = clean.log_softmax(-1)
        return (reference.exp() * (reference - logits.log_softmax(-1)).where(reference.isfinite(), 0)).sum(-1)

    return NextTokenMetric("kl_divergence", (), divergence)


def scorer_for(metric: AnyMetric, model: nn.Module, count: int | None) -> Scorer:
    if isinstance(metric, Metric | NextTokenMetric):
        return metric.scorer(model, count)
    if not callable(metric) or metric in (logit_diff, logit, log_prob, kl_divergence):
        raise TypeError(
            f"A metric is a function of the logits, or made by a call such as wb.log_prob(1); got {metric!r}."
        )
    name = getattr(metric, "__name__", "metric").replace("<lambda>", "metric")
    scorer = Metric(_for_any_rows(metric, count), name).scorer(model, count)
    return replace(scorer, fingerprint=f"{name} {function_digest(metric)}")


def _for_any_rows(metric: Callable[[Tensor], Tensor], count: int | None) -> Callable[[Tensor, Tensor], Tensor]:
    """A function may take its i-th row for the i-th sample. That is right only while it gets all samples in order."""
    is_tried = False

    def score(logits: Tensor, samples: Tensor) -> Tensor:
        nonlocal is_tried
        if not is_tried and samples.tolist() != list(range(count or -1)):
            is_tried = True
            same = metric(logits[:1].detach().expand(min(count or 16, 16), *logits.shape[1:]))
            if isinstance(same, Tensor) and same.ndim == 1 and not torch.allclose(same, same[0], equal_nan=True):
                raise ValueError(
                    "The metric treats each row differently, but samples of different lengths, or very many, are "
                    "scored in groups. Tell it which they are: wb.Metric(lambda logits, samples: ...)."
                )
        return metric(logits)

    return score


def _at(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.gather(-1, columns[:, None])[:, 0]
