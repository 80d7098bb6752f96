"""The parts that panels are made of: literal text, a place for errors, labelled fields, rows and sections."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

STATIC = Path(__file__).parent / "static"

logger = logging.getLogger("workbench_widgets")
logger.addHandler(logging.NullHandler())  # or Python would print each traceback into whichever cell ran last
_WHITESPACE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"})


class PlainText(anywidget.AnyWidget):
    """Text exactly as given, in spans of (text, CSS class). ipywidgets' Label and HTML would typeset `$...$`."""

    _esm = (STATIC / "text.js").read_text(encoding="utf-8")

    spans: traitlets.List[tuple[str, str]] = traitlets.List().tag(sync=True)
    role = traitlets.Unicode().tag(sync=True)

    def __init__(self, text: str = "", style: str = "", role: str = "") -> None:
        super().__init__(role=role)
        self.text = text
        if style:
            self.add_class(style)

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)

    @text.setter
    def text(self, text: str) -> None:
        self.spans = [(sendable(text), "")] if text else []


class Title(PlainText):
    """Each panel has one, so the styles of all its parts come with it."""

    _css = "".join(file.read_text(encoding="utf-8") for file in sorted(STATIC.glob("*.css")))

    def __init__(self, name: str, detail: str = "") -> None:
        super().__init__(style="wb-title")
        self._name = name
        self.describe(detail)

    def describe(self, detail: str) -> None:
        self.spans = [(f"{self._name}  ", "wb-strong"), (sendable(detail), "wb-muted")]


class ErrorBox(PlainText):
    """Shows what went wrong in a callback or a thread, where Jupyter would show nothing."""

    def __init__(self) -> None:
        super().__init__(style="wb-error", role="alert")
        self.error: Exception | None = None

    def clear(self) -> None:
        self.error, self.text = None, ""

    @contextlib.contextmanager
    def catching(self, clear: bool = True) -> Iterator[None]:
        """Clear the box, then show, keep and log any exception from the block in place of raising it."""
        if clear:
            self.clear()
        try:
            yield
        except Exception as error:
            logger.exception("Shown in a panel")
            # The workbench explains bad input with these types; any other message may make no sense alone.
            is_ours = isinstance(error, ValueError) and type(error).__module__.startswith("workbench.")
            plain = (is_ours or type(error) in (ValueError, TypeError) or isinstance(error, OSError)) and str(error)
            self.text = "\n".join([plain or f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
            self.error = error


def sendable(text: str) -> str:
    """A lone surrogate would stop the whole message to the browser."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def visible(token: str) -> str:
    return sendable(token).translate(_WHITESPACE) or "∅"


def offer(control: Any, options: Sequence[Any], wanted: object) -> None:
    """Give a dropdown these (label, value) options, and select `wanted` if it is one of them, else the first."""
    labelled, values = tuple((sendable(label), value) for label, value in options), [value for _, value in options]
    with control.hold_sync():
        if control.options != labelled:
            control.options = labelled
        control.value = wanted if wanted in values else next(iter(values), None)


def field[W: ipywidgets.DOMWidget](control: W, width: int) -> W:
    """`control`, this many pixels wide (0: all the room there is), with its description above it."""
    control.layout.width = f"{width}px" if width else "auto"
    return control.add_class("wb-field")


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children).add_class("wb-row")


def section(*children: ipywidgets.Widget) -> ipywidgets.VBox:
    return ipywidgets.VBox(children).add_class("wb-section")


def set_visible(widget: ipywidgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class Part(ipywidgets.VBox):
    """A box that closes all that is in it. ipywidgets keeps each widget alive until it is closed."""

    children: Any

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell in JupyterLab to see it>"

    def __del__(self) -> None:
        """It is collected only once it is closed, or as Python exits, when closing would print a traceback."""

    def close(self) -> None:
        children, self.children = getattr(self, "children", ()), ()
        close_all(*children, self.layout)
        super().close()


def close_all(*widgets: Any) -> None:
    for widget in widgets:
        if isinstance(widget, ipywidgets.Widget):
            if not isinstance(widget, Part):
                close_all(*getattr(widget, "children", ()), getattr(widget, "layout", 0), getattr(widget, "style", 0))
            widget.close()
