"""Meet a span that a sample lacks before any long work, and not when that sample's turn comes."""

from collections.abc import Iterable

from ..hooks.edits import Edit
from ..hooks.hook import Hook
from ..inputs.rows import Row
from ..variables.selection import Positions
from ..variables.spans import Span


def spans_of(hooks: Iterable[Hook]) -> list[Positions]:
    """The positions of those edits that select by a span."""
    chosen = (hook.selection.positions for hook in hooks if isinstance(hook, Edit))
    return [positions for positions in chosen if isinstance(positions.given, Span)]


def require_spans(spans: list[Positions], rows: Iterable[Row]) -> None:
    """`rows` are all of a call's samples. They are not read if there are no spans."""
    count = 0
    for row in rows if spans else ():
        count += 1
        for positions in spans:
            positions.in_row(row)
    for positions in spans:
        positions.require_samples(count)
