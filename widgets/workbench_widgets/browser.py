"""The ArtifactBrowser panel: find runs and stores, compare their configs, and look at what they hold."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ipywidgets

from . import listings
from .background import Worker
from .calls import program
from .catalogue import Item, items_under
from .holdings import Holding, holdings_of
from .markup import Markup, code_box, node
from .parts import ErrorBox, Part, Title, field, row, section
from .search import found_by
from .viewer import Viewer


class ArtifactBrowser(Part):
    """A panel in which to browse runs and stores. It needs no model, and reads only the slice on show.

    `array` is that slice, `code` reproduces its figure, and `chosen` lists the chosen paths. See docs/dashboards.md.

    Parameters
    ----------
    root
        The folder under which the runs and stores lie.

    Examples
    --------
    >>> from workbench_widgets import ArtifactBrowser
    >>> with wb.Run({"lr": 0.1}) as run:
    ...     run.log(0, loss=0.5)
    >>> browser = ArtifactBrowser("runs")  # as a cell's last value, it is shown
    >>> browser.choose(run)
    >>> browser.array.item()
    0.5
    >>> browser.close()
    """

    def __init__(self, root: str | os.PathLike[str] = "runs") -> None:
        super().__init__()
        self.root, self.errors = Path(root).expanduser().absolute(), ErrorBox()
        self._ticked: list[str] = []
        self._items: dict[str, Item] = {}
        self._is_outdated = True
        self._opened: object = None  # what the viewer's sources were made from
        self._holdings: dict[str, Holding] = {}
        self._doubted: frozenset[str] = frozenset()  # the names of overlays that could not be shown
        self._on_show: Any = None
        self._page, self._label_page, self._order, self._shows_code = 0, 0, ("", False), False
        self._worker = Worker(self.errors)
        self.search = field(ipywidgets.Text(description="Search", placeholder="gpt2  lr<0.01  status=finished"), 340)
        self.search.observe(lambda _: self._turn_to(0), "value")
        refresh = ipywidgets.Button(description="Refresh")
        refresh.on_click(lambda _: self.refresh())
        self.listing = Markup(self.errors, only=self._show, switch=self._switch, page=self._turn_to, order=self._sort)
        self.details = Markup(self.errors)
        self.footer = Markup(self.errors, code=self._switch_code, page=self._turn_labels_to)
        self.viewer = Viewer("")
        self.viewer.on_drawn, self.viewer.on_cell = self._on_drawn, self._on_cell
        self.children = [
            Title("Artifacts", str(root)),
            section(row(self.search, refresh), self.errors, self.listing, self.details),
            section(self.viewer, self.footer),
        ]
        self.add_class("wb-panel")
        self.listing.show(node("div.wb-muted", "Looking…"))
        self.refresh()

    @property
    def chosen(self) -> list[str]:
        """The paths that are ticked, without those that the search hides."""
        found = {item.path for item in self._found()}
        return [path for path in self._ticked if path in found]

    @property
    def array(self) -> Any:
        """The slice on show."""
        self.wait()
        return self.viewer.array

    @property
    def code(self) -> str:
        """Python that reproduces the figure on show."""
        self.wait()
        return self._code()

    def refresh(self) -> None:
        """Look again for runs and stores, and for what is new in them."""
        self._is_outdated = True
        self._worker.submit(self._update)

    def choose(self, *wanted: Any) -> None:
        """Show these runs or stores. One that is not under the root is refused.

        Parameters
        ----------
        *wanted
            Each is a `Run`, a path, or a name in the list.
        """
        self._worker.wait()
        if not all(_find(each, self._listed) for each in wanted):  # it may be newer than the list
            self.refresh()
            self._worker.wait()
        paths = []
        for each in wanted:
            if (item := _find(each, self._listed)) is None:
                some = [item.label for item in self._listed[: listings.PAGE]]
                raise ValueError(f"{each!r} is no run or store under {self.root}. The first there are {some}.")
            paths.append(item.path)
        if not set(paths) <= {item.path for item in self._found()}:
            self.search.value = ""
        self._show(*paths)
        self._worker.wait()

    def wait(self) -> None:
        """Block until all is drawn. An error on show is raised here."""
        for _ in range(2):  # a drawing that fails has the chosen runs read again
            self._worker.wait()
            self.viewer.wait()
        for box in (self.errors, self.viewer.errors):
            if box.error is not None:
                raise box.error

    def close(self) -> None:
        """Stop any work, and free the widgets."""
        if hasattr(self, "_worker"):
            self._worker.close()
        super().close()

    @property
    def _listed(self) -> list[Item]:
        return list(self._items.values())

    def _found(self) -> list[Item]:
        return found_by(self.search.value, self._listed)

    def _show(self, *paths: str) -> None:
        self._ticked, self._doubted, self._label_page = list(dict.fromkeys(paths)), frozenset(), 0
        self._worker.submit(self._update)

    def _switch(self, path: str) -> None:
        ticked = self._ticked
        self._show(*([each for each in ticked if each != path] if path in ticked else [*ticked, path]))

    def _turn_to(self, page: int) -> None:
        self._page = page
        self._worker.submit(self._update)

    def _sort(self, key: str) -> None:
        self._order = key, self._order == (key, False)
        self._turn_to(0)

    def _read_items(self) -> None:
        """A ticked one is read again each time. If it was deleted, it stays in the list and says so."""
        items, before = self._items, self._items
        if self._is_outdated:
            self._is_outdated, self._opened, self._doubted = False, None, frozenset()
            items = {item.path: item for item in items_under(self.root)}
            self._ticked = self._ticked or [path for path, item in items.items() if item.status != "damaged"][:1]
        self._items = items | {path: (items.get(path) or before[path]).now() for path in self._ticked}

    def _update(self) -> None:
        self._read_items()
        items, found, ticked = self._listed, self._found(), self._ticked
        chosen = [self._items[path] for path in self.chosen]
        if not items:
            hint = f"There are no runs or stores in {self.root}. wb.Run(config, root) and wb.capture(to=...) make them."
            self.listing.show(node("div.wb-muted", hint))
        elif not found:
            hint = f"None of the {len(items)} match. Terms look like gpt2, lr<0.01 or status=failed."
            self.listing.show(node("div.wb-muted", hint))
        else:
            self.listing.show(*listings.item_table(found, ticked, self._order, self._page))
        self.details.show(*listings.compared(chosen, len(ticked) - len(chosen)))
        state = [(item.path, item.started, item.status, item.error) for item in chosen], self._doubted
        if state != self._opened:
            self._opened, self._holdings = state, holdings_of(chosen, self._doubted)
            is_there = any(item.status != "deleted" for item in chosen)
            empty = "Nothing is logged or saved here yet." if is_there else "Choose a run or a store above."
            self.viewer.show({name: each.source for name, each in self._holdings.items()}, empty if items else "")

    def _on_drawn(self) -> None:
        self._on_show = self.viewer.array
        if self._on_show is None and (holding := self._holdings.get(name := self.viewer.variable.value)):
            # The files may have changed since they were listed.
            self._doubted |= {name} if len(holding.owners) > 1 else set()
            self._worker.submit(self._update)
        self._show_footer()

    def _on_cell(self, labels: dict[str, Any]) -> None:
        if "sample" in labels:
            self._label_page = self._on_show["sample"].values.tolist().index(labels["sample"]) // listings.PAGE

    def _turn_labels_to(self, page: int) -> None:
        self._label_page = page
        self._show_footer()

    def _code(self) -> str:
        code = self.viewer.code
        return code and program(code, imports=["import xarray as xr"] * ("xr.concat(" in code))

    def _switch_code(self) -> None:
        self._shows_code = not self._shows_code
        self._show_footer()

    def _show_footer(self) -> None:
        code, holding = self._code(), self._holdings.get(self.viewer.variable.value)
        if not code or holding is None:
            self.footer.show()
            return
        origin = listings.origin(holding.owners, len(self.chosen))
        labels = listings.label_table(self._on_show, self._label_page)
        self.footer.show(origin, *labels, *code_box(code if self._shows_code else None))


def _find(wanted: Any, items: Sequence[Item]) -> Item | None:
    path = Path(getattr(wanted, "path", wanted)).expanduser().resolve()
    by_name = (item for item in items if item.label == wanted)
    by_path = (item for item in items if Path(item.path).resolve() == path)
    return next(itertools.chain(by_name, by_path), None)
