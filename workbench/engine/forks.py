"""Rows whose prompt goes on in several ways, as where a metric compares two long answers.

Such a row lists its prompt and then each continuation, so that a job can treat it as one run of tokens. But a
continuation sees only the prompt and itself. So a batch is laid out from the row's *paths*, each a plain row of the
prompt and one continuation. A packed batch computes the prompt once, and a plain batch once for each path.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..inputs.extras import is_along_tokens
from ..inputs.rows import Row


@dataclass(frozen=True)
class ForkedRow(Row):
    continuations: tuple[int, ...] = ()  # the length of each

    @property
    def form(self) -> tuple[int, list[tuple[str, tuple[int, ...]]]]:
        length, shapes = super().form
        return length, shapes + [("continuations", self.continuations)] * bool(self.continuations)


def fewest_continuations(wanted: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Runs of tokens such that each wanted one is the beginning of one of them."""
    runs = dict.fromkeys(filter(None, wanted))
    beginnings = {run[:stop] for run in runs for stop in range(len(run))}
    return [run for run in runs if run not in beginnings]


def is_forked(row: Row) -> bool:
    return isinstance(row, ForkedRow) and len(row.continuations) > 1


def paths_of(row: Row) -> list[np.ndarray]:
    """For each path, the indices of its tokens in the row."""
    if not (isinstance(row, ForkedRow) and row.continuations):
        return [np.arange(len(row.ids))]
    prompt, rest = np.split(np.arange(len(row.ids)), [row.prompt_length])
    return [np.concatenate([prompt, own]) for own in np.split(rest, np.cumsum(row.continuations[:-1], dtype=int))]


def along(row: Row, path: np.ndarray) -> Row:
    """The plain row of these tokens, of which the first are the prompt."""
    if not isinstance(row, ForkedRow) or not is_forked(row):
        return row
    # The extras of appended tokens depend only on how far these are from the prompt.
    extras = {name: x[: len(path)] if is_along_tokens(name, x, len(row.ids)) else x for name, x in row.extras.items()}
    appended = len(path) - row.prompt_length
    return replace(row, ids=row.ids[path], extras=extras, appended=appended, continuations=(appended,))


def packed_paths(row: Row, slots: np.ndarray) -> Iterator[Row]:
    """The paths that have tokens to compute, given the slot of each token. A later one knows the first one's prompt."""
    if not is_forked(row):
        yield row
        return
    done = len(row.known)
    for path in paths_of(row):
        if path[-1] >= done:
            before = path[path < done]
            known = slots[before]
            yield replace(along(row, path), known=known)
            done = path[-1] + 1


def plain_shape(row: Row) -> tuple[int, int]:
    """The rows and the columns that it takes in a plain batch."""
    if not (isinstance(row, ForkedRow) and row.continuations):
        return 1, len(row.ids)
    return len(row.continuations), row.prompt_length + max(row.continuations)
