"""A call of the workbench that can be run and can be shown as code, so the code on show is the code that ran."""

import itertools
import math
import weakref
from typing import Any

from IPython.core.getipython import get_ipython

import workbench as wb

_WIDTH = 100
_numbers = itertools.count()
_unnamed: weakref.WeakValueDictionary[int, "Given"] = weakref.WeakValueDictionary()


def notebook_names() -> dict[str, Any]:
    if (shell := get_ipython()) is None:
        return {}
    return {name: x for name, x in dict(shell.user_ns).items() if name[0] != "_" and name not in shell.user_ns_hidden}


def given(number: int) -> Any:
    """An object that an open panel was given, and that has no name in the notebook. "Show code" uses this."""
    if number not in _unnamed:
        raise LookupError("The panel that held this object is closed. Put the object here in place of this call.")
    return _unnamed[number].value


class Given:
    """An object from the notebook. In code it is its name there, unless the code itself uses that name.

    With `latest`, it follows that name of the notebook, so a function can be written again without attaching it again.
    """

    def __init__(self, value: Any, name: str | None = None, latest: str | None = None) -> None:
        self._value, self._name, self._latest, self._number = value, name, latest, next(_numbers)
        _unnamed[self._number] = self

    @property
    def value(self) -> Any:
        return self._value if self._latest is None else notebook_names().get(self._latest, self._value)

    def __repr__(self) -> str:
        own = self.value
        names = (name for name, value in notebook_names().items() if value is own)
        usable = (name for name in names if name not in ("out", "effect", "patterns", "prompts", "pairs", "acts"))
        return self._name or next(usable, f"given({self._number})")


class Call:
    def __init__(self, function: str, /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args = function, args
        self.kwargs = {name: value for name, value in kwargs.items() if value is not None}

    def run(self, **unshown: Any) -> Any:
        """`unshown` are keywords that do not change the result, such as a streamer."""
        kwargs = {name: evaluated(value) for name, value in self.kwargs.items()}
        return getattr(wb, self.function)(*map(evaluated, self.args), **kwargs, **unshown)

    def __repr__(self) -> str:
        parts = [*map(literal, self.args), *(f"{name}={literal(value)}" for name, value in self.kwargs.items())]
        return _bracketed(f"wb.{self.function}(", parts, ")")


def literal(value: Any) -> str:
    if isinstance(value, list) and any(isinstance(item, Call) for item in value):
        return _bracketed("[", list(map(literal, value)), "]")
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def program(*lines: str) -> str:
    body = "\n".join(filter(None, lines))
    return "import workbench as wb\n" + "from workbench_widgets import given\n" * ("given(" in body) + f"\n{body}\n"


def _bracketed(opening: str, parts: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return opening + "".join(f"\n{part},".replace("\n", "\n    ") for part in parts) + f"\n{closing}"


def evaluated(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(evaluated, value))
    return value.run() if isinstance(value, Call) else value.value if isinstance(value, Given) else value
