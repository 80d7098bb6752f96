"""Which prompts are generated from together. A prompt's text must be the one that it would get alone."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..anatomy.parallel import true_on_all
from ..anatomy.trials import undisturbed
from ..engine.engine import Engine
from ..engine.padding import is_unmoved_by_padding
from ..execution.session import Session
from ..inputs.extras import OF_EACH_TOKEN
from ..inputs.samples import Sample
from .settings import Settings


def batches(session: Session, settings: Settings, samples: Sequence[Sample], size: int) -> Iterator[Sequence[Sample]]:
    """Runs of at most `size` neighbouring prompts. They differ in length only where padding changes nothing."""
    limit = session.engine.shortcuts.longest_in_company

    def can_be_padded(sample: Sample) -> bool:
        is_short = len(sample.ids) + settings.new_tokens(len(sample.ids)) <= limit
        return is_short and sample.extras.keys() <= {*OF_EACH_TOKEN, "attention_mask"}

    pads = size > 1 and _may_pad(session.engine, settings, list(filter(can_be_padded, samples)))

    def kind(sample: Sample) -> Any:
        return sorted(sample.extras) if pads and can_be_padded(sample) else sample.row.form

    for _, run in itertools.groupby(samples, kind):
        alike = list(run)
        fitting = size if session.batch_tokens is None else session.batch_tokens // max(len(x.ids) for x in alike)
        step = max(1, min(size, fitting))
        yield from (alike[start : start + step] for start in range(0, len(alike), step))


def _may_pad(engine: Engine, settings: Settings, samples: Sequence[Sample]) -> bool:
    """The model's own check is on made-up tokens and is made once, so the shortest of these prompts is tried too."""
    model, lengths = engine.model, {len(sample.ids) for sample in samples}
    if len(lengths) < 2 or settings.counts_padding or engine.demands.may_lift_the_mask:
        return False
    rows = [min(samples, key=lambda sample: len(sample.ids)).row]
    trial = partial(is_unmoved_by_padding, model, rows, max(lengths), steps=1)
    return engine.shortcuts.allows("left_padding") and true_on_all(model, undisturbed(model, trial))
