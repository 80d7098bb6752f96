"""The ArtifactBrowser panel: find runs and stores, compare their configs, and look at what they hold."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets

from .background import Worker
from .calls import program
from .catalogue import Item, items_under, sources_of
from .markup import Markup, Node, button, code_box, node, table
from .parts import ErrorBox, Part, Title, field, row, section
from .search import matches
from .viewer import Viewer

_PAGE = 10
_MOST_SETTINGS, _MOST_RESULTS = 4, 3
_NOTHING = object()


class ArtifactBrowser(Part):
    """Browse the runs and stores under `root`. It needs no model, and reads only the slice on show.

    `browser.array` is that slice, `browser.code` reproduces its figure, and `browser.chosen` lists the chosen paths.
    """

    def __init__(self, root: str | os.PathLike[str] = "runs") -> None:
        super().__init__()
        self.root, self.errors = Path(root).expanduser().absolute(), ErrorBox()
        self.chosen: list[str] = []
        self._items: list[Item] | None = None
        self._opened: list[str] | None = None
        self._page, self._order, self._shows_code = 0, ("", False), False
        self._worker = Worker(self.errors)
        self.search = field(ipywidgets.Text(description="Search", placeholder="gpt2  lr<0.01  status=finished"), 340)
        self.search.observe(lambda _: self._turn_to(0), "value")
        refresh = ipywidgets.Button(description="Refresh")
        refresh.on_click(lambda _: self.refresh())
        self.listing = Markup(self.errors, only=self._show, switch=self._switch, page=self._turn_to, order=self._sort)
        self.details, self.footer = Markup(self.errors), Markup(self.errors, code=self._switch_code)
        self.viewer = Viewer("")
        for part in (self.viewer.view, self.viewer.toolbar):
            part.observe(lambda _: self._show_footer(), "tree")
        self.children = [
            Title("Artifacts", str(root)),
            section(row(self.search, refresh), self.errors, self.listing, self.details),
            section(self.viewer, self.footer),
        ]
        self.add_class("wb-panel")
        self.listing.show(node("div.wb-muted", "Looking…"))
        self.refresh()

    @property
    def array(self) -> Any:
        self.wait()
        return self.viewer.array

    @property
    def code(self) -> str:
        self.wait()
        return self._code()

    def refresh(self) -> None:
        """Look again for runs and stores, and for what is new in them."""
        self._items = None
        self._worker.submit(self._update)

    def choose(self, *wanted: Any) -> None:
        """Show these runs or stores: each a `Run`, a path, or a name in the list. One that is not there is refused."""
        self._worker.wait()
        items = self._items or []
        if not all(_find(each, items) for each in wanted):  # it may be newer than the list
            self.refresh()
            self._worker.wait()
            items = self._items or []
        paths = []
        for each in wanted:
            if (item := _find(each, items)) is None:
                some = [item.label for item in items[:_PAGE]]
                raise ValueError(f"{each!r} is no run or store under {self.root}. The first there are {some}.")
            paths.append(item.path)
        self._show(*paths)
        self._worker.wait()

    def _show(self, *paths: str) -> None:
        self.chosen = list(paths)
        self._worker.submit(self._update)

    def wait(self) -> None:
        """Block until all is drawn. An error on show is raised here."""
        self._worker.wait()
        self.viewer.wait()
        for box in (self.errors, self.viewer.errors):
            if box.error is not None:
                raise box.error

    def close(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()
        super().close()

    def _switch(self, path: str) -> None:
        self._show(*([each for each in self.chosen if each != path] if path in self.chosen else [*self.chosen, path]))

    def _turn_to(self, page: int) -> None:
        self._page = page
        self._worker.submit(self._update)

    def _sort(self, key: str) -> None:
        self._order = key, self._order == (key, False)
        self._turn_to(0)

    def _update(self) -> None:
        if (items := self._items) is None:
            items = self._items = items_under(self.root)
            self._opened = None
            self.chosen = self.chosen or [item.path for item in items if item.status != "damaged"][:1]
        paths, by_path = self.chosen, {item.path: item for item in items}
        chosen = [by_path[path] for path in paths if path in by_path]
        self.listing.show(*self._listing(items))
        if paths != self._opened:
            self._opened = paths
            self.details.show(*_compared(chosen))
            empty = "Nothing is logged or saved here yet." if chosen else "Choose a run or a store above."
            self.viewer.show(sources_of(chosen), empty if items else "")

    def _listing(self, items: list[Item]) -> list[Node]:
        if not items:
            hint = f"There are no runs or stores in {self.root}. wb.Run(config, root) and wb.capture(to=...) make them."
            return [node("div.wb-muted", hint)]
        found = [item for item in items if matches(self.search.value, item.values)] if self.search.value else items
        if not found:
            return [
                node("div.wb-muted", f"None of the {len(items)} match. Terms look like gpt2, lr<0.01 or status=failed.")
            ]
        key, is_reversed = self._order
        if key:
            having = sorted((item for item in found if key in item.values), key=lambda item: _rank(item.values[key]))
            found = [*having[:: -1 if is_reversed else 1], *(item for item in found if key not in item.values)]
        alike = [item for item in found if item.kind == found[0].kind and item.status != "damaged"]
        results = list(
            dict.fromkeys(key for item in found for key, x in item.results.items() if not isinstance(x, str))
        )
        keys = [*_differing(item.config for item in alike)[:_MOST_SETTINGS], *results[:_MOST_RESULTS]]
        start = min(self._page, (len(found) - 1) // _PAGE) * _PAGE
        arrow = " ▼" if is_reversed else " ▲"
        header = [button(each + arrow * (each == key), "order", each, tip="Sort") for each in ("name", "status", *keys)]
        rows = (self._row(item, keys) for item in found[start : start + _PAGE])
        pages = [
            node("span.wb-muted", f"{start + 1} to {min(start + _PAGE, len(found))} of {len(found):,}"),
            button("Previous", "page", start // _PAGE - 1) if start else None,
            button("Next", "page", start // _PAGE + 1) if start + _PAGE < len(found) else None,
            node("span.wb-muted", "Tick several to compare and overlay them.") if len(found) > 1 else None,
        ]
        return [table(["", *header], rows), node("div.wb-wrap", *pages)]

    def _row(self, item: Item, keys: Sequence[str]) -> list[Any]:
        options = {"type": "checkbox", "checked": item.path in self.chosen, "aria_label": f"Compare {item.label}"}
        status = node(f"span.wb-{item.status}", "store, " * (item.kind == "store") + item.status, tip=item.error)
        name = button(item.label, "only", item.path, style="wb-link.wb-name", tip=item.label)
        values = item.values
        return [node("input", action=["switch", item.path], **options), name, status, *(_cell(values, k) for k in keys)]

    def _code(self) -> str:
        code = self.viewer.code
        return code and program(code).replace("\n", "\nimport xarray as xr\n", code.count("xr.concat(["))

    def _switch_code(self) -> None:
        self._shows_code = not self._shows_code
        self._show_footer()

    def _show_footer(self) -> None:
        code = self._code()
        self.footer.show(*(code_box(code if self._shows_code else None) if code else ()))


def _find(wanted: Any, items: Sequence[Item]) -> Item | None:
    path = Path(getattr(wanted, "path", wanted)).expanduser().resolve()
    by_name = (item for item in items if item.label == wanted)
    by_path = (item for item in items if Path(item.path).resolve() == path)
    return next(itertools.chain(by_name, by_path), None)


def _compared(items: Sequence[Item]) -> list[Node]:
    errors = [node("div.wb-warning", item.error) for item in items if item.error]
    if len(items) == 1:
        settings = (
            node("span", node("span.wb-muted", f"{key} "), _cell(items[0].config, key)) for key in items[0].config
        )
        return [*errors, node("div.wb-wrap.wb-settings.wb-scroll", *settings)]
    keys = _differing(item.config for item in items)
    if not keys:
        return [*errors, node("div.wb-muted", "These have the same config." * bool(items))]
    rows = (
        [node("span.wb-name", item.label, tip=item.label), *(_cell(item.config, key) for key in keys)] for item in items
    )
    return [*errors, table(["what differs", *keys], rows, "wb-table.wb-differences")]


def _differing(configs: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = [*configs] or [{}]
    keys = dict.fromkeys(key for config in (first, *others) for key in config)
    return [key for key in keys if any(other.get(key, _NOTHING) != first.get(key, _NOTHING) for other in others)]


def _cell(values: dict[str, Any], key: str) -> Node:
    value = values.get(key, "")
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return node("span", text if len(text) <= 40 else text[:39] + "…", tip=str(value)[:2000])


def _rank(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))
