"""The state that a set of hooks shares, and what each call of a hook is told."""

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..transfers import to_device
from ..variables.selection import Positions, TokenChoice
from ..variables.variable import Variable
from .derived import Derivations
from .tokens import Tokens


class SharedState:
    """The part of a `PrecomputeContext` that its hooks can reach."""

    def __init__(self, config: Any = None) -> None:
        self.config = config
        self.context: dict[str, Any] = {}
        self.logs: dict[str, dict[int | None, list[Any]]] = {}
        self.is_logging = True


@dataclass(frozen=True)
class HookContext:
    """The `ctx` of a hook function. `mask`, `token_ids` and `positions` are (batch, position), like `x`."""

    pctx: SharedState
    context: MutableMapping[str, Any]
    variable: Variable
    layer: int | None
    tokens: Tokens
    like: Tensor
    is_replay: bool = False
    derivations: Derivations = field(default_factory=Derivations)

    @property
    def config(self) -> Any:
        return self.pctx.config

    @property
    def mask(self) -> Tensor:
        """True for real tokens, false for padding."""
        mask = self.tokens.mask
        return self._fitted(mask) & mask[:, 1:].to(self.like.device) if self._is_loss else self._fitted(mask)

    @property
    def token_ids(self) -> Tensor | None:
        return None if self.tokens.ids is None else self._fitted(self.tokens.ids)

    @property
    def positions(self) -> Tensor:
        """Counted in real tokens from the start of each row, with or without a KV cache."""
        return self._fitted(self.tokens.positions)

    @property
    def samples(self) -> Tensor:
        """For each row, the number of the input that it comes from."""
        return self.tokens.samples[:, 0].to(self.like.device)

    @property
    def key_positions(self) -> Tensor:
        """(batch, key): the position of each key that the scores cover, cached ones included; -1 for padding."""
        positions = self.tokens.key_positions.to(self.like.device)
        keys = self.like.shape[-1] if self.variable.has_keys else positions.shape[1]
        # A sliding cache has dropped the earliest keys; a static one has room left at its end.
        return F.pad(positions[:, -keys:], (0, max(0, keys - positions.shape[1])), value=-1)

    def chosen(self, positions: TokenChoice | Positions) -> Tensor:
        """(batch, position): true for the tokens that an edit with these `positions` would change."""
        chosen = self._fitted(self.tokens.chosen(Positions.of(positions)))
        return chosen & self.mask if self._is_loss else chosen

    @property
    def is_logging(self) -> bool:
        """Whether `log` keeps anything now. Under `run.watch`, a hook can save its work on the other steps."""
        return self.pctx.is_logging and not self.is_replay

    def log(self, /, *named: Mapping[str, Any], **values: Any) -> None:
        """Keep a snapshot of each value under the current layer."""
        if not self.is_logging:
            return
        for name, value in (item for each in (*named, values) for item in each.items()):
            snapshot = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            self.pctx.logs.setdefault(name, {}).setdefault(self.layer, []).append(snapshot)

    def along_tokens(self, values: Tensor) -> Tensor:
        """(batch, position, ...) values with their axes placed to broadcast against `x`."""
        values = to_device(values, self.like.device)
        values = values.view(*values.shape, *[1] * (self.like.ndim - values.ndim))
        return values.movedim(1, self.variable.token_axis)

    @property
    def _is_loss(self) -> bool:
        return bool(self.variable.looks_ahead)

    def _fitted(self, values: Tensor) -> Tensor:
        return (values[:, :-1] if self._is_loss else values).to(self.like.device, copy=True)


# By the id of a user's dict: the call of a hook whose layer is in it just now.
_holders: dict[int, HookContext] = {}


@contextmanager
def with_layer_entry(ctx: HookContext) -> Iterator[HookContext]:
    """`ctx.context["layer"]` is this call's layer inside, also while another thread's hook has the same dict."""
    if _holders.setdefault(id(ctx.context), ctx) is not ctx:
        view = _WithOwnLayer()
        view.data, view.layer = ctx.context, ctx.layer
        yield replace(ctx, context=view)
        return
    try:
        ctx.context["layer"] = ctx.layer
        yield ctx
    finally:
        del _holders[id(ctx.context)]


class _WithOwnLayer(UserDict[str, Any]):
    """Reads and writes all other entries in the shared dict."""

    data: Any
    layer: int | None = None

    def __getitem__(self, key: str) -> Any:
        return self.layer if key == "layer" else self.data[key]

    def setdefault(self, key: str, default: Any = None) -> Any:
        return self.layer if key == "layer" else self.data.setdefault(key, default)  # in one step, as a dict does it
