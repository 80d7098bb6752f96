"""Metrics in plain torch: each answer gets a pass of its own, and edits are torch hooks."""

from contextlib import contextmanager

import torch

from tests.tiny import random_ids

FAMILIES = ["gpt2", "opt", "gpt_neox", "llama", "mistral", "gemma2", "qwen3_moe", "bloom", "mamba"]
CLEAN = [random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([7, 4, 7])]
CORRUPT = [[ids[0], 9, *ids[2:]] for ids in CLEAN]
RIGHT, WRONG = [[10, 11, 12, 13], [14], [15, 16]], [[20, 21], [22, 23, 24], [15, 25]]


def log_probs(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def log_prob(model, prompt, answer):
    return log_probs(model, [*prompt, *answer])[len(prompt) - 1 : -1][range(len(answer)), answer].sum()


def losses(model, ids):
    """Of predicting each token but the first."""
    return -log_probs(model, ids)[range(len(ids) - 1), ids[1:]]


def blocks_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


@contextmanager
def editing(module, edit):
    """`edit(x)` takes and gives the (position, hidden) output for a batch of one row."""

    def hook(_, __, output):
        return (edit(output[0][0])[None], *output[1:]) if isinstance(output, tuple) else edit(output[0])[None]

    with module.register_forward_hook(hook):
        yield


def output_of(model, module, ids):
    seen = []
    with editing(module, lambda x: seen.append(x.clone()) or x):
        log_probs(model, ids)
    return seen[0]


def patched(model, module, clean, corrupt, answer, index):
    """The answer's log-probability after the corrupt prompt, with the clean output at `index`."""
    donor = output_of(model, module, [*clean, *answer])

    def copy(x):
        x = x.clone()
        x[index] = donor[index]
        return x

    with editing(module, copy):
        return log_prob(model, corrupt, answer)


def gradient(model, module, prompt, score):
    """Of `score()`, which may make several passes, by the output at the prompt's tokens."""
    with torch.enable_grad():
        nudge = torch.zeros_like(output_of(model, module, prompt).detach(), requires_grad=True)
        with editing(module, lambda x: torch.cat([x[: len(prompt)] + nudge, x[len(prompt) :]])):
            return torch.autograd.grad(score(), nudge)[0]
