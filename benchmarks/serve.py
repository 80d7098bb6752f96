"""Sixteen clients of `wb.serve` against one, each with an edit of its own: `python benchmarks/serve.py [MODEL ...]`.

The clients are the real `openai` client, streaming, in another process on the same cores. Their texts are checked
against those of transformers' `generate`.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from harness import MODELS, print_row, print_table

ALL_MODELS = MODELS | {"SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
CLIENTS, NEW_TOKENS, REPEATS, CHECKED = 16, 64, 3, (0, 7, 15)
SUBJECTS = "bread tides owls glass maps rust snow bees clocks salt kites moss bridges ink comets wool"
PROMPTS = [f"The first thing that a curious child should learn about {each} is that" for each in SUBJECTS.split()]


def ask(url: str, token: str, edits: list[str]) -> tuple[float, list[list[int]]]:
    """Tokens a second with a client for each edit, all at once, and each one's tokens."""
    from openai import OpenAI

    client = OpenAI(base_url=url, api_key=token)
    name, create = client.models.list().data[0].id, client.completions.create

    def one(prompt: str, edit: str) -> list[int]:
        more = {"edits": [edit], "ignore_eos": True, "return_token_ids": True}
        *_, last = create(model=name, prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, stream=True, extra_body=more)
        return last.choices[0].token_ids

    with ThreadPoolExecutor(len(edits)) as pool:
        started = time.perf_counter()
        texts = list(pool.map(one, PROMPTS, edits))
        return sum(map(len, texts)) / (time.perf_counter() - started), texts


def measure(name: str, clients: ProcessPoolExecutor) -> list[float]:
    import torch  # here, so that the clients' process does without it

    import workbench as wb

    model: Any = wb.load(name)
    vectors = torch.randn(CLIENTS, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    edits = [wb.steer("post_mlp", vector, layers=2 + n % 8, strength=0.5) for n, vector in enumerate(vectors)]
    sent, rates = [edit.to_json() for edit in edits], []
    with wb.serve(model) as server:
        for count in (1, CLIENTS):
            runs = [clients.submit(ask, server.url, server.token, sent[:count]).result() for _ in range(REPEATS)]
            rates.append(statistics.median(rate for rate, _ in runs))
    for index in CHECKED:
        prompt = model.tokenizer(PROMPTS[index], return_tensors="pt")
        options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": [], "pad_token_id": 0, "do_sample": False}
        expected = model.generate(**prompt, **options, pctx=wb.PrecomputeContext(hooks=edits[index]))
        assert runs[-1][1][index] == expected[0, -NEW_TOKENS:].tolist(), f"The text of client {index} differs."
    return rates


def main() -> None:
    print_table("Tokens a second", ["model", "one client", f"{CLIENTS} clients", "times as many"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for title in sys.argv[1:] or ALL_MODELS:
            one, many = measure(ALL_MODELS[title], clients)
            print_row([title, f"{one:.0f}", f"{many:.0f}", f"{many / one:.1f}"])


if __name__ == "__main__":
    main()
