"""Each call against the fastest one that does the same passes: `python benchmarks/calls.py [--only TEXT]`.

A ratio near 1 shows that the call gets the whole engine. The results are checked against samples that run alone.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import prose
import torch
from harness import Result, print_table, race

import workbench as wb

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "Pythia-70m": "EleutherAI/pythia-70m",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def timed(call: Callable[[], object]) -> Callable[[], Result]:
    def run() -> Result:
        started = time.perf_counter()
        value = call()
        return Result(time.perf_counter() - started, value)

    return run


def cases(model: torch.nn.Module) -> dict[str, tuple[Callable, Callable, list]]:
    """By title: a call of some inputs, the call that it is held against, and the inputs."""
    texts, shots = prose.passages(32, seed=7), prose.with_shared_prefix(24, seed=7)
    ids = np.concatenate(model.tokenizer(prose.passages(12, seed=8))["input_ids"])
    pairs = list(ids[:120].reshape(4, 2, 15))
    vector, metric = torch.randn(model.config.hidden_size) / 10, wb.logit_diff(" the", " a")
    the, a = model.tokenizer([" the", " a"])["input_ids"]
    own_metric = wb.Metric(lambda logits: logits[:, the[0]] - logits[:, a[0]], position=-1)

    def centre(x: torch.Tensor, _: object) -> torch.Tensor:
        return x - 0.01 * x.mean(1, keepdim=True)

    def capture(inputs: list, variable: str = "post_mlp", **options: object) -> np.ndarray:
        acts = wb.capture(model, inputs, variable, progress=False, **options).wb.select(sample=0)
        return list(acts.values())[-1].values[..., : acts.sizes["token"] if "key" in acts.dims else None]

    def patch(inputs: list, **options: object) -> np.ndarray:
        sides, options = zip(*inputs, strict=True), {"metric": metric} | options
        layers = range(1, model.config.num_hidden_layers, max(1, model.config.num_hidden_layers // 4))
        return wb.patch(model, *map(list, sides), "pre_block", layers=layers, progress=False, **options).values[..., 0]

    def score(inputs: list) -> np.ndarray:
        return wb.score(model, inputs, wb.log_prob(" the"), progress=False).values[:1]

    def attribute(inputs: list) -> np.ndarray:
        return wb.attribute_logits(model, inputs, metric, progress=False)["heads"].values[..., 0]

    last_block = [path for path, _ in model.named_modules() if path.endswith(".mlp")][-1]
    shift = wb.Hook("post_mlp", lambda x, _: x + vector, 2, tokenwise=True)
    return {
        "`capture` with a function at one layer": (
            partial(capture, hooks=wb.Hook("post_mlp", centre, 2)),
            capture,
            texts,
        ),
        "`capture` with a function at every layer": (
            partial(capture, hooks=wb.Hook("post_mlp", centre)),
            capture,
            texts,
        ),
        "`capture(metric=)`": (partial(capture, metric=metric), capture, texts),
        "`capture` of patterns": (partial(capture, variable="attn_probs"), capture, texts),
        "`capture` of the loss": (partial(capture, variable="unreduced_loss"), capture, texts),
        "`capture` of a module's path": (partial(capture, variable=last_block), capture, texts),
        "`attribute_logits`": (attribute, capture, texts),
        "`score` on few-shot prompts": (score, partial(capture, layers=-1, tokens="last"), shots),
        "`patch` with `Metric(fn, position=-1)`": (partial(patch, metric=own_metric), patch, pairs),
        "`patch` with `Hook(tokenwise=True)`": (partial(patch, hooks=shift), patch, pairs),
    }


def rows(name: str, only: str, repeats: int) -> Iterator[list[str]]:
    for title, (call, other, inputs) in cases(wb.load(MODELS[name])).items():
        if only in f"{name} {title}":
            alone, _ = call(inputs[:1]), other(inputs[:3])
            ours, theirs = race(
                {n: timed(partial(each, inputs)) for n, each in enumerate((call, other))}, repeats
            ).values()
            np.testing.assert_allclose(ours.value, alone, atol=0.02 * np.nanmax(np.abs(alone)), err_msg=title)
            yield [title, f"{ours.seconds:.2f} s", f"{theirs.seconds:.2f} s", f"{ours.seconds / theirs.seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose model and title hold this text")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in MODELS:
        print_table(name, ["call", "time", "the plain call's", "ratio"], rows(name, options.only, options.repeats))


if __name__ == "__main__":
    main()
