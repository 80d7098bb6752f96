"""OpenAI's changes to the logits, as logits processors for one text."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..transfers import to_device


class Bias:
    """Adds a number to the logits of some tokens."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids, self._values = (
            torch.tensor(list(biases), device="cpu"),
            torch.tensor(list(biases.values()), device="cpu"),
        )

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        values = to_device(self._values, scores.device, scores.dtype).expand(len(scores), -1)
        return scores.index_add(1, to_device(self._ids, scores.device), values)


class Penalties:
    """Takes `presence` once from each token that the reply has, and `frequency` for each time that it has it."""

    def __init__(self, presence: float, frequency: float, prompt_length: int) -> None:
        self._presence, self._frequency, self._prompt_length = presence, frequency, prompt_length

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        new = ids[:, self._prompt_length :].to(scores.device)
        counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)
