"""Metrics that are a user's own function of the logits."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...anatomy.signatures import parameters_of
from ...digests.simple import function_digest
from ...engine.scoring import Scorer
from ...variables.spans import Span
from . import calls
from .formulas import Formula
from .terms import FunctionTerm, locator, one_position

_MAKERS = (calls.logit_diff, calls.logit, calls.log_prob, calls.prob, calls.loss, calls.kl_divergence)


@dataclass(frozen=True)
class Metric(Formula):
    """A metric of your own, which gives one number for each row of a batch.

    A function of the logits alone can also be passed as a metric just as it is. Like every metric, this one
    combines by + - * / with others and with numbers.

    Parameters
    ----------
    fn : callable
        `fn(logits, samples)`. `logits` is (batch, position, vocab), without padding, and `samples` has each row's
        number among the inputs. `samples` may be left out. With `position`, `logits` is (batch, vocab).
        `logits` is on the model's device. `samples` is on the CPU, so it can index a tensor on any device.
    name : str
        The name of the result.
    position : int or span, optional
        The one token whose logits `fn` gets, negative from each prompt's end. It keeps every shortcut.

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
    position: int | Span | None = None

    def __post_init__(self) -> None:
        one_position(self.position)

    @property
    def nonlinearity(self) -> str:
        return "nothing is known of a function of your own"

    @property
    def users_functions(self) -> tuple[Callable[..., Tensor], ...]:
        return (self.fn,)

    @property
    def _gets_samples(self) -> bool:
        parameters = parameters_of(self.fn.forward if isinstance(self.fn, nn.Module) else self.fn)
        kinds = [each.kind for each in parameters.values()]
        positional = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if self.position is None:
            return len(positional) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds
        return "samples" in parameters or sum(each.default is each.empty for each in positional) > 1

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        """The metric made ready for `count` samples (None if that is not known yet)."""
        fn = self.fn if self._gets_samples else _for_any_rows(self.fn, count)
        fingerprint = f"{self.name} {function_digest(self.fn)}"
        if self.position is None:
            return Scorer(self.name, fingerprint, (FunctionTerm(fn, None),))
        term = FunctionTerm(fn, locator(model, self.position, count))
        return Scorer(self.name, f"{fingerprint} at {self.position}", (term,))


@dataclass(frozen=True)
class _BareFunction(Metric):
    """A function that was passed as it is. It gets the logits alone, whatever other parameters it has."""

    @property
    def _gets_samples(self) -> bool:
        return False


AnyMetric = Formula | Callable[[Tensor], Tensor]


def as_formula(metric: AnyMetric) -> Formula:
    if isinstance(metric, Formula):
        return metric
    if not callable(metric) or metric in _MAKERS:
        raise TypeError(
            f"A metric is a function of the logits, or made by a call such as wb.log_prob(1); got {metric!r}."
        )
    return _BareFunction(metric, getattr(metric, "__name__", "metric").replace("<lambda>", "metric"))


def scorer_for(metric: AnyMetric, model: nn.Module, count: int | None) -> Scorer:
    return as_formula(metric).scorer(model, count)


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
