"""Refuse calls that would change an offloaded weight, before they change any other.

A streamed weight refuses each write itself. But these calls go through the weights one by one, and would have changed
the resident ones by then.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..anatomy.overrides import keep_wrapped
from .streamed import Streamed


def refuse_changes(model: nn.Module) -> None:
    """Put the checks on each module of the model that holds a streamed weight, at any depth."""
    for module in model.modules():
        if _streamed(module):
            _check_optimizers()
            for method, check in _CHECKS.items():
                if hasattr(type(module), method):  # PEFT's wrappers pass on the attributes of what they wrap
                    keep_wrapped(module, method, partial(check, module))


def _streamed(module: nn.Module) -> dict[str, Streamed]:
    return {name: p for name, p in module.named_parameters(remove_duplicate=False) if isinstance(p, Streamed)}


def _converting(
    module: nn.Module, call: Callable[..., Any], convert: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """`to`, `half`, `cuda`, `share_memory` and the like all end in `_apply`."""
    for (dtype, device), weight in {(p.dtype, p.device): p for p in _streamed(module).values()}.items():
        if convert(sample := torch.empty(1, dtype=dtype, device=device)) is not sample:
            raise RuntimeError(
                "An offloaded model cannot change its dtype or device. "
                "Pass dtype= or device= to wb.load with memory=, or convert the model before offloading."
            )
        if sample.is_cpu and sample.is_shared():
            weight.storage()  # says why there is nothing to share
    return call(convert, *args, **kwargs)


def _loading(
    module: nn.Module, call: Callable[..., Any], state: Mapping[str, Any], prefix: str, /, *args: Any, **kwargs: Any
) -> Any:
    """`load_state_dict` comes here for a module before it goes on to the module's children, also from a wrapper."""
    if given := [prefix + name for name in _streamed(module) if prefix + name in state]:
        raise RuntimeError(
            f"{given[0]} is offloaded, so it cannot be changed, and nothing was loaded. Load the state before "
            "offloading, or pass only the resident weights, with strict=False."
        )
    return call(state, prefix, *args, **kwargs)


def _merging(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PEFT adds an adapter to the weights of the modules that it has named `base_layer`."""
    for name, weight in _streamed(module).items():
        if "base_layer" in name.split("."):
            weight.refuse_change()
    return call(*args, **kwargs)


_CHECKS: dict[str, Callable[..., Any]] = {
    "_apply": _converting,
    "_load_from_state_dict": _loading,
    "merge_adapter": _merging,
    "merge_and_unload": _merging,
}


@cache
def _check_optimizers() -> None:
    """An optimizer is not reachable from its model, so this hook is on all, from when a weight is first streamed."""
    register_optimizer_step_pre_hook(_stepping)


def _stepping(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if isinstance(weight, Streamed) and weight.grad is not None:
                weight.refuse_change()
