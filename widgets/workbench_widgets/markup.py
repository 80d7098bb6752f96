"""One widget for all that needs hover or clicks: it shows a tree of elements, and sends back the action of a click.

A view that changes only swaps its tree, so the number of widgets stays flat however long a panel is used.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import anywidget
import traitlets

from .parts import STATIC, ErrorBox, sendable

Node = dict[str, Any]
_CELL, _MOST_SENT = 300, 100_000  # characters
_OWN = ("action", "drag", "tip", "copy", "plot", "typed")
_SCRIPTS = ("plots.js", "graph.js", "presses.js", "drags.js", "keys.js", "markup.js")


def node(tag: str, /, *children: Any, **options: Any) -> Node:
    """`node("button.wb-chip", "Off", action=["switch", 3], tip="Switch it off", aria_pressed=True)`.

    Children are nodes or texts; None is left out. The options in `_OWN` are ours, the rest attributes.
    `drag` is an action that also gets the first and the last index of the children that a pointer was dragged over.
    `typed` is the action of a text field, which also gets its text when typing pauses for `data_pause` milliseconds.
    """
    name, *classes = tag.split(".")
    own = {key: value for key in _OWN if (value := options.pop(key, None)) is not None}
    attributes = {
        key.replace("_", "-"): str(value).lower() if isinstance(value, bool) else sendable(str(value))
        for key, value in (options | {"class": " ".join(classes) or None}).items()
        if value is not None and (value is not False or key.startswith("aria"))
    }
    content = [child if isinstance(child, dict) else sendable(str(child)) for child in children if child is not None]
    return own | {"tag": name, "attributes": attributes, "children": content, "tip": sendable(own.get("tip", ""))}


def button(label: str, *action: Any, style: str = "wb-link", **options: Any) -> Node:
    return node(f"button.{style}", label, action=list(action), **options)


def cut(text: str, most: int = _CELL, style: str = "") -> Node:
    """The start of a long text, with a button that opens the rest in place."""
    if len(text) <= most:
        return node(f"span{style}", text)
    unsent = f" [and {len(text) - _MOST_SENT:,} more characters]" * (len(text) > _MOST_SENT)
    rest = node("span.wb-rest", text[most:_MOST_SENT] + unsent)
    return node(f"span{style}", text[:most], rest, node("button.wb-link.wb-opener", aria_label="Show all of this text"))


def table(
    header: Iterable[Any], rows: Iterable[Iterable[Any]], style: str = "wb-table", folded: Collection[int] = ()
) -> Node:
    """Long texts are cut, and the columns at the indices `folded` are hidden. A click opens either."""

    def row(tag: str, cells: Iterable[Any]) -> Node:
        shown = (cut(cell) if isinstance(cell, str) and len(cell) > _CELL else cell for cell in cells)
        return node("tr", *(node(tag + ".wb-extra" * (at in folded), cell) for at, cell in enumerate(shown)))

    body = node("tbody", *(row("td", cells) for cells in rows))
    whole = node("div.wb-scroll", node(f"table.{style}", node("thead", row("th", header)), body))
    more = f"{len(folded):,} more column{'s' * (len(folded) > 1)}"
    return node("div.wb-folded", whole, node("button.wb-link.wb-opener", more)) if folded else whole


def code_box(code: str | None, *more: Node | None) -> list[Node]:
    """The button that shows code, and the code if it is on show."""
    copy = node("button.wb-link", "Copy", copy=code) if code else None
    tools = node("div.wb-wrap", button("Hide code" if code else "Show code", "code"), copy, *more)
    return [tools, node("pre.wb-output.wb-code.wb-scroll", code)] if code else [tools]


class Markup(anywidget.AnyWidget):
    """`actions` maps the first item of a click's action to a function of the others. `errors` shows what they raise.

    A click first clears that box, unless `keeps_error` is set for a view that people use while they read an error.
    """

    _esm = "".join((STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS)

    keeps_error = False
    tree: traitlets.List[Node] = traitlets.List().tag(sync=True)

    def __init__(self, errors: ErrorBox, /, **actions: Callable[..., object]) -> None:
        super().__init__()
        self._errors, self._actions = errors, actions
        self.on_msg(lambda _, action, __: self.act(*action))

    def show(self, *nodes: Node | None) -> None:
        self.tree = [each for each in nodes if each is not None]

    def act(self, name: str, *arguments: Any) -> None:
        """What a click does."""
        if name in self._actions:
            with self._errors.catching(clear=name != "viewed" and not self.keeps_error):
                self._actions[name](*arguments)

    def download(self, name: str, content: bytes) -> None:
        self.send({"name": name}, [content])

    def reveal(self) -> None:
        """Scroll the notebook so that this is in sight."""
        self.send({"reveals": True})

    def close(self) -> None:
        super().close()
        self._actions, self.tree = {}, []
