"""Call any model on token ids, in evaluation mode, and tell when it has run out of memory."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .models import transformer_in
from .operations import items_of

_mode_lock = threading.Lock()
_held_in_evaluation: Counter[nn.Module] = Counter()  # modules that were training, and by how many calls


def run_on(model: nn.Module, ids: Tensor, *, use_cache: bool = False, **options: Any) -> Any:
    """A forward pass on token ids, for a Hugging Face model or any other."""
    if isinstance(transformer_in(model), PreTrainedModel):
        return model(input_ids=ids, use_cache=use_cache, return_dict=True, **options)
    return model(ids, **options)


def main_output(output: Any) -> Tensor:
    """The logits, or whatever a model without them returns first."""
    items = dict(items_of(output))
    return items["logits"] if "logits" in items else next(item for item in items.values() if isinstance(item, Tensor))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Each module gets its own mode back when the last thread that needs it is done."""
    with _mode_lock:
        held = [module for module in model.modules() if module.training or module in _held_in_evaluation]
        _held_in_evaluation.update(held)
        for module in held:
            module.training = False
    try:
        yield
    finally:
        with _mode_lock:
            _held_in_evaluation.subtract(held)
            for module in held:
                if not _held_in_evaluation[module]:
                    del _held_in_evaluation[module]
                    module.training = True


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error says nothing about the model, so a trial must not remember it."""
    is_told = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)
