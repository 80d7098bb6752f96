"""Load a model without reading its large weights.

transformers renames keys, casts, and fuses experts as it loads. It is handed tensors that only note down what is done
to them, so each weight of the model comes back as a recipe over the checkpoint's own bytes.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..anatomy.internals import writes_to
from ..anatomy.operations import mapped
from .checkpoint import Stored, checkpoint_of
from .recipes import Deferred, Recipe, among


class Unread(Deferred):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(written, Unread) for written in writes_to(op, args, kwargs)):
            raise ValueError("This model rewrites its weights as it loads. Load it whole, then call wb.offload on it.")
        if op is not torch.ops.aten.equal.default and all(isinstance(x, Unread) for x in among(args, Tensor)):
            with suppress(NotImplementedError, RuntimeError):  # the result depends on the values
                return cls.deferring(op, args, kwargs)
        if op is torch.ops.aten.equal.default and all(isinstance(x, Unread) for x in args):
            return _equal(*(x.recipe for x in args))
        return op(*mapped(args, Unread, Unread.read), **kwargs)

    def read(self) -> Tensor:
        return self.recipe.evaluate(Stored.read)


def skeleton(
    kind: Any,
    name: str,
    config: Any,
    dtype: Any,
    where: dict[str, Any],
    trust_remote_code: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """The model with `Unread` tensors for its matrices. `where` says which files, as in `from_pretrained`."""
    if getattr(config, "quantization_config", None) is not None or "quantization_config" in options:
        raise ValueError("A quantised model cannot be offloaded. Use the checkpoint with its original weights.")
    cpu = torch.device("cpu")
    state = {
        key: Unread(Recipe(stored.meta, stored), cpu) if stored.meta.ndim > 1 else stored.read()
        for key, stored in checkpoint_of(name, options.pop("variant", None), **where).items()
    }
    if not issubclass(kind, PreTrainedModel):  # an Auto class needs a name to go by
        with torch.device("meta"):
            kind = type(kind.from_config(config, trust_remote_code=trust_remote_code))
    model = kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype, **options)
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate():
        with suppress(OSError):  # a checkpoint need not have one
            model.generation_config = GenerationConfig.from_pretrained(name, **where)
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, Unread):
                setattr(module, key, buffer.read())
    return model.eval()


def _equal(first: Recipe, second: Recipe) -> bool:
    """transformers compares two embeddings before it ties them. They may be the largest weights, so go in pieces."""
    sources = first.cast_source(), second.cast_source()
    if first.meta.shape != second.meta.shape or None in sources:
        return torch.equal(first.evaluate(Stored.read), second.evaluate(Stored.read))
    pieces = (
        [source.part(row, row + 1024).read().to(first.meta.dtype) for source in sources]
        for row in range(0, len(first.meta), 1024)
    )
    return all(torch.equal(*pair) for pair in pieces)
