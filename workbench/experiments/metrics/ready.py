"""The metrics that the library brings, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...anatomy import anatomy_of
from ...anatomy.models import text_config
from ...digests.simple import digest
from ...engine.scoring import Scorer
from ...inputs.answers import AnyOf, spellings
from ...variables.names import V
from ...variables.selection import Positions
from .formulas import Formula
from .terms import AnswerTerm, DivergenceTerm, LossTerm, locator, one_position

_ONE_TOKEN = (
    "Mind its leading space. Logits of several tokens cannot be compared, so for long answers use wb.log_prob, as in "
    "wb.log_prob(correct) - wb.log_prob(wrong)."
)


@dataclass(frozen=True, repr=False)
class _Ready(Formula):
    """`name` is that of the call that makes it. Each of `answers` has one entry for all samples, or one for each."""

    name: str
    answers: tuple[tuple[Any, ...], ...] = ()
    position: Any = None

    def __post_init__(self) -> None:
        chosen = one_position(self.position)
        vars(self)["position"] = chosen.listed[0] if chosen.listed else chosen.given

    @property
    def nonlinearity(self) -> str | None:
        return f"{self.name} goes through a softmax"

    def _arguments(self) -> list[str]:
        answers = [
            repr(given[0] if len(given) == 1 and type(given[0]) is not tuple else [*given]) for given in self.answers
        ]
        return answers + [f"position={self.position!r}"] * (self.position is not None)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self._arguments())})"

    @property
    def _fingerprint(self) -> str:
        """Stores keep this text, and resume only with the same, so it must not change."""
        own = f"{self.name} {digest(ascii(self.answers).encode())}"
        return own if self.position is None else f"{own} at {self.position!r}"

    def _require_logits(self, model: nn.Module) -> None:
        if text_config(model) is not None and not anatomy_of(model).has(V.LOGITS):
            raise ValueError(
                f"{self.name} needs next-token logits, and this model has none. Pass a function of its output."
            )


class Logit(_Ready):
    """The logit of the first answer, less that of the second if there is one."""

    @property
    def nonlinearity(self) -> str | None:
        has_sets = any(isinstance(x, AnyOf) and len(x.members) > 1 for given in self.answers for x in given)
        return "any_of adds up the exponentials of logits" if has_sets else None

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        self._require_logits(model)
        runs = [spellings(model, given, count, _ONE_TOKEN) for given in self.answers]
        at = locator(model, self.position, count)
        terms = tuple(AnswerTerm(model, each, at, normalised=False) for each in runs)
        return Scorer(self.name, self._fingerprint, terms, lambda totals: totals[0] - sum(totals[1:]))


class Probability(_Ready):
    """`prob` or `log_prob`."""

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        self._require_logits(model)
        runs, is_log = spellings(model, self.answers[0], count), self.name == "log_prob"
        term = AnswerTerm(model, runs, locator(model, self.position, count), normalised=True)
        return Scorer(self.name, self._fingerprint, (term,), lambda totals: totals[0] if is_log else totals[0].exp())


class Divergence(_Ready):
    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        self._require_logits(model)
        return Scorer(self.name, self._fingerprint, (DivergenceTerm(locator(model, self.position, count)),))


@dataclass(frozen=True, repr=False)
class Loss(_Ready):
    positions: Positions = field(default_factory=Positions)

    def _arguments(self) -> list[str]:
        given = list(self.positions.listed) or self.positions.given
        return super()._arguments() + [f"positions={given!r}"] * (given is not None)

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        self._require_logits(model)
        if not anatomy_of(model).causal:
            raise ValueError(
                "The next-token loss needs a model that predicts a token from those before it alone. For a masked "
                "model, use wb.log_prob at its mask token."
            )
        if count is not None:
            self.positions.require_samples(count)
        at = None if self.position is None else locator(model, self.position, count)
        return Scorer(self.name, repr(self), (LossTerm(self.positions, at),))
