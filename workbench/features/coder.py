"""Call any object with `encode` and `decode` in one way, after a trial on made-up tokens has shown what it is like.

The trial finds its widths, whether `decode` depends on the input that was encoded, and whether one of its matrices
is all that there is to decoding. Then an edit of a few features needs only their rows of that matrix.
"""

import copy
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..anatomy.internals import own_attributes, write_count
from ..digests.simple import digest
from ..digests.values import ValueDigests
from ..transfers import to_device
from ..variables.derived import nonzero_entries
from ..weights.hashing import hash_of, is_plain

_TOKENS = 4  # in a trial
_lock = threading.RLock()  # for a module that hands state from `encode` to `decode`


@dataclass(frozen=True)
class Matrix:
    """The module's tensor that has each feature's direction, perhaps once that is given the length 1."""

    name: str
    is_transposed: bool
    is_normalised: bool

    def rows(self, tensors: dict[str, Tensor], features: Tensor | None = None) -> Tensor:
        rows = tensors[self.name].T if self.is_transposed else tensors[self.name]
        rows = rows if features is None else rows[to_device(features, rows.device)]
        return F.normalize(rows, dim=-1) if self.is_normalised else rows


@dataclass(frozen=True)
class Traits:
    inputs: int
    width: int
    outputs: int = 0
    is_top_k_pair: bool = False  # `encode` gives values and indices, and `decode` takes both
    has_state: bool = False  # `decode` must come straight after `encode`
    matrix: Matrix | None = None
    is_linear: bool = False  # a feature adds its row of the matrix, whatever the token
    transient: frozenset[str] = frozenset()  # the attributes that a call sets


class Coder:
    """Its methods take and give (..., width) tensors on the caller's device."""

    def __init__(self, module: Any) -> None:
        if not all(callable(getattr(module, method, None)) for method in ("encode", "decode")):
            raise TypeError(f"A dictionary needs the methods encode and decode, and got a {type(module).__name__}.")
        self.module, self._traits, self._tried_at = module, None, None
        self._copies: dict[torch.device, tuple[Any, Any]] = {}
        self._copied_from: str | None = None
        sizes = sorted({size for x in _tensors(module).values() if x.ndim == 2 for size in x.shape})
        failure = None
        for size in sizes:
            try:
                self._try(size)
                break
            except (RuntimeError, AssertionError, IndexError, ValueError) as error:
                if isinstance(error, _NotTokenwiseError):
                    raise
                failure = failure or error
        else:
            if failure is not None:
                raise ValueError(
                    f"This {type(module).__name__} could not encode and decode a (token, hidden) tensor with any of "
                    f"the widths {sizes}. The first error was: {failure}"
                ) from failure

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
        elif self._tried_at != _stamp(self.module):
            self._try(self.traits.inputs)
        if self._copies and self._copied_from != (now := self.weights_digest()):  # a write to `.data` leaves no stamp
            self._copies, self._copied_from = {}, now

    def weights_digest(self) -> str:
        transient = self._traits.transient if self._traits else ()
        kept = (x for name, x in _tensors(self.module).items() if name.rpartition(".")[2] not in transient)
        return digest(*sorted(hash_of(x.data).encode() for x in kept if is_plain(x.data)))

    def digest(self) -> str:
        """Of its weights and settings as they are now."""
        return _Digests(self._traits.transient if self._traits else ()).of(self.module)

    def encode(self, x: Tensor) -> Tensor:
        module, rows = self._ready(x)
        return _like(_dense(self._encoded(module, rows), self.traits.width), x)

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
        given = _for(module, features.reshape(-1, features.shape[-1]))
        return _like(_decoded(module, self.traits, given, rows), features)

    def rows(self, device: torch.device, features: Tensor | None = None) -> Tensor:
        """(feature, hidden), of a module that has a matrix."""
        assert self.traits.matrix is not None
        return self.traits.matrix.rows(_tensors(self._on(device)), features)

    @property
    def device(self) -> torch.device:
        return next((x.device for x in _tensors(self.module).values()), torch.device("cpu"))

    def _encoded(self, module: Any, rows: Tensor) -> Any:
        if not self.traits.has_state:
            return module.encode(rows)
        with _lock:
            return module.encode(rows)

    def _ready(self, x: Tensor) -> tuple[Any, Tensor]:
        if self._traits is None:
            self._try(x.shape[-1])
        if x.shape[-1:] != (self.traits.inputs,):
            raise ValueError(f"This dictionary reads vectors of width {self.traits.inputs}, not {tuple(x.shape)}.")
        module = self._on(x.device)
        return module, _for(module, x.reshape(-1, x.shape[-1]))

    def _on(self, device: torch.device) -> Any:
        """The module, or a copy of it on an accelerator that it is not on. Gradients reach the module's own weights."""
        module, tensors = self.module, _tensors(self.module).values()
        if device.type != "cpu" and any(x.device != device for x in tensors if x.ndim):
            stamp = _stamp(module)
            if self._copies.get(device, (None,))[0] != stamp:
                with torch.inference_mode(False), torch.enable_grad():
                    moved: dict[int, Any] = {id(x): to_device(x, device) for x in tensors}
                    self._copies[device] = stamp, copy.deepcopy(module, moved)
            module = self._copies[device][1]
        if getattr(module, "hook_z_reshaping_mode", False):  # SAELens's would flatten heads, which is done already
            module = copy.copy(module)
            module.turn_off_forward_pass_hook_z_reshaping()
        return module

    def _try(self, inputs: int) -> None:
        with _lock, torch.no_grad():
            known = self._traits.transient if self._traits else frozenset()
            traits = _traits_of(self._on(self.device), inputs)
            self._traits = replace(traits, transient=traits.transient | known)
            self._tried_at = _stamp(self.module)


