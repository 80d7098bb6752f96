"""Tap values that no module takes or returns, by counting the torch functions that a module's own code calls."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..variables.names import KEYS_AND_VALUES, SCORES, V
from ..variables.variable import Point
from . import operations as ops
from .attention import Attention
from .sites import Operation

if TYPE_CHECKING:
    from .taps import Taps


class Frame(TorchFunctionMode):
    """Sees the operations in one module's own code. It steps out while the module calls others."""

    def __init__(self, taps: Taps) -> None:
        super().__init__()
        self.taps = taps
        self.targets: dict[tuple[str, int], list[tuple[Point, Operation]]] = defaultdict(list)
        self.callees: frozenset[str] = frozenset()
        self.tally: Counter[str] = Counter()
        self.depth: int | None = None  # of calls below the module; None when it is not running

    def add(self, point: Point, site: Operation) -> None:
        self.targets[site.name, site.ordinal].append((point, site))
        self.callees = site.callees

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.depth is not None:
            return forward(*args, **kwargs)
        self.tally, self.depth = Counter(), 0
        self.__enter__()
        try:
            return forward(*args, **kwargs)
        finally:
            if self.depth == 0:
                self.__exit__(None, None, None)
            self.depth = None

    def step_out(self, *_: Any) -> None:
        if self.taps.is_running and self.depth is not None:
            self.depth += 1
            if self.depth == 1:
                self.__exit__(None, None, None)

    def step_in(self, *_: Any) -> None:
        if self.taps.is_running and self.depth is not None:
            self.depth -= 1
            if self.depth == 0:
                self.__enter__()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = ops.name_of(func), kwargs or {}
        if not self.taps.is_running or not ops.counts(name, args):
            return func(*args, **kwargs)
        targets = self.targets.get((name, self.tally[name]), ())
        self.tally[name] += 1
        if not targets:
            return func(*args, **kwargs)
        if name == ops.SDPA:
            return self._fused_attention({point.variable: point for point, _ in targets}, func, *args, **kwargs)
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        for point, site in targets:
            if site.operand is not None:
                arguments[site.operand] = self.taps.visit(point, arguments[site.operand])
        if ops.is_in_place(func):
            arguments[0] = arguments[0].clone()  # what was visited stays as it was
        result = func(*(arguments[index] for index in range(len(args))), **{key: arguments[key] for key in kwargs})
        for point, site in targets:
            if site.operand is None:
                result = self.taps.visit(point, result)
        return args[0].copy_(result) if ops.is_in_place(func) else result

    def _fused_attention(
        self, points: dict[str, Point], kernel: Callable[..., Tensor], query: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        query, weighted = self.taps.visit_among(points, V.QUERY_STATES, query), None
        args = (
            *(self.taps.visit_among(points, name, x) for name, x in zip(KEYS_AND_VALUES, args, strict=False)),
            *args[2:],
        )
        usual = partial(kernel, query, *args, **kwargs)
        if not points.keys().isdisjoint(SCORES):
            weighted, _ = self.taps.by_steps(points, _sdpa_arguments(query, *args, **kwargs), usual)
        if weighted is None:
            weighted = usual()
        return self.taps.visit_among(points, V.ATTN_WEIGHTED_VALUES, weighted)


def _sdpa_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    """This has the signature of torch's fused kernel."""
    return Attention(query, key, value, attn_mask, is_causal, scale, dropout_p)
