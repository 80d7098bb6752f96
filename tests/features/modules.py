"""Dictionaries in the styles that users bring, and what an edit of their features means, in plain torch."""

from collections import namedtuple

import torch
from torch import nn

from tests.by_hand import by_hand

WIDTH = 80
TopK = namedtuple("TopK", "top_acts top_indices pre_acts")


class Plain(nn.Module):
    def __init__(self, inputs=64, outputs=None, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder, self.decoder = nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, outputs or inputs)

    def encode(self, x):
        return self.encoder(x).relu()

    def decode(self, features):
        return self.decoder(features)

    def decode_for(self, features, x):
        """The oracle's way, with no state."""
        return self.decoder(features)


class Normalising(Plain):
    """As in SAELens, `encode` keeps each token's scale, and `decode` uses it up."""

    def encode(self, x):
        self.scale = x.norm(dim=-1, keepdim=True) / 8
        return super().encode(x / self.scale)

    def decode(self, features):
        decoded = super().decode(features) * self.scale
        del self.scale
        return decoded

    def decode_for(self, features, x):
        return self.decoder(features) * x.norm(dim=-1, keepdim=True) / 8


class Curved(Plain):
    def decode(self, features):
        return self.decoder(features).tanh()

    def decode_for(self, features, x):
        return self.decode(features)


class Paired(Plain):
    """As in sparsify, the features are their values and their indices, and only `forward` would add the skip."""

    def __init__(self, inputs=64, outputs=None, seed=0):
        super().__init__(inputs, outputs, seed)
        self.W_skip = nn.Parameter(torch.eye(outputs or inputs, inputs) / 4)

    def encode(self, x):
        scores = self.encoder(x).relu()
        return TopK(*scores.topk(30), scores)

    def decode(self, top_acts, top_indices):
        return (top_acts[..., None] * self.decoder.weight.T[top_indices]).sum(1) + self.decoder.bias

    def decode_for(self, features, x):
        return self.decoder(features) + x @ self.W_skip.T


def flat(x):
    return x.transpose(1, 2).flatten(2) if x.ndim == 4 else x


def dense(module, x):
    found = module.encode(x)
    return torch.zeros_like(found[2]).scatter(-1, found[1], found[0]) if isinstance(found, tuple) else found


def logits_by_hand(model, ids, sae, edit=lambda features: features, splices=False, at=lambda name, layer, x: x):
    """The logits when `edit` is applied to the features. `at` is called after that on each variable."""
    module, held = sae.module, {}

    def centred(x):
        return x - x.mean(-1, keepdim=True) if sae.centre else x

    def visit(name, layer, x):
        if (name, layer) == (sae.source, sae.layer):
            rows = centred(flat(x))
            features = dense(module, rows)
            held["old"], held["new"] = (module.decode_for(each, rows) for each in (features, edit(features.clone())))
        if (name, layer) == (sae.writes or sae.source, sae.layer):
            y = flat(x) + held["new"] - (centred(flat(x)) if splices else held["old"])
            x = y.unflatten(2, (x.shape[1], -1)).transpose(1, 2) if x.ndim == 4 else y
        return at(name, layer, x)

    return by_hand(model, ids, visit)[0]


def with_values(columns, values, positions=slice(None)):
    def edit(features):
        features[:, positions, columns] = values(features[:, positions, columns]) if callable(values) else values
        return features

    return edit