class _NotTokenwiseError(ValueError):
    pass


class _Digests(ValueDigests):
    def __init__(self, transient: Collection[str]) -> None:
        super().__init__({})
        self._left_out = {f".{name}" for name in transient}

    def _parts(self, value: Any) -> dict[str, Any] | None:
        parts = super()._parts(value)
        return parts and {name: part for name, part in parts.items() if name not in self._left_out}


def _traits_of(module: Any, inputs: int) -> Traits:
    generator = torch.Generator().manual_seed(0)

    def drawn(width: int) -> Tensor:
        return _for(module, torch.randn(_TOKENS, width, generator=generator, device="cpu"))

    x, other, before = drawn(inputs), 10 * drawn(inputs) + 1, dict(_attributes(module))
    found = module.encode(x)
    changed = frozenset(key[1] for key, value in _attributes(module) if before.get(key, before) is not value)
    is_pair = not isinstance(found, Tensor)
    width = max(max(x.shape) for x in _tensors(module).values() if x.ndim) if is_pair else found.shape[-1]
    traits = Traits(inputs, getattr(module, "num_latents", width) if is_pair else width, 0, is_pair, True)
    alone, in_company = (_dense(each, traits.width) for each in (found, module.encode(torch.cat([x[:1], other[1:]]))))
    if alone.shape != (_TOKENS, traits.width):
        raise ValueError(f"encode gave shape {tuple(alone.shape)} for {_TOKENS} tokens.")
    if not _agree(in_company[:1], alone[:1]):
        raise _NotTokenwiseError(
            f"This {type(module).__name__} gives a token other features in other company, or at random. Call its "
            ".eval(), or convert it to its form for inference."
        )
    features = 8 * drawn(traits.width)
    zero, some, other_zero, other_some = (
        _decoded(module, traits, f, rows).float() for rows in (x, other) for f in (torch.zeros_like(features), features)
    )
    effects = torch.cat([some - zero, other_some - other_zero])
    matrix, is_linear = _matrix_for(module, features, effects)
    has_state = not getattr(module, "needs_input", False) and _has_state(module, traits, features, x, other)
    return replace(
        traits, outputs=some.shape[-1], has_state=has_state, matrix=matrix, is_linear=is_linear, transient=changed
    )


def _has_state(module: Any, traits: Traits, features: Tensor, x: Tensor, other: Tensor) -> bool:
    """Whether it matters to `decode` what was encoded last, or that anything was."""
    stateless = replace(traits, has_state=False)
    try:
        module.encode(x)
        first = _decoded(module, stateless, features, None)
        module.encode(other)
        return not all(torch.equal(first, _decoded(module, stateless, features, None)) for _ in range(2))
    except AttributeError, TypeError, KeyError, IndexError:  # it has used up its state
        return True


