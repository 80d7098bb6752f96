"""One tiny model in each place that a user may have it, on the stand-in or on real GPUs."""

import functools
import tempfile
from contextlib import nullcontext

import torch

import workbench as wb
from tests.serving.served import small_model, small_tokenizer

PLACEMENTS = ("two devices", "no float64")  # the latter is one device with a further rule
_TOKENIZER = small_tokenizer()


@functools.cache
def placed(placement, kind="llama", dtype=None):
    """Besides `PLACEMENTS` there are "cpu", "one device", and "half on the cpu", where accelerate brings weights."""
    if placement == "cpu":
        return wb.load(small_model(kind), dtype=dtype)
    with tempfile.TemporaryDirectory() as folder, rules_of(placement):
        placed("cpu", kind).save_pretrained(folder)
        gpu = torch.accelerator.current_accelerator().type
        second = {"two devices": f"{gpu}:1", "half on the cpu": "cpu"}.get(placement)
        where = {"device": gpu} if second is None else {"device_map": _halves(f"{gpu}:0", second)}
        return wb.load(folder, tokenizer=_TOKENIZER, dtype=dtype, **where)


def _halves(one, other):
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    second = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    return dict.fromkeys(first, one) | dict.fromkeys(second, other)


def rules_of(placement):
    if placement != "no float64":
        return nullcontext()
    from tests.devices import stand_in  # importing it would hide a real GPU

    return stand_in.without_float64()
