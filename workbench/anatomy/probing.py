"""Run a model on a few made-up tokens without leaving a mark on it."""

import contextvars
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .internals import runs_users_code, torch_hooks_muted
from .operations import items_of
from .randomness import seeded
from .sites import Site
from .taps import Taps
from .variables import Point

T = TypeVar("T")

# Offloaded weights are not read for a probe: it is about the model's code, and noise serves as well.
is_probing = contextvars.ContextVar("is_probing", default=False)

_mode_lock = threading.Lock()
_held_in_evaluation: Counter[nn.Module] = Counter()  # modules that were training, and by how many calls


def transformer_in(model: nn.Module) -> Any:
    """The Hugging Face model itself, under any wrapper such as PEFT's; or the module, if it holds none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def text_config(model: nn.Module) -> Any:
    transformer = transformer_in(model)
    return transformer.config.get_text_config(decoder=True) if isinstance(transformer, PreTrainedModel) else None


def input_device(model: nn.Module) -> torch.device:
    """Where token ids go. Weights on the meta device are accelerate's, which moves the inputs itself."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def input_embedding(model: nn.Module) -> Any:
    transformer = transformer_in(model)
    if isinstance(transformer, PreTrainedModel):
        with suppress(NotImplementedError):
            return transformer.get_input_embeddings()
    return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def vocabulary_size(model: nn.Module) -> int | None:
    embedding = input_embedding(model)
    tables = embedding.modules() if isinstance(embedding, nn.Module) else ()  # an adapter may wrap it
    return next((table.num_embeddings for table in tables if isinstance(table, nn.Embedding)), None)


def arguments_of(model: nn.Module) -> set[str]:
    """The names that the model's `forward` takes, and that of each Hugging Face model in it, to which it hands on."""
    models = [model, *(module for module in model.modules() if isinstance(module, PreTrainedModel))]
    return {name for each in models for name in inspect.signature(each.forward).parameters}


def has_users_module(model: nn.Module) -> bool:
    """Whether the user has put code of their own into a Hugging Face model, which like a hook might do anything."""
    return isinstance(transformer := transformer_in(model), PreTrainedModel) and runs_users_code(transformer)


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(transformer_in(model), "config", None), "is_encoder_decoder", False))


def run_on(model: nn.Module, ids: Tensor, *, use_cache: bool = False, **options: Any) -> Any:
    """A forward pass on token ids, for a Hugging Face model or any other."""
    if isinstance(transformer_in(model), PreTrainedModel):
        return model(input_ids=ids, use_cache=use_cache, return_dict=True, **options)
    return model(ids, **options)


def main_output(output: Any) -> Tensor:
    """The logits, or whatever a model without them returns first."""
    items = dict(items_of(output))
    return items["logits"] if "logits" in items else next(item for item in items.values() if isinstance(item, Tensor))


def made_up_tokens(model: nn.Module, rows: int, length: int) -> Tensor:
    """Ordinary tokens: special ones (padding, image slots) take other paths through a model."""
    configs = [vars(config) for config in (getattr(model, "config", None), text_config(model)) if config is not None]
    special = {
        value for config in configs for name, value in config.items() if "token_i" in name and isinstance(value, int)
    }
    size = vocabulary_size(model) or 2
    ordinary = [token for token in range(min(size // 4, 300), min(size, 1000)) if token not in special]
    ids = list(itertools.islice(itertools.cycle(ordinary), rows * length))
    return torch.tensor(ids, device=input_device(model)).view(rows, length)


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


def forked_random_state(model: nn.Module) -> Any:
    return torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}, device_type="cuda")


def undisturbed(model: nn.Module, probe: Callable[[], T]) -> T:
    """Run `probe` where no hook sees it, and leave the model's mode and the random state as they were."""

    def run() -> T:
        is_probing.set(True)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(input_device(model).type, enabled=False),
            evaluating(model),
            seeded(0),
            torch_hooks_muted(model),
            Taps(model, {}, (0, 0), lambda _, x: x).installed(),  # inside a pass, attached hooks start none
        ):
            return probe()

    return contextvars.Context().run(run)


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error says nothing about the model, so a probe must not remember it."""
    is_told = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def run_tapped(
    model: nn.Module, ids: Tensor, sites: Mapping[Point, Site], visit: Callable[[Point, Tensor], Tensor]
) -> Tensor:
    with Taps(model, sites, (ids.shape[0], ids.shape[1]), visit).installed():
        return main_output(run_on(model, ids))


def tolerance(model: nn.Module) -> float:
    """The relative error that rounding can explain, in the least precise type that the model computes in."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.ndim > 1}
    if dtypes - {torch.float16, torch.float32, torch.float64}:
        return 6e-2
    uses_tf32 = input_device(model).type == "cuda" and torch.get_float32_matmul_precision() != "highest"
    return 1e-2 if torch.float16 in dtypes or uses_tf32 else 2e-4


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors are the same but for rounding, vector by vector."""
    if first.shape != second.shape:
        return False
    first, second = first.cpu().double(), second.cpu().double()
    first, second = (x.where(first.isfinite() | (first != second), 0) for x in (first, second))  # a banned token's -inf
    size = second.norm(dim=-1)
    return bool(((first - second).norm(dim=-1) <= tolerance * size.clamp(min=size.median())).all())
