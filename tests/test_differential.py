"""Draw a tiny model, a call, inputs and edits at random, and compare with each sample alone in plain torch.

The oracle is the Hugging Face model under torch's own hooks, on one unpadded sample, with no cache. To search further
than CI does: `WORKBENCH_CASES=2000 pytest tests/test_differential.py`.
"""

import functools
import os
import random
from contextlib import ExitStack
from dataclasses import dataclass

import peft
import pytest
import torch

import workbench as wb
from tests.by_hand import close
from tests.tiny import tiny_model

KINDS = ["llama", "gpt2", "opt", "gpt_neox", "mistral", "gemma2", "qwen3_moe", "bloom", "mamba", "lora", "offloaded"]
VARIABLES = ["pre_block", "post_mlp"]
NEW_TOKENS = 3


@functools.cache
def models(kind):
    """The model under test, and the oracle's."""
    plain = tiny_model("llama" if kind in ("lora", "offloaded") else kind)
    if kind == "lora":
        torch.manual_seed(0)
        plain = peft.get_peft_model(
            plain, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )
    return wb.offload(
        tiny_model("llama"), "400kB", device="cpu", progress=False
    ) if kind == "offloaded" else plain.eval(), plain


@dataclass
class Edit:
    """`change(sample, x)` gives the (position, hidden) values to put in at `positions`."""

    variable: str
    layer: int
    positions: object
    change: object
    hook: wb.Hook | None = None

    def apply(self, x, sample, prompt_length):
        at = torch.arange(x.shape[1])
        chosen = {None: at >= 0, "prompt": at < prompt_length, "response": at >= prompt_length - 1}
        if isinstance(self.positions, tuple):
            chosen[self.positions] = torch.isin(at, torch.tensor([p + prompt_length * (p < 0) for p in self.positions]))
        return self.change(sample, x[0])[None].where(chosen[self.positions][:, None], x)


def plain_run(model, inputs, sample, edits, prompt_length=None):
    """The logits of one sample, and its variables after the edits."""
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == 4)
    found, prompt_length = {}, prompt_length or len(inputs["input_ids"])

    def visit(variable, layer, x):
        for edit in edits:
            if (edit.variable, edit.layer) == (variable, layer):
                x = edit.apply(x, sample, prompt_length)
        found[variable, layer] = x[0]
        return x

    def before(layer, _, args):
        return (visit("pre_block", layer, args[0]), *args[1:])

    def after(layer, _, __, out):
        return (visit("post_mlp", layer, out[0]), *out[1:]) if isinstance(out, tuple) else visit("post_mlp", layer, out)

    with ExitStack() as stack:
        for layer, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(functools.partial(before, layer)))
            stack.enter_context(block.register_forward_hook(functools.partial(after, layer)))
        logits = model(**{name: torch.tensor([values]) for name, values in inputs.items()}, use_cache=False).logits
    return logits[0], found


def draw_samples(rng, has_segments):
    """Few tokens, so that samples share their beginnings, repeat, and contain one another."""
    rows = [[rng.randint(3, 5) for _ in range(rng.randint(2, 11))] for _ in range(rng.choice([1, 2, 3, 5, 8]))]
    segments = lambda row: {"token_type_ids": sorted(rng.choices([0, 1], k=len(row)))} if has_segments else {}  # noqa: E731
    return [{"input_ids": row} | segments(row) for row in rows]


def as_given(rng, samples):
    """As a list, or as a batch that is padded on either side."""
    if (side := rng.choice([None, 1, -1])) is None:
        return samples
    rows = [sample | {"attention_mask": [1] * len(sample["input_ids"])} for sample in samples]
    pad = lambda values: sum([values, [0] * (11 - len(values))][::side], [])  # noqa: E731, RUF017
    return {name: torch.tensor([pad(row[name]) for row in rows]) for name in rows[0]}


