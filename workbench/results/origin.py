"""Where a result came from. A store records it, and resumes only with the same."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..anatomy.models import transformer_in
from ..anatomy.parallel import is_split, whole
from ..digests.simple import digest
from ..hooks.wiring import Wiring
from ..versions import library_versions
from ..weights.hashing import hash_of, is_plain
from ..weights.report import offloading_of
from .layout import Layout


def approximation(model: nn.Module) -> dict[str, str]:
    """The attribute that marks every result of a model that is not run exactly."""
    offloading = offloading_of(model)
    return {"approximate": offloading.approximate} if offloading and offloading.approximate else {}


def origin_of_model(model: nn.Module) -> dict[str, Any]:
    transformer, weight = transformer_in(model), next(model.parameters(), None)
    return {
        "model": getattr(transformer, "name_or_path", "") or type(transformer).__name__,
        "revision": getattr(transformer, "revision", ""),
        "model_dtype": "" if weight is None else str(weight.dtype).removeprefix("torch."),
        **approximation(model),
    }


def origin(model: nn.Module, wiring: Wiring, layout: Layout, **settings: Any) -> dict[str, Any]:
    hooks = {id(hook): hook for _, hook in wiring.hooks()}.values()
    return {
        **origin_of_model(model),
        "variables": list(map(str, layout.variables)),
        **({"derived": [variable.fingerprint() for variable in layout.attrs]} if layout.attrs else {}),
        "layers": layout.layers,
        "hooks": [hook.fingerprint() for hook in hooks],
        **settings,
        "versions": library_versions(),
    }


def as_attrs(found: dict[str, Any]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in found.items()}


def weights_digest(model: nn.Module) -> str:
    """Tells a model from an edit or fine-tune of it, however it is placed. Every rank of a split model must ask."""
    tensors: Iterable[Tensor] = (*model.parameters(), *_buffers(model))
    if is_split(model):  # other ranks that hold shards, as under FSDP, may be doing something else
        tensors = map(whole, tensors)
    return digest(*(hash_of(x.data).encode() for x in tensors if is_plain(x.data)))


def _buffers(model: nn.Module) -> Iterator[Tensor]:
    """But for the rotary frequencies that transformers sets by the length of the last input."""
    for module in model.modules():
        follows_input = any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if not follows_input or name.endswith("original_inv_freq"):
                yield buffer
