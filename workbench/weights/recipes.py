"""How a tensor is made from others, as a tree of torch operations that has not been run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..anatomy.internals import wrapper_tensor
from ..anatomy.operations import mapped

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default)


@dataclass(frozen=True, eq=False)
class Recipe:
    """`op(*args, **kwargs)`, with recipes among the arguments; or, without an `op`, the `source` itself."""

    meta: Tensor
    source: Any = None
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    item: int | None = None  # of an operation with several results

    def sources(self) -> list[Any]:
        if self.op is None:
            return [self.source]
        return list(dict.fromkeys(source for part in among(self.args, Recipe) for source in part.sources()))

    def evaluate(self, values: Callable[[Any], Tensor]) -> Tensor:
        if self.op is None:
            return values(self.source)
        result = self.op(*mapped(self.args, Recipe, lambda part: part.evaluate(values)), **self.kwargs)
        return result if self.item is None else result[self.item]

    def fill(self, target: Tensor, values: Callable[[Any], Tensor]) -> None:
        """Evaluate into `target`. Casts, and the stacking of experts, take no memory on the way."""
        first: Any = self.args[0] if self.args else None
        axis = self.args[1] if len(self.args) > 1 else 0
        if self.op in _COPIES:
            first.fill(target, values)
        elif self.op is aten.transpose.int:
            first.fill(target.transpose(*self.args[1:]), values)
        elif self.op in (aten.cat.default, aten.stack.default):
            is_cat = self.op is aten.cat.default
            pieces = target.split([part.meta.shape[axis] for part in first], axis) if is_cat else target.unbind(axis)
            for part, piece in zip(first, pieces, strict=True):
                part.fill(piece, values)
        else:
            target.copy_(self.evaluate(values))

    def select(self, index: int) -> Recipe | None:
        """The recipe of one entry of the first axis, if that can be had without the others."""
        meta, first = self.meta.new_empty(self.meta.shape[1:]), self.args[0] if self.args else ()
        if self.op is None:
            return Recipe(meta, self.source[index])
        if self.op is aten.stack.default and not any(self.args[1:]):
            return replace(first[index], meta=meta)  # laid out as in the stack, whatever its own strides
        axes = [axis % self.meta.ndim - 1 for axis in self.args[1:] if isinstance(axis, int)]
        if self.op in _COPIES or (self.op is aten.transpose.int and min(axes) >= 0):
            part = self.args[0].select(index)
            return part and Recipe(meta, None, self.op, (part, *axes), self.kwargs)
        if self.op is aten.cat.default and min(axes, default=-1) >= 0:
            parts = [part.select(index) for part in first]
            return None if None in parts else Recipe(meta, None, self.op, (parts, *axes))
        return None

    def cast_source(self) -> Any:
        """The source, if the recipe does no more than copy or cast it."""
        return self.args[0].cast_source() if self.op in _COPIES else self.source


class Deferred(Tensor):
    """A tensor that has a shape, a dtype and a device, and a recipe in place of values."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, recipe: Recipe, device: torch.device) -> Deferred:
        tensor = wrapper_tensor(cls, recipe.meta, device)
        tensor.recipe = recipe
        return tensor

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        pass

    @classmethod
    def deferring(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operation on deferred tensors, deferred too."""
        device = next(among(args, Deferred)).device
        recipes = mapped(args, Deferred, lambda tensor: tensor.recipe)
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
        result = op(*mapped(recipes, Recipe, lambda recipe: recipe.meta), **kwargs)
        if isinstance(result, Tensor):
            return cls(Recipe(result, None, op, recipes, kwargs), device)
        return [cls(Recipe(meta, None, op, recipes, kwargs, item), device) for item, meta in enumerate(result)]


def among(arguments: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, kind):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from among(argument, kind)