def draw_edit(rng, model, plain, samples):
    variable, layer = rng.choice(VARIABLES), rng.randrange(4)
    positions = rng.choice([None, "prompt", "response", (0,), (1, 4), (-1,), (-2, 0)])
    vector, kind = torch.randn(64), rng.choice(["steer", "each", "zero", "mean", "function"])
    where = {"layers": layer, "positions": positions}
    if kind == "function":
        hook = wb.Hook(
            variable,
            lambda x, ctx: x + vector * (ctx.positions + ctx.samples[:, None])[..., None] / 9,
            layer,
            tokenwise=rng.random() < 0.5,
        )
        return Edit(
            variable, layer, None, lambda sample, x: x + vector * (torch.arange(len(x)) + sample)[:, None] / 9, hook
        )
    if kind in ("steer", "each"):
        strengths = [rng.uniform(-1, 1) for _ in samples] if kind == "each" else [0.5] * len(samples)
        hook = wb.steer(variable, vector, strength=strengths if kind == "each" else 0.5, **where)
        return Edit(variable, layer, positions, lambda sample, x: x + strengths[sample] * vector, hook)
    if kind == "zero":
        hook = wb.ablate(variable, neurons=range(20), **where)
        return Edit(variable, layer, positions, lambda _, x: x * (torch.arange(64) >= 20), hook)
    values = [plain_run(plain, inputs, 0, [])[1][variable, layer] for inputs in samples]
    first, later = torch.stack([x[0] for x in values]).mean(0), torch.cat([x[1:] for x in values]).mean(0)
    hook = wb.ablate(variable, method="mean", reference=wb.capture(model, samples, variable, layer), **where)
    return Edit(variable, layer, positions, lambda _, x: torch.stack([first, *[later] * (len(x) - 1)]), hook)


def check_capture(rng, model, plain, samples, edits, options):
    variable, layer, tokens = rng.choice(VARIABLES), rng.randrange(4), rng.choice(["all", "last", "mean", [0, -1]])
    acts = wb.capture(model, as_given(rng, samples), variable, layer, tokens=tokens, **options)
    keep = {
        "all": lambda x: x,
        "last": lambda x: x[-1:],
        "mean": lambda x: x.mean(0)[None],
        "[0, -1]": lambda x: x[[0, -1]],
    }
    values = (plain_run(plain, inputs, sample, edits)[1][variable, layer] for sample, inputs in enumerate(samples))
    close(acts[variable][0], torch.cat(list(map(keep[str(tokens)], values))), 1e-3)


def check_score(rng, model, plain, samples, edits, options):
    answers = [rng.randrange(100) for _ in samples]
    logits = [plain_run(plain, inputs, sample, edits)[0][-1] for sample, inputs in enumerate(samples)]
    expected = [x.log_softmax(-1)[answer] for x, answer in zip(logits, answers, strict=True)]
    close(wb.score(model, as_given(rng, samples), wb.log_prob(answers), **options), expected, 1e-3)


def check_patch(rng, model, plain, samples, edits, options):
    variable, layer, positions = rng.choice(VARIABLES), rng.randrange(4), [0, 1, -1]
    corrupt = [
        inputs | {"input_ids": [rng.choice([token] * 3 + [9]) for token in inputs["input_ids"]]} for inputs in samples
    ]
    sides, cells = (as_given(rng, side) for side in (samples, corrupt)), {"layers": layer, "positions": positions}
    effect = wb.patch(model, *sides, variable, metric=wb.logit_diff(7, 8), **cells, **options)
    for sample, inputs in enumerate(samples):
        clean = plain_run(plain, inputs, sample, edits)[1][variable, layer]
        for position in positions:
            copy = Edit(variable, layer, (position,), lambda *_, clean=clean: clean)
            logits = plain_run(plain, corrupt[sample], sample, [*edits, copy])[0][-1]
            close(effect.sel(layer=layer, position=position, sample=sample), logits[7] - logits[8], 1e-3)


def check_generate(rng, model, plain, samples, edits, options):
    settings = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "batch_size": rng.choice([2, 32])}
    out = wb.generate(model, as_given(rng, samples), options["hooks"], "post_mlp", 3, **settings)
    for sample, (inputs, new) in enumerate(zip(samples, out.token_ids, strict=True)):
        whole = {
            name: values + (new if name == "input_ids" else values[-1:] * len(new)) for name, values in inputs.items()
        }
        logits, found = plain_run(plain, whole, sample, edits, len(inputs["input_ids"]))
        steps = logits[-NEW_TOKENS - 1 : -1]
        close(steps[range(NEW_TOKENS), new], steps.amax(-1), 1e-3)
        close(out.activations["post_mlp"].wb.select(sample=sample)[0], found["post_mlp", 3], 1e-3)


@pytest.mark.filterwarnings("ignore:.*changed nothing")
@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKBENCH_CASES", 80))))
@torch.no_grad()
def test_a_random_call_equals_plain_torch(seed):
    rng = random.Random(seed)
    model, plain = models(kind := rng.choice(KINDS))
    torch.manual_seed(seed)
    samples = draw_samples(rng, has_segments=kind == "gpt2" and rng.random() < 0.5)
    edits = [draw_edit(rng, model, plain, samples) for _ in range(rng.choice([0, 1, 1, 3]))]
    options = {"hooks": [edit.hook for edit in edits], "batch_tokens": rng.choice([None, 5, 20])}
    rng.choice([check_capture, check_score, check_patch, check_generate])(rng, model, plain, samples, edits, options)
