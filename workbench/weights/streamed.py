"""The tensor that stands in the model for a weight that is elsewhere.

It has the weight's shape, dtype and device. A view of it is streamed too, so autograd keeps no values for the backward
pass, and brings the weight again. Any other operation gets the true values for as long as it runs.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..anatomy.internals import GROUPED_PRODUCT, writes_to
from ..anatomy.operations import mapped
from ..anatomy.trials import is_trial
from ..anatomy.widening import is_widening, made_as_stored
from .drafts import LowBit, drafting
from .experts import cached_first, holding_expert
from .recipes import Deferred, among, aten
from .streamer import Weight

_PRODUCTS = (aten.mm.default, aten.addmm.default)


class Streamed(Deferred):
    """Its recipe is a chain of views of one `Weight`."""

    @cached_property
    def weight(self) -> Weight:
        return self.recipe.sources()[0]

    @cached_property
    def _is_whole(self) -> bool:
        """Whether it is the weight as it is, as a parameter is, and no slice or transpose of it."""
        return self.recipe.cast_source() is not None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # torch would take their shape and dtype, and the recipe would give the old values
            self.refuse_change()

    def refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self.weight.name} is offloaded, so it cannot be changed. Edit weights before offloading, or use a hook."
        )

    def storage(self) -> NoReturn:
        raise RuntimeError(f"{self.weight.name} is offloaded, so it has no memory to save or share. Use its clone().")

    def values_held(self) -> AbstractContextManager[Tensor]:
        """Its values, which are good until the block ends. For a view within one expert, only that one is brought."""
        return made_as_stored(self._held()) if is_widening() else self._held()

    @contextmanager
    def _held(self) -> Iterator[Tensor]:
        weight = self.weight
        if (place := self.within_expert(0)) is not None:
            with holding_expert(weight, place[0]) as values:
                yield values.as_strided(self.shape, self.stride(), values.storage_offset() + place[1])
            return
        with weight.streamer.holding(weight) as values:
            yield values if self._is_whole else self.recipe.evaluate(lambda _: values)

    def within_expert(self, first_axis: int) -> tuple[int, int] | None:
        """The expert in which this view starts, and how far into it, if its axes from that one on stay inside."""
        meta = self.weight.recipe.meta
        if not (self.weight.is_routed and self.dtype == meta.dtype and self.numel()):
            return None
        index, start = divmod(int(self.storage_offset()), meta.stride(0))
        extent = sum((self.shape[axis] - 1) * self.stride(axis) for axis in range(first_axis, self.ndim))
        return (index, start) if start + extent < meta.stride(0) else None

    def experts(self, routed: Sequence[int]) -> Generator[tuple[int, Tensor]]:
        """These entries of a stack, each good until the next, in the order in which they are quickest to have."""
        weight, shape, strides, start = self.weight, self.shape[1:], self.stride()[1:], self.storage_offset()
        with weight.streamer.running():  # or what is read ahead would be dropped, outside a call of the model
            order = cached_first(weight, routed)
            for index in order:
                with holding_expert(weight, index, order) as values:
                    yield index, values.as_strided(shape, strides, values.storage_offset() + start)

    @property
    def is_drafted(self) -> bool:
        """Whether products with it use its low-bit copy just now."""
        return drafting.get() and self.ndim == 2 and self.numel() == self.weight.recipe.meta.numel()

    def drafted(self, x: Tensor, is_transposed: bool = False) -> Tensor:
        """`F.linear` with the low-bit copy, which is made the first time that it is needed."""
        weight, strides = self.weight, self.stride()[:: -1 if is_transposed else 1]
        if weight.draft is None or weight.draft[0] != strides:
            with self.values_held() as values:
                weight.draft = strides, LowBit(values.T if is_transposed else values, weight.streamer.draft_bits)
        return weight.draft[1](x)

    def copy_of_values(self) -> Tensor:
        with self.values_held() as values:
            return values.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for written in among(writes_to(op, args, kwargs), Streamed):
            written.refuse_change()
        is_view = op.is_view and isinstance(args[0], Streamed) and "device" not in kwargs
        if is_view and not list(among(args[1:], (Tensor, torch.device))):
            return cls.deferring(op, args, kwargs)
        if (result := _by_expert(op, args, kwargs)) is not None:
            return result
        if (rows := _looked_up(op, args)) is not None:
            return rows
        if op in _PRODUCTS and not kwargs and isinstance(args[-1], Streamed) and args[-1].is_drafted:
            product = args[-1].drafted(args[-2], is_transposed=True)
            return product + args[0] if op is aten.addmm.default else product
        # One weight is held at a time, so an operation on several gets copies of the others.
        held = list(among((*args, *kwargs.values()), Streamed))[-1]
        args, options = mapped(
            (args, list(kwargs.values())), Streamed, lambda x: x if x is held else x.copy_of_values()
        )
        with held.values_held() as values:
            args, options = mapped((args, options), Streamed, lambda _: values)
            result = op(*args, **dict(zip(kwargs, options, strict=True)))
            return mapped(result, Tensor, lambda x: x.clone() if _shares_memory(x, values) else x)

    def numpy(self, *, force: bool = False) -> Any:
        return self.copy_of_values().numpy(force=force)

    def tolist(self) -> Any:
        return self.copy_of_values().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = Streamed(self.recipe, self.device)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy_of_values().__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<offloaded {self.weight.name}: {tuple(self.shape)}, {self.dtype}>"


def _by_expert(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """transformers' two batched ways to run experts, with only those that the router chose."""
    is_grouped = op is GROUPED_PRODUCT and args[0].ndim == 2 and len(args) > 2 and not list(among(args[3:], Tensor))
    is_gathered = op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype in (torch.int64, torch.int32)
    stack = args[is_grouped] if is_grouped or is_gathered else None
    if not isinstance(stack, Streamed) or stack.ndim != 3 or (stack.within_expert(1) or (1,))[0]:
        return None
    if (len(stack), stack.stride(0)) != (len(stack.weight.recipe.meta), stack.weight.recipe.meta.stride(0)):
        return None
    if is_gathered:
        chosen = args[1][0].where(args[1][0] >= 0, args[1][0] + len(stack))
        result = torch.empty(*chosen.shape, *stack.shape[1:], dtype=stack.dtype, device=stack.device)
        with closing(stack.experts(chosen.unique().tolist())) as experts:
            for index, values in experts:
                result[chosen == index] = values
        return result
    x, _, offsets, *rest = args
    ends, products = [0, *offsets.tolist()], {}
    routed = [index for index in range(len(stack)) if ends[index] < ends[index + 1]]
    with closing(stack.experts(routed)) as experts:
        for index, values in experts:
            rows = x[ends[index] : ends[index + 1]]
            products[index] = op(rows, values[None], offsets.new_tensor([len(rows)]), *rest, **kwargs)
    return torch.cat([*map(products.__getitem__, routed), x.new_zeros(len(x) - ends[-1], stack.shape[2])])


def _looked_up(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """An embedding's rows, or some rows of the unembedding, are read alone where the stored form allows."""
    if op is aten.embedding.default:
        indices = args[1]
    elif op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype == torch.int64:
        indices = args[1][0]
    else:
        return None
    table = args[0]
    weight = table.recipe.cast_source() if isinstance(table, Streamed) else None
    if weight is None or weight.recipe.cast_source() is None or (is_trial.get() and not weight.is_lookup):
        return None
    distinct, inverse = np.unique(indices.cpu().numpy(), return_inverse=True)
    if not len(distinct) or distinct[0] < 0 or distinct[-1] >= len(weight.recipe.meta):
        return None
    rows = weight.streamer.read_rows(weight, distinct.astype(np.int64))
    return rows[torch.from_numpy(inverse.reshape(indices.shape))]


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout == torch.strided and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
