"""Steered generation against transformers: `python benchmarks/generate.py [many] [one] [offloaded] [--model NAME]`.

transformers runs the same weights in the same process, steered by a torch hook. Texts are checked equal.
"""

import argparse
import functools
import statistics
import tempfile
import time

import disk
import prose
import torch
from harness import print_row, print_table
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig
from transformers.pytorch_utils import Conv1D

import workbench as wb
from workbench.anatomy.internals import onednn_linear
from workbench.engine.kernels import linear
from workbench_widgets import Workbench

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "GPT-2": "openai-community/gpt2",
}
TOPICS = ["lantern", "river", "piano", "desert", "tractor", "honey", "comet", "bridge"]
TASKS = [
    "In one word, is a {} big or small?",
    "Tell me something true about a {}.",
    "Invent a fairy tale about a {}.",
    "Can you eat a {}? Yes or no.",
    "What rhymes with {}?",
    "How do you say {} in German?",
]
NEW_TOKENS, ALONE, OPENING = 96, 64, "Once upon a time there was"


class Setup:
    """A model in both libraries, with the same vector added after its middle block."""

    def __init__(self, name, peer_options=None, **options):
        self.model = wb.load(name, **options)
        self.peer = AutoModelForCausalLM.from_pretrained(name, dtype="float32", **peer_options or {})
        self.tokenizer, config = self.model.tokenizer, self.peer.config
        layer = config.num_hidden_layers // 2
        vector = 0.3 * torch.randn(config.hidden_size, generator=torch.manual_seed(0))
        self.steer = wb.steer("post_mlp", vector, layers=layer)
        blocks = next(module for module in self.peer.modules() if isinstance(module, torch.nn.ModuleList))
        blocks[layer].register_forward_hook(lambda _, __, output: output + vector)
        # A base model has no turns, so its reply is one sentence.
        ends = [self.tokenizer.eos_token] + ([] if self.tokenizer.chat_template else [".", "?", "!", '."'])
        self.options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "pad_token_id": self.tokenizer.eos_token_id}
        self.options["eos_token_id"] = self.tokenizer.convert_tokens_to_ids(ends)

    def prompts(self, shares):
        """48 of them: after the same 120 words, or with nothing in common, not even a chat's opening."""
        context = " ".join(" ".join(prose.passages(8)).split()[:120])
        questions, tokenizer = [task.format(topic) for topic in TOPICS for task in TASKS], self.tokenizer
        openings = [context] * 48 if shares else [f"{n}. {x}"[:120] for n, x in enumerate(prose.passages(48, seed=2))]
        if not tokenizer.chat_template:
            return tokenizer([f"{a}\nQ: {b}\nA:" for a, b in zip(openings, questions, strict=True)]).input_ids
        turns = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
        start = "<|im_start|>system\n" if shares else ""
        return tokenizer([start + a + turns.format(b) for a, b in zip(openings, questions, strict=True)]).input_ids

    def ours(self, prompts, **options):
        return wb.generate(self.model, prompts, self.steer, progress=False, **self.options | options).token_ids

    def generate(self, prompts, size, **options):
        replies, options = [], self.options | options
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            width = max(map(len, batch))
            ids = torch.tensor([[0] * (width - len(x)) + x for x in batch])
            mask = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in batch])
            for new in self.peer.generate(ids, attention_mask=mask, **options)[:, width:].tolist():
                ends = [i for i, token in enumerate(new) if token in (options["eos_token_id"] or ())]
                replies.append(new[: ends[0] + 1] if ends else new)
        return replies

    def generate_batch(self, prompts, **settings):
        config = ContinuousBatchingConfig(**settings)
        results = self.peer.generate_batch(prompts, GenerationConfig(**self.options), config).values()
        by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results}
        return [by_prompt[tuple(prompt)] for prompt in prompts]


def timed(call):
    started = time.perf_counter()
    value = call()
    return time.perf_counter() - started, value


def best_of(calls, expected):
    """The fastest setting of a peer, and its time."""
    times = {}
    for setting, call in calls.items():
        times[setting], replies = timed(call)
        assert replies == expected, f"{setting}: {sum(a != b for a, b in zip(replies, expected, strict=True))} differ"
    return min(times.items(), key=lambda item: item[1])


