"""Metrics: one number for each sample, from the model's logits."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.models import text_config
from ..digests.simple import digest, function_digest
from ..engine.scoring import Scorer
from ..inputs.answers import Answers, answer_ids, answer_position, for_samples, listed
from ..inputs.rows import Row
from ..transfers import to_device
from ..variables.names import V
from ..variables.selection import Positions


@dataclass(frozen=True)
class Metric:
    """A metric of your own, which gives one number for each row of a batch.

    A function of the logits alone can also be passed as a metric just as it is.

    Parameters
    ----------
    fn : callable
        `fn(logits, samples)`. `logits` is (batch, position, vocab), without padding, and `samples` has each row's
        number among the inputs. With `position`, `logits` is (batch, vocab), and `samples` may be left out.
        `logits` is on the model's device. `samples` is on the CPU, so it can index a tensor on any device.
    name : str
        The name of the result.
    position : int, optional
        The one position whose logits `fn` gets, negative from each sample's end. It keeps every shortcut.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> entropy = wb.Metric(lambda logits: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1), position=-1)
    >>> wb.score(model, ["One, two, three,", "I"], entropy).argmin("sample").item()
    0
    >>> import torch
    >>> answers = torch.tensor(model.tokenizer.encode(" three Tuesday"))
    >>> own = wb.Metric(lambda logits, samples: logits[range(len(samples)), answers[samples]], position=-1)
    >>> wb.score(model, ["One, two,", "Monday,"], own).shape
    (2,)
    """

    fn: Callable[..., Tensor]
    name: str = "metric"
    position: int | None = None

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        """The metric made ready for `count` samples (None if that is not known yet)."""
        fn = self.fn if self.position is None or _needs_samples(self.fn) else _for_any_rows(self.fn, count)

        def score(logits: Tensor, samples: Tensor, _: Tensor | None) -> Tensor:
            scores = fn(logits, samples)
            if not isinstance(scores, Tensor) or scores.shape != samples.shape:
                found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
                raise ValueError(
                    f"The metric returned {found} for logits of shape {tuple(logits.shape)}. It must return a tensor "
                    "with one number for each row. If it differs from sample to sample, use wb.Metric."
                )
            return scores

        fingerprint = f"{self.name} {function_digest(self.fn)}"
        if self.position is None:
            return Scorer(self.name, fingerprint, score, reads_all_positions=True)
        position = partial(_position_in, Positions.of(operator.index(self.position)))
        return Scorer(self.name, f"{fingerprint} at {self.position}", score, position=position)


def _needs_samples(fn: Callable[..., Tensor]) -> bool:
    """Whether it has a parameter of that name, or a second one that must be given."""
    parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters
    positional = (each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return "samples" in parameters or sum(each.default is each.empty for each in positional) > 1


def _position_in(position: Positions, row: Row) -> int:
    if (lacking := position.lacking_in(len(row.ids))) is not None:
        raise ValueError(f"Sample {row.sample} has {len(row.ids)} tokens, and so no position {lacking} for the metric.")
    return position.listed[0] % len(row.ids)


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
            return self.fn(logits, clean, *(to_device(for_samples(ids, samples), logits.device) for ids in columns))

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
    """Make the metric that is the logit of `correct` less that of `wrong`.

    Parameters
    ----------
    correct, wrong : str, int or list of them
        One token, as text (mind its leading space) or id: one for all samples, or one for each.

    Returns
    -------
    Metric
        It is read at each sample's last position, or at a masked model's mask token.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, "One, two, three,", wb.logit_diff(" four", " nine")).item() > 0
    True
    """
    answers = listed(correct), listed(wrong)
    return NextTokenMetric("logit_diff", answers, lambda x, _, right, other: _at(x, right) - _at(x, other), True)


def logit(answer: Answers) -> NextTokenMetric:
    """Make the metric that is the logit of `answer` as the next token.

    Parameters
    ----------
    answer : str, int or list of them
        One token, as text (mind its leading space) or id: one for all samples, or one for each.

    Returns
    -------
    Metric
        It is read at each sample's last position, or at a masked model's mask token.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, ["One, two,", "Monday,"], wb.logit([" three", " Tuesday"])).shape
    (2,)
    """
    return NextTokenMetric("logit", (listed(answer),), lambda x, _, column: _at(x, column), True)


def log_prob(answer: Answers) -> NextTokenMetric:
    """Make the metric that is the natural log of the probability of `answer` as the next token.

    Parameters
    ----------
    answer : str, int or list of them
        One token, as text (mind its leading space) or id: one for all samples, or one for each.

    Returns
    -------
    Metric
        It is read at each sample's last position, or at a masked model's mask token.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> -2 < wb.score(model, "One, two, three,", wb.log_prob(" four")).item() < 0
    True
    """
    return NextTokenMetric("log_prob", (listed(answer),), lambda x, _, column: _at(x.log_softmax(-1), column))


def kl_divergence() -> NextTokenMetric:
    """Make the metric that is KL(clean run || this run) of the next token, in nats.

    Returns
    -------
    Metric
        It is read at each sample's last position, or at a masked model's mask token.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, "Hello", wb.kl_divergence(), hooks=wb.ablate("mlp_residual", layers=3)).item() > 0
    True
    """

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
            same = metric(logits[:1].detach().expand(min(count or 16, 16), *logits.shape[1:]).clone())
            if isinstance(same, Tensor) and same.ndim == 1 and not torch.allclose(same, same[0], equal_nan=True):
                raise ValueError(
                    "The metric treats each row differently, but samples of different lengths, or very many, are "
                    "scored in groups. Tell it which they are: wb.Metric(lambda logits, samples: ...)."
                )
        return metric(logits)

    return score


def _at(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.gather(-1, columns[:, None])[:, 0]
