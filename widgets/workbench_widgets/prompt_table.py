"""A file's prompts and labels, a page at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from .markup import Markup, Node, button, cut, node, table
from .parts import ErrorBox

_ROWS_A_PAGE, _MOST_LABELS = 8, 5
Columns = Mapping[str, Callable[[int], Node]]


class PromptTable(Markup):
    """With `on_sample`, a table can have a link to each sample."""

    keeps_error = True

    def __init__(self, errors: ErrorBox, on_sample: Callable[[int], None] = lambda _: None) -> None:
        super().__init__(errors, page=self._turn, sample=on_sample)
        self._content: tuple[pd.DataFrame, Columns, bool, str] | None = None
        self._page = 0

    def fill(self, prompts: pd.DataFrame | None, last: Columns, links: bool = False, title: str = "") -> None:
        """`last` makes the cells of the last columns from a row's number. The table's other columns come before."""
        if self._content is None or prompts is not self._content[0]:
            self._page = 0
        self._content = None if prompts is None else (prompts, last, links, title)
        self._draw()

    def turn_to(self, sample: int) -> None:
        if (content := self._content) is not None and sample < len(content[0]):
            self._turn(sample // _ROWS_A_PAGE)

    def close(self) -> None:
        super().close()
        self._content = None

    def _turn(self, page: int) -> None:
        self._page = page
        self._draw()

    def _draw(self) -> None:
        if (content := self._content) is None:
            return self.show()
        prompts, last, links, title = content
        labels = [name for name in prompts if name not in last]
        page = range(len(prompts))[self._page * _ROWS_A_PAGE :][:_ROWS_A_PAGE]
        rows = (
            [
                button(str(at), "sample", at, tip="Show this sample") if links else at,
                *(cell(prompts[name].iloc[at]) for name in labels),
                *(make(at) for make in last.values()),
            ]
            for at in page
        )
        turning = node(
            "div.wb-wrap",
            node("span.wb-muted", f"{page.start} to {page.stop - 1} of {len(prompts):,}"),
            button("← Previous", "page", self._page - 1) if page.start else None,
            button("Next →", "page", self._page + 1) if page.stop < len(prompts) else None,
        )
        folded = range(1 + _MOST_LABELS, 1 + len(labels))
        shown = table(["sample", *labels, *last], rows, "wb-table.wb-prompts", folded)
        self.show(
            node("div.wb-strong", title) if title else None, shown, turning if len(prompts) > _ROWS_A_PAGE else None
        )


def cell(value: Any) -> Node:
    is_chat = isinstance(value, list) and isinstance(value[0], dict)
    return cut("\n".join(f"{turn['role']}: {turn['content']}" for turn in value) if is_chat else str(value))


def cells_of(prompts: pd.DataFrame, name: str) -> Callable[[int], Node]:
    return lambda at: cell(prompts[name].iloc[at])
