"""Models written as plain torch modules, in the ways that people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids

IDS = random_ids(2, 6)


class Block(nn.Module):
    def __init__(self, style, seen):
        super().__init__()
        self.style, self.seen = style, seen
        self.qkv, self.out, self.mix = nn.Linear(16, 48), nn.Linear(16, 16), nn.Parameter(torch.randn(32, 32))
        self.mha = nn.MultiheadAttention(16, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16))

    def attend(self, x):
        n = x.shape[1]
        if self.style == "mixer":
            return self.out(self.mix[:n, :n] @ x)
        if self.style == "module":
            return self.mha(x, x, x)[0]
        q, k, v = (part.unflatten(-1, (4, 4)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        if self.style == "fused":
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-1, -2) if self.style == "spelled" else torch.einsum("bhkc,bhqc->bhqk", k, q)
            z = scores.masked_fill(torch.ones(n, n).triu(1).bool(), -torch.inf).softmax(-1) @ v
        self.seen |= {"query_states": q, "key_states": k, "value_states": v, "attn_weighted_values": z}
        return self.out(z.transpose(1, 2).flatten(2))

    def forward(self, x):
        self.seen["pre_attn"] = F.rms_norm(x, (16,))
        self.seen["attn_residual"] = self.attend(self.seen["pre_attn"])
        x = x + self.seen["attn_residual"]
        if self.style == "mixer":
            return x
        self.seen["pre_mlp"] = F.rms_norm(x, (16,))
        return x + self.mlp(self.seen["pre_mlp"])


class Model(nn.Module):
    def __init__(self, style, seen):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 16), nn.Linear(16, 128)
        self.blocks = nn.ModuleList(Block(style, seen) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x), None


@pytest.mark.parametrize("style", ["fused", "spelled", "einsum", "module", "mixer"])
@torch.no_grad()
def test_what_is_offered_is_the_right_tensor(style):
    seen = {}
    model = Model(style, seen)
    variables = wb.describe(model).variables
    logits, expected = model(IDS)[0], dict(seen)
    assert ("query_states" in variables) == ("key_states" in variables) == (style in ("fused", "spelled"))
    assert ("mlp_residual" in variables) == (style != "mixer")
    assert {"pre_attn", "attn_residual", "logits"} <= set(variables)
    for name in expected.keys() & set(variables):
        x = expected[name].transpose(1, 2) if expected[name].ndim == 4 else expected[name]
        close(wb.capture(model, IDS, name, layers=1)[name][0], x.flatten(0, 1))
    close(wb.capture(model, IDS, "logits")["logits"], logits.flatten(0, 1))
