"""Keep the ranks of a tensor-parallel model in step. Every rank must make these calls alike, but for `is_split`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .. import ranks


def is_split(model: nn.Module) -> bool:
    """Whether all ranks compute each pass together. Those that run batches of their own (DDP, FSDP) do not.

    From the first yes on, the process leaves its files to rank 0: see `ranks`.
    """
    if not dist.is_initialized():
        return False
    configs = (getattr(getattr(module, "config", None), "distributed_config", None) for module in model.modules())
    config = next(filter(None, configs), None)
    if getattr(config, "pp_size", 1) > 1:
        raise ValueError("Under pipeline parallelism no rank sees every layer. Use DistributedConfig(tp_size=) alone.")
    size = getattr(config, "tp_size", 1)
    if size == 1 and any(isinstance(module, FSDPModule) for module in model.modules()):
        return False
    if not any(isinstance(weight, DTensor) for weight in model.parameters()):
        return False
    if size != dist.get_world_size():
        raise ValueError(
            "Hooks would see parts of this model's tensors: it must be split over all ranks by transformers' tensor "
            f"parallelism alone. Load it with distributed_config=DistributedConfig(tp_size={dist.get_world_size()})."
        )
    ranks.join(dist.group.WORLD)
    return True


def split_matrix(module: nn.Module) -> Any:
    """The first of a module's own matrices that is spread over ranks, or None."""
    return next((w for w in module.parameters(recurse=False) if isinstance(w, DTensor) and w.ndim > 1), None)


def whole(values: Tensor) -> Tensor:
    """A weight or its gradient, with every rank's part."""
    return values.detach().full_tensor() if isinstance(values, DTensor) else values  # type: ignore[attr-defined]


def from_all[T](value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def true_on_all(model: nn.Module, finding: bool) -> bool:
    """Rounding may differ from rank to rank, and the way that they take must not. Any model may be given."""
    return all(from_all(finding)) if is_split(model) else finding


def least_on_all(model: nn.Module, amount: int) -> int:
    """Free memory differs from rank to rank, and the sizes that follow from it must not. Any model may be given."""
    return min(from_all(amount)) if is_split(model) else amount


@contextmanager
def failing_together() -> Iterator[None]:
    """An error that any rank meets inside is raised on all, rather than leave the others waiting."""
    try:
        yield
    except Exception as error:
        from_all(ranks.for_others(error, dist.get_rank()))
        raise
    for elsewhere in from_all(None):
        if elsewhere is not None:
            raise elsewhere


def require_same(x: Tensor, complaint: str) -> None:
    """Raise on all ranks unless they hold the same values, but for rounding."""
    x = x.detach()
    first = x.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, 0)
    with failing_together():
        if not torch.equal(x, first):
            limit = torch.finfo(x.dtype).eps ** 0.5 if x.is_floating_point() else 0.0
            typical = float(first.abs().nan_to_num(0, 0).median())
            if not torch.allclose(x, first, limit, limit * typical, equal_nan=True):
                raise ValueError(complaint)


def keep_in_step(**what: Any) -> None:
    """Refuse unless all ranks were given the same. Then give them rank 0's random state, so that they draw the same."""
    generators = [torch, torch.get_device_module()] if torch.accelerator.is_available() else [torch]
    given, states = zip(*from_all((what, [generator.get_rng_state() for generator in generators])), strict=True)
    for name in what:
        if any(other.get(name) != given[0].get(name) for other in given):
            raise ValueError(
                f"The ranks were given different {name}. They share one model, so each must make the same calls."
            )
    for generator, state in zip(generators, states[0], strict=True):
        generator.set_rng_state(state)
