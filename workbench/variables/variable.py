"""A variable: a tensor inside a model, with its axes and the way to read and write it.

There are three kinds. A named variable (`names.py`) means the same on every architecture, and its layout is known. A
`ModulePath` is the output of any module. A derived variable (`derived.py`) is computed from one of those. Code outside
`anatomy/` asks a variable about itself, and never for its kind.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

Layers = tuple[int, ...] | None
Shape = tuple[int, int]  # of a batch: rows and positions


class Places(Protocol):
    """Finds the sites of one model. Each method gives them by point, or raises the reason why there are none."""

    def of_name(self, variable: Variable, layers: Layers) -> dict[Point, Any]: ...

    def of_module(self, path: Variable) -> dict[Point, Any]: ...

    def of_derived(self, variable: Variable, layer: int | None) -> dict[Point, Any]: ...

    def width_of(self, point: Point) -> int | None:
        """How many numbers one token has there, if that is known."""


class Variable(str):
    """A variable is its name, so that it can label an array and be compared with a text."""

    @property
    def is_derived(self) -> bool:
        return False

    @property
    def is_sparse(self) -> bool:
        """Whether most of its values are zero, so that a capture holds only the others."""
        return False

    @property
    def is_replayable(self) -> bool:
        """Whether to read and write it asks the same of the device in every step of generation."""
        return True

    @property
    def source(self) -> Variable:
        """The variable of the model that it is read from."""
        return self

    @property
    def written(self) -> Variable:
        """The variable of the model that an edit of it changes."""
        return self

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The sizes of its dims, or None if they depend on the model."""
        return None

    @property
    def attrs(self) -> dict[str, Any]:
        """What a capture records of it, beside its name."""
        return {}

    def fingerprint(self) -> str:
        """Tells it from any other variable, also of the same name, and changes when what it computes does."""
        return str(self)

    @property
    def dims(self) -> tuple[str, ...] | None:
        """The axes of one token's value, or None if they are not known."""
        return None

    @property
    def is_in_blocks(self) -> bool:
        """Whether each block has one, so that it takes `layers`."""
        return False

    @property
    def is_after_blocks(self) -> bool:
        return False

    @property
    def looks_ahead(self) -> int:
        """How many later tokens a token's value needs. So many of a row's last tokens have none."""
        return 0

    @property
    def has_heads(self) -> bool:
        return not {"head", "kv_head"}.isdisjoint(self.dims or ())

    @property
    def has_keys(self) -> bool:
        return "key" in (self.dims or ())

    @property
    def token_axis(self) -> int:
        """In the tensor that a hook gets: (batch, head, position, ...) or (batch, position, ...)."""
        return 2 if self.has_heads else 1

    @property
    def unit(self) -> str:
        """What its parts are called that can be selected: heads, or else the entries of its last axis."""
        return "head" if self.has_heads else "neuron"

    @property
    def unit_axis(self) -> int:
        """In a hook's tensor and in token rows alike."""
        return 1 if self.has_heads else -1

    @property
    def past_end(self) -> float:
        """What a capture holds for the keys past a sample's end."""
        return float("nan")

    def sites(self, places: Places, layers: Layers) -> dict[Point, Any]:
        raise NotImplementedError

    def stands_alone(self, token_axes: Mapping[str, int]) -> bool:
        """Whether each token has a value of its own, whatever other tokens are in its row."""
        return not (self.has_keys or self.looks_ahead)

    def has_token_axes(self, x: Tensor, shape: Shape) -> bool:
        """Whether a hook's tensor has a batch axis first and its positions at `token_axis`."""
        return True

    def to_rows(self, x: Tensor, shape: Shape, token_axes: Mapping[str, int]) -> Tensor:
        """A hook's tensor as (token, ...). `token_axes` are the model's, by module."""
        if self.looks_ahead:
            x = F.pad(x, (0, self.looks_ahead), value=float("nan"))
        axis = self._axis_in(x, shape, token_axes)
        return x if axis is None else x.expand(shape[0], *x.shape[1:]).movedim(axis, 1).flatten(0, 1)

    def from_rows(self, rows: Tensor, x: Tensor, shape: Shape, token_axes: Mapping[str, int]) -> Tensor:
        """Token rows in the shape of the hook's tensor `x`."""
        axis = self._axis_in(x, shape, token_axes)
        return rows if axis is None else rows.unflatten(0, shape).movedim(1, axis)

    def _axis_in(self, x: Tensor, shape: Shape, token_axes: Mapping[str, int]) -> int | None:
        """The axis of positions, or None if batch and position are one axis already."""
        return self.token_axis


class ModulePath(Variable):
    """The output of the module at this path, or the first tensor of it."""

    def sites(self, places: Places, layers: Layers) -> dict[Point, Any]:
        return places.of_module(self)

    def stands_alone(self, token_axes: Mapping[str, int]) -> bool:
        return token_axes.get(self) == 1

    def has_token_axes(self, x: Tensor, shape: Shape) -> bool:
        return x.shape[:2] == shape

    def _axis_in(self, x: Tensor, shape: Shape, token_axes: Mapping[str, int]) -> int | None:
        batch, length = shape
        axis = token_axes.get(self, x.shape.index(length, 1) if length in x.shape[1:] else 1)
        if x.ndim < 3 and self not in token_axes and x.shape[:1] == (batch * length,):
            return None
        # Position embeddings have one row for all.
        if x.ndim > axis and x.shape[0] in (1, batch) and x.shape[axis] == length:
            return axis
        if x.shape[:1] == (batch * length,):
            return None
        raise ValueError(
            f"{self} gave shape {tuple(x.shape)} for {batch} rows of {length} tokens, which is not one entry for each "
            "token. Read it with a Hook."
        )


class Point(NamedTuple):
    """One variable at one layer. `layer` is None outside the blocks, and where the variable is a module path."""

    variable: Variable
    layer: int | None = None

    @property
    def source(self) -> Point:
        return Point(self.variable.source, self.layer)

    @property
    def written(self) -> Point:
        return Point(self.variable.written, self.layer)

    def __str__(self) -> str:
        return str(self.variable) if self.layer is None else f"{self.variable} at layer {self.layer}"
