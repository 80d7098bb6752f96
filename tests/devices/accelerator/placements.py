"""One tiny model in each place that a user may have it."""

import functools
import tempfile
from contextlib import nullcontext

import workbench as wb
from tests.devices import stand_in
from tests.serving.served import small_model, small_tokenizer

PLACEMENTS = ("one device", "two devices", "no float64")
_TOKENIZER = small_tokenizer()


@functools.cache
def placed(placement, kind="llama"):
    """Llama here has grouped heads, and Mistral a sliding window too."""
    if placement == "cpu":
        return small_model(kind)
    with tempfile.TemporaryDirectory() as folder, rules_of(placement):
        placed("cpu", kind).save_pretrained(folder)
        where = {"device_map": _halves()} if placement == "two devices" else {"device": "gpu"}
        return wb.load(folder, tokenizer=_TOKENIZER, **where)


def _halves():
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    second = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    return dict.fromkeys(first, "gpu:0") | dict.fromkeys(second, "gpu:1")


def rules_of(placement):
    return stand_in.without_float64() if placement == "no float64" else nullcontext()
