"""What can be told of a model without running it: its transformer, config, device, vocabulary and context."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .internals import runs_users_code
from .signatures import parameters_of


def transformer_in(model: nn.Module) -> Any:
    """The Hugging Face model itself, under any wrapper such as PEFT's; or the module, if it holds none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def text_config(model: nn.Module) -> Any:
    transformer = transformer_in(model)
    return transformer.config.get_text_config(decoder=True) if isinstance(transformer, PreTrainedModel) else None


def input_device(model: nn.Module) -> torch.device:
    """Where token ids go. Weights on the meta device are accelerate's, which moves the inputs itself."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def accelerators_of(model: nn.Module) -> set[torch.device]:
    """The devices other than the CPU that hold some of its weights."""
    return {weight.device for weight in model.parameters() if not (weight.is_cpu or weight.is_meta)}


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
    return {name for each in models for name in parameters_of(each.forward)}


def has_users_module(model: nn.Module) -> bool:
    """Whether the user has put code of their own into a Hugging Face model, which like a hook might do anything."""
    return isinstance(transformer := transformer_in(model), PreTrainedModel) and runs_users_code(transformer)


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(transformer_in(model), "config", None), "is_encoder_decoder", False))


def context_length(model: nn.Module) -> int | None:
    config = text_config(model)
    lengths = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    # RoBERTa counts positions from just past its padding index.
    tables = [module for path, module in model.named_modules() if path.endswith(".position_embeddings")]
    unused = [
        table.padding_idx + 1 for table in tables if isinstance(table, nn.Embedding) and table.padding_idx is not None
    ]
    return length and length - max(unused, default=0)


def float_size(model: nn.Module) -> int:
    return next((weight.element_size() for weight in model.parameters() if weight.is_floating_point()), 4)


def parts_by_name(model: nn.Module) -> dict[str, Any]:
    """The model's config, tokenizer, modules and tensors, which a user's function may refer to."""
    own = {name: getattr(model, name, None) for name in ("config", "tokenizer")}
    parts = [*model.named_modules(), *model.named_parameters(), *model.named_buffers()]
    return {name: x for name, x in own.items() if x is not None} | {f".{name}": part for name, part in parts}


def names_of_parts(model: nn.Module) -> dict[int, str]:
    return {id(part): name for name, part in parts_by_name(model).items()}
