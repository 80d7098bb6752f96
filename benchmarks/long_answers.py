"""Sweeps with long answers and with spans, against one-token sweeps over as many tokens.

Run it as `python benchmarks/long_answers.py`. Each ratio should stay within 1.3. The one-token sweep gets the answers'
tokens as part of its prompts, and integers in place of spans.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness import MODELS, Result, print_table, race

import workbench as wb

# Each country is one token and each city two, so that one list of integers can stand for a span.
FACTS = [
    ("Malaysia", " Kuala Lumpur"),
    ("Argentina", " Buenos Aires"),
    ("India", " New Delhi"),
    ("Mexico", " Mexico City"),
]
PROMPT = "As the atlas says, the capital of {} has for many years been the city of"
ENDING = ", of course"


def timed(call: Callable[[], Any]) -> Result:
    started = time.perf_counter()
    value = call()
    return Result(time.perf_counter() - started, value)


def cases(model: Any, layers: list[int]) -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    """For each: its title, the sweep, and the one-token sweep."""
    encode = model.tokenizer.encode
    countries, cities = map(list, zip(*FACTS, strict=True))
    clean, others = [PROMPT.format(country) for country in countries], cities[1:] + cities[:1]
    corrupt = clean[1:] + clean[:1]
    prompt = range(len(encode(clean[0])))
    patch = partial(wb.patch, model, layers=layers, progress=False)

    def one_token(*answers: list[str]) -> Callable[..., Any]:
        """As many tokens are run, since an answer's last token never is."""
        tails = [[token for answer in each for token in encode(answer)[:-1]] for each in zip(*answers, strict=True)]
        sides = ([encode(text) + tail for text, tail in zip(side, tails, strict=True)] for side in (clean, corrupt))
        return partial(patch, *sides, metric=wb.log_prob([encode(answer)[-1] for answer in answers[0]]))

    longer = [city + ENDING for city in cities]
    for title, answers in (
        ("2 tokens", [cities]),
        ("5 tokens", [longer]),
        ("2 tokens less 2 tokens", [cities, others]),
    ):
        metric = wb.log_prob(answers[0]) - wb.log_prob(answers[1]) if answers[1:] else wb.log_prob(answers[0])
        sweep, plain = partial(patch, clean, corrupt, metric=metric), one_token(*answers)
        yield f"positions, answer of {title}", partial(sweep, "pre_block"), partial(plain, "pre_block")
        heads = "attn_weighted_values", ("layer", "head")
        yield f"heads, answer of {title}", partial(sweep, *heads), partial(plain, *heads)

    def by_heads(patched: Any, read: Any) -> Callable[[], Any]:
        metric = wb.log_prob([encode(city)[0] for city in cities], position=read)
        return partial(patch, clean, corrupt, *heads, positions=patched, metric=metric)

    first = len(encode(PROMPT.partition(" has")[0].format(countries[0])))
    spans = by_heads(wb.span("has for many years been the city of"), wb.span("city of")[-1])
    yield "heads, patched and read at spans", spans, by_heads(prompt[first:], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="one layer and one round, to check that it runs")
    is_toy = parser.parse_args().toy
    model = wb.load(MODELS["GPT-2"])
    wb.describe(model)  # the checks of a model's first use are not timed

    def rows() -> Iterator[list[str]]:
        for title, *calls in cases(model, [11] if is_toy else [1, 4, 7, 10]):
            ours, plain = race({i: partial(timed, call) for i, call in enumerate(calls)}, 1 if is_toy else 3).values()
            yield [title, f"{ours.seconds:.2f} s", f"{plain.seconds:.2f} s", f"{ours.seconds / plain.seconds:.2f}x"]

    print_table("GPT-2, four pairs", ["sweep", "time", "one token", "ratio"], rows())


if __name__ == "__main__":
    main()
