"""Composition scores, as in Elhage et al., "A Mathematical Framework for Transformer Circuits" (2021).

A head writes through `value @ output`, and a later one reads through `query @ key.T`, its transpose, or its own
`value @ output`. The score is |AB| / (|A| |B|) in the Frobenius norm. That norm does not see a rotation, so the outer
factor of each product shrinks to a (head_dim, head_dim) root of its Gram matrix. No (hidden, hidden) matrix is made.
"""

from typing import Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy.matrices import Matrices
from ..anatomy.models import input_device
from ..anatomy.sites import NotFoundError
from ..engine.kernels import linear
from ..progress import Progress, reporting
from ..room import free_memory_on, require_memory
from ..variables.names import V
from ..variables.selection import Indices
from ..variables.variable import Point
from ..weights.offload import streamer_of
from .matrices import chosen_layers, weights_origin

# What a head multiplies its input by, after the matrix through which it reads the stream.
_OTHER_FACTOR = {"query": "key", "key": "query", "value": "output"}


def composition(
    model: nn.Module,
    into: Literal["query", "key", "value"],
    *,
    sender_layers: Indices = None,
    layers: Indices = None,
    fold_norm: bool = False,
    progress: Progress = True,
) -> xr.DataArray:
    """Score how much of what each head writes is read by the queries, keys or values of each later head.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    into : "query", "key" or "value"
        The input of the later head.
    sender_layers, layers : int or list of int, optional
        The layers of the heads that write, and of those that read. By default, all that have heads.
    fold_norm : bool
        Whether the matrices take in the norms between them and the stream, as in `matrices`.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    DataArray
        (sender_layer, sender_head, layer, head), from 0 to 1, and NaN unless the sender's layer is the earlier.
        Unrelated heads score about `hidden ** -0.5`, which is the attribute `chance`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> scores = wb.composition(model, "key", layers=5, fold_norm=True)
    >>> scores.sel(layer=5, head=5).to_series().idxmax() == (4, 11)
    True
    """
    if not isinstance(into, str) or into not in _OTHER_FACTOR:
        raise ValueError(f"`into` is 'query', 'key' or 'value', not {into!r}.")
    source = Matrices(model, fold_norm)
    senders, receivers = _with_heads(source, sender_layers, "sender_layers"), _with_heads(source, layers, "layers")
    writing = [layer for layer in senders if layer < receivers[-1]]
    reading = [layer for layer in receivers if layer > senders[0]]
    factors = _Factors(source, writing, reading, into)

    sent_heads, heads = (max(map(factors.heads, own)) for own in (senders, receivers))
    scores = np.full((len(senders), sent_heads, len(receivers), heads), np.nan, np.float32)
    paths = sum(sender < layer for sender in writing for layer in reading)
    with (
        torch.autocast(factors.device.type, enabled=False),
        reporting(progress, "composition", paths or None) as advance,
    ):
        written = [factors.reduced("output", "value", layer) for layer in writing]
        for layer in reading:
            read = factors.reduced(into, _OTHER_FACTOR[into], layer)
            for row, own in enumerate(written[: sum(sender < layer for sender in writing)]):
                scores[row, : len(own), receivers.index(layer), : len(read)] = _norms_of_products(own, read)
                advance(1)
    coords = {"sender_layer": senders, "sender_head": range(sent_heads), "layer": receivers, "head": range(heads)}
    attrs = weights_origin(source) | {"into": into, "chance": factors.hidden**-0.5}
    return xr.DataArray(scores, coords, list(coords), f"{into}_composition", attrs)


def _with_heads(source: Matrices, layers: Indices, what: str) -> list[int]:
    anatomy, chosen = source.anatomy, chosen_layers(source, layers, what)
    having = anatomy.layers(V.ATTN_WEIGHTED_VALUES)
    if not having:
        raise ValueError(f"This model has no heads to compose: {anatomy.why_missing(V.ATTN_WEIGHTED_VALUES)}.")
    if layers is not None and (lacking := [layer for layer in chosen if layer not in having]):
        raise ValueError(f"Layer {lacking[0]} has no heads. Layers {list(having)} have some.")
    return [layer for layer in chosen if layer in having]


class _Factors:
    """The matrices of heads. All that are needed are looked up first, so that a refusal comes before any work."""

    def __init__(self, source: Matrices, writing: list[int], reading: list[int], into: str) -> None:
        needed = [(name, layer) for layer in writing for name in ("output", "value")]
        needed += [(name, layer) for layer in reading for name in (into, _OTHER_FACTOR[into])]
        self._anatomy, self._matrices = source.anatomy, {}
        for name, layer in dict.fromkeys(needed):
            try:
                self._matrices[name, layer] = source.find(name, layer)
            except NotFoundError as reason:
                raise ValueError(f"Composition needs the {name} matrix of layer {layer}, but {reason}.") from None
        (self.hidden,) = self._anatomy.widths[Point(V.POST_POS_EMBEDDINGS)]
        held = 4 * self.hidden * sum(self._matrices["output", layer].index.numel() for layer in writing)
        self.device = input_device(source.model)
        if streamer_of(source.model) is not None or 2 * held > free_memory_on(self.device):
            self.device = torch.device("cpu")
        if self.device.type == "cpu":
            require_memory(held, "What the senders write", "Pass fewer sender_layers at a time.")

    def heads(self, layer: int) -> int:
        return self._anatomy.widths[Point(V.ATTN_WEIGHTED_VALUES, layer)][0]

    def reduced(self, at_stream: str, other: str, layer: int) -> Tensor:
        """(head, head_dim, hidden): each head's product of two matrices, rotated into few rows, and of norm 1."""
        inner, outer = (self._vectors(name, layer) for name in (at_stream, other))
        roots = _roots((outer @ outer.mT).cpu().double()).to(inner.dtype).to(self.device)
        heads = self.heads(layer)
        roots, inner = (x if len(x) == heads else x.repeat_interleave(heads // len(x), 0) for x in (roots, inner))
        product = roots @ inner
        size = torch.linalg.vector_norm(product, dim=(1, 2), keepdim=True)
        return product.div_(size.where(size > 0, 1))

    def _vectors(self, name: str, layer: int) -> Tensor:
        matrix = self._matrices[name, layer]
        try:
            return matrix.vectors(matrix.index).to(self.device)
        except NotFoundError as reason:
            raise ValueError(f"The {name} matrix of layer {layer} cannot be read: {reason}.") from None


def _roots(grams: Tensor) -> Tensor:
    """Matrices R with R.T @ R = gram. Cholesky's is the quicker way, but it fails on a head of less than full rank."""
    lower, failures = torch.linalg.cholesky_ex(grams)
    for head in failures.nonzero()[:, 0].tolist():
        if grams[head].isfinite().all():
            values, vectors = torch.linalg.eigh(grams[head])
            lower[head] = vectors * values.clamp(min=0).sqrt()
        else:
            lower[head] = torch.nan
    return lower.mT


def _norms_of_products(written: Tensor, read: Tensor) -> np.ndarray:
    """(sender, receiver), from one product for all the heads of two layers."""
    products = linear(written.flatten(0, 1), read.flatten(0, 1)).view(*written.shape[:2], *read.shape[:2])
    return products.square_().sum(1).sum(-1).sqrt().cpu().numpy()
