"""Controls for the keywords that an error can ask for. Each appears when a message names it, or on request.

Messages are matched, and not types of error, so a wrong match only shows a control that was not needed.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets

from .markup import Markup, button
from .numbers import parse_numbers
from .parts import ErrorBox, Part, field, sendable, set_visible

READING = ("column", "format", "encoding", "separator", "header_line", "quotes")
_COLUMNS = ("column", "rename", "corrupt", "subject", "correct", "wrong")  # their controls suggest the file's columns
_ANY_INDEX = range(1 << 17)  # the library says which layers, positions and heads there are


@dataclass(frozen=True)
class _Option:
    """`named` finds it in a message, by default as `name=`. `keywords` are what a value that is set stands for."""

    label: str
    control: Callable[..., Any]
    width: int = 120
    named: str | None = None
    keywords: Callable[[Any], dict[str, Any]] | None = None


def _text(hint: str, *suggestions: str) -> Callable[..., Any]:
    return partial(ipywidgets.Combobox, placeholder=hint, options=suggestions, continuous_update=False)


def _choice(unset: str, *values: str) -> Callable[..., Any]:
    return partial(ipywidgets.Dropdown, options=[(unset, ""), *((value, value) for value in values)])


def _indices(what: str) -> _Option:
    def keywords(text: str) -> dict[str, Any]:
        return {f"{what}s": list(parse_numbers(text, what, _ANY_INDEX) or ()) or None}

    return _Option(f"Only these {what}s", _text("0-3, 7"), 120, "Narrow .*layers", keywords)


_count = partial(ipywidgets.BoundedIntText, max=10**9)
_OPTIONS = {
    "column": _Option("Column of the prompts", _text("text"), 150),
    "format": _Option("Format", _choice("by its suffix", "txt", "csv", "tsv", "json", "parquet")),
    "encoding": _Option(
        "Encoding", _text("utf-8", "cp1252", "cp1251", "latin-1", "mac_roman", "shift_jis", "gb18030"), named="encoding"
    ),
    "separator": _Option(
        "Separator",
        _text("find it", ",", ";", r"\t", "|", ", ", "; "),
        keywords=lambda text: {"separator": text.replace(r"\t", "\t")},
    ),
    "header_line": _Option("Header line (0: find it)", _count, 125),
    "quotes": _Option(
        "Quotation marks", _choice("enclose cells", "are plain text"), keywords=lambda _: {"quotes": False}
    ),
    "rename": _Option(
        "Rename to my_…",
        _text("columns: a, b"),
        160,
        r"\.rename\(",
        lambda text: {"rename": {name: f"my_{name}" for name in map(str.strip, text.split(",")) if name}},
    ),
    "corrupt": _Option("Corrupt prompts", _text("corrupt"), named="column corrupt"),
    "subject": _Option("Subjects", _text("subject"), named="column subject"),
    "align": _Option("Unequal pairs", _choice("refuse", "align at the end"), 135, keywords=lambda _: {"align": "end"}),
    "correct": _Option("Correct answers", _text("correct"), named="column correct"),
    "wrong": _Option("Wrong answers", _text("or none"), named="call it wrong"),
    "answers": _Option(
        "Answers that are numbers", _choice("ask", "words", "words after a space", "token ids"), 160, r"astype\(str\)"
    ),
    "max_length": _Option("Max length (0: all)", _count, 110, "max_length=|Shorten it|shorter pairs"),
    "existing": _Option(
        "If the store exists",
        _choice("refuse", "resume", "overwrite"),
        110,
        "(resume|overwrite)=",
        lambda how: {how: True},
    ),
    "dtype": _Option("Dtype to keep", _choice("float32", "float16", "bfloat16"), 100),
    "batch_tokens": _Option("Batch tokens (0: any)", _count),
    **{f"{what}s": _indices(what) for what in ("layer", "position", "head")},
}


class Options(Part):
    """A row with the controls of these names, all hidden at first. `on_change` hears of each change."""

    def __init__(self, errors: ErrorBox, names: Sequence[str], on_change: Callable[[], None]) -> None:
        own = {name: option for name, option in _OPTIONS.items() if name in names}
        self.controls = {name: field(each.control(description=each.label), each.width) for name, each in own.items()}
        self.switch = Markup(errors, switch=self._switch).add_class("wb-readout")
        self.switch.keeps_error = True
        super().__init__(list(self.controls.values()))
        self.add_class("wb-row").add_class("wb-options")
        self._unset = {name: control.value for name, control in self.controls.items()}
        self._needed: set[str] = set()
        self._clean = ""  # the column of a file's clean prompts, if a message has missed the corrupt ones
        self._on_change, self._shows_all, self._is_resetting = on_change, False, False
        for name, control in self.controls.items():
            control.observe(partial(self._changed, name), "value")
        self._show()

    @property
    def values(self) -> dict[str, Any]:
        """Of the controls that are set."""
        return {name: control.value for name, control in self.controls.items() if control.value}

    def keywords(self, *names: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self.values.items():
            if name in names:
                found |= {name: value} if (keywords := _OPTIONS[name].keywords) is None else keywords(value)
        return found

    def reset(self) -> None:
        self._is_resetting = True
        for name, control in self.controls.items():
            control.value = self._unset[name]
        self._is_resetting, self._needed, self._clean = False, set(), ""
        self.suggest(())
        self._show()

    def suggest(self, columns: Sequence[str]) -> None:
        for name in self.controls.keys() & _COLUMNS:
            self.controls[name].options = tuple(map(sendable, columns))

    @contextlib.contextmanager
    def offering(self) -> Iterator[None]:
        """Show the controls that an error from the block asks for, and add a note to it that says which they are."""
        try:
            yield
        except Exception as error:
            named = [name for name in self.controls if re.search(_OPTIONS[name].named or rf"\b{name}=", str(error))]
            if columns := getattr(error, "columns", ()):
                self.suggest(columns)
                self._clean = next((name for name in columns if f"corrupt beside {name!r}" in str(error)), "")
            if named:
                error.add_note(f"Here, set {' or '.join(f'“{_OPTIONS[name].label}”' for name in named)}, above.")
                self._needed |= set(named)
                self._show()
            raise

    def _changed(self, name: str, _: object) -> None:
        if not self._is_resetting:
            if name == "corrupt" and not self.controls["column"].value:
                self.controls["column"].value = self._clean  # `read_prompts` finds it only beside a column corrupt
            self._needed.add(name)
            self._show()
            self._on_change()

    def _switch(self) -> None:
        self._shows_all = not self._shows_all
        self._show()

    def _show(self) -> None:
        for name, control in self.controls.items():
            set_visible(control, self._shows_all or name in self._needed)
        set_visible(self, self._shows_all or bool(self._needed))
        self.switch.show(button("Fewer options" if self._shows_all else "All options", "switch"))
