"""Generate from some prompts on our token loop, under the options of a call."""

import itertools
import time
from functools import partial

import numpy as np
import torch

from ..engine.engine import Engine
from ..hooks.tokens import cached_length
from ..progress import Advance
from ..results.layout import Layout
from .checks import packs_alike, replays_alike, shares_cache
from .choosing import Cohort
from .continuation import Continuation, Rules
from .drafting import Drafter
from .jobs import Generated, Job, Reply, note_finished
from .prepared import prepared_for
from .recording import dataset_of
from .settings import Settings
from .suitability import Suitability
from .token_loop import TokenLoop


def generate_texts(
    engine: Engine, job: Job, settings: Settings, layout: Layout | None, drafter: Drafter | None, advance: Advance
) -> Generated:
    """`advance` is told of the share of a prompt that each step does."""
    started, first_token, texts = time.perf_counter(), 0.0, _texts(job, settings, layout)
    speculation, streamer = drafter.speculation() if drafter else None, settings.options.get("streamer")
    confirm = partial(packs_alike, engine, [prompt.ids for prompt in job.prompts])
    suits, shown = Suitability(engine, shares_cache(engine), confirm), dict.fromkeys(texts, 0.0)
    suits.replays_alike = partial(replays_alike, engine)
    if settings.cache is not None:
        suits.given_cache = {name: x for name, x in settings.options.items() if x is settings.cache}
        texts[0].read = cached_length(settings.cache) or 0

    def generated(with_activations: bool = True) -> Generated:
        numbers = itertools.count(job.prompts[0].number * settings.repeats)
        done = {
            number: text for text, number in zip(texts, numbers, strict=False) if text.is_finished and not text.error
        }
        replies = [
            Reply(number, text.prompt.number, np.array(text.new, np.int64), _log_probs(text, settings))
            for number, text in done.items()
        ]
        activations = (
            dataset_of(list(done.values()), done) if layout is not None and done and with_activations else None
        )
        return Generated(replies, activations, first_token, speculation.tally if speculation else None)

    if streamer is not None:
        streamer.put(torch.tensor([text.ids for text in texts], device="cpu"))
    try:
        with TokenLoop(suits, settings.rows, speculation) as loop:
            loop.add(texts)
            while loop.is_busy:
                touched, gained = loop.step(), 0.0
                first_token = first_token or time.perf_counter() - started
                for text in touched:
                    if text.error is not None:
                        raise text.error
                    share = 1.0 if text.is_finished else len(text.new) / (text.most + 1)
                    gained, shown[text] = gained + share - shown[text], share
                advance(gained / settings.repeats)
        if streamer is not None:
            streamer.end()
        return generated()
    except BaseException as error:  # it may be for lack of memory, so only Ctrl-C waits for the activations
        note_finished(error, generated(isinstance(error, KeyboardInterrupt)))
        raise


def _texts(job: Job, settings: Settings, layout: Layout | None) -> list[Continuation]:
    repeats, streams = settings.repeats, iter(job.streams)
    first = prepared_for(settings, *((job.prompts, repeats) if settings.needs_batches else (job.prompts[:1], 1)))
    rules = Rules(frozenset(settings.ends.tolist()), bool(settings["do_sample"]), first.warpers, settings.at_string)
    alternatives = 0 if settings.gives_log_probs else None
    texts = [
        Continuation(
            prompt, settings.new_tokens(len(prompt.ids)), rules, next(streams), layout=layout, alternatives=alternatives
        )
        for prompt in job.prompts
        for _ in range(repeats)
    ]
    for text in texts:
        least = settings["min_new_tokens"]
        text.least = (settings["min_length"] or 0) - len(text.ids) if least is None else least
    if settings.needs_batches:
        criteria = [*first.criteria, *settings.criteria]
        Cohort(texts, first.processors, criteria, settings.options.get("streamer"), settings["pad_token_id"])
    elif first.processors:
        for index, prompt in enumerate(job.prompts):
            processors = prepared_for(settings, [prompt], 1).processors if index else first.processors
            for text in texts[index * repeats : (index + 1) * repeats]:
                Cohort([text], processors)
    return texts


def _log_probs(text: Continuation, settings: Settings) -> list[float] | None:
    return [score.log_prob for score in text.scores] if settings.gives_log_probs else None
