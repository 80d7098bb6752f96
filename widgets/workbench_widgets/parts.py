"""The parts that panels are made of: literal text, a place for errors, labelled fields, rows and sections."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import anywidget
import ipywidgets
import traitlets

_STATIC = Path(__file__).parent / "static"
_W = TypeVar("_W", bound=ipywidgets.DOMWidget)

logger = logging.getLogger("workbench_widgets")
logger.addHandler(logging.NullHandler())  # or Python would print each traceback into whichever cell ran last


class PlainText(anywidget.AnyWidget):
    """Text exactly as given, in spans of (text, CSS class). ipywidgets' Label and HTML would typeset `$...$`."""

    _esm = (_STATIC / "text.js").read_text(encoding="utf-8")
    _css = (_STATIC / "panel.css").read_text(encoding="utf-8")  # every panel has text, so the styles come with it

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
        self.spans = [(text, "")] if text else []


class ErrorBox(PlainText):
    """Shows what went wrong in a callback or a thread, where Jupyter would show nothing."""

    def __init__(self) -> None:
        super().__init__(style="wb-error", role="alert")
        self.error: Exception | None = None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Clear the box, then show, keep and log any exception from the block in place of raising it."""
        self.error, self.text = None, ""
        try:
            yield
        except Exception as error:
            logger.exception("Shown in a panel")
            # The workbench explains bad input with these two types; any other message may make no sense alone.
            plain = type(error) in (ValueError, TypeError) and str(error)
            self.text = "\n".join([plain or f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
            self.error = error


def field(control: _W, width: int) -> _W:
    """`control`, this many pixels wide, with its description above it."""
    control.layout.width = f"{width}px"
    return control.add_class("wb-field")


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children).add_class("wb-row")


def section(heading: str, *children: ipywidgets.Widget) -> ipywidgets.VBox:
    return ipywidgets.VBox([PlainText(heading, "wb-heading"), *children]).add_class("wb-section")


def set_visible(widget: ipywidgets.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def close_all(*widgets: ipywidgets.Widget) -> None:
    """Close widgets with their children, layouts and styles. ipywidgets keeps each alive until it is closed."""
    for widget in widgets:
        parts = [*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)]
        close_all(*(part for part in parts if isinstance(part, ipywidgets.Widget)))
        ipywidgets.Widget.close(widget)
