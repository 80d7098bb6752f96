"""Capture in the token loop: each pass keeps its values, and each text notes where those of its tokens lie."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from scipy.sparse import csr_array, vstack
from torch import Tensor

from ..anatomy.sites import Sites
from ..hooks.passes import LOSS
from ..inputs.samples import Sample
from ..results.layout import Layout
from ..results.table import Table
from ..transfers import to_host
from ..variables.names import V
from ..variables.variable import Point, Shape, Variable
from .continuation import Continuation


class Recording:
    """The values of one pass over a batch of this `shape`, which had so many `keys` if its cache may drop some."""

    def __init__(self, shape: Shape, token_axes: Mapping[str, int], keys: int = 0) -> None:
        self.values: dict[Point, Tensor] = {}
        self.active: Mapping[Point, csr_array] = {}
        self.count = math.prod(shape)  # of tokens
        self._shape, self._token_axes, self._keys = shape, token_axes, keys

    def keep(self, point: Point, x: Tensor) -> None:
        if point in self.values:
            raise ValueError(f"{point} runs more than once in a pass, so a token has no one value there. Use a Hook.")
        self.values[point] = x.clone()  # the model may go on to write over it

    def rows(self, point: Point) -> Tensor:
        """The values as (token, ...), with any keys at their positions."""
        if (x := self.values.get(point)) is None:
            raise ValueError(f"{point} cannot be captured: the model ran without computing it.")
        if self._keys > x.shape[-1] and point.variable.has_keys:
            x = F.pad(x, (self._keys - x.shape[-1], 0), value=unseen(point.variable))
        if self._shape[1] == 1 and point.variable.dims:  # most passes are of one token a row
            return x.squeeze(point.variable.token_axis)
        return point.variable.to_rows(x, self._shape, self._token_axes)

    def to_host(self) -> None:
        """From now on, a sparse variable is in `active`, and no longer in `values`."""
        self.values = to_host(self.values)
        self.active = {point: csr_array(self.rows(point).numpy()) for point in self.values if point.variable.is_sparse}
        self.values = {point: x for point, x in self.values.items() if point not in self.active}


def recorded_sites(layouts: Iterable[Layout | None]) -> Sites:
    """A token's loss needs the next token, so it comes from the scores instead."""
    return {point: site for each in layouts if each for point, site in each.sites.items() if point != LOSS}


def unseen(variable: Variable) -> float:
    """What a capture holds for a key that did not exist yet, or had left the cache."""
    return -torch.inf if variable == V.POST_MASK_ATTN_WEIGHTS else variable.past_end


def dataset_of(texts: Sequence[Continuation], numbers: Iterable[int] | None = None) -> xr.Dataset:
    """The activations of finished texts that have one layout, as the samples `numbers`, by default from 0."""
    layout = texts[0].layout
    assert layout is not None
    sequences = Sequences(layout, [(text.prompt, np.array(text.new, np.int64)) for text in texts], numbers)
    records = [record for text in texts for record in text.records]
    passes = list(dict.fromkeys(recording for recording, _, _ in records))
    rows, keys = np.arange(sequences.table.starts[-1]), torch.tensor([keys for _, _, keys in records], device="cpu")
    starts = dict(zip(passes, np.cumsum([0, *(each.count for each in passes)]).tolist(), strict=False))
    index = torch.tensor([starts[recording] + place for recording, place, _ in records], device="cpu")
    for point in recorded_sites([layout]):
        if point.variable.is_sparse:
            matrix = vstack([recording.active[point] for recording in passes], "csr")
            sequences.table.sparse[point].put_matrix(rows, matrix[index.numpy()])
            continue
        parts = [recording.rows(point) for recording in passes]
        has_keys = point.variable.has_keys
        values = _with_equal_keys(parts, max(len(text.ids) for text in texts)) if has_keys else torch.cat(parts)
        values = (
            values if torch.equal(index, torch.arange(len(values), device="cpu")) else values.index_select(0, index)
        )
        if has_keys:
            values.masked_fill_(
                torch.arange(values.shape[-1], device="cpu") >= keys[:, None, None], unseen(point.variable)
            )
        sequences.table.put(point, rows, values)
    if LOSS in layout.sites:
        scores = ([*(-score.log_prob for score in text.prompt_scores + text.scores), np.nan] for text in texts)
        dtype = torch.float64 if layout.is_float64 else torch.float32
        sequences.table.put(
            LOSS, rows, torch.tensor([loss for own in scores for loss in own], dtype=dtype, device="cpu")
        )
    return sequences.dataset()


def _with_equal_keys(parts: list[Tensor], keys: int) -> Tensor:
    joined, top = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1], keys), 0
    for part in parts:
        joined[top : (top := top + len(part)), :, : part.shape[-1]] = part[..., :keys]
    return joined


class Sequences:
    """A table for all the tokens of some prompts, each with its new tokens."""

    def __init__(
        self, layout: Layout, results: Sequence[tuple[Sample, np.ndarray]], numbers: Iterable[int] | None
    ) -> None:
        self._results, self._prompts = results, [prompt for prompt, _ in results]
        self.samples = [
            Sample(number, np.concatenate([prompt.ids, new]), prompt.labels)
            for number, (prompt, new) in zip(range(len(results)) if numbers is None else numbers, results, strict=False)
        ]
        self.table = Table(layout, self.samples, [np.arange(len(sample.ids)) for sample in self.samples])

    def dataset(self) -> xr.Dataset:
        pairs = zip(self.samples, self._prompts, strict=True)
        return self.table.dataset(
            (prompt.row.followed_by(new) for prompt, new in self._results),
            generated=np.concatenate([np.arange(len(sample.ids)) >= len(prompt.ids) for sample, prompt in pairs]),
            prompt=np.repeat([prompt.number for prompt in self._prompts], self.table.counts),
        )
