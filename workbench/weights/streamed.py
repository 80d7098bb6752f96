"""The tensor that stands in the model for a weight that is elsewhere.

It has the weight's shape, dtype and device. A view of it is streamed too, so autograd keeps no values for the backward
pass, and brings the weight again. Any other operation gets the true values for as long as it runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..anatomy.internals import GROUPED_PRODUCT, writes_to
from .drafts import LowBit, drafting
from .recipes import Deferred, among, aten, mapped
from .streamer import Weight

_PRODUCTS = (aten.mm.default, aten.addmm.default)


class Streamed(Deferred):
    """Its recipe is a chain of views of one `Weight`."""

    @property
    def weight(self) -> Weight:
        return self.recipe.sources()[0]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # torch would take their shape and dtype, and the recipe would give the old values
            self._refuse_change()

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self.weight.name} is offloaded, so it cannot be changed. Edit weights before offloading, or use a hook."
        )

    def storage(self) -> NoReturn:
        raise RuntimeError(f"{self.weight.name} is offloaded, so it has no memory to save or share. Use its clone().")

    @contextmanager
    def values_held(self, routed: Sequence[int] = ()) -> Iterator[Tensor]:
        """Of a view that lies within one expert, only that is brought. `routed` are those to read ahead."""
        weight, meta = self.weight, self.weight.recipe.meta
        if weight.is_routed and self.dtype == meta.dtype and self.numel():
            index, start = divmod(int(self.storage_offset()), meta.stride(0))
            if start + sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)) < meta.stride(0):
                with weight.streamer.holding_expert(weight, index, routed) as values:
                    yield values.as_strided(self.shape, self.stride(), values.storage_offset() + start)
                return
        with weight.streamer.holding(weight) as values:
            yield self.recipe.evaluate(lambda _: values)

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
            written._refuse_change()
        if (
            op.is_view
            and isinstance(args[0], Streamed)
            and not list(among(args[1:], (Tensor, torch.device)))
            and "device" not in kwargs
        ):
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
    if not (isinstance(stack, Streamed) and stack.weight.is_routed and stack.ndim == 3):
        return None
    if is_gathered:
        chosen = args[1][0]
        result, routed = (
            torch.empty(*chosen.shape, *stack.shape[1:], dtype=stack.dtype, device=stack.device),
            chosen.unique().tolist(),
        )
        for index in routed:
            with _expert(stack, index).values_held([i % len(stack) for i in routed]) as values:
                result[chosen == index] = values
        return result
    x, _, offsets, *rest = args
    ends = [0, *offsets.tolist()]
    routed = [index for index in range(len(stack)) if ends[index] < ends[index + 1]]
    products = []
    for index in routed:
        rows = x[ends[index] : ends[index + 1]]
        with _expert(stack, index).values_held(routed) as values:
            products.append(op(rows, values[None], offsets.new_tensor([len(rows)]), *rest, **kwargs))
    return torch.cat([*products, x.new_zeros(len(x) - ends[-1], stack.shape[2])])


def _expert(stack: Streamed, index: int) -> Streamed:
    return Streamed.deferring(aten.select.int, (stack, 0, index), {})


def _looked_up(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """An embedding's rows, or some rows of the unembedding, are read alone."""
    if op is aten.embedding.default:
        indices = args[1]
    elif op is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype == torch.int64:
        indices = args[1][0]
    else:
        return None
    table = args[0]
    weight = table.recipe.cast_source() if isinstance(table, Streamed) else None
    return None if weight is None else weight.streamer.rows(weight, indices)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout == torch.strided and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
