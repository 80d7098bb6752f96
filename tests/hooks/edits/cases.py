"""Each kind of edit, beside what it does to one sample's stream (position, hidden) in plain torch."""

import functools
import hashlib

import numpy as np
import torch
from scipy.stats import norm
from torch import nn

import workbench as wb
from tests.tiny import random_ids

LAYER = 1
COMMON = random_ids(1, 4, seed=9)[0].tolist()
PROMPTS = [COMMON + random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([2, 5, 3, 5])]
TWINS = [random_ids(1, len(ids), 20 + seed)[0].tolist() for seed, ids in enumerate(PROMPTS)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def scrambled(bits):
    bits = np.asarray(bits, np.uint64)
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1)):
        bits = (bits ^ bits >> shift) * factor % 2**32
    return bits


def draws(variable, layer, seed, sample, length, width):
    """The noise of one sample, in unsigned integers and float64. Stores resume only while it stays as it is."""
    first, second = np.frombuffer(hashlib.sha256(f"{seed} {variable} {layer}".encode()).digest()[:8], "<u4")
    bits = scrambled(scrambled(np.arange(width)) ^ scrambled([sample ^ int(first)]))
    bits = scrambled(bits ^ scrambled(np.arange(length) ^ first.dtype.type(second))[:, None])
    return torch.tensor(norm.ppf((((bits >> 8) ^ 2**23) + 0.5) / 2**24), dtype=torch.float32)


def run_plainly(model, ids, change=lambda x: x):
    """The stream after `LAYER` and the logits, by a hook of torch's own on the block."""
    blocks, kept = next(each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == 4), []

    def hook(_, __, output):
        x = output[0] if isinstance(output, tuple) else output
        kept.append(change(x[0].clone()))
        return (kept[0][None], *output[1:]) if isinstance(output, tuple) else kept[0][None]

    with blocks[LAYER].register_forward_hook(hook):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    return kept[0], logits


def put(x, where, values):
    x[where] = values
    return x


def without(x, directions):
    directions = directions.double()
    return x - (x.double() @ torch.linalg.pinv(directions) @ directions).float()


@functools.cache
def cases_for(model):
    """By name: the edit, and a function of a sample's number, its prompt's length and its stream."""
    with torch.no_grad():
        theirs = [run_plainly(model, ids)[0] for ids in TWINS]
    means = torch.stack([torch.stack([x[at] for x in theirs if len(x) > at]).mean(0) for at in range(9)])
    twins = wb.capture(model, TWINS, "post_mlp", LAYER)
    rows, each, directions, values = normal(2, 64), normal(4, 2, 64, seed=1), normal(3, 64, seed=2), [4.0, -1, 0, 2]
    unit, where = directions[0] / directions[0].norm(), {"layers": LAYER}
    return {
        "replace: one row": (
            wb.replace("post_mlp", rows[0], positions="response", **where),
            lambda _, n, x: put(x, slice(n - 1, None), rows[0]),
        ),
        "replace: rows in turn": (
            wb.replace("post_mlp", rows, positions=[-1, 2], **where),
            lambda _, n, x: put(x, [n - 1, 2], rows),
        ),
        "replace: rows by sample": (
            wb.replace("post_mlp", each, positions=[1, 3], **where),
            lambda i, _, x: put(x, [1, 3], each[i]),
        ),
        "replace: a capture": (
            wb.replace("post_mlp", twins, positions="prompt"),
            lambda i, n, x: put(x, slice(n), theirs[i]),
        ),
        "noise": (
            wb.noise("post_mlp", 0.5, seed=3, **where),
            lambda i, _, x: x + 0.5 * draws("post_mlp", LAYER, 3, i, *x.shape),
        ),
        "project_out": (wb.project_out("post_mlp", directions, **where), lambda _, __, x: without(x, directions)),
        "clamp": (
            wb.clamp("post_mlp", directions[0], values, **where),
            lambda i, _, x: x + (values[i] - x @ unit)[:, None] * unit,
        ),
        "ablate: by position": (
            wb.ablate("post_mlp", method="mean", by="position", reference=twins, positions=[0, 2, -2], **where),
            lambda _, n, x: put(x, [0, 2, n - 2], means[[0, 2, n - 2]]),
        ),
        "ablate: paired": (
            wb.ablate("post_mlp", neurons=range(30), method="paired", reference=twins, positions="prompt", **where),
            lambda i, n, x: put(x, (slice(n), slice(30)), theirs[i][:, :30]),
        ),
    }


def expected_logits(model, change, sample, ids):
    with torch.no_grad():
        return run_plainly(model, ids, functools.partial(change, sample, len(PROMPTS[sample])))[1]
