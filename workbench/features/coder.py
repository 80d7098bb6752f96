"""Call any object with `encode` and `decode` in one way: on tensors of any shape, type and device."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..digests.simple import digest
from ..digests.values import ValueDigests
from ..transfers import to_device
from ..variables.derived import nonzero_entries
from ..weights.hashing import hash_of, is_plain
from .traits import (
    Traits,
    UnusableError,
    as_dense,
    as_input,
    decoded_by,
    stamps_of,
    state_lock,
    tensors_of,
    traits_of,
)

_DECODED_AT_ONCE = 1024  # features, where only `decode` knows their directions


class Coder:
    """Its methods take and give (..., width) tensors on the caller's device."""

    def __init__(self, module: Any) -> None:
        if not all(callable(getattr(module, method, None)) for method in ("encode", "decode")):
            raise TypeError(f"A dictionary needs the methods encode and decode, and got a {type(module).__name__}.")
        self.module = module
        self._traits: Traits | None = None
        self._tried_at: Any = None
        self._copies: dict[torch.device, tuple[Any, Any]] = {}
        self._copied_from: str | None = None
        self._try_each(sorted({size for x in tensors_of(module).values() if x.ndim == 2 for size in x.shape}))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}, "_copied_from": None, "_tried_at": None}

    @property
    def traits(self) -> Traits:
        if self._traits is None:
            raise ValueError("This dictionary has no matrix, so its widths are known only once it has met a model.")
        return self._traits

    def meet(self, inputs: int | None) -> None:
        """Before a call on a model: notice new weights. A module with no matrix is tried at the model's width."""
        if self._traits is None and inputs is not None:
            self._try(inputs)
        elif self._traits is None or self._tried_at != self._stamp():
            self._try(self.traits.inputs)
        if self._copies and self._copied_from != (now := self.weights_digest()):  # a write to `.data` leaves no stamp
            self._copies, self._copied_from = {}, now

    def weights_digest(self) -> str:
        kept = self._lasting(tensors_of(self.module))
        return digest(*sorted(hash_of(x.data).encode() for x in kept if is_plain(x.data)))

    def digest(self) -> str:
        """Of its weights and settings as they are now."""
        return _Digests(self._transient).of(self._on(torch.device("cpu")))

    def encode(self, x: Tensor) -> Tensor:
        module, rows = self._ready(x)
        return _like(as_dense(self._encoded(module, rows), self.traits.width), x)

    def encode_sparse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        module, rows = self._ready(x)
        if hasattr(module, "encode_sparse"):
            indices, values = module.encode_sparse(rows)
        elif isinstance(found := self._encoded(module, rows), Tensor):
            indices, values = nonzero_entries(found)
        else:
            values, indices = found[:2]
        return _like(indices, x), _like(values, x)

    def decode(self, features: Tensor, x: Tensor | None) -> Tensor:
        """Without `x`, a module with state must have encoded just before."""
        module, rows = (self._on(features.device), None) if x is None else self._ready(x)
        given = as_input(module, features.reshape(-1, features.shape[-1]))
        return _like(decoded_by(module, self.traits, given, rows), features)

    def difference(self, x: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The decoded effect of a change in the features of `x`. It is exactly zero for a token without one."""
        return self.decode(after.contiguous(), x) - self.decode(before.contiguous(), x)

    def product(self, amounts: Tensor, features: Tensor | None) -> Tensor:
        """For a linear module, the sum of directions: all, those of some features, or those of each token's own."""
        device, is_shared = amounts.device, features is None or features.ndim == 1
        rows = to_device(self._rows(device, features if is_shared else None), device, amounts.dtype)
        if features is None or is_shared:
            return amounts @ rows
        bags, weights = (each.reshape(-1, amounts.shape[-1]) for each in (features, amounts))
        sums = F.embedding_bag(bags, rows, mode="sum", per_sample_weights=weights)
        return sums.view(*amounts.shape[:-1], rows.shape[1])

    @torch.no_grad()
    def directions(self, features: list[int] | None) -> Tensor:
        """(feature, hidden), on the module's device. Without a matrix, they are what it adds for a token of size 1."""
        self.meet(None)
        traits, index = self.traits, None if features is None else torch.tensor(features, device="cpu")
        if traits.matrix is not None:
            return self._rows(self._device, index).detach()
        token, parts = torch.tensor([1.0, -1.0], device="cpu").repeat(traits.inputs)[: traits.inputs], []
        for part in (torch.arange(traits.width, device="cpu") if index is None else index).split(_DECODED_AT_ONCE):
            ones = F.one_hot(part, traits.width).float()
            parts.append(self.difference(token.expand(len(part), -1), torch.zeros_like(ones), ones))
        return torch.cat(parts).to(self._device)

    def _rows(self, device: torch.device, features: Tensor | None) -> Tensor:
        assert self.traits.matrix is not None
        return self.traits.matrix.rows(tensors_of(self._on(device)), features)

    @property
    def _transient(self) -> frozenset[str]:
        return self._traits.transient if self._traits else frozenset()

    def _lasting[Value](self, by_tensor: dict[str, Value]) -> list[Value]:
        return [value for name, value in by_tensor.items() if name.rpartition(".")[2] not in self._transient]

    def _stamp(self) -> Any:
        return self._lasting(stamps_of(self.module))

    @property
    def _device(self) -> torch.device:
        return next((x.device for x in tensors_of(self.module).values()), torch.device("cpu"))

    def _encoded(self, module: Any, rows: Tensor) -> Any:
        if not self.traits.has_state:
            return module.encode(rows)
        with state_lock:
            return module.encode(rows)

    def _ready(self, x: Tensor) -> tuple[Any, Tensor]:
        if self._traits is None:
            self._try(x.shape[-1])
        if x.shape[-1:] != (self.traits.inputs,):
            raise ValueError(f"This dictionary reads vectors of width {self.traits.inputs}, not {tuple(x.shape)}.")
        module = self._on(x.device)
        return module, as_input(module, x.reshape(-1, x.shape[-1]))

    def _on(self, device: torch.device) -> Any:
        """The module, or a copy of it on an accelerator that it is not on. Gradients reach the module's own weights."""
        module, tensors = self.module, self._lasting(tensors_of(self.module))
        if device.type != "cpu" and any(x.device != device for x in tensors if x.ndim):
            stamp = self._stamp()
            if self._copies.get(device, (None,))[0] != stamp:
                with torch.inference_mode(False), torch.enable_grad():
                    moved: dict[int, Any] = {id(x): to_device(x, device) for x in tensors}
                    self._copies[device] = stamp, copy.deepcopy(module, moved)
            module = self._copies[device][1]
        if getattr(module, "hook_z_reshaping_mode", False):  # SAELens's would flatten heads, which is done already
            module = copy.copy(module)
            module.turn_off_forward_pass_hook_z_reshaping()
        return module

    def _try_each(self, widths: list[int]) -> None:
        """The width that it reads is among the sizes of its matrices."""
        failures = []
        for width in widths:
            try:
                return self._try(width)
            except UnusableError:
                raise
            except (RuntimeError, AssertionError, IndexError, ValueError) as error:
                failures.append(error)
        if failures:
            raise ValueError(
                f"This {type(self.module).__name__} could not encode and decode a (token, hidden) tensor with any of "
                f"the widths {widths}. The first error was: {failures[0]}"
            ) from failures[0]

    def _try(self, inputs: int) -> None:
        with state_lock, torch.no_grad():
            traits = traits_of(self._on(self._device), inputs)
            self._traits = replace(traits, transient=traits.transient | self._transient)
            self._tried_at = self._stamp()


class _Digests(ValueDigests):
    def __init__(self, transient: Collection[str]) -> None:
        super().__init__({})
        self._left_out = {f".{name}" for name in transient}

    def _parts(self, value: Any) -> dict[str, Any] | None:
        parts = super()._parts(value)
        return parts and {name: part for name, part in parts.items() if name not in self._left_out}


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """A result for the rows of `x`, with its leading axes and on its device. Values are in float32 or wider."""
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else None
    return to_device(rows, x.device, dtype).reshape(*x.shape[:-1], rows.shape[-1])
