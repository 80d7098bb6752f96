"""The seam between an attention module and its attention function.

A module picks its function by the name in `self.config`. While it is tapped, that attribute is a view of the config
which gives our registered name to the listening thread alone. The model's own config, and so the masks that it builds,
stay as they are.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..variables.names import V
from .internals import ATTENTION_SETTING

NAME = "workbench"


@dataclass(frozen=True)
class Attention:
    """What an attention function is asked to compute."""

    query: Tensor  # b h n c
    key: Tensor  # b kv_heads keys c
    value: Tensor  # b kv_heads keys c
    mask: Tensor | None = None  # b 1 n keys: true or 0 where a query may look
    causal: bool = False  # as torch's kernel has it: the n-th query sees the first n keys
    scale: float | None = None
    dropout: float = 0.0
    soft_cap: float | None = None
    sinks: Tensor | None = None  # h
    bias: Tensor | None = None  # b h n keys
    # As fused kernels have them. In 16 bits, Pythia's large scores lose their differences.
    scores_in_float32: bool = True

    def fused(self) -> Tensor:
        """The weighted values (b h n c), by the fastest kernel that can compute them."""
        if self.soft_cap is not None or self.sinks is not None or self.bias is not None:
            return self.weigh(self.pattern())
        grouped = self.key.shape[1] != self.query.shape[1]
        if grouped and self.query.shape[2] == 1 and not self.causal and (self.mask is None or self.mask.shape[1] == 1):
            # The heads of a group pass for several queries of one, so their keys are read once.
            query = self.by_kv_head(self.query)
            weighted = F.scaled_dot_product_attention(
                query, self.key, self.value, self.mask, self.dropout, scale=self.scale
            )
            return weighted.reshape(*self.query.shape[:-1], -1)
        key, value = self.key, self.value
        if grouped and not self._kernel_takes_groups:
            key, value = (x.repeat_interleave(self.query.shape[1] // x.shape[1], dim=1) for x in (key, value))
            grouped = False
        return F.scaled_dot_product_attention(
            self.query, key, value, self.mask, self.dropout, self.causal, scale=self.scale, enable_gqa=grouped
        )

    @property
    def _kernel_takes_groups(self) -> bool:
        """On a GPU, grouped heads need what flash attention needs. Otherwise torch would compute every score."""
        suits_flash = self.mask is None and self.query.element_size() == 2
        return self.query.is_cpu or (suits_flash and self.key.shape[3] == self.value.shape[3] <= 256)

    def pattern(self, visit: Callable[[V, Tensor], Tensor] = lambda _, x: x) -> Tensor:
        """The attention pattern (b h n keys), step by step, with each step passed through `visit`."""
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        dtype = torch.promote_types(self.query.dtype, torch.float32) if self.scores_in_float32 else self.query.dtype
        scores = self.products(dtype) * scale
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.bias is not None:
            scores = scores + self.bias
        scores = visit(V.POST_MASK_ATTN_WEIGHTS, self._masked(visit(V.PRE_MASK_ATTN_WEIGHTS, scores)))
        keys = scores.shape[-1]
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        probs = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
        return visit(V.ATTN_PROBS, probs[..., :keys].to(self.value.dtype))

    def weigh(self, probs: Tensor) -> Tensor:
        probs = F.dropout(probs, self.dropout) if self.dropout else probs
        return (self.by_kv_head(probs) @ self.value).view(*probs.shape[:-1], -1)

    def products(self, dtype: torch.dtype) -> Tensor:
        """Of each query with each key (b h n keys)."""
        return (self.by_kv_head(self.query).to(dtype) @ self.key.to(dtype).mT).view(*self.query.shape[:-1], -1)

    def by_kv_head(self, x: Tensor) -> Tensor:
        """(b h n ...) as (b, kv_heads, group * n, ...), so that keys and values need not be repeated."""
        return x.reshape(x.shape[0], self.key.shape[1], -1, x.shape[3])

    def _masked(self, scores: Tensor) -> Tensor:
        mask = self.mask
        if self.causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if mask is None:
            return scores
        # The lowest finite number, as in transformers: with infinities, a row of padding would turn into NaN.
        lowest = torch.finfo(scores.dtype).min
        mask = mask[..., : scores.shape[-1]]
        return (
            scores.masked_fill(~mask, lowest)
            if mask.dtype == torch.bool
            else (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min, lowest)
        )


@dataclass(frozen=True)
class InterfaceCall:
    """One call of a module's attention function, as the module made it."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]

    @property
    def implementation(self) -> str:
        config: Any = self.module.config
        return getattr(config.real, ATTENTION_SETTING) or "eager"

    def run(self) -> tuple[Tensor, Tensor | None]:
        """Call the function that the model was loaded with: (weighted values as b n h c, pattern or None)."""
        # What was assigned to one table, rather than registered for all, is in that table alone.
        tables = (value for value in _read_by_forward(self.module).values() if isinstance(value, AttentionInterface))
        function: Any = next(tables, ALL_ATTENTION_FUNCTIONS).get(self.implementation) or _eager_function(self.module)
        return function(self.module, self.query, self.key, self.value, self.mask, **self.options)

    def unmasked(self) -> Attention:
        return self.over(self.query, self.key, self.value, None)

    def over(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Attention:
        """What this call would compute of other tensors."""
        options, implementation = self.options, self.implementation
        return Attention(
            query,
            key,
            value,
            mask,
            scale=options.get("scaling"),
            dropout=options.get("dropout") or 0.0,
            soft_cap=None if implementation == "sdpa" else options.get("softcap"),
            sinks=None if implementation == "sdpa" else options.get("s_aux"),
            bias=options.get("position_bias"),
            scores_in_float32=implementation != "eager",
        )

    def attention(self) -> Attention:
        """The call in our terms, with the mask that its implementation would apply."""
        if isinstance(self.mask, Tensor) and self.mask.ndim == 4:
            return replace(self.unmasked(), mask=self.mask)
        if self.mask is not None and not isinstance(self.mask, Tensor):
            raise ValueError(
                f"Scores cannot be shown under {self.implementation}: load with attn_implementation='sdpa'."
            )
        causal = self.options.get("is_causal")
        causal = self.implementation != "eager" and (
            getattr(self.module, "is_causal", True) if causal is None else causal
        )
        if self.implementation in ("eager", "sdpa"):
            return replace(self.unmasked(), causal=causal and self.query.shape[2] > 1)
        # Flash attention is handed only the padding, and applies the window and causality by itself.
        keys = torch.arange(self.key.shape[2], device=self.key.device)
        distance = keys[-self.query.shape[2] :, None] - keys
        mask = (distance.abs() < (self.options.get("sliding_window") or len(keys))) & ((distance >= 0) | (not causal))
        return replace(self.unmasked(), mask=mask if self.mask is None else mask & self.mask.bool()[:, None, None])


Handler = Callable[[InterfaceCall], tuple[Tensor, Tensor | None]]

_handler: ContextVar[tuple[nn.Module, Handler] | None] = ContextVar("attention_handler", default=None)
_lock = threading.Lock()


class _ConfigView:
    def __init__(self, module: nn.Module) -> None:
        self.real: Any = module.config
        self.module = module
        self.users = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == ATTENTION_SETTING and (listening := _handler.get()) and listening[0] is self.module:
            return NAME
        return getattr(self.real, name)


@contextmanager
def intercepted(module: nn.Module, handler: Handler) -> Iterator[None]:
    """Send this thread's calls of the module's attention function to `handler`."""
    with _lock:
        view = module.config if isinstance(module.config, _ConfigView) else _ConfigView(module)
        view.users += 1
        vars(module)["config"] = view
    token = _handler.set((module, handler))
    try:
        yield
    finally:
        _handler.reset(token)
        with _lock:
            view.users -= 1
            if not view.users:
                vars(module)["config"] = view.real


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> Any:
    listening = _handler.get()
    assert listening is not None, "only a config view gives out our name"
    return listening[1](InterfaceCall(module, query, key, value, attention_mask, options))


AttentionInterface.register(NAME, _dispatch)


def uses_interface(module: nn.Module) -> bool:
    return "config" in vars(module) and _eager_function(module) is not None


def _eager_function(module: nn.Module) -> Callable[..., Any] | None:
    """The model's own attention function: the fallback that its `forward` offers to the interface."""
    return next((value for name, value in _read_by_forward(module).items() if "eager" in name), None)


def _read_by_forward(module: nn.Module) -> dict[str, Any]:
    """The globals that the module's `forward` names, if it picks an attention function at all."""
    forward = inspect.unwrap(type(module).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    if ATTENTION_SETTING not in names:
        return {}
    return {name: forward.__globals__[name] for name in names if name in forward.__globals__}


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cache | None:
    """The self-attention cache in a call, whatever this version of transformers names the argument."""
    cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
