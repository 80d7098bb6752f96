"""Which prompts are generated from together, and in which loop. A prompt's text must be the one that it gets alone."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ..anatomy.parallel import true_on_all
from ..anatomy.trials import undisturbed
from ..engine.engine import Engine
from ..engine.padding import is_unmoved_by_padding
from ..execution.session import Session
from ..hooks.passes import LOSS
from ..inputs.extras import OF_EACH_TOKEN
from ..inputs.samples import Sample, in_groups
from ..results.layout import Layout
from ..room import free_memory
from .checks import shares_cache
from .jobs import Job
from .settings import Settings
from .suitability import Suitability

_BATCH = 32  # prompts, where they must stay together from start to end
# What prompts share is found within a job, at some 200 bytes a token.
_JOB_TOKENS = 1 << 20
_SHARD_PROMPTS = 256
_SHARE_OF_MEMORY = 16  # A shard is held as it was recorded and as a table, beside two that are being written.


def jobs_of(
    session: Session,
    settings: Settings,
    samples: Sequence[Sample],
    streams: Sequence[int],
    speculates: bool,
    stored: Layout | None,
) -> Iterable[Job]:
    """Runs of neighbouring prompts. `stored` is what goes to a store, to which each job adds a shard."""
    engine, repeats = session.engine, settings.repeats
    is_possible = not (settings.not_for_own_loop or settings.cache is not None or LOSS in engine.wiring.sites)
    longest = Suitability(engine, is_possible and shares_cache(engine)).longest_shared
    is_full = _limit(session, settings, len(samples), stored)
    # A beam search that samples, for one, draws for all its rows at once.
    is_solitary = settings["do_sample"] and not settings.samples_by_streams
    size = 1 if speculates else settings.batch_size or _BATCH

    def suits(sample: Sample) -> bool:
        return speculates or (not sample.extras and settings.longest(sample) <= longest)

    for is_own, run in itertools.groupby(samples, suits):
        for part in in_groups(run, is_full):
            groups: Any = [part]
            if not is_own or settings.needs_batches:
                groups = _batches(session, settings, part, 1 if is_solitary and not is_own else size, is_own)
            for group in groups:
                yield Job(group, streams[group[0].number * repeats : (group[-1].number + 1) * repeats], is_own)


def _limit(session: Session, settings: Settings, count: int, stored: Layout | None) -> Callable[[list[Sample]], bool]:
    """Whether a job, which has just got one more prompt, is large enough."""
    most = count if stored is None else _SHARD_PROMPTS
    if not session.is_local:
        most = min(most, settings.batch_size or _SHARD_PROMPTS, math.ceil(count / session.tasks_at_once))
    room, tokens, longest = session.of_first_rank(free_memory()) // _SHARE_OF_MEMORY, 0, 0

    def is_full(prompts: list[Sample]) -> bool:
        nonlocal tokens, longest
        tokens, longest = (tokens, longest) if len(prompts) > 1 else (0, 0)
        tokens += settings.repeats * (len(prompts[-1].ids) if stored is None else settings.longest(prompts[-1]))
        longest = max(longest, settings.longest(prompts[-1]))
        is_large = stored is not None and 4 * tokens * stored.values_per_token(longest) >= room
        return is_large or tokens >= _JOB_TOKENS or len(prompts) >= most

    return is_full


def _batches(
    session: Session, settings: Settings, samples: Sequence[Sample], size: int, is_own: bool
) -> Iterator[Sequence[Sample]]:
    """At most `size` prompts each. They differ in length only where padding changes nothing.

    In our own loop the model sees no padding, and only the user's processors and criteria do.
    """
    limit = session.engine.shortcuts.longest_in_company

    def can_be_padded(sample: Sample) -> bool:
        return settings.longest(sample) <= limit and sample.extras.keys() <= {*OF_EACH_TOKEN, "attention_mask"}

    pads = size > 1 and not settings.counts_padding
    pads = pads and (is_own or _may_pad(session.engine, list(filter(can_be_padded, samples))))

    def kind(sample: Sample) -> Any:
        return sorted(sample.extras) if pads and can_be_padded(sample) else sample.row.form

    for _, run in itertools.groupby(samples, kind):
        alike = list(run)
        fitting = size if session.batch_tokens is None else session.batch_tokens // max(len(x.ids) for x in alike)
        step = max(1, min(size, fitting))
        yield from (alike[start : start + step] for start in range(0, len(alike), step))


def _may_pad(engine: Engine, samples: Sequence[Sample]) -> bool:
    """The model's own check is on made-up tokens and is made once, so the shortest of these prompts is tried too."""
    model, lengths = engine.model, {len(sample.ids) for sample in samples}
    if len(lengths) < 2 or engine.demands.may_lift_the_mask:
        return False
    rows = [min(samples, key=lambda sample: len(sample.ids)).row]
    trial = partial(is_unmoved_by_padding, model, rows, max(lengths), steps=1)
    return engine.shortcuts.allows("left_padding") and true_on_all(model, undisturbed(model, trial))
