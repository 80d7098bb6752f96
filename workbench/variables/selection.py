"""Which layers, positions, heads and neurons of a variable are meant."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from torch import Tensor

from ..transfers import to_device
from .names import as_variable
from .spans import Span
from .variable import Layers, Variable
from .wording import Wording

Indices = int | Iterable[int] | None
TokenChoice = Indices | Literal["prompt", "response"] | Span
PARTS = ("prompt", "response")


def integers(values: Indices, what: str) -> tuple[int, ...] | None:
    """One integer or several, as a tuple without repeats."""
    if values is None:
        return None
    try:
        is_one = not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0
        many: Any = [values] if is_one else values
        plain = [value.item() if hasattr(value, "item") else value for value in many]
        found = tuple(dict.fromkeys(map(operator.index, plain)))
    except TypeError:
        raise TypeError(f"`{what}` takes an integer or a list of integers, not {values!r}.") from None
    if any(isinstance(value, bool) for value in plain):
        raise TypeError(f"`{what}` takes numbers, not a mask of booleans. Pass np.flatnonzero(mask).")
    if not found:
        raise ValueError(f"`{what}` is empty, so it would select nothing. Pass None for all.")
    return found


def in_range(indices: Iterable[int], size: int, what: str) -> list[int]:
    """Indices into `size` things, with negative ones counted from the end."""
    for index in indices:
        if not -size <= index < size:
            raise ValueError(f"There is no {what} {index}: there are {size}, numbered 0 to {size - 1}.")
    return list(dict.fromkeys(index % size for index in indices))


class RowLike(Protocol):
    """What `Positions` reads of a `Row`, which is defined in a higher layer."""

    @property
    def sample(self) -> int: ...
    @property
    def ids(self) -> np.ndarray: ...
    @property
    def prompt_length(self) -> int: ...
    @property
    def reply(self) -> int: ...
    @property
    def wording(self) -> Wording | None: ...


@dataclass(frozen=True)
class Positions:
    """Some tokens of each sample: all (None), those at integer positions, its "prompt", its "response", or a span.

    `in_row` resolves them on the host, and `Tokens.chosen` for the tokens of a pass.
    """

    given: tuple[int, ...] | str | Span | None = None

    @classmethod
    def of(cls, given: Any, what: str = "positions") -> Positions:
        """From an argument named `what`, or from the form that `plain` gives."""
        if isinstance(given, Positions):
            return given
        if isinstance(given, Mapping):
            return cls(Span.from_plain(given))
        if isinstance(given, str) and given not in PARTS:
            raise ValueError(
                f"`{what}` takes None, integers, 'prompt' or 'response', not {given!r}. "
                f"For the tokens of that text, pass wb.span({given!r})."
            )
        return cls(given if isinstance(given, str | Span) else integers(given, what))

    def __str__(self) -> str:
        return str(list(self.listed) or self.given or "all")

    @property
    def plain(self) -> Any:
        """Their form in JSON."""
        return self.given.plain if isinstance(self.given, Span) else list(self.listed) or self.given

    @property
    def listed(self) -> tuple[int, ...]:
        return self.given if isinstance(self.given, tuple) else ()

    @property
    def differ_by_sample(self) -> bool:
        """Whether a token at one position may be chosen in one sample and not in another."""
        return isinstance(self.given, str | Span) or min(self.listed, default=0) < 0

    def absolute(self, lengths: Any) -> Any:
        """(..., listed): where each lies in prompts of these lengths, an array or a tensor. It may lie outside."""
        wanted: Any = np.array(self.listed, int)
        wanted = to_device(wanted, lengths.device) if isinstance(lengths, Tensor) else wanted
        return wanted + lengths[..., None] * (wanted < 0)

    def mask(self, positions: Any, lengths: Any, reply_starts: Any) -> Any:
        """Which of the tokens at `positions` are chosen. The three broadcast together, as arrays or as tensors."""
        if isinstance(self.given, Span):
            raise TypeError(f"{self.given} depends on each sample's text, which positions alone do not tell.")
        if self.listed:
            return (positions[..., None] == self.absolute(lengths)).any(-1)
        if self.given == "prompt":
            return positions < reply_starts
        return positions >= (0 if self.given is None else reply_starts - 1)

    def lacking_in(self, length: int) -> int | None:
        """The first listed position that a prompt of this length does not have."""
        return next((position for position in self.listed if not -length <= position < length), None)

    def in_row(self, row: RowLike) -> np.ndarray:
        """For each of a row's tokens, whether it is chosen."""
        if isinstance(self.given, Span):
            return self.given.mask(row.wording, row.sample, row.prompt_length, len(row.ids))
        return self.mask(np.arange(len(row.ids)), np.array(row.prompt_length), row.reply)

    def indices_in(self, row: RowLike) -> np.ndarray:
        """The positions of a row's chosen tokens, in order. It must have each listed one, and at least one."""
        if (lacking := self.lacking_in(row.prompt_length)) is not None:
            raise ValueError(f"Sample {row.sample} has {row.prompt_length} tokens, and so no position {lacking}.")
        if not len(indices := np.flatnonzero(self.in_row(row))):
            raise ValueError(f"Sample {row.sample} has no {self.given} among its {len(row.ids)} tokens.")
        return indices

    def one_in(self, row: RowLike) -> int:
        """The position of a row's one chosen token."""
        if len(indices := self.indices_in(row)) > 1:
            remedy = f" Choose one, as with {self.given}[-1]." if isinstance(self.given, Span) else ""
            raise ValueError(
                f"`position` must be one token, and {self.given!r} is {len(indices)} in sample {row.sample}.{remedy}"
            )
        return int(indices[0])

    def require_samples(self, count: int) -> None:
        """Refuse a span that lists texts for another number of samples."""
        if isinstance(self.given, Span):
            self.given.require_samples(count)


