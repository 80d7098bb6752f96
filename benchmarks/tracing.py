"""A causal trace with ten draws of noise, against a batched loop in plain torch: `python benchmarks/tracing.py`.

The loop is that of Meng et al. (arXiv 2202.05262): for each cell, one pass over a batch of the clean prompt and its ten
noisy copies. Both ways get the same noise, and must give the same probabilities. The loop is timed as the model is
usually called, and again with the logits of the last token alone.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from harness import MODELS, print_table
from torch import Tensor, nn

import workbench as wb

DRAWS = 10
FACTS = {
    "subject first": ("The Space Needle is in downtown", "The Space Needle", " Seattle"),
    "subject later": ("As every child knows, the Eiffel Tower is in the city of", "Eiffel Tower", " Paris"),
}
# The fact, the variable, and the window.
CASES = [("subject first", "post_mlp", 1), ("subject first", "mlp_residual", 5), ("subject later", "post_mlp", 1)]


@torch.no_grad()
def plain_trace(
    model: nn.Module, ids: Tensor, noisy: Tensor, answer: int, variable: str, window: int, layers: range, **options: int
) -> np.ndarray:
    """(layer, position, draw). `noisy` holds the token embeddings of each draw."""
    modules = [block.mlp if variable == "mlp_residual" else block for block in model.transformer.h]
    embeddings = torch.cat([model.transformer.wte(ids), noisy])

    def restore(position: int, _: nn.Module, __: tuple, output: Tensor) -> None:
        output[1:, position] = output[0, position]

    def cell(layer: int, position: int) -> np.ndarray:
        with ExitStack() as stack:
            for module in modules[max(0, layer - window // 2) : layer + (window + 1) // 2]:
                stack.enter_context(module.register_forward_hook(partial(restore, position)))
            logits = model(inputs_embeds=embeddings, use_cache=False, **options).logits
        return logits[1:, -1].softmax(-1)[:, answer].numpy()

    return np.array([[cell(layer, position) for position in range(ids.shape[1])] for layer in layers])


def timed(call: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def compare(model: nn.Module, fact: str, variable: str, window: int, layers: range) -> list[str]:
    prompt, subject, answer = FACTS[fact]
    prompts, ids = [prompt] * DRAWS, model.tokenizer(prompt, return_tensors="pt").input_ids
    noise = wb.noise("post_tok_embeddings", 3 * model.transformer.wte.weight.std().item(), positions=wb.span(subject))
    noisy = wb.capture(model, prompts, "post_tok_embeddings", hooks=noise)["post_tok_embeddings"].values
    noisy = torch.tensor(noisy).view(DRAWS, ids.shape[1], -1)
    options = {"metric": wb.prob(answer), "corrupt_hooks": noise, "window": window, "progress": False}

    def trace(layers: range) -> np.ndarray:
        return wb.patch(model, prompts, prompts, variable, layers=layers, **options).values

    plain = partial(plain_trace, model, ids, noisy, model.tokenizer.encode(answer)[0], variable, window, layers)
    trace(layers[-1:])  # the first use checks the model
    ours, found = timed(partial(trace, layers))
    row = [f"{fact}, {ids.shape[1]} tokens", f"{variable}, window {window}", f"{ours:.2f} s"]
    for seconds, expected in (timed(plain), timed(partial(plain, logits_to_keep=1))):
        np.testing.assert_allclose(found, expected, rtol=2e-3)
        row.append(f"{seconds:.1f} s ({seconds / ours:.1f}x)")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="trace only every so many layers")
    model = wb.load(MODELS["GPT-2"], device="cpu")
    layers = range(0, len(model.transformer.h), parser.parse_args().every)
    header = ["prompt", "patch", "workbench", "plain torch", "plain torch, last logits only"]
    print_table(f"A causal trace on GPT-2, {DRAWS} draws", header, (compare(model, *case, layers) for case in CASES))


if __name__ == "__main__":
    main()
