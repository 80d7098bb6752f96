"""The one data layout: which variables are wanted, and the Dataset that their values go into."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from .. import store
from ..anatomy import anatomy_of
from ..anatomy.places import sites_of
from ..anatomy.sites import Site
from ..inputs.samples import Sample
from ..inputs.token_text import TokenTexts
from ..prompts.labels import exact_array
from ..store.selection import LENGTH
from ..variables.names import DIMS, IN_BLOCKS, SCORES, Point, V, variable_name
from ..variables.selection import Indices, integers

GRADIENT = "_grad"
_NUMBERED = ("head", "kv_head", "neuron", "expert")  # so that a selection keeps their numbers
_COORDINATES = {"layer", "token", "sample", "position", "token_id", "token_text", "generated", "prompt", LENGTH}


class Layout:
    """`layers` applies to the variables inside the blocks; None means all that have each."""

    def __init__(self, model: nn.Module, variables: str | Iterable[str], layers: Indices) -> None:
        names = variables if isinstance(variables, Iterable) and not isinstance(variables, str) else [variables]
        self.variables = list(dict.fromkeys(map(variable_name, names)))
        if not self.variables:
            raise ValueError("No variable is named. Ask for one, such as 'post_mlp'.")
        chosen, any_in_blocks = integers(layers, "layers"), not set(self.variables).isdisjoint(IN_BLOCKS)
        self.sites: dict[Point, Site] = {}
        for variable in self.variables:
            self.sites |= sites_of(model, variable, chosen if variable in IN_BLOCKS or not any_in_blocks else None)
        self.layers = sorted({point.layer for point in self.sites if point.layer is not None})
        self.anatomy = anatomy_of(model)
        self.token_texts = TokenTexts(getattr(model, "tokenizer", None))
        self.has_lengths = True  # a store of format 1 has none, and goes on without
        # A dim has one size in a Dataset, so each is as wide as its widest use.
        self.sizes: dict[str, int] = {}
        for point in self.sites:
            for dim, size in zip(DIMS.get(point.variable, ()), self.anatomy.widths.get(point, ()), strict=True):
                self.sizes[dim] = max(self.sizes.get(dim, 0), size)

    @property
    def has_keys(self) -> bool:
        return "key" in self.sizes

    def check_labels(self, names: Iterable[Any]) -> None:
        taken = _COORDINATES | {dim for dims in DIMS.values() for dim in dims}
        taken |= {f"{variable}{suffix}" for variable in self.variables for suffix in ("", GRADIENT)}
        for name in names:
            if not isinstance(name, str) or not name:
                raise TypeError(f"A label's name is a text, not {name!r}.")
            if name in taken or any(name.startswith(f"{variable}_dim") for variable in self.variables):
                raise ValueError(
                    f"The result has a {name!r} of its own. Give the label another name. If it is a table's "
                    f"column, rename it in the file or with .rename(columns={{{name!r}: 'my_{name}'}}), or drop it."
                )

    def values_per_token(self, keys: int) -> int:
        """How many numbers one row of the result holds. A module path counts as one stream."""
        sizes = self.sizes | {"key": keys}
        stream = self.anatomy.widths.get(Point(V.POST_POS_EMBEDDINGS), (1024,))[0]
        widths = [
            int(np.prod([sizes[dim] for dim in DIMS[name]])) if name in DIMS else stream for name in self.variables
        ]
        return sum(
            width * (len(self.layers) if name in IN_BLOCKS else 1)
            for name, width in zip(self.variables, widths, strict=True)
        )


class Table:
    """The values of some samples, filled in as they are computed. Without `positions`, a sample has one row."""

    def __init__(self, layout: Layout, samples: Sequence[Sample], positions: Sequence[np.ndarray] | None) -> None:
        self.layout, self.samples, self.positions = layout, samples, positions
        self.counts = [1] * len(samples) if positions is None else list(map(len, positions))
        self.starts = np.cumsum([0, *self.counts])
        self._row_dim = "sample" if positions is None else "token"
        self._sizes = layout.sizes | {"key": max(len(sample.ids) for sample in samples)}
        self._arrays: dict[str, xr.Variable] = {}

    def put(self, point: Point, rows: np.ndarray, values: Tensor, suffix: str = "") -> None:
        """Set these rows to (rows, ...) values."""
        if point.variable == V.POST_MASK_ATTN_WEIGHTS and not suffix:
            values = values.where(values > torch.finfo(values.dtype).min / 2, -torch.inf)
        name = f"{point.variable}{suffix}"
        if name not in self._arrays:
            self._arrays[name] = self._blank(point.variable, values, suffix)
        array = torch.from_numpy(self._arrays[name].values)
        if point.layer is not None:
            array = array[self.layout.layers.index(point.layer)]
        if not isinstance(point.variable, V) and array.shape[1:] != values.shape[1:]:
            raise ValueError(
                f"The shape of {point} changes with the sample, so it cannot be captured. Read it with a Hook."
            )
        corner = array[(slice(None), *map(slice, values.shape[1:]))]
        corner.index_copy_(0, torch.from_numpy(rows), values.to("cpu", array.dtype))

    def _blank(self, variable: str, values: Tensor, suffix: str) -> xr.Variable:
        layout = self.layout
        dims = DIMS.get(variable, tuple(f"{variable}_dim{axis}" for axis in range(values.ndim - 1)))
        shape = tuple(self._sizes[dim] for dim in dims) if variable in DIMS else tuple(values.shape[1:])
        leading = {"layer": len(layout.layers)} if variable in IN_BLOCKS else {}
        leading[self._row_dim] = self.starts[-1]
        array = np.empty((*leading.values(), *shape), np.float64 if values.dtype == torch.float64 else np.float32)
        past_end = 0.0 if variable == V.ATTN_PROBS and not suffix else np.nan
        parts = zip(layout.layers, array, strict=True) if "layer" in leading else [(None, array)]
        for layer, part in parts:
            width = (
                layout.anatomy.widths[Point(variable, layer)]
                if variable in DIMS and Point(variable, layer) in layout.sites
                else None
            )
            if variable in SCORES and width is not None:
                part[:, : width[0]], part[:, width[0] :] = past_end, np.nan
            elif variable in DIMS and width != shape:
                part[...] = np.nan
        return xr.Variable((*leading, *dims), array, {"past_end": past_end} if variable in SCORES else None)

    def dataset(self, **token_coordinates: np.ndarray) -> xr.Dataset:
        columns = {"sample": np.repeat([sample.number for sample in self.samples], self.counts)}
        if self.layout.has_lengths:
            columns[LENGTH] = np.repeat([len(sample.ids) for sample in self.samples], self.counts)
        if self.positions is not None:
            ids = np.concatenate([sample.ids[at] for sample, at in zip(self.samples, self.positions, strict=True)])
            columns |= {
                "position": np.concatenate(self.positions),
                "token_id": ids,
                "token_text": self.layout.token_texts(ids),
            }
        for name in self.samples[0].labels:
            columns[name] = np.repeat(label_values(name, [sample.labels[name] for sample in self.samples]), self.counts)
        coords = {name: store.label_variable(self._row_dim, x) for name, x in (columns | token_coordinates).items()}
        numbered: dict[str, Any] = {"layer": self.layout.layers} if self.layout.layers else {}
        numbered |= {dim: np.arange(size) for dim, size in self.layout.sizes.items() if dim in _NUMBERED}
        names = [f"{variable}{suffix}" for suffix in ("", GRADIENT) for variable in self.layout.variables]
        return xr.Dataset({name: self._arrays[name] for name in names if name in self._arrays}, numbered | coords)


def label_values(name: str, values: list[Any]) -> np.ndarray:
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) == len(values):
        return np.array(values, object)
    if texts:
        number = next(value for value in values if not isinstance(value, str))
        raise TypeError(
            f"The label {name!r} mixes text and numbers, such as {texts[0]!r} and {number!r}. Use one kind."
        )
    return exact_array(values)
