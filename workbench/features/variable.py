"""A sparse dictionary as a variable: its features are read from a variable of the model, and edits are written back."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from ..digests.simple import digest
from ..transfers import to_device
from ..variables.derived import Derived, Write
from ..variables.names import V, as_variable
from ..variables.selection import Indices, in_range, integers
from ..variables.variable import Layers, Places, Point, Variable
from .coder import Coder
from .dictionary import Dictionary
from .formats.saelens_history import is_centred, metadata_of


class Features(Derived):
    """The features of a sparse autoencoder or a transcoder, as a variable for any call and any edit.

    An edit of features adds its decoded change to the model's own values, so the reconstruction error stays in the
    model, and an edit that changes nothing moves no logit.

    Parameters
    ----------
    module : object
        Anything whose `encode` takes (token, hidden) to (token, feature), and whose `decode` takes that back, such as
        a dictionary of SAELens or sparsify. It is not copied, and may differ from the model in type and device.
    variable : str
        What it reads: a name such as "post_mlp", or a module's path. Heads are put end to end.
    layer : int, optional
        The layer, if each block has that variable.
    writes : str, optional
        For a transcoder, the later variable of the same block that it predicts, such as "mlp_residual".
    name : str, optional
        The name of its values in a capture. By default it is made from the place and the weights.
    centre : bool, optional
        Whether each token's mean is taken off before it is encoded, as in TransformerLens's stream. A reconstruction
        gets the mean back. By default it is so only for an object of SAELens's that was trained on that stream.

    Attributes
    ----------
    name, module, layer, writes, centre
        As given.
    source : str
        The variable that it reads.
    width, input_width, output_width : int
        The number of features, and the sizes of what it reads and of what it writes.
    directions : Tensor
        (feature, hidden): what one unit of each feature adds. A dictionary that normalises tokens scales it for each.
    digest : str
        It names the weights as they are now, and is the same in every process and on every device.
    is_linear : bool
        Whether a feature is known to add the same to every token. Steering then needs no encoding.

    Examples
    --------
    >>> import torch
    >>> class Signs(torch.nn.Module):
    ...     def encode(self, x):
    ...         return torch.cat([x, -x], -1).relu()
    ...     def decode(self, features):
    ...         return features[..., :768] - features[..., 768:]
    >>> model, signs = wb.load("openai-community/gpt2"), wb.Features(Signs(), "post_mlp", layer=6, name="signs")
    >>> wb.capture(model, "The cat sat", signs)["signs"].shape
    (1, 3, 1536)
    """

    dims, unit, is_sparse = ("feature",), "feature", True
    names_branch = False  # see `ModuleOutputFeatures`
    layer: int | None
    centre: bool
    _source: Variable
    _coder: Coder

    def __new__(
        cls,
        module: Any,
        variable: str,
        layer: int | None = None,
        writes: str | None = None,
        name: str | None = None,
        centre: bool | None = None,
    ) -> Self:
        source = as_variable(variable)
        written = source if writes is None else as_variable(writes)
        layer = _checked_place(source, written, layer)
        coder, centre = Coder(module), is_centred(metadata_of(module)) if centre is None else bool(centre)
        if name is None:
            tag = digest(f"{coder.weights_digest()} {written} {centre}".encode())[:4]
            name = "_".join(str(part) for part in ("features", source, layer, tag) if part is not None)
        elif not isinstance(name, str) or not name or "/" in name or name.upper() in V.__members__ or name == source:
            raise ValueError(f"`name` must be a text without '/' that no variable of the model has, not {name!r}.")
        self = _named(cls, name)
        self._source, self.layer, self.writes = source, layer, None if written == source else written
        self._coder, self.centre = coder, centre
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _named, (type(self), self.name), vars(self)

    def __repr__(self) -> str:
        options = {"layer": self.layer, "writes": self.writes and str(self.writes), "name": self.name}
        shown = [f"{key}={x!r}" for key, x in (options | {"centre": self.centre or None}).items() if x is not None]
        return f"Features({type(self.module).__name__}, {str(self.source)!r}, {', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        """It equals its name, as any variable does. Another dictionary must also have its place and weights."""
        if not isinstance(other, Features) or other is self:
            return str.__eq__(self, other)
        is_alike = self.name == other.name and self._place == other._place
        return is_alike and (self.module is other.module or self._coder.digest() == other._coder.digest())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def fingerprint(self) -> str:
        return f"{self.name} {digest(f'{self._place} {self._coder.digest()}'.encode())}"

    @property
    def digest(self) -> str:
        return self._coder.weights_digest()

    @property
    def attrs(self) -> dict[str, Any]:
        place = {"variable": str(self.source), "layer": self.layer, "writes": self.writes and str(self.writes)}
        found = place | {"centre": int(self.centre) or None, "dictionary": self.digest}
        return {key: value for key, value in found.items() if value is not None}

    @property
    def _place(self) -> tuple[Any, ...]:
        return str(self.source), self.layer, str(self.written), self.centre

    @property
    def name(self) -> str:
        return str(self)

    @property
    def module(self) -> Any:
        return self._coder.module

    @property
    def source(self) -> Variable:
        return self._source

    @property
    def width(self) -> int:
        return self._coder.traits.width

    @property
    def input_width(self) -> int:
        return self._coder.traits.inputs

    @property
    def output_width(self) -> int:
        return self._coder.traits.outputs

    @property
    def is_linear(self) -> bool:
        return self._coder.traits.is_linear

    @property
    def directions(self) -> Tensor:
        return self._coder.directions(None)

    def directions_of(self, features: Indices) -> Tensor:
        """The rows of `directions` for one feature or a list of them."""
        return self._coder.directions(
            in_range(integers(features, "features") or range(self.width), self.width, "feature")
        )

    @overload
    def encode(self, encoding: str = ..., errors: str = ...) -> bytes: ...
    @overload
    def encode(self, x: Any) -> Tensor: ...
    def encode(self, x: Any = "utf-8", errors: str = "strict", encoding: str = "") -> Any:  # type: ignore[misc]
        """The (..., feature) values of a (..., hidden) tensor or array, on its device and in float32 or wider.

        Given the name of an encoding, it encodes its own name as any text does, since h5py and `os` ask that of it.
        """
        if isinstance(x, str):
            return self.name.encode(encoding or x, errors)
        return self._coder.encode(self._centred(x))

    def encode_sparse(self, x: Any) -> tuple[Tensor, Tensor]:
        """The numbers and the values of the active features, both (..., place). Spare places have the value 0."""
        return self._coder.encode_sparse(self._centred(x))

    def decode(self, features: Any, x: Any = None) -> Tensor:
        """The (..., hidden) reconstruction from (..., feature) values.

        `x` is the input that they came from. It gives a centred token its mean back, and is needed by a dictionary
        that normalises tokens or has a skip connection.
        """
        features = _as_tensor(features)
        if features.shape[-1:] != (self.width,):
            raise ValueError(f"{self} has {self.width} features, and got values of shape {tuple(features.shape)}.")
        decoded = self._coder.decode(features, None if x is None else self._centred(x))
        return decoded + _mean(_as_tensor(x)) if self.centre and x is not None and self.writes is None else decoded

    def reconstruct(self, x: Any) -> Tensor:
        """Encode and decode (..., hidden) values, as `splice` does. A transcoder's result gets no mean."""
        return self.decode(self.encode(x), x)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write it to a folder that `load_features` and SAELens open."""
        from .saving import save

        save(self, folder)

    def added(self, x: Tensor, indices: Tensor, amounts: Tensor) -> Tensor:
        """(..., hidden): the effect of adding (..., k) amounts to those features of the tokens `x`."""
        if self.is_linear:
            return self._coder.product(amounts, indices)
        before = self.encode(x)
        return self._coder.difference(self._centred(x), before, before.scatter_add(-1, indices, amounts.to(before)))

    # What makes it a variable.

    @property
    def is_in_blocks(self) -> bool:
        return self.source.is_in_blocks

    @property
    def is_after_blocks(self) -> bool:
        return self.source.is_after_blocks

    @property
    def is_replayable(self) -> bool:
        return type(self.module) is Dictionary  # nothing is known of what another's code asks of the device

    def stands_alone(self, token_axes: Mapping[str, int]) -> bool:
        return self.source.stands_alone(token_axes) and self.written.stands_alone(token_axes)

    def sites(self, places: Places, layers: Layers) -> dict[Point, Any]:
        sites = places.of_derived(self, self.layer)
        (point,) = sites
        if layers is not None and list(self.source.sites(places, layers)) != [point.source]:
            raise ValueError(f"{self} is a dictionary for {point.source}, so `layers` cannot be {list(layers)}.")
        inputs, outputs = places.width_of(point.source), places.width_of(point.written)
        self._coder.meet(inputs)
        _require_width(self, "reads", self.input_width, point.source, inputs)
        _require_width(self, "writes", self.output_width, point.written, outputs)
        return sites

    def read(self, x: Tensor) -> Tensor:
        return self.encode(self.rows(x))

    def read_sparse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_sparse(self.rows(x))

    def write(self, rows: Tensor, before: Tensor, after: Tensor, units: Sequence[int] | None = None) -> Write:
        if not self.is_linear:
            return partial(self._add, self._coder.difference(self._centred(rows), before, after))
        if units is None and after.is_cpu and not (after.requires_grad or before.requires_grad):
            changed = (after != before).flatten(0, 1).any(0).nonzero()[:, 0]  # on a GPU this would be a wait
            units = changed.tolist() if 4 * len(changed) < self.width else None
        if units is None:
            return partial(self._add, self._coder.product(after - before, None))
        index = to_device(np.array(units, np.int64), after.device)
        return partial(self._add, self._coder.product(after[..., index] - before[..., index], index))

    def write_shift(self, units: Tensor, amounts: Tensor) -> Write | None:
        return partial(self._add, self._coder.product(amounts, units)) if self.is_linear else None

    def write_whole(self, rows: Tensor, value: Tensor) -> Write:
        decoded = self.decode(value, rows)

        def put(y: Tensor) -> Tensor:
            whole = self._fitted(decoded, y) + (_mean(self.flat(y)) if self.centre and self.writes else 0)
            return self.shaped_like(whole, y).to(y.dtype)

        return put

    def _add(self, change: Tensor, y: Tensor) -> Tensor:
        return (y + self.shaped_like(self._fitted(change, y), y)).to(y.dtype)  # in 16 bits it is rounded only once

    def _fitted(self, flat: Tensor, y: Tensor) -> Tensor:
        width = y.shape[-1] * (y.shape[1] if self.written.has_heads else 1)
        _require_width(self, "writes", flat.shape[-1], Point(self.written, self.layer), width)
        return to_device(flat, y.device)

    def _centred(self, x: Any) -> Tensor:
        x = _as_tensor(x)
        return x - _mean(x) if self.centre else x


def _named[Kind: Features](cls: type[Kind], name: str) -> Kind:
    return str.__new__(cls, name)


def _checked_place(source: Variable, written: Variable, layer: Any) -> int | None:
    for variable in (source, written):
        if variable.has_keys or variable.dims == () or variable.is_derived:
            raise ValueError(f"A dictionary needs one vector of the model's for each token, which {variable} is not.")
    if source.is_in_blocks != written.is_in_blocks:
        raise ValueError(f"A transcoder reads and writes in one block, and {source} and {written} are not both in one.")
    if isinstance(source, V) and isinstance(written, V) and list(V).index(written) < list(V).index(source):
        raise ValueError(f"A transcoder cannot write {written}, which the model computes before {source}.")
    if source.dims is None and layer is not None:
        raise ValueError(
            f"{source!r} is not a name such as 'post_mlp' (docs/variables.md), and a module's path takes no `layer`."
        )
    if source.is_in_blocks == (layer is None):
        fault = "Each block has one, so pass `layer`" if layer is None else "It is in no block, so it takes no `layer`"
        raise ValueError(f"Which {source} does the dictionary read? {fault}.")
    if layer is not None and (isinstance(layer, bool) or not hasattr(layer, "__index__")):
        raise TypeError(f"A dictionary is for one layer, so `layer` is an integer, not {layer!r}.")
    return None if layer is None else operator.index(layer)


def _require_width(features: Features, verb: str, own: int, point: Point, models: int | None) -> None:
    if models is not None and own != models:
        raise ValueError(
            f"The dictionary {features} {verb} vectors of width {own}, and this model's {point} has width {models}. "
            "It was made for another model or another variable."
        )


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(np.asarray(x), device="cpu")


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