def _matrix_for(module: Any, features: Tensor, effects: Tensor) -> tuple[Matrix | None, bool]:
    """The matrix whose product with the features is their effect up to each token's scale, and whether that is 1."""
    tensors, shape = _tensors(module), (features.shape[-1], effects.shape[-1])
    names = sorted((name for name, x in tensors.items() if x.ndim == 2), key=lambda name: "dec" not in name.lower())
    candidates = [Matrix(name, *how) for name in names for how in ((0, 0), (1, 0), (0, 1), (1, 1))]
    scaled = None
    for matrix in candidates:
        if tensors[matrix.name].shape == (shape[::-1] if matrix.is_transposed else shape):
            product = (features @ matrix.rows(tensors).to(features.dtype)).repeat(2, 1)
            if _agree(product, effects):
                return matrix, True
            scales = effects.norm(dim=-1, keepdim=True) / product.norm(dim=-1, keepdim=True)
            scaled = matrix if _agree(product * scales.to(product.dtype), effects) and scaled is None else scaled
    return scaled, False


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Up to the rounding of the type of `found`."""
    limit = max(1e-5, 2 * torch.finfo(found.dtype).eps)
    return bool((found.float() - expected.float()).norm() <= limit * expected.float().norm())


def _decoded(module: Any, traits: Traits, features: Tensor, rows: Tensor | None) -> Tensor:
    if getattr(module, "needs_input", False):
        return module.decode(features, rows)
    if traits.has_state and rows is not None:
        with _lock:
            module.encode(rows)
            return _decoded(module, replace(traits, has_state=False), features, None)
    if not traits.is_top_k_pair:
        decoded = module.decode(features)
    elif traits.is_linear and traits.matrix is not None:  # the module would look each feature's row up for each token
        nothing = features.new_zeros(1, 1)
        decoded = features @ traits.matrix.rows(_tensors(module)) + module.decode(nothing, nothing.long())
    else:
        decoded = module.decode(features, torch.arange(traits.width, device=features.device).expand_as(features))
    # SAELens and sparsify add a skip connection in `forward` alone.
    if rows is None or (skip := getattr(module, "W_skip", None)) is None:
        return decoded
    return decoded + rows @ skip.T


def _dense(found: Any, width: int) -> Tensor:
    if isinstance(found, Tensor):
        return found
    if not (isinstance(found, tuple) and len(found) > 1 and getattr(found[1], "dtype", None) == torch.int64):
        raise TypeError(f"encode must give a tensor, or top-k values and indices, and gave a {type(found).__name__}.")
    return found[0].new_zeros(len(found[0]), width).scatter(1, found[1], found[0])


def _for(module: Any, x: Tensor) -> Tensor:
    """`x` with the type and device of the module's weights."""
    weight = next((each for each in _tensors(module).values() if each.ndim and each.is_floating_point()), None)
    if weight is None:
        return x.to(torch.promote_types(x.dtype, torch.float32))
    return to_device(x, weight.device, weight.dtype)


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """A result for the rows of `x`, with its leading axes and on its device. Values are in float32 or wider."""
    dtype = torch.promote_types(rows.dtype, torch.float32) if rows.is_floating_point() else None
    return to_device(rows, x.device, dtype).reshape(*x.shape[:-1], rows.shape[-1])


def _attributes(module: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """What it and the modules in it hold besides their weights, by path and name."""
    if not isinstance(module, nn.Module):
        yield from ((("", name), value) for name, value in getattr(module, "__dict__", {}).items())
        return
    for path, part in module.named_modules():
        yield from (((path, name), value) for name, value in own_attributes(part).items())


def _tensors(module: Any) -> dict[str, Tensor]:
    """Its weights by name. Those of an `nn.Module` that has none are its plain tensors, as for any other object."""
    if isinstance(module, nn.Module) and (found := dict(module.named_parameters()) | dict(module.named_buffers())):
        return found
    found = {}
    for (path, name), value in _attributes(module):
        held = _tensors(value) if isinstance(value, nn.Module) else {"": value}
        found |= {f"{path}.{name}.{key}".strip("."): x for key, x in held.items() if isinstance(x, Tensor)}
    return found


def _stamp(module: Any) -> list[tuple[int, int, torch.dtype]]:
    """Changes when a weight is written to or replaced."""
    return [(id(x), 0 if x.is_inference() else write_count(x), x.dtype) for x in _tensors(module).values()]
