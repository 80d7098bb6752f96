"""A store goes on only with the experiment that began it."""

import collections
import functools
import logging
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model

# Only the middle of what is stored first holds token 20, or passes a window of 8.
ROWS = [[5, 6, 7], list(range(3, 40)), [8, 9], [4]]
SETTINGS = SimpleNamespace(strength=0)


def at_20(x, ctx, strength):
    return x + strength * (ctx.token_ids == 20)[..., None]


def by_global(x, ctx):
    return at_20(x, ctx, SETTINGS.strength)


@dataclass
class Callable:
    strength: float
    calls: int = 0

    def __call__(self, x, ctx):
        self.calls += 1
        return at_20(x, ctx, self.strength)


def hooked(fn):
    return {"hooks": wb.Hook("post_mlp", fn, 0)}


def through(value, read=lambda value: value):
    return hooked(lambda x, ctx: at_20(x, ctx, read(value)))


def in_context(strength):
    pctx = wb.PrecomputeContext(hooks=wb.Hook("post_mlp", lambda x, ctx: at_20(x, ctx, ctx.context["strength"]), 0))
    pctx.context["strength"] = strength
    return {"hooks": pctx}


def in_global(strength):
    SETTINGS.strength = strength
    return hooked(by_global)


def with_torch_hook(strength):
    model = tiny_model("llama")
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + strength * (x.shape[1] > 9))
    return {"model": model}


def with_adapter(is_on):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    for name, weight in model.named_parameters():
        weight.data *= 1e-4 if "lora_B" in name else 1
    if not is_on:
        model.base_model.disable_adapter_layers()
    return {"model": model}


def with_reference(strength):
    reference = wb.capture(tiny_model("llama"), ROWS, "post_mlp", 0) + strength
    return {"hooks": wb.ablate("post_mlp", 0, method="mean", reference=reference, positions=20)}


def noisy(read):
    return hooked(lambda x, ctx: x + (read(ctx) + 0.1) * torch.randn_like(x))


def on_the_model(level):
    model = tiny_model("llama")
    model.model.layers[1].level = torch.tensor(level)
    return {"model": model} | noisy(lambda _: model.model.layers[1].level)


def beside_a_counter(level):
    state = [0, level]

    def read(_):
        state[0] += 1
        return state[1]

    return noisy(read)


def by_default(level):
    levels = collections.defaultdict(lambda: level)
    return noisy(lambda ctx: levels[ctx.layer])


VECTOR = torch.zeros(64, requires_grad=True)
STEER = wb.steer("post_mlp", VECTOR, 0, positions=20)
EXPERIMENTS = {
    "closure": through,
    "tensor": lambda n: through(torch.tensor(n)),
    "array in a list": lambda n: through([np.array([n])], lambda value: int(value[0][0])),
    "library object": lambda n: through(torch.distributions.Normal(n, 1.0), lambda value: value.mean),
    "module": lambda n: through(torch.nn.LeakyReLU(n), lambda value: value.negative_slope),
    "default": lambda n: hooked(lambda x, ctx, n=n: at_20(x, ctx, n)),
    "partial": lambda n: hooked(functools.partial(at_20, strength=n)),
    "object": lambda n: hooked(Callable(n)),
    "global": in_global,
    "context": in_context,
    "noise": lambda n: hooked(lambda x, _: x + (n + 0.1) * torch.randn_like(x)),
    "torch hook": with_torch_hook,
    "metric": lambda n: {"metric": lambda logits: logits[:, -1, 0] * (1 + n * (logits.shape[1] > 9))},
    "config": lambda n: {"model": tiny_model("mistral", sliding_window=8 + 50 * n)},
    "adapter": with_adapter,
    "reference": with_reference,
    "vector changed in place": lambda n: {"hooks": STEER} if VECTOR.detach().fill_(n).numel() else None,
    "attribute of the model": on_the_model,
    "beside a counter": beside_a_counter,
    "defaultdict": by_default,
}


def capture(rows, to, **options):
    options = {"model": tiny_model("llama")} | options
    return wb.capture(inputs=rows, variables="post_mlp", layers=2, to=to, dtype="bfloat16", resume=True, **options)


@pytest.mark.parametrize("experiment", EXPERIMENTS.values(), ids=EXPERIMENTS)
def test_only_the_same_experiment_is_resumed(tmp_path, experiment):
    capture(ROWS[:3], tmp_path, **experiment(0))
    changed = experiment(1)
    for _ in range(2):
        with pytest.raises(ValueError, match="Cannot resume"):
            capture(ROWS, tmp_path, **changed)
    assert wb.open_store(tmp_path)["sample"].max() == 2
    assert capture(ROWS, tmp_path, **experiment(0))["sample"].max() == 3


def test_the_message_names_what_changed(tmp_path):
    capture(ROWS[:3], tmp_path, **in_global(0))
    with pytest.raises(ValueError, match=r"these have changed: hook 0: SETTINGS\.strength\. Set"):
        capture(ROWS, tmp_path, **in_global(1))


def test_attributes_that_a_hook_does_not_read_may_change(tmp_path, monkeypatch):
    capture(ROWS[:3], tmp_path, **in_global(0))
    monkeypatch.setattr(SETTINGS, "resume", True, raising=False)
    assert capture(ROWS, tmp_path, **in_global(0))["sample"].max() == 3


def test_what_a_hook_keeps_for_itself_does_not_stop_a_resume(tmp_path):
    seen, by_sample, lock, logger = [], {}, threading.Lock(), logging.getLogger("hook")

    def note(x, ctx):
        with lock:
            logger.debug("%s", seen.append(len(x)))
            by_sample[int(ctx.samples[0])] = ctx.context[ctx.layer] = x.norm()

    pctx = wb.PrecomputeContext(hooks=wb.Hook("post_mlp", note))
    for count in (1, 3, 4):
        assert capture(ROWS[:count], tmp_path, hooks=pctx)["sample"].max() == count - 1


SCRIPT = """
import sys, torch, workbench as wb
from tests.tiny import tiny_model
from tests.experiments.capture.test_resuming import ROWS, Callable
names, seen, model = {"a", "b", "c"}, list(sys.argv), tiny_model("llama")
def hook(x, ctx):
    seen.append(1)
    return x + sum(name in {"a", "z"} for name in names) + model.lm_head.weight[0]
hooks = [wb.Hook("post_mlp", hook), wb.Hook("post_act", Callable(2))]
wb.capture(model, ROWS[: int(sys.argv[2])], "post_mlp", hooks=hooks, to=sys.argv[1], resume=True)
"""


def test_another_process_resumes(tmp_path):
    for count in ("2", "4"):
        subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path, count], env=os.environ | {"PYTHONHASHSEED": count}, check=True
        )
    assert wb.open_store(tmp_path)["sample"].max() == 3
