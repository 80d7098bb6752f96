"""A model's matrices as one Dataset, whose values are read from the model when they are asked for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from torch import nn

from ..anatomy.matrices import DIMS, Matrices, Matrix
from ..anatomy.models import float_size
from ..anatomy.sites import NotFoundError
from ..results.origin import origin_of_model
from ..store.lazy import OuterArray
from ..variables.selection import Indices, in_range, integers

_NUMBERED = ("head", "kv_head", "neuron", "vocab")  # so that a selection keeps their numbers


def matrices(
    model: nn.Module, names: str | Iterable[str] | None = None, *, layers: Indices = None, fold_norm: bool = False
) -> xr.Dataset:
    """Get a model's matrices by name, split into heads, and all in the form `x @ W`.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other. An adapter that is switched on is part of its matrices.
    names : str or list of str, optional
        The matrices to get. If the model lacks one of them, the error says why. By default, all that it has.
    layers : int or list of int, optional
        By default, all layers.
    fold_norm : bool
        Whether each matrix takes in the gain of the norm between it and the stream, and a layer norm's centring.

    Returns
    -------
    Dataset
        `query` is (layer, head, hidden, head_dim), `key` and `value` are (layer, kv_head, hidden, head_dim), and
        `output` is (layer, head, head_dim, hidden). `mlp_in` and `mlp_gate` are (layer, hidden, neuron), `mlp_out` is
        (layer, neuron, hidden), `embed` is (vocab, hidden) and `unembed` is (hidden, vocab). Only the part that you
        select is read, at the time when you use its values. A layer that lacks a matrix holds NaN, and an attribute
        such as `missing_mlp_gate` says why. docs/weights.md has the details.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> W = wb.matrices(model)
    >>> W.query.sel(layer=5, head=5).shape
    (768, 64)
    >>> W.missing_mlp_gate
    'the MLP has no gate'
    """
    wanted = list(DIMS) if names is None else _names(names)
    source = Matrices(model, fold_norm)
    chosen = chosen_layers(source, layers)
    if layers is not None and not any("layer" in DIMS[name] for name in wanted):
        raise ValueError(f"{' and '.join(wanted)} lies outside the blocks, so it takes no `layers`.")
    found, missing = {}, {}
    for name in wanted:
        own, reason = _in_layers(source, name, chosen if "layer" in DIMS[name] else [None])
        if any(own):
            found[name] = own
        elif names is not None:
            raise ValueError(f"This model has no {name} matrix: {reason}.")
        if reason:
            missing[f"missing_{name}"] = reason
    if not found:
        raise ValueError(f"No matrix was found in this model: {'; '.join(dict.fromkeys(missing.values()))}.")

    sizes = _sizes(found)
    dtype = np.dtype(np.float64 if float_size(model) == 8 else np.float32)
    data = {
        name: xr.Variable(DIMS[name], _Lazy(partial(_read, name, own), [sizes[d] for d in DIMS[name]], dtype).lazily())
        for name, own in found.items()
    }
    coords = {dim: np.arange(size) for dim, size in sizes.items() if dim in _NUMBERED}
    coords |= {"layer": np.array(chosen)} if "layer" in sizes else {}
    return MatrixDataset(data, coords, weights_origin(source) | missing)


def chosen_layers(source: Matrices, layers: Indices, what: str = "layers") -> list[int]:
    count = len(source.anatomy.blocks)
    return sorted(in_range(integers(layers, what) or range(count), count, "layer"))


def weights_origin(source: Matrices) -> dict[str, str]:
    """The attributes of a result that is made of weights. They are exact even where the model is not run exactly."""
    origin = {name: value for name, value in origin_of_model(source.model).items() if name != "approximate"}
    return origin | {"norms": "folded" if source.fold_norm else "not folded"}


def _names(names: str | Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not listed or not all(isinstance(name, str) and name in DIMS for name in listed):
        raise ValueError(f"`names` takes some of {', '.join(DIMS)}; got {names!r}.")
    return list(dict.fromkeys(map(str, listed)))


def _in_layers(source: Matrices, name: str, layers: Sequence[int | None]) -> tuple[list[Matrix | None], str]:
    """The matrix in each layer, or None; and why any is missing."""
    found: list[Matrix | None] = []
    lacking: dict[str, list[int | None]] = {}
    for layer in layers:
        try:
            found.append(source.find(name, layer))
        except NotFoundError as reason:
            found.append(None)
            lacking.setdefault(str(reason), []).append(layer)
    reasons = [reason if own == list(layers) else f"in layers {own}, {reason}" for reason, own in lacking.items()]
    return found, "; ".join(reasons) if layers else "the model has no list of blocks"


def _own_dims(name: str) -> list[str]:
    """The axes of a `Matrix`'s vectors."""
    return [*(dim for dim in DIMS[name] if dim not in ("layer", "hidden")), "hidden"]


