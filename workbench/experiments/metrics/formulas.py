"""What all metrics have in common, and arithmetic on them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ...engine.scoring import Scorer

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


class Formula:
    """A metric as plain data, before it meets a model. It combines by + - * / with others and with numbers."""

    name: str
    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * metric` to the metric

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        """The metric made ready for `count` samples (None if that is not known yet)."""
        raise NotImplementedError

    @property
    def nonlinearity(self) -> str | None:
        """Why it is not linear in the logits, or None if it is."""
        raise NotImplementedError

    @property
    def users_functions(self) -> tuple[Callable[..., Tensor], ...]:
        return ()

    def __add__(self, other: Formula | float) -> Formula:
        return Arithmetic(self, "+", _operand(other))

    def __radd__(self, other: float) -> Formula:
        return Arithmetic(_operand(other), "+", self)

    def __sub__(self, other: Formula | float) -> Formula:
        return Arithmetic(self, "-", _operand(other))

    def __rsub__(self, other: float) -> Formula:
        return Arithmetic(_operand(other), "-", self)

    def __mul__(self, other: Formula | float) -> Formula:
        return Arithmetic(self, "*", _operand(other))

    def __rmul__(self, other: float) -> Formula:
        return Arithmetic(_operand(other), "*", self)

    def __truediv__(self, other: Formula | float) -> Formula:
        if (divisor := _operand(other)) == 0:
            raise ZeroDivisionError("A metric cannot be divided by 0.")
        return Arithmetic(self, "/", divisor)

    def __rtruediv__(self, other: float) -> Formula:
        return Arithmetic(_operand(other), "/", self)

    def __neg__(self) -> Formula:
        return -1 * self


@dataclass(frozen=True)
class Arithmetic(Formula):
    """Two metrics, or a metric and a number, with a sign between them. One pass serves both sides."""

    left: Formula | float
    sign: str
    right: Formula | float

    @property
    def name(self) -> str:  # type: ignore[override]
        # In an HDF5 file, a slash in an array's name would begin a group.
        return self._written(lambda side: side.name, "{:g}".format).replace("/", "\N{DIVISION SIGN}")

    def __repr__(self) -> str:
        return self._written(repr, repr)

    def _written(self, of_metric: Callable[[Formula], str], of_number: Callable[[float], str]) -> str:
        def written(side: Formula | float) -> str:
            if not isinstance(side, Formula):
                return of_number(side)
            return f"({of_metric(side)})" if isinstance(side, Arithmetic) else of_metric(side)

        return f"{written(self.left)} {self.sign} {written(self.right)}"

    @property
    def _metrics(self) -> list[Formula]:
        return [side for side in (self.left, self.right) if isinstance(side, Formula)]

    @property
    def nonlinearity(self) -> str | None:
        if self.sign == "/" and isinstance(self.right, Formula):
            return "it divides by a metric"
        if self.sign == "*" and len(self._metrics) == 2:
            return "it multiplies two metrics"
        return next(filter(None, (side.nonlinearity for side in self._metrics)), None)

    @property
    def users_functions(self) -> tuple[Callable[..., Tensor], ...]:
        return tuple(fn for side in self._metrics for fn in side.users_functions)

    def scorer(self, model: nn.Module, count: int | None) -> Scorer:
        left, right = (_side_scorer(side, model, count) for side in (self.left, self.right))
        operation, middle = _OPERATIONS[self.sign], len(left.terms)

        def combine(totals: Sequence[Tensor]) -> Tensor:
            return operation(left.combine(totals[:middle]), right.combine(totals[middle:]))

        fingerprint = f"({left.fingerprint}) {self.sign} ({right.fingerprint})"
        return Scorer(self.name, fingerprint, left.terms + right.terms, combine)


def _side_scorer(side: Any, model: nn.Module, count: int | None) -> Scorer:
    return side.scorer(model, count) if isinstance(side, Formula) else Scorer("", repr(side), (), lambda _: side)


def _operand(value: Any) -> Formula | float:
    if isinstance(value, Formula):
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(
            f"A metric combines with another metric or with one number, and not with {value!r}. Wrap a function in "
            "wb.Metric. For a number that differs by sample, do the arithmetic on the result."
        )
    if not math.isfinite(number):
        raise ValueError(f"A metric that is combined with {number} would tell nothing.")
    return float(number)
