"""Where a variable lives. Sites name modules by path, so that knowing a model does not keep it alive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..variables.variable import Point, Variable
from .slices import Slices


@dataclass(frozen=True)
class _Site:
    slices: Slices | None = field(default=None, kw_only=True)  # None unless the model is split over ranks


@dataclass(frozen=True)
class ModuleInput(_Site):
    """An argument of a module, whether it is passed by position or by name."""

    path: str
    position: int | None
    keyword: str | None

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kwargs[self.keyword] if self.keyword in kwargs else args[self.position or 0]


@dataclass(frozen=True)
class ModuleOutput(_Site):
    """What a module returns; of several things, the tensor at `item`, or the first tensor."""

    path: str
    item: int | str | None = None


@dataclass(frozen=True)
class Operation(_Site):
    """An operand, or the result, of the `ordinal`-th call of a torch function in a module's own code."""

    path: str
    name: str
    ordinal: int
    operand: int | str | None
    callees: frozenset[str]  # the modules that this one calls: their operations do not count


@dataclass(frozen=True)
class AttentionFunction(_Site):
    """Inside the function that a module gets from transformers' `AttentionInterface`."""

    path: str


@dataclass(frozen=True)
class CacheEntry(_Site):
    """Keys or values on their way into the KV cache, so that an edit lasts.

    In a call without a cache they are met in the attention function. If the module has none, or others read them too,
    they are met in a throwaway cache, passed as `stand_in`.
    """

    path: str
    stand_in: ModuleInput | None


@dataclass(frozen=True)
class Loss(_Site):
    """The next-token loss, which is computed from the logits that the model returns."""

    path: str = ""


@dataclass(frozen=True)
class HeadOutputs(_Site):
    """Each head's share of what the output projection at `path` returns, after any `norm` module and `scale`."""

    path: str
    norm: str | None
    heads: int
    head_dim: int
    first_head: int = 0  # of those that this rank computes
    scale: float = 1.0


@dataclass(frozen=True)
class DerivedSite(_Site):
    """A derived variable is met at the `parts` that it reads and writes. `path` is that of the first."""

    path: str
    parts: tuple[tuple[Point, Site], ...]


Site = ModuleInput | ModuleOutput | Operation | AttentionFunction | CacheEntry | Loss | HeadOutputs | DerivedSite
Sites = dict[Point, Site]


class NotFoundError(Exception):
    """A variable is not in this model. The message is the reason that users are given."""


@dataclass(frozen=True)
class Projections:
    """The linear layers that read one point or make it, and what lies between them and the stream."""

    paths: tuple[str, ...] = ()
    norm: str | None = None
    is_scaled: bool = False  # by a constant
    fault: str | None = None  # what else lies there


@dataclass(eq=False)
class Anatomy:
    """All that is known about one model."""

    blocks: tuple[str, ...] = ()
    head: str | None = None
    sites: dict[Point, Site] = field(default_factory=dict)
    widths: dict[Point, tuple[int, ...]] = field(default_factory=dict)  # the sizes of the variable's dims
    reasons: dict[Point, str] = field(default_factory=dict)  # why a point has no site
    plain_layers: set[int] = field(default_factory=set)  # whose output is their input plus the two residuals
    token_axes: dict[str, int] = field(default_factory=dict)  # of the outputs of modules that run once a pass
    token_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the other axes of those, but the batch
    causal: bool = False
    has_unnamed_branches: bool = False  # blocks add to the stream more than one mixer and one MLP
    has_scans: bool = False  # blocks mix tokens by other means than attention
    shares_state: bool = False  # blocks hand on more than the stream
    block_returns: dict[int, int | None] = field(default_factory=dict)  # how many things; None for a lone tensor
    parts: dict[str, str] = field(default_factory=dict)  # the modules that belong to attention, and to MLPs
    projections: dict[Point, Projections] = field(default_factory=dict)
    head_outputs_checked_with: list[str] | None = None  # the numbers in the model's attributes at that time
    # Of a model that is split over ranks: how each module's output is held, or why it cannot be had whole.
    module_slices: dict[str, Slices | str] = field(default_factory=dict)

    def layers(self, variable: str) -> tuple[int, ...]:
        return tuple(sorted(p.layer for p in self.sites if p.variable == variable and p.layer is not None))

    def widths_of(self, point: Point) -> tuple[int, ...] | None:
        """The sizes of its dims, also for a derived variable."""
        return point.variable.shape or self.widths.get(point)

    def sites_of(self, *variables: str) -> Sites:
        return {point: site for point, site in self.sites.items() if point.variable in variables}

    def has(self, variable: str) -> bool:
        return any(point.variable == variable for point in self.sites)

    def why_missing(self, variable: str) -> str:
        return "; ".join(dict.fromkeys(reason for p, reason in self.reasons.items() if p.variable == variable))

    def refuse(self, point: Point, reason: str) -> None:
        self.sites.pop(point, None)
        self.reasons.setdefault(point, reason)


def hook_shape(variable: Variable | None, shape: Sequence[int], batch: int, length: int) -> tuple[int, ...] | None:
    """The shape in which hooks get a tensor of this shape, or None if it cannot be that variable.

    Models fold the batch axis into the next one where a kernel wants it so; nothing else is undone.
    """
    if variable is not None and variable.has_heads:
        if len(shape) == 3 and shape[0] % batch == 0:
            shape = (batch, shape[0] // batch, *shape[1:])
        return tuple(shape) if len(shape) == 4 and (shape[0], shape[2]) == (batch, length) else None
    leading = tuple(shape[:-1])
    if leading == (batch, length) or (leading and leading[-1] == math.prod(leading) == batch * length):
        return (batch, length, shape[-1])
    return None
