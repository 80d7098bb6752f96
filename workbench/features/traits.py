"""What a user's object with `encode` and `decode` is like, as a trial on made-up tokens shows, and how to call it.

The trial finds its widths, whether `decode` depends on the input that was encoded, and whether one of its matrices
is all that there is to decoding. Then an edit of a few features needs only their rows of that matrix.
"""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..anatomy.internals import own_attributes, write_count
from ..transfers import to_device, wide

_TOKENS = 4  # in a trial
state_lock = threading.RLock()  # for a module that hands state from `encode` to `decode`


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


class UnusableError(ValueError):
    """The module ran, so the width was its own, and what it gave rules it out."""


def traits_of(module: Any, inputs: int) -> Traits:
    """Try it on tokens of this width. It may raise anything if that is not its own."""
    generator = torch.Generator().manual_seed(0)

    def drawn(width: int) -> Tensor:
        return as_input(module, torch.randn(_TOKENS, width, generator=generator, device="cpu"))

    x, other, before = drawn(inputs), 10 * drawn(inputs) + 1, dict(_attributes(module))
    stamps = stamps_of(module)
    found = module.encode(x)
    changed = frozenset(key[1] for key, value in _attributes(module) if before.get(key, before) is not value)
    changed |= {name.rpartition(".")[2] for name, stamp in stamps_of(module).items() if stamps.get(name) != stamp}
    is_pair = not isinstance(found, Tensor)
    width = max(max(x.shape) for x in tensors_of(module).values() if x.ndim) if is_pair else found.shape[-1]
    width = getattr(module, "num_latents", width) if is_pair else width
    traits = Traits(inputs, width, is_top_k_pair=is_pair, has_state=True)
    alone, in_company = (as_dense(each, traits.width) for each in (found, module.encode(torch.cat([x[:1], other[1:]]))))
    if alone.shape != (_TOKENS, traits.width):
        raise ValueError(f"encode gave shape {tuple(alone.shape)} for {_TOKENS} tokens.")
    if not alone.isfinite().all():
        raise UnusableError(f"This {type(module).__name__} gives NaN or infinity. Its training may have diverged.")
    if not _agree(in_company[:1], alone[:1]):
        raise UnusableError(
            f"This {type(module).__name__} gives a token other features in other company, or at random. Call its "
            ".eval(), or convert it to its form for inference."
        )
    features = 8 * drawn(traits.width)
    zero, some, other_zero, other_some = (
        decoded_by(module, traits, f, rows).float()
        for rows in (x, other)
        for f in (torch.zeros_like(features), features)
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
        first = decoded_by(module, stateless, features, None)
        module.encode(other)
        return not all(torch.equal(first, decoded_by(module, stateless, features, None)) for _ in range(2))
    except AttributeError, TypeError, KeyError, IndexError:  # it has used up its state
        return True


def _matrix_for(module: Any, features: Tensor, effects: Tensor) -> tuple[Matrix | None, bool]:
    """The matrix whose product with the features is their effect up to each token's scale, and whether that is 1."""
    tensors, shape = tensors_of(module), (features.shape[-1], effects.shape[-1])
    names = sorted((name for name, x in tensors.items() if x.ndim == 2), key=lambda name: "dec" not in name.lower())
    candidates = [Matrix(name, *how) for name in names for how in itertools.product((False, True), repeat=2)]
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


def decoded_by(module: Any, traits: Traits, features: Tensor, rows: Tensor | None) -> Tensor:
    """`rows` are the inputs that the features came from, if they are known."""
    if getattr(module, "needs_input", False):
        return module.decode(features, rows)
    if traits.has_state and rows is not None:
        with state_lock:
            module.encode(rows)
            return decoded_by(module, replace(traits, has_state=False), features, None)
    if not traits.is_top_k_pair:
        decoded = module.decode(features)
    elif traits.is_linear and traits.matrix is not None:  # the module would look each feature's row up for each token
        nothing = features.new_zeros(1, 1)
        decoded = features @ traits.matrix.rows(tensors_of(module)) + module.decode(nothing, nothing.long())
    else:
        decoded = module.decode(features, torch.arange(traits.width, device=features.device).expand_as(features))
    # SAELens and sparsify add a skip connection in `forward` alone.
    if rows is None or (skip := getattr(module, "W_skip", None)) is None:
        return decoded
    return decoded + rows @ skip.T


def as_dense(found: Any, width: int) -> Tensor:
    if isinstance(found, Tensor):
        return found
    if not (isinstance(found, tuple) and len(found) > 1 and getattr(found[1], "dtype", None) == torch.int64):
        raise TypeError(f"encode must give a tensor, or top-k values and indices, and gave a {type(found).__name__}.")
    return found[0].new_zeros(len(found[0]), width).scatter(1, found[1], found[0])


def as_input(module: Any, x: Tensor) -> Tensor:
    """`x` with the type and device of the module's weights."""
    weight = next((each for each in tensors_of(module).values() if each.ndim and each.is_floating_point()), None)
    if weight is None:
        return wide(x)
    return to_device(x, weight.device, weight.dtype)


def _attributes(module: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """What it and the modules in it hold besides their weights, by path and name."""
    if not isinstance(module, nn.Module):
        yield from ((("", name), value) for name, value in getattr(module, "__dict__", {}).items())
        return
    for path, part in module.named_modules():
        yield from (((path, name), value) for name, value in own_attributes(part).items())


def tensors_of(module: Any) -> dict[str, Tensor]:
    """Its weights by name. Those of an `nn.Module` that has none are its plain tensors, as for any other object."""
    if isinstance(module, nn.Module) and (found := dict(module.named_parameters()) | dict(module.named_buffers())):
        return found
    found = {}
    for (path, name), value in _attributes(module):
        held = tensors_of(value) if isinstance(value, nn.Module) else {"": value}
        found |= {f"{path}.{name}.{key}".strip("."): x for key, x in held.items() if isinstance(x, Tensor)}
    return found


def stamps_of(module: Any) -> dict[str, tuple[int, int, torch.dtype]]:
    """Each changes when its tensor is written to or replaced."""
    return {name: (id(x), 0 if x.is_inference() else write_count(x), x.dtype) for name, x in tensors_of(module).items()}