def _sizes(found: dict[str, list[Matrix | None]]) -> dict[str, int]:
    """A dim has one size in a Dataset, so each is as wide as its widest use."""
    sizes: dict[str, int] = {}
    for name, layers in found.items():
        sizes |= {"layer": len(layers)} if "layer" in DIMS[name] else {}
        for matrix in filter(None, layers):
            for dim, size in zip(_own_dims(name), (*matrix.index.shape, matrix.hidden), strict=True):
                sizes[dim] = max(sizes.get(dim, 0), size)
    return sizes


def _read(name: str, layers: list[Matrix | None], picks: list[np.ndarray], result: np.ndarray) -> None:
    """Fill `result` with the values at `np.ix_(*picks)`, and with NaN past the end of a narrower matrix."""
    by_dim, dims = dict(zip(DIMS[name], picks, strict=True)), _own_dims(name)
    order = [[dim for dim in DIMS[name] if dim != "layer"].index(dim) for dim in dims]
    for layer, part in zip(by_dim["layer"], result, strict=True) if "layer" in by_dim else [(0, result)]:
        matrix, target = layers[layer], torch.from_numpy(part).permute(order)
        if matrix is None:
            target.fill_(torch.nan)
            continue
        ends = zip(dims, (*matrix.index.shape, matrix.hidden), strict=True)
        wanted = [(torch.tensor(by_dim[dim], device="cpu"), size) for dim, size in ends]
        *own, entries = (pick.clamp(max=size - 1) for pick, size in wanted)
        try:
            vectors = matrix.vectors(matrix.index[torch.meshgrid(*own, indexing="ij")]).cpu()
        except NotFoundError as reason:
            raise ValueError(f"The {name} matrix cannot be read: {reason}.") from None
        target.copy_(
            vectors if torch.equal(entries, torch.arange(matrix.hidden, device="cpu")) else vectors[..., entries]
        )
        for axis, (pick, size) in enumerate(wanted):
            target.index_fill_(axis, (pick >= size).nonzero()[:, 0], torch.nan)


class MatrixDataset(xr.Dataset):
    """A Dataset whose `query` is the matrix of that name, and not xarray's method."""

    __slots__ = ()

    @property
    def query(self) -> xr.DataArray:  # type: ignore[override]
        if "query" not in self:
            raise AttributeError("query")
        return self["query"]


class _Lazy(OuterArray):
    def __init__(self, fill: Callable[[list[np.ndarray], np.ndarray], None], shape: list[int], dtype: np.dtype) -> None:
        self._fill, self.shape, self.dtype = fill, tuple(shape), dtype

    def read(self, picks: list[np.ndarray]) -> np.ndarray:
        result = np.empty([len(pick) for pick in picks], self.dtype)
        self._fill(picks, result)
        return result

    def __deepcopy__(self, _: object) -> _Lazy:
        """xarray copies arrays freely, and must not copy the model with them."""
        return self
