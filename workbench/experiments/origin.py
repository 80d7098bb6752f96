"""Where a result came from. A store records it, and resumes only with the same."""

import json
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from ..anatomy.probing import transformer_in
from ..hooks.hook import digest
from ..hooks.scope import active_wiring
from ..weights.streamed import Streamed
from .layout import Layout


def approximation(model: nn.Module) -> dict[str, str]:
    """The attribute that marks every result of a model that is not run exactly."""
    found = getattr(vars(transformer_in(model)).get("offloading"), "approximate", None)
    return {"approximate": found} if found else {}


def origin_of_model(model: nn.Module) -> dict[str, Any]:
    transformer, weight = transformer_in(model), next(model.parameters(), None)
    return {
        "model": getattr(transformer, "name_or_path", "") or type(transformer).__name__,
        "revision": getattr(transformer, "revision", ""),
        "model_dtype": "" if weight is None else str(weight.dtype).removeprefix("torch."),
        **approximation(model),
    }


def origin(model: nn.Module, layout: Layout, **settings: Any) -> dict[str, Any]:
    hooks = dict.fromkeys(hook for _, hook in active_wiring(model).hooks())
    return {
        **origin_of_model(model),
        "variables": list(map(str, layout.variables)),
        "layers": layout.layers,
        "hooks": [hook.fingerprint() for hook in hooks],
        **settings,
        "versions": _VERSIONS,
    }


def as_attrs(found: dict[str, Any]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in found.items()}


def weights_digest(model: nn.Module) -> str:
    """Tells a model from its own fine-tune. The bits are summed as integers, which gives the same on any device."""
    sums: list[Any] = []
    for weight in model.parameters():
        if isinstance(weight, Streamed):
            sums.append(weight.weight.fingerprint())
        elif not weight.is_meta and type(weight.data) is torch.Tensor:
            bits = weight.data.reshape(-1).view(torch.uint8)
            words = bits.view(torch.int32) if len(bits) % 4 == 0 else bits
            sums.append(int(words.sum(dtype=torch.int32)))
    return digest(repr(sums).encode())


_VERSIONS = {name: version(name) for name in ("precompute-workbench", "torch", "transformers")}
