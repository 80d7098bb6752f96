"""A capture as the source of the values that an ablation puts in: its means, or the values of one of its samples."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..store.accessor import WorkbenchAccessor
from ..store.samples import find
from ..store.selection import LENGTH
from ..variables.variable import Variable

_FAR = 1 << 32  # beyond any position
_ROWS_AT_ONCE, _SPARSE_ROWS_AT_ONCE = 2048, 65_536
_COORDINATES = ("layer", "sample", "position", "token_id", LENGTH)


def variable_in(capture: xr.Dataset | xr.DataArray, variable: Variable, what: str) -> xr.DataArray:
    if isinstance(capture, xr.DataArray):
        theirs = capture.attrs.get("dictionary")
        if theirs is not None and variable.attrs.get("dictionary", theirs) != theirs:
            raise ValueError(f"{what} holds the features of another dictionary than {variable}, or of other weights.")
        return capture
    if not isinstance(capture, xr.Dataset):
        raise TypeError(f"{what} must be a capture, and is a {type(capture).__name__}.")
    if variable not in capture:
        raise ValueError(
            f"{what} holds {list(map(str, capture))}, and not {variable}. Capture it, or pass one of those."
        )
    return variable_in(capture[str(variable)], variable, what)


class Reference:
    """One variable of a capture, or of any selection of its rows. It is read only as far as it is needed."""

    def __init__(self, capture: xr.Dataset | xr.DataArray, variable: Variable, seed: int) -> None:
        values = variable_in(capture, variable, "The reference")
        if not values.sizes.get("token"):
            raise ValueError("The reference has no `token` dim, or no tokens. Capture it without pooling.")
        values = values.drop_vars([name for name in values.coords if name not in _COORDINATES]).drop_attrs()
        self.values, self.seed = (
            values.transpose(*["layer"] * ("layer" in values.dims), "token", ...).rename(None),
            seed,
        )
        has_positions = "position" in values.coords
        self._is_first = values["position"].values == 0 if has_positions else np.zeros(values.sizes["token"], bool)
        self._means: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._means_by_position: dict[int | None, Tensor] = {}

    def require(self, coordinates: Iterable[str]) -> None:
        for name in coordinates:
            if name not in self.values.coords or self.values[name].dims != ("token",):
                raise ValueError(f"The reference lacks the coordinate {name!r} along `token`, which a capture has.")

    @property
    def has_only_first_tokens(self) -> bool:
        return bool(self._is_first.all())

    def means(self, layer: int | None) -> tuple[Tensor, Tensor]:
        """The mean of the first tokens, and that of the others. Where the reference lacks one kind, both are alike."""
        if layer not in self._means:
            kinds, groups = np.unique(~self._is_first, return_inverse=True)
            means = _means(self._at(layer), groups, len(kinds))
            self._means[layer] = means[0], means[-1]
        return self._means[layer]

    def means_by_position(self, layer: int | None) -> Tensor:
        """(position, ...), for the positions that it holds."""
        if layer not in self._means_by_position:
            values, groups = self._at(layer), self.among_positions(self.values["position"].values)
            means = _means(values, groups, len(self._positions))
            self._means_by_position[layer] = means if values.dtype == np.float64 else means.float()
        return self._means_by_position[layer]

    def among_positions(self, positions: np.ndarray) -> np.ndarray:
        """The row of each in `means_by_position`, or -1."""
        return find(self._positions, positions)

    def rows_at(self, samples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The row of the token at each position of the sample with that number, or -1."""
        return find(self._places, samples * _FAR + positions)

    def lengths_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Of the samples that these rows are from, if the capture has them."""
        return self.values[LENGTH].values[rows] if LENGTH in self.values.coords else None

    def rows_of_donors(
        self, samples: np.ndarray, positions: np.ndarray, prompt_of: Callable[[int], np.ndarray | None]
    ) -> np.ndarray:
        """For each token, the row at its position in another sample."""
        numbers, inverse = np.unique(samples, return_inverse=True)
        chosen = np.array([self._donors.choose(number, prompt_of(number)) for number in numbers.tolist()])
        return self._donors.rows(chosen[inverse], positions)

    def read(self, layer: int | None, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The values of these rows, each once, and where each row is among them."""
        distinct, index = np.unique(rows, return_inverse=True)
        return torch.tensor(self._at(layer).isel(token=distinct).values, device="cpu"), index

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        return np.unique(self.values["position"].values)

    @functools.cached_property
    def _places(self) -> np.ndarray:
        return self.values["sample"].values.astype(np.int64) * _FAR + self.values["position"].values

    @functools.cached_property
    def _donors(self) -> _Donors:
        return _Donors(self.values, self.seed)

    def _at(self, layer: int | None) -> xr.DataArray:
        values = self.values
        if "layer" in values.coords and layer not in np.atleast_1d(values["layer"]):
            raise ValueError(f"The reference has layers {values['layer'].values.tolist()}, and not layer {layer}.")
        return values.sel(layer=layer) if "layer" in values.dims else values


