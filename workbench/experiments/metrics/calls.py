"""The calls that make metrics. docs/metrics.md is their manual."""

from collections.abc import Iterable, Set
from typing import Any

from ...inputs.answers import Answers, AnyOf, is_list, listed
from ...variables.selection import Positions, TokenChoice
from ...variables.spans import Span
from .formulas import Formula
from .ready import Divergence, Logit, Loss, Probability


def logit_diff(correct: Answers, wrong: Answers, *, position: int | Span | None = None) -> Formula:
    """Make the metric that is the logit of `correct` less that of `wrong`.

    For answers of several tokens, use `log_prob(correct) - log_prob(wrong)`, which is the same where each is one.

    Parameters
    ----------
    correct, wrong : str, int, any_of or list of them
        One token, as text (mind its leading space) or id: one for all samples, or one for each.
    position : int or span, optional
        The token whose logits are read. By default it is each prompt's last, or a masked model's mask token.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, "One, two, three,", wb.logit_diff(" four", " nine")).item() > 0
    True
    """
    return Logit("logit_diff", (listed(correct), listed(wrong)), position)


def logit(answer: Answers, *, position: int | Span | None = None) -> Formula:
    """Make the metric that is the logit of `answer` as the next token.

    Parameters
    ----------
    answer : str, int, any_of or list of them
        One token, as text (mind its leading space) or id: one for all samples, or one for each. The logit of
        `any_of` is the log-sum-exp of its tokens' logits.
    position : int or span, optional
        The token whose logits are read. By default it is each prompt's last, or a masked model's mask token.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, ["One, two,", "Monday,"], wb.logit([" three", " Tuesday"])).shape
    (2,)
    """
    return Logit("logit", (listed(answer),), position)


def log_prob(answer: Answers, *, position: int | Span | None = None) -> Formula:
    """Make the metric that is the natural log of the probability that the prompt goes on with `answer`.

    For an answer of several tokens it is the sum over them, each given the prompt and those before it.

    Parameters
    ----------
    answer : str, int, any_of or list of them
        A text (mind its leading space) or a token id: one for all samples, or one for each. A list inside the list
        holds the ids of one answer.
    position : int or span, optional
        The token whose logits are read. By default it is each prompt's last, or a masked model's mask token.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> -2 < wb.score(model, "One, two, three,", wb.log_prob(" four")).item() < 0
    True
    >>> metric = wb.log_prob(" Kuala Lumpur") - wb.log_prob(" Buenos Aires")
    >>> wb.score(model, "The capital of Malaysia is", metric).item() > 0
    True
    """
    return Probability("log_prob", (listed(answer),), position)


def prob(answer: Answers, *, position: int | Span | None = None) -> Formula:
    """Make the metric that is the probability that the prompt goes on with `answer`.

    Parameters
    ----------
    answer : str, int, any_of or list of them
        A text (mind its leading space) or a token id: one for all samples, or one for each. A list inside the list
        holds the ids of one answer.
    position : int or span, optional
        The token whose logits are read. By default it is each prompt's last, or a masked model's mask token.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> 0.1 < wb.score(model, "One, two, three,", wb.prob(" four")).item() < 1
    True
    """
    return Probability("prob", (listed(answer),), position)


def any_of(answers: Iterable[Any]) -> AnyOf | list[AnyOf]:
    """Make one answer of several, whose probabilities add up.

    An answer that is given twice, or that begins with all the tokens of another, adds nothing.

    Parameters
    ----------
    answers : list of str or int, or list of such lists
        The texts or token ids that all count. A list of lists gives each sample its own.

    Returns
    -------
    answer
        For `prob`, `log_prob`, `logit` or `logit_diff`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> years = [f"{year:02}" for year in range(100)]
    >>> metric = wb.prob(wb.any_of(years[33:])) - wb.prob(wb.any_of(years[:33]))
    >>> wb.score(model, "The war lasted from the year 1732 to the year 17", metric).item() > 0.8
    True
    """
    given = _ordered(answers)
    if given and all(map(is_list, given)):
        return [_one_set(_ordered(each)) for each in given]
    if any(map(is_list, given)):
        raise ValueError("any_of takes a list of answers, or one such list for each sample. This is a mix of both.")
    return _one_set(given)


def _ordered(answers: Any) -> tuple[Any, ...]:
    """Sets are sorted, since their order differs from one process to the next."""
    if isinstance(answers, Set):
        return listed(sorted(answers, key=repr))
    has_sets = isinstance(answers, list | tuple) and any(isinstance(each, Set) for each in answers)
    return tuple(_ordered(each) if is_list(each) else each for each in answers) if has_sets else listed(answers)


def _one_set(answers: tuple[Any, ...]) -> AnyOf:
    if not answers:
        raise ValueError("any_of was given an empty list, which no reply could match.")
    return AnyOf(tuple(x for each in answers for x in (each.members if isinstance(each, AnyOf) else [each])))


def loss(positions: TokenChoice = None, *, position: int | Span | None = None) -> Formula:
    """Make the metric that is the mean next-token loss on each sample's own tokens, in nats.

    Parameters
    ----------
    positions : int, list of int, span, role, "prompt" or "response", optional
        The tokens that are to be predicted, each from those before it. By default, all. A sample's first token has no
        loss, and is left out.
    position : int or span, optional
        In place of `positions`, the one token whose logits are read, as in other metrics. It predicts the next.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> texts = ["The capital of Malaysia is Kuala Lumpur", "My favourite dessert is Kuala Lumpur"]
    >>> wb.score(model, texts, wb.loss(positions=wb.span("Kuala Lumpur"))).argmin("sample").item()
    0
    """
    if positions is not None and position is not None:
        raise ValueError("Give `positions`, the tokens to predict, or `position`, the token that predicts; not both.")
    return Loss("loss", (), position, Positions.of(positions))


def kl_divergence(*, position: int | Span | None = None) -> Formula:
    """Make the metric that is KL(clean run || this run) of the next token, in nats.

    Parameters
    ----------
    position : int or span, optional
        The token whose logits are read. By default it is each prompt's last, or a masked model's mask token.

    Returns
    -------
    Metric
        It combines by + - * / with other metrics and with numbers.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.score(model, "Hello", wb.kl_divergence(), hooks=wb.ablate("mlp_residual", layers=3)).item() > 0
    True
    """
    return Divergence("kl_divergence", (), position)
