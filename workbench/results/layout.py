"""The one data layout: which variables are wanted, and the Dataset that their values go into."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import nn

from ..anatomy import anatomy_of
from ..anatomy.models import float_size
from ..anatomy.places import sites_of
from ..anatomy.sites import DerivedSite, Sites
from ..hooks.edits import Edit
from ..hooks.wiring import Wiring
from ..inputs.token_text import TokenTexts
from ..store.selection import LENGTH
from ..variables.names import V, as_variable
from ..variables.selection import Indices, Positions, in_range, integers
from ..variables.variable import Layers, Point, Variable
from .labels import check_label_names

GRADIENT = "_grad"
EDITED = "edited"
_COORDINATES = {"layer", "token", "sample", "position", "token_id", "token_text", "generated", "prompt", LENGTH}


class Layout:
    """`layers` applies to the variables inside the blocks that are not tied to a layer; None means all that have each.

    `points` are those of the result, and `sites` those that a pass must read for it.
    """

    def __init__(self, model: nn.Module, variables: str | Iterable[str], layers: Indices) -> None:
        names = variables if isinstance(variables, Iterable) and not isinstance(variables, str) else [variables]
        self.variables = _distinct(names)
        self.points = self.sites = _points(model, self.variables, integers(layers, "layers"))
        self.layers = sorted({point.layer for point in self.points if point.layer is not None})
        self.anatomy = anatomy_of(model)
        self.token_texts = TokenTexts(getattr(model, "tokenizer", None))
        self.is_float64 = float_size(model) == 8
        self.has_lengths = True  # a store of format 1 has none, and goes on without
        self.edited: list[Positions] = []  # of each edit that holds
        self.attrs = {point.variable: _attrs(point) for point in self.points if point.variable.is_derived}
        # A dim has one size in a Dataset, so each is as wide as its widest use.
        self.sizes: dict[str, int] = {}
        for point in self.points:
            for dim, size in zip(point.variable.dims or (), self.anatomy.widths_of(point) or (), strict=True):
                self.sizes[dim] = max(self.sizes.get(dim, 0), size)

    @property
    def sparse(self) -> list[Point]:
        return [point for point in self.points if point.variable.is_sparse]

    @property
    def has_keys(self) -> bool:
        return "key" in self.sizes

    def mark_edits(self, wiring: Wiring, with_gradients: bool = False) -> None:
        """Have the result say which tokens these edits select. What a user's function changes is not known.

        A sparse variable that no hook touches needs no place in the pass. Its source is read there, which is smaller,
        and only the tokens that are kept are encoded.
        """
        hooks = [hook for _, hook in wiring.hooks()]
        self.edited = list(dict.fromkeys(hook.selection.positions for hook in hooks if isinstance(hook, Edit)))
        hooked, self.sites = {hook.variable for hook in hooks}, {}
        for point, site in self.points.items():
            is_needed = with_gradients or point.variable in hooked or not point.variable.is_sparse
            if isinstance(site, DerivedSite) and not is_needed:
                point, site = point.source, dict(site.parts)[point.source]
            self.sites[point] = site

    def check_labels(self, names: Collection[Any]) -> None:
        taken = _COORDINATES | {dim for variable in (*V, *self.variables) for dim in variable.dims or ()}
        for variable in self.attrs:  # the user has named these
            if variable in taken | {EDITED} or variable in (f"{other}{GRADIENT}" for other in self.variables):
                raise ValueError(f"{str(variable)!r} is the name of a coordinate, dim or gradient. Pass another name=.")
        taken |= {f"{variable}{suffix}" for variable in self.variables for suffix in ("", GRADIENT)}
        dims = {name for name in names for variable in self.variables if str(name).startswith(f"{variable}_dim")}
        check_label_names(names, taken | dims)

    def values_per_token(self, keys: int) -> int:
        """How many numbers one row of the result holds. A sparse variable counts as its source."""
        sparse = sum(math.prod(self.anatomy.widths.get(point.source, (self._stream,))) for point in self.sparse)
        return sparse + self.dense_values(keys)

    def dense_values(self, keys: int, of_sparse_too: bool = False) -> int:
        """The same for the variables that are held dense. A module path counts as one stream."""
        sizes, total = self.sizes | {"key": keys}, 0
        for variable in (each for each in self.variables if of_sparse_too or not each.is_sparse):
            width = self._stream if variable.dims is None else math.prod(sizes[dim] for dim in variable.dims)
            total += width * (len(self.layers) if variable.is_in_blocks else 1)
        return total

    @property
    def _stream(self) -> int:
        return self.anatomy.widths.get(Point(V.POST_POS_EMBEDDINGS), (1024,))[0]


def _distinct(names: Iterable[str]) -> list[Variable]:
    by_name: dict[str, Variable] = {}
    for variable in map(as_variable, names):
        if (first := by_name.setdefault(str(variable), variable)) is not variable and (
            first.fingerprint() != variable.fingerprint()
        ):
            raise ValueError(f"Two variables are both named {str(variable)!r}. Give one of them another name=.")
    if not by_name:
        raise ValueError("No variable is named. Ask for one, such as 'post_mlp'.")
    return list(by_name.values())


def _points(model: nn.Module, variables: Sequence[Variable], layers: Layers) -> Sites:
    """If no variable has a choice of layers, they can only be those that are there anyway."""
    free = [variable for variable in variables if variable.is_in_blocks and not variable.is_derived]
    tied = [variable for variable in variables if variable.is_in_blocks and variable.is_derived]
    points: Sites = {}
    for variable in variables:
        points |= sites_of(model, variable, layers if variable in free or not (free or tied) else None)
    if tied and not free and layers is not None:
        own = sorted({point.layer for point in points if point.layer is not None})
        if own != sorted(set(in_range(layers, len(anatomy_of(model).blocks), "layer"))):
            raise ValueError(f"The layers of {', '.join(tied)} are {own}, so `layers` cannot be {list(layers)}.")
    return points


def _attrs(point: Point) -> dict[str, Any]:
    """A result is as wide as its widest variable and has the layers of all, so each says which part is its own."""
    place = {} if point.layer is None else {"layer": point.layer}
    return point.variable.attrs | place | {"width": math.prod(point.variable.shape or ())}