def many(title, name, batches=(6, 16, 48)):
    setup = Setup(name)
    for shares in (True, False):
        prompts = setup.prompts(shares)
        setup.ours(prompts[:2], max_new_tokens=2)
        first, replies = timed(functools.partial(setup.ours, prompts))
        sizes = {f"batch {size}": functools.partial(setup.generate, prompts, size) for size in batches}
        pages = {
            "as it comes": functools.partial(setup.generate_batch, prompts, max_memory_percent=0.2),
            "small pages": functools.partial(
                setup.generate_batch, prompts, page_size=16, max_batch_tokens=256, max_memory_percent=0.2
            ),
        }
        peers = [best_of(sizes, replies), *[best_of(pages, replies) for _ in range(shares)]]
        seconds = statistics.mean([first, timed(functools.partial(setup.ours, prompts))[0]])
        lengths = [len(reply) for reply in replies]
        shape = f"{statistics.mean(map(len, prompts)):.0f} + {min(lengths)} to {max(lengths)}"
        cells = [f"{other:.1f} s, {setting} ({other / seconds:.1f}x)" for setting, other in peers]
        print_row([title, "shared" if shares else "none", shape, f"{seconds:.1f} s", *cells, *[""] * (not shares)])


def one(title, name, batches=None):
    setup = Setup(name)
    prompt, options = setup.tokenizer([OPENING]).input_ids, {"eos_token_id": None}
    options["max_new_tokens"] = ALONE
    layers = [module for module in setup.model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in layers]
    operands = [(torch.randn(1, weight.shape[1]), weight) for weight in weights]

    @torch.no_grad()
    def products(kernel):
        for x, weight in operands * ALONE:
            kernel(x, weight, None)

    calls = {
        "products": lambda: products(linear),
        "oneDNN": lambda: products(onednn_linear),
        "transformers": lambda: setup.generate(prompt, 1, **options),
        "ours": lambda: setup.ours(prompt, **options),
        "stream": lambda: setup.ours(prompt, capture="post_mlp", **options),
        "patterns": lambda: setup.ours(prompt, capture=["post_mlp", "attn_probs"], **options),
    }
    panel = Workbench(setup.model, prompt=OPENING)

    def in_panel():
        """As it opens, it captures the stream and the patterns."""
        panel.generate(new_tokens=ALONE)
        return panel.wait().timing

    calls["panel"] = in_panel
    rounds = [{kind: timed(call) for kind, call in calls.items()} for _ in range(5)][1:]
    assert all(rounds[0][kind][1] == rounds[0]["transformers"][1] for kind in ("ours", "stream", "patterns"))

    def ratio(kind):
        return statistics.median(each[kind][0] / each["ours"][0] for each in rounds)

    rate = ALONE / statistics.median(each["ours"][0] for each in rounds)
    costs = (f"{ratio(kind) - 1:+.0%}" for kind in ("stream", "patterns"))
    shown = statistics.median(each["panel"][1].tokens_per_second for each in rounds)
    panel.close()
    print_row(
        [
            title,
            f"{rate:.1f}",
            f"{ratio('transformers'):.1f}x",
            f"{ratio('oneDNN'):.0%}",
            f"{ratio('products'):.0%}",
            *costs,
            f"{shown:.1f}",
        ]
    )


def offloaded(title, name, batches=(16, 48)):
    """In a quarter of the model's size, or what its largest weight needs, with the checkpoint in the page cache."""
    sizes = [weight.nbytes for weight in wb.load(name).parameters()]
    budget = max(sum(sizes) // 4, int(1.05 * max(sizes)))
    with tempfile.TemporaryDirectory() as parent:
        placing = {"device_map": "auto", "max_memory": {"cpu": budget}, "offload_folder": f"{parent}/offloaded"}
        setup = Setup(str(disk.downloaded(name, parent)), placing, memory=budget, draft=False)
        prompts, report = setup.prompts(True), setup.model.offloading
        setup.ours(prompts[:2], max_new_tokens=2)
        before = setup.model.offloading.bytes_moved
        seconds, replies = timed(lambda: setup.ours(prompts))
        passes = (setup.model.offloading.bytes_moved - before) / report.streamed
        _, other = best_of({size: functools.partial(setup.generate, prompts, size) for size in batches}, replies)
        steps = f"{passes:.0f} in {max(map(len, replies))} steps"
        print_row([title, f"{seconds:.1f} s", steps, f"{other:.1f} s ({other / seconds:.1f}x)"])


PARTS = {
    many: ("48 prompts", ["model", "prefix", "tokens", "workbench", "`generate`", "`generate_batch`"]),
    one: (
        "One prompt",
        [
            "model",
            "tokens a second",
            "over transformers",
            "of oneDNN's products",
            "of ours",
            "capture",
            "with patterns",
            "panel",
        ],
    ),
    offloaded: ("48 prompts, offloaded", ["model", "workbench", "times that the weights came", "accelerate"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--batch", type=int, action="append", help="the sizes that `generate` may choose from")
    arguments = parser.parse_args()
    for part, heading in PARTS.items():
        if part.__name__ in (arguments.parts or [part.__name__]):
            print_table(*heading)
            for title in arguments.model or MODELS:
                part(title, MODELS[title], *[arguments.batch] if arguments.batch else [])


if __name__ == "__main__":
    main()
