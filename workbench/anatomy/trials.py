"""Run a model on a few made-up tokens without leaving a mark on it."""

import contextvars
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..variables.variable import Point
from .internals import torch_hooks_muted
from .models import input_device, text_config, vocabulary_size
from .randomness import seeded
from .running import evaluating, main_output, run_on
from .sites import Site
from .taps import Taps

# Offloaded weights are not read for a trial: it is about the model's code, and noise serves as well.
is_trial = contextvars.ContextVar("is_trial", default=False)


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


def undisturbed[T](model: nn.Module, trial: Callable[[], T]) -> T:
    """Run `trial` where no hook sees it, and leave the model's mode and the random state as they were."""

    def run() -> T:
        is_trial.set(True)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(input_device(model).type, enabled=False),
            evaluating(model),
            seeded(0),
            torch_hooks_muted(model),
            Taps(model, {}, (0, 0), lambda _, x: x).installed(),  # inside a pass, attached hooks start none
        ):
            return trial()

    return contextvars.Context().run(run)


def run_tapped(
    model: nn.Module, ids: Tensor, sites: Mapping[Point, Site], visit: Callable[[Point, Tensor], Tensor]
) -> Tensor:
    with Taps(model, sites, (ids.shape[0], ids.shape[1]), visit).installed():
        return main_output(run_on(model, ids))
