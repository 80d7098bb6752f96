"""A KV cache that keeps every position of every layer, and so can be taken back to any of them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer

States = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class PlainCache:
    cache: Any

    @classmethod
    def of(cls, cache: Any) -> "PlainCache | None":
        """None for a cache with a sliding window, a recurrent state, a fixed size or any other form."""
        is_plain = type(cache) is DynamicCache and not getattr(cache, "offloading", False)
        return cls(cache) if is_plain and all(type(layer) is DynamicLayer for layer in cache.layers) else None

    @property
    def length(self) -> int:
        return int(self.cache.get_seq_length())

    def states(self) -> States:
        return [(layer.keys, layer.values) for layer in self.cache.layers]

    def cut(self, length: int, states: States | None = None) -> None:
        """Hold the first positions of these states, or of its own. Nothing is copied."""
        for layer, (keys, values) in zip(self.cache.layers, states or self.states(), strict=True):
            if keys is not None and keys.ndim == 4:
                layer.keys, layer.values = keys[:, :, :length], values[:, :, :length]