def _means(values: xr.DataArray, groups: np.ndarray, count: int) -> Tensor:
    """Of the rows of each group, in bounded memory. NaN, as in the loss of a last token, does not count."""
    if values.wb.is_sparse:
        return _sparse_means(values, groups, count)
    totals, sizes = (torch.zeros(count, *values.shape[1:], dtype=torch.float64, device="cpu") for _ in range(2))
    for start in range(0, len(groups), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        block, index = torch.from_numpy(values.isel(token=rows).values.astype(float)), torch.from_numpy(groups[rows])
        is_held = ~block.isnan()
        totals.index_add_(0, index, block.where(is_held, 0))
        sizes.index_add_(0, index, is_held.double())
    return totals / sizes


def _sparse_means(values: xr.DataArray, groups: np.ndarray, count: int) -> Tensor:
    totals = np.zeros((count, values.shape[1]))
    for start in range(0, len(groups), _SPARSE_ROWS_AT_ONCE):
        part = values.isel(token=slice(start, start + _SPARSE_ROWS_AT_ONCE))
        block = WorkbenchAccessor(part).to_csr().tocoo()  # `part.wb` would make a cycle that keeps it in memory
        np.add.at(totals, (groups[start + block.row], block.col), block.data)
    return torch.from_numpy(totals / np.bincount(groups, minlength=count)[:, None])


class _Donors:
    """The samples of a reference, numbered from 0 in the order of their own numbers, in one cycle at random."""

    def __init__(self, values: xr.DataArray, seed: int) -> None:
        self._numbers, samples = np.unique(values["sample"].values, return_inverse=True)
        # A reference may hold only some positions, in any order.
        places = samples * _FAR + values["position"].values
        self._by_place = np.argsort(places)
        self._places, self._ids = places[self._by_place], values["token_id"].values[self._by_place]
        self._starts = np.searchsorted(self._places, np.arange(len(self._numbers) + 1) * _FAR)
        self._lengths = values[LENGTH].values[self._by_place] if LENGTH in values.coords else None
        self._kinds = [self._kind_of(donor) for donor in range(len(self._numbers))]
        self._alike = Counter(self._kinds)
        order = np.random.default_rng(seed).permutation(len(self._numbers))
        self._next = np.empty_like(order)
        self._next[order] = np.roll(order, 1)

    def choose(self, sample: int, ids: np.ndarray | None) -> int:
        """The next in the cycle that is not the sample itself, under this number or another."""
        count, place = len(self._numbers), int(np.searchsorted(self._numbers, sample))
        donor = place if place < count and self._numbers[place] == sample else sample % count
        for _ in range(count):
            donor = int(self._next[donor])
            if not self._is_same(donor, sample, ids):
                return donor
        raise ValueError(
            f"The reference holds no sample but sample {sample} itself, so resampling would change nothing. Capture "
            "other prompts for it, with all their tokens."
        )

    def rows(self, donors: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The reference's row for each position, or the nearest before it."""
        latest = np.searchsorted(self._places, donors * _FAR + positions, "right") - 1
        firsts = self._starts[donors]
        places = np.maximum(latest, firsts)
        return self._by_place[places]

    def _kind_of(self, donor: int) -> int:
        """Equal for samples that the reference cannot tell apart."""
        held = slice(*self._starts[donor : donor + 2])
        length = None if self._lengths is None else self._lengths[held][0]
        return hash(((self._places[held] % _FAR).tobytes(), self._ids[held].tobytes(), length))

    def _is_same(self, donor: int, sample: int, ids: np.ndarray | None) -> bool:
        has_its_number = self._numbers[donor] == sample
        if ids is None:
            return has_its_number
        held = slice(*self._starts[donor : donor + 2])
        positions, tokens = self._places[held] % _FAR, self._ids[held]
        inside = positions < len(ids)
        if not np.array_equal(tokens[inside], ids[positions[inside]]):
            return False
        # Prompts of one template have some tokens in common, so a few tell only where no other sample has them.
        has_its_length = inside.all() and (self._lengths is None or self._lengths[held][0] == len(ids))
        return has_its_number or inside.sum() == len(ids) or (has_its_length and self._alike[self._kinds[donor]] == 1)
