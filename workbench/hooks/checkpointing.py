"""Gradient checkpoints, which compute a part of the model again during the backward pass.

Hooks can follow a checkpoint that a module makes through an attribute, since a pass can wrap that. Any other checkpoint
can only be noticed, and would compute the gradient of the model without its hooks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..anatomy.internals import (
    CHECKPOINT_FUNCTION,
    WRAPPERS_CHECKPOINT_FUNCTION,
    is_in_autograd_function,
    recording_checkpoint,
)
from .hook import Hook


@dataclass(frozen=True)
class Checkpointing:
    """The checkpoints that a thread is in. The default is none."""

    recording: Any = None  # the innermost one that is not reentrant
    is_reentrant: bool = False

    @classmethod
    def here(cls) -> Checkpointing:
        return cls(recording_checkpoint(), is_in_autograd_function())


def checkpointed_modules(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The path of each module whose checkpoints can be followed, and the attribute that it makes them with."""
    for path, module in model.named_modules():
        if module.training and CHECKPOINT_FUNCTION in vars(module):
            yield path, CHECKPOINT_FUNCTION
        elif WRAPPERS_CHECKPOINT_FUNCTION in vars(module):
            yield path, WRAPPERS_CHECKPOINT_FUNCTION


def not_followed(hook: Hook) -> ValueError:
    return ValueError(
        f"{hook} is inside a gradient checkpoint that would be computed again without it, which "
        "gives wrong gradients. Checkpoint with model.gradient_checkpointing_enable() or torch's checkpoint_wrapper, "
        "one level deep, or pass pctx= to the model inside the checkpointed function."
    )
