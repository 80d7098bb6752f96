"""Meet an edit that does not fit the samples before any long work, and not when one sample's turn comes."""

from collections.abc import Iterable

from ..hooks.edits import Edit
from ..hooks.hook import Hook
from ..inputs.rows import Row
from ..variables.spans import Span


def require_fit(hooks: Iterable[Hook], rows: Iterable[Row]) -> None:
    """Each sample must have the edits' spans, and what an edit has for each sample must be for so many.

    `rows` are all of a call's samples. They are read only if an edit has either.
    """
    edits = [hook for hook in hooks if isinstance(hook, Edit)]
    spans = [edit.selection.positions for edit in edits if isinstance(edit.selection.positions.given, Span)]
    if not spans and not any(edit.counts_of_samples() for edit in edits):
        return
    count = 0
    for row in rows:
        count += 1
        for positions in spans:
            positions.in_row(row)
    require_count(edits, count)


def require_count(hooks: Iterable[Hook], count: int) -> None:
    """What an edit has for each sample must be for so many. For a stream, this is known only at its end."""
    for hook in hooks:
        if isinstance(hook, Edit):
            hook.require_samples(count)
