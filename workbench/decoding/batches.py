"""Which prompts are generated from together. A prompt's text must be the one that it would get alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..anatomy.parallel import from_all, is_split
from ..anatomy.trials import undisturbed
from ..engine.padding import is_unmoved_by_padding
from ..engine.shortcuts import Shortcuts
from ..hooks.hook import Edit
from ..hooks.scope import active_wiring
from ..inputs.extras import OF_EACH_TOKEN
from ..inputs.samples import Sample
from ..variables.names import V
from .settings import Settings

_AFTER_THE_MASK = (V.POST_MASK_ATTN_WEIGHTS, V.ATTN_PROBS)  # an edit of these may let a token see the padding


def batches(
    shortcuts: Shortcuts, settings: Settings, samples: Sequence[Sample], size: int
) -> Iterator[Sequence[Sample]]:
    """Runs of at most `size` neighbouring prompts. They differ in length only where padding changes nothing."""
    limit = shortcuts.longest_in_company

    def can_be_padded(sample: Sample) -> bool:
        is_short = len(sample.ids) + settings.new_tokens(len(sample.ids)) <= limit
        return is_short and sample.extras.keys() <= {*OF_EACH_TOKEN, "attention_mask"}

    pads = size > 1 and _may_pad(shortcuts, settings, list(filter(can_be_padded, samples)))

    def kind(sample: Sample) -> Any:
        return sorted(sample.extras) if pads and can_be_padded(sample) else sample.row.form

    for _, run in itertools.groupby(samples, kind):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _may_pad(shortcuts: Shortcuts, settings: Settings, samples: Sequence[Sample]) -> bool:
    """The model's own check is on made-up tokens and is made once, so the shortest of these prompts is tried too."""
    model, lengths = shortcuts.model, {len(sample.ids) for sample in samples}
    edits = (point.variable for point, hook in active_wiring(model).hooks() if isinstance(hook, Edit))
    if len(lengths) < 2 or settings.counts_padding or any(variable in _AFTER_THE_MASK for variable in edits):
        return False
    if not shortcuts.allows("left_padding"):
        return False
    shortest = min(samples, key=lambda sample: len(sample.ids))
    is_unmoved = undisturbed(model, lambda: is_unmoved_by_padding(model, [shortest.row], max(lengths), steps=1))
    return all(from_all(is_unmoved)) if is_split(model) else is_unmoved
