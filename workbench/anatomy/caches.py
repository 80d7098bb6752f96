"""A KV cache that keeps every position of every layer, and so can be taken back to any of them."""

from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache, DynamicLayer


@dataclass(frozen=True)
class PlainCache:
    cache: Any

    @classmethod
    def of(cls, cache: Any) -> PlainCache | None:
        """None for a cache with a sliding window, a recurrent state, a fixed size or any other form."""
        is_plain = type(cache) is DynamicCache and not getattr(cache, "offloading", False)
        return cls(cache) if is_plain and all(type(layer) is DynamicLayer for layer in cache.layers) else None

    @property
    def length(self) -> int:
        return int(self.cache.get_seq_length())

    def cut(self, length: int) -> None:
        """Hold only the first positions. Nothing is copied."""
        for layer in self.cache.layers:
            if layer.keys is not None and layer.keys.ndim == 4:
                layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
