"""The ArtifactBrowser's tables: the runs and stores found, how the ticked ones differ, and samples' labels."""

from collections.abc import Collection, Sequence
from typing import Any

import xarray as xr

from .catalogue import Item
from .markup import Node, button, cut, node, table
from .settings import Settings, column, differing

PAGE = 10
_MOST_SETTINGS, _MOST_RESULTS = 4, 3  # columns, before the others are opened
_RESULT_DIGITS = 5


def item_table(items: Sequence[Item], ticked: Collection[str], order: tuple[str, bool], page: int) -> list[Node]:
    """One page of the list. `order` has the key to sort by, and whether the greatest comes first."""
    key, is_reversed = order
    having = sorted((item for item in items if key in item.values), key=lambda item: _rank(item.values[key]))
    items = [*having[:: -1 if is_reversed else 1], *(item for item in items if key not in item.values)]
    settings = differing([item.config for item in items if item.kind == items[0].kind and item.config])
    results = dict.fromkeys(name for item in items for name, x in item.results.items() if not isinstance(x, str))
    taken = {"name", "status", *(name for item in items for name in item.config)}
    titles = {"name": "name", "status": "status"}
    titles |= {f"config.{name}": "config." * (name in titles) + name for name in settings}
    titles |= {f"last.{name}": "last." * (name in taken) + name for name in results}
    first = 3 + len(settings)  # the column of the first result
    folded = {*range(3 + _MOST_SETTINGS, first), *range(first + _MOST_RESULTS, first + len(results))}
    arrow = " ▼" if is_reversed else " ▲"
    header = [button(title + arrow * (each == key), "order", each, tip="Sort") for each, title in titles.items()]
    rows, pages = _paged(len(items), page)
    values = [item.values for item in items[rows]]
    cells = [_cells(values, each, _RESULT_DIGITS if each.startswith("last.") else 17) for each in [*titles][2:]]
    body = ([*_first_cells(item, item.path in ticked), *rest] for item, *rest in zip(items[rows], *cells, strict=True))
    hint = node("span.wb-muted", "Tick several to compare and overlay them.") if len(items) > 1 else None
    return [table(["", *header], body, folded=folded), node("div.wb-wrap", *pages, hint)]


def compared(items: Sequence[Item], hidden: int) -> list[Node]:
    """The settings of one item, or those in which several differ. `hidden` counts the ticks that the search hides."""
    notes = [node("div.wb-warning", item.error) for item in items if item.error]
    if hidden:
        notes.append(node("div.wb-muted", f"{hidden} ticked, but hidden by the search and left out."))
    configs = [item.config for item in items]
    if len(items) == 1:
        settings = (node("span", node("span.wb-muted", f"{key} "), *_cells(configs, key)) for key in configs[0])
        return [*notes, node("div.wb-wrap.wb-settings.wb-scroll", *settings)]
    if not (keys := differing(configs)):
        return [*notes, node("div.wb-muted", "These have the same config.")] if items else notes
    names = (node("span.wb-name", item.label, tip=item.label) for item in items)
    rows = zip(names, *(_cells(configs, key) for key in keys), strict=True)
    return [*notes, table(["what differs", *keys], rows, "wb-table.wb-differences")]


def origin(owners: Sequence[Item], chosen: int) -> Node | None:
    """Says whose values are on show, unless the legend names every chosen run."""
    if len(owners) == chosen > 1:
        return None
    text = f"From {owners[0].label}" if len(owners) == 1 else f"From {len(owners)} runs"
    return node("div.wb-muted", text + f", out of {chosen} ticked" * (len(owners) < chosen))


def label_table(array: Any, page: int) -> list[Node]:
    """The labels of an array with a row for each sample, as a pooled capture has. Only one page of them is read."""
    if not isinstance(array, xr.DataArray) or "sample" not in array.coords or "token" in array.dims:
        return []
    dims, pages = array["sample"].dims, list[Node | None]()
    if dims:
        rows, pages = _paged(array.sizes[dims[0]], page)
        array = array.isel({dims[0]: rows})
    # Once a slider has picked a sample, its labels have no dim, and neither has the layer that another one picked.
    labels = {str(name): x.values.ravel().tolist() for name, x in array.coords.items() if x.dims == dims}
    keys = [key for key in labels if key not in ("sample", "sample_length", "layer", "head")]
    samples = [dict(zip(labels, row, strict=True)) for row in zip(*labels.values(), strict=True)]
    body = zip(labels["sample"], *(_cells(samples, key) for key in keys), strict=True)
    return [table(["sample", *keys], body, "wb-table.wb-differences"), node("div.wb-wrap", *pages)] if keys else []


def _paged(count: int, page: int) -> tuple[slice, list[Node | None]]:
    """The rows of a page, and the buttons that turn it."""
    page = min(page, (count - 1) // PAGE)
    rows = slice(page * PAGE, min((page + 1) * PAGE, count))
    return rows, [
        node("span.wb-muted", f"{rows.start + 1:,} to {rows.stop:,} of {count:,}"),
        button("Previous", "page", page - 1) if page else None,
        button("Next", "page", page + 1) if rows.stop < count else None,
    ]


def _first_cells(item: Item, is_ticked: bool) -> list[Node]:
    return [
        node(
            "input",
            type="checkbox",
            checked=is_ticked,
            action=["switch", item.path],
            aria_label=f"Compare {item.label}",
        ),
        button(item.label, "only", item.path, style="wb-link.wb-name", tip=item.label),
        node(f"span.wb-{item.status}", "store, " * (item.kind == "store") + item.status, tip=item.error),
    ]


def _cells(rows: Sequence[Settings], key: str, digits: int = 17) -> list[Node]:
    """A text that is cut at its end opens with a click. Hovering shows what is rounded, or cut in its middle."""
    wholes = [str(row.get(key, "")) for row in rows]
    return [
        cut(whole, len(text) - 1) if text == whole[: len(text) - 1] + "…" else node("span", text, tip=whole[:2000])
        for text, whole in zip(column(rows, key, digits), wholes, strict=True)
    ]


def _rank(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) and value == value else (True, str(value))
