"""Attention's projections in the layer of a patch, which come before the patch and so are those of the first run."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..anatomy.overrides import Wrapper
from ..transfers import to_device
from ..variables.variable import Point
from .engine import Engine


class KeptProducts:
    """Keeps them from a packed first run, for patches of variables with heads, and gives them to reruns."""

    def __init__(self, engine: Engine, points: Iterable[Point]) -> None:
        self._points: dict[str, Point] = {}  # by the path of each module of the block that has a matrix
        self._rows: dict[str, Tensor] = {}
        for point in points:
            if point.variable.has_heads and point.layer is not None:
                block = engine.anatomy.blocks[point.layer]
                for path, module in engine.model.get_submodule(block).named_modules(prefix=block):
                    if type(module) in (nn.Linear, Conv1D) and engine.anatomy.token_axes.get(path) == 1:
                        self._points[path] = point

    def keeping(self, reached: Container[Point]) -> dict[str, Wrapper]:
        """Wrappers for the first run, which adds each point to `reached` when it gets there."""

        def keep(path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if self._points[path] not in reached and type(output) is Tensor:
                self._rows[path] = output[0].clone()
            return output

        return {path: partial(keep, path) for path in self._points}

    def giving(self, first_edit: Point, tokens: Tensor) -> dict[str, Wrapper]:
        """Wrappers for a rerun of these tokens of the first run."""

        def give(rows: Tensor, *_: Any, **__: Any) -> Tensor:
            return rows[to_device(tokens, rows.device)][None]

        return {path: partial(give, rows) for path, rows in self._rows.items() if self._points[path] == first_edit}
