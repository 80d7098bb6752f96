"""Edges in the form of `wb.edge_attribution`, without a model."""

import numpy as np
import xarray as xr


def made_up_edges(layers, heads, group=1, dictionaries=None, seed=0):
    """`dictionaries` maps a layer to the name and the features of a dictionary of the stream after it."""
    senders, ends = ["embed"], []

    def receive(*receivers):
        ends.extend((sender, receiver) for receiver in receivers for sender in senders)

    for layer in range(layers):
        counts = {"q": heads, "k": heads // group, "v": heads // group}
        receive(*(f"head {layer}.{head} {part}" for part, count in counts.items() for head in range(count)))
        senders += [f"head {layer}.{head}" for head in range(heads)]
        receive(f"mlp {layer}")
        senders.append(f"mlp {layer}")
        if layer in (dictionaries or {}):
            name, features = dictionaries[layer]
            receive(*(nodes := [*(f"feature {name} {feature}" for feature in features), f"error {name}"]))
            senders = nodes
    receive("logits")
    scores = np.random.default_rng(seed).standard_t(2, len(ends)).astype(np.float32)
    coords = {name: ("edge", list(x)) for name, x in zip(("sender", "receiver"), zip(*ends, strict=True), strict=True)}
    return xr.DataArray(scores, coords, "edge", "logit_diff", {"group_size": group})


def pairs_of(edges):
    return list(zip(edges["sender"].values.tolist(), edges["receiver"].values.tolist(), strict=True))
