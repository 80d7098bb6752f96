"""A capture as the source of the values that an ablation puts in: its means, or another sample's values."""

import functools
from collections import Counter

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..store.selection import LENGTH
from ..variables.variable import Variable
from .context import HookContext

_FAR = 1 << 32  # beyond any position
_ROWS_AT_ONCE = 8192
_COORDINATES = ("layer", "sample", "position", "token_id", LENGTH)


class Reference:
    """One variable of a capture, or of any selection of its rows. It is read only as far as it is needed."""

    def __init__(self, capture: xr.Dataset | xr.DataArray, variable: Variable, seed: int) -> None:
        if variable.has_keys:
            raise ValueError(
                f"{variable} has an axis of keys, which differs from sample to sample. Only method='zero' applies."
            )
        if isinstance(capture, xr.Dataset) and variable not in capture:
            raise ValueError(f"The reference holds {list(capture)}, and not {variable}. Capture that variable.")
        values = capture[variable] if isinstance(capture, xr.Dataset) else capture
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

    @property
    def has_only_first_tokens(self) -> bool:
        return bool(self._is_first.all())

    def means(self, layer: int | None) -> tuple[Tensor, Tensor]:
        """The mean of the first tokens, and that of the others. Where the reference lacks one kind, both are alike."""
        if layer not in self._means:
            values = self._at(layer)
            kinds = [rows for rows in map(np.flatnonzero, (self._is_first, ~self._is_first)) if len(rows)]
            means = [torch.tensor(_mean(values, rows)) for rows in kinds]
            self._means[layer] = means[0], means[-1]
        return self._means[layer]

    def of_donors(self, ctx: HookContext) -> Tensor:
        """(batch, position, ...): for each token, the value at its position in another sample."""
        numbers, inverse = np.unique(ctx.tokens.on_host.samples, return_inverse=True)
        chosen = np.array([self._donors.choose(number, ctx.tokens.prompt_of(number)) for number in numbers.tolist()])
        positions = ctx.tokens.on_host.positions
        rows = self._donors.rows(chosen[inverse], positions[:, :-1] if ctx.variable.looks_ahead else positions)
        return torch.tensor(self._at(ctx.layer).isel(token=rows.ravel()).values).unflatten(0, rows.shape)

    @functools.cached_property
    def _donors(self) -> _Donors:
        return _Donors(self.values, self.seed)

    def _at(self, layer: int | None) -> xr.DataArray:
        values = self.values
        if "layer" in values.coords and layer not in np.atleast_1d(values["layer"]):
            raise ValueError(f"The reference has layers {values['layer'].values.tolist()}, and not layer {layer}.")
        return values.sel(layer=layer) if "layer" in values.dims else values


def _mean(values: xr.DataArray, rows: np.ndarray) -> np.ndarray:
    """In bounded memory. NaN, as in the loss of a last token, does not count."""
    total = count = np.zeros(values.shape[1:])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = values.isel(token=rows[start : start + _ROWS_AT_ONCE]).values
        total, count = total + np.nansum(block, 0, float), count + (~np.isnan(block)).sum(0)
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)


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
        return self._by_place[np.maximum(latest, self._starts[donors])]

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
