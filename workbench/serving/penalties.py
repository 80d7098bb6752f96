"""OpenAI's changes to the logits, as logits processors for one text."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Bias:
    """Adds a number to the logits of some tokens."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids, self._values = torch.tensor(list(biases)), torch.tensor(list(biases.values()))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._ids.to(scores.device), self._values.to(scores).expand(len(scores), -1))


class Penalties:
    """Takes `presence` once from each token that the reply has, and `frequency` for each time that it has it."""

    def __init__(self, presence: float, frequency: float, prompt_length: int) -> None:
        self._presence, self._frequency, self._prompt_length = presence, frequency, prompt_length

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        new = ids[:, self._prompt_length :].to(scores.device)
        counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
        return scores - self._frequency * counts - self._presence * (counts > 0)
