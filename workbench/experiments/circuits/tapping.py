"""What the nodes of a graph ask of one pass: functions at points, and wrappers of modules."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ...anatomy.overrides import Wrapper
from ...anatomy.sites import Anatomy
from ...hooks.context import HookContext
from ...hooks.wiring import Wiring, internal_wiring
from ...variables.variable import Point

type Visit = Callable[[Tensor], Tensor | None]  # it gets one row for each token, and may return others


class Tapping:
    """Functions nest around the user's hooks at a point: the one that is added last runs first before them, and last
    after them.
    """

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        self.model, self._anatomy = model, anatomy
        self.wrappers: dict[str, Wrapper] = {}
        # By their names, the senders whose value comes from their receivers' `feed`, with the functions that want it.
        self.listeners: dict[tuple[str, ...], list[Callable[[Tensor], None]]] = {}
        self._before: dict[Point, list[Visit]] = {}
        self._after: dict[Point, list[Visit]] = {}

    def before(self, point: Point, visit: Visit) -> None:
        self._before.setdefault(point, []).insert(0, visit)

    def after(self, point: Point, visit: Visit) -> None:
        self._after.setdefault(point, []).append(visit)

    def wirings(self) -> tuple[Wiring, Wiring]:
        """To go before and after the user's hooks."""
        first, last = (
            internal_wiring({point: self._anatomy.sites[point] for point in visits}, partial(_visit, visits))
            for visits in (self._before, self._after)
        )
        return first, last


def _visit(visits: dict[Point, list[Visit]], x: Tensor, ctx: HookContext) -> Tensor | None:
    layout = x, ctx.tokens.shape, dict[str, int]()
    rows = given = ctx.variable.to_rows(*layout)
    for visit in visits[Point(ctx.variable, ctx.layer)]:
        rows = rows if (result := visit(rows)) is None else result
    return None if rows is given else ctx.variable.from_rows(rows, *layout)