@dataclass(frozen=True)
class Selection:
    """A part of a variable. `units` are its heads, neurons or features, each with its layer or with None for all."""

    variable: Variable
    layers: Layers = None
    positions: Positions = Positions()
    units: tuple[tuple[int | None, int], ...] = ()

    @classmethod
    def of(
        cls,
        variable: Any,
        layers: Indices = None,
        positions: Any = None,
        heads: Any = None,
        neurons: Any = None,
        features: Any = None,
    ) -> Selection:
        variable, chosen = as_variable(variable), integers(layers, "layers")
        by_unit = {"head": heads, "neuron": neurons, "feature": features}
        for unit, given in by_unit.items():
            if given is not None:
                require_unit(variable, unit)
        unit, given = variable.unit, by_unit.get(variable.unit)
        given = list(given) if isinstance(given, Iterable) and getattr(given, "ndim", None) != 0 else given
        if not (isinstance(given, list) and any(np.ndim(item) for item in given)):
            units = tuple((None, index) for index in integers(given, f"{unit}s") or ())
            return cls(variable, chosen, Positions.of(positions), units)
        if chosen is not None or any(np.shape(item) != (2,) or item[0] < 0 for item in given):
            raise ValueError(
                f"Give either `layers` and plain `{unit}s`, or only (layer, {unit}) pairs with layers from 0."
            )
        pairs = tuple((int(layer), int(index)) for layer, index in given)
        return cls(variable, tuple(dict.fromkeys(layer for layer, _ in pairs)), Positions.of(positions), pairs)

    def units_at(self, layer: int | None, size: int) -> list[int]:
        """The chosen ones among a layer's `size` units, counted from 0."""
        own = [index for at, index in self.units if at in (None, layer)]
        return in_range(own, size, self.variable.unit) if self.units else list(range(size))

    def arguments(self) -> dict[str, Any]:
        """What `of` takes, besides the variable, to make this selection again. Defaults are left out."""
        has_pairs = any(layer is not None for layer, _ in self.units)
        found = {
            "layers": None if has_pairs else self.layers,
            f"{self.variable.unit}s": tuple(unit if has_pairs else unit[1] for unit in self.units) or None,
            "positions": self.positions.given,
        }
        return {name: list(x) if isinstance(x, tuple) else x for name, x in found.items() if x is not None}


def require_unit(variable: Variable, unit: str) -> None:
    if unit != variable.unit or variable.dims == ():
        usual = {"head": "'attn_weighted_values'", "neuron": "'post_act'"}.get(
            unit, "a dictionary, as from wb.Features"
        )
        raise ValueError(f"{variable} has no {unit}s. For {unit}s, use {usual}.")
