"""The map of a model's variables and layers, on which a click places a hook."""

from collections.abc import Collection, Sequence
from typing import Any

from .hook_list import Entry
from .markup import Node, button, table


def model_map(description: Any, entries: Sequence[Entry], variable: str, layers: Collection[int] | None) -> Node:
    """`variable` is chosen, in `layers` or with None in all. A click's action is "place", a variable and a layer."""
    layers_of = {str(name): own for name, own in description.layers.items()}
    every = sorted({layer for own in layers_of.values() for layer in own})

    def cell(name: str, layer: int) -> Node | None:
        if layer not in layers_of[name]:
            return None
        hooked = [entry for entry in entries if entry.variable == name and layer in (entry.layers or every)]
        label, is_chosen = f"{name}, layer {layer}", name == variable and (layers is None or layer in layers)
        tip = "\n".join([label, *(entry.label for entry in hooked)])
        options = {"aria_label": label, "aria_pressed": is_chosen, "tip": tip}
        return button("•" * bool(hooked), "place", name, layer, style="wb-place", **options)

    def heading(name: str) -> Node:
        sizes = ", ".join(f"{dim} {size or ''}".strip() for dim, size in description.dims[name].items())
        return button(name, "place", name, None, aria_pressed=name == variable, tip=sizes)

    rows = ([heading(name), *(cell(name, layer) for layer in every)] for name in layers_of)
    return table(["layer", *every], rows, "wb-map")
