"""The features that are active at a token of a generation, and the hook that steers by one of them."""

from __future__ import annotations  # evaluating those of a class would import torch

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


def steer_by(shelf: FeatureShelf, hooks: HookList, dictionary: wb.Features, number: int, value: float) -> None:
    """Add a hook that starts at about this strength. If the list has one for the feature, it is switched on."""
    own = shelf.input(dictionary)
    for entry in hooks.entries:
        if isinstance(call := entry.call, Call) and call.args[:1] == (own,) and call.kwargs["features"] == [number]:
            entry.is_on = True
            return hooks.add(entry, entry)
    label = shelf.label(dictionary, number)
    call = Call("steer", own, features=[number], strength=float(f"{value:.2g}"))
    hooks.add(Entry("steer", str(dictionary), None, call, f"feature {number}" + f" ({label})" * bool(label), form=None))
