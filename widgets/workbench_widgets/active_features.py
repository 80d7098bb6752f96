"""The features that are active at a token of a generation, and the hooks that steer by one or ablate it."""

from __future__ import annotations  # evaluating those of a class would import torch

from collections.abc import Callable

import numpy as np
import xarray as xr

import workbench as wb

from .calls import Call
from .feature_cards import card, feature_row
from .feature_shelf import FeatureShelf
from .hook_list import Entry, HookList
from .markup import Node, button, node

_AT_FIRST, _MOST = 9, 300


def active_features(shelf: FeatureShelf, acts: xr.Dataset, at: int, shows_all: bool) -> list[Node]:
    """A card for each dictionary, with the largest features first. Its actions are "feature", "steer" and "more"."""
    cards = []
    for dictionary in shelf.dictionaries:
        array = acts[dictionary.name].isel(token=at)
        values = (array.sel(layer=dictionary.layer) if "layer" in array.dims else array).values
        active, rows = np.argsort(-np.nan_to_num(values), kind="stable")[: (values > 0).sum()], []
        for number in active[: _MOST if shows_all else _AT_FIRST].tolist():
            value = float(values[number])
            entry = feature_row(number, shelf.summary(dictionary, number), f"{value:.3g}")
            steer = button("Steer", "steer", dictionary.name, number, value, aria_label=f"Steer by {number}")
            rows.append(node("div", entry | {"action": ["feature", dictionary.name, number]}, steer))
        more = button("Show fewer" if shows_all else "Show more", "more") if len(active) > _AT_FIRST else None
        title = f"{len(active):,} feature{'s' * (len(active) != 1)} of {dictionary.name} at this token"
        cards.append(card(title, node("div.wb-active", *rows), more))
    return cards


def steer_by(
    shelf: FeatureShelf,
    hooks: HookList,
    dictionary: wb.Features,
    number: int,
    value: float,
    on_strength: Callable[[], None],
) -> None:
    """Add a hook that starts at about this strength. If the list has one for the feature, it is switched on."""
    call = Call("steer", shelf.input(dictionary), features=[number], strength=float(f"{value:.2g}"))
    wanted = _entry(shelf, dictionary, call)
    entry = next((each for each in hooks.entries if _aim(each) == _aim(wanted)), wanted)
    entry.is_on, entry.on_strength = True, on_strength
    hooks.add(entry, entry)


def feature_ablation(shelf: FeatureShelf, dictionary: wb.Features, number: int) -> Entry:
    return _entry(shelf, dictionary, Call("ablate", shelf.input(dictionary), features=[number]))


def _entry(shelf: FeatureShelf, dictionary: wb.Features, call: Call) -> Entry:
    (number,) = call.kwargs["features"]
    label = shelf.label(dictionary, number)
    return Entry(
        call.function, str(dictionary), None, call, f"feature {number}" + f" ({label})" * bool(label), form=None
    )


def _aim(entry: Entry) -> tuple[object, ...]:
    """What a hook does, and to which features."""
    return entry.action, entry.variable, isinstance(entry.call, Call) and entry.call.kwargs.get("features")
