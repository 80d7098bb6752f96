"""A call of the workbench that can be run and can be shown as code, so the code on show is the code that ran."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import workbench as wb

from .inputs import Input

_WIDTH = 100


@dataclass(frozen=True, eq=False)
class Given:
    """An object in a call, and the name or expression that stands for it in code."""

    value: Any
    code: str

    def __repr__(self) -> str:
        return self.code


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
    if isinstance(value, list) and any(isinstance(item, Call | dict) for item in value):
        return _bracketed("[", list(map(literal, value)), "]")
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def program(*lines: str, imports: Iterable[str] = ()) -> str:
    return "\n".join([*sorted({"import workbench as wb", *imports}), "", *filter(None, lines), ""])


def inputs_in(value: Any) -> Iterator[Input]:
    if isinstance(value, Input):
        yield value
    elif isinstance(value, list | Call):
        for item in value if isinstance(value, list) else (*value.args, *value.kwargs.values()):
            yield from inputs_in(item)


def fixed(value: Any, given: Callable[[Input], Given]) -> Any:
    """A copy of a call, or of a list of them, with each input as `given` has it."""
    if isinstance(value, Call):
        kwargs = {name: fixed(item, given) for name, item in value.kwargs.items()}
        return Call(value.function, *fixed(list(value.args), given), **kwargs)
    if isinstance(value, list):
        return [fixed(item, given) for item in value]
    return given(value) if isinstance(value, Input) else value


def _bracketed(opening: str, parts: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return opening + "".join(f"\n{part},".replace("\n", "\n    ") for part in parts) + f"\n{closing}"


def evaluated(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(evaluated, value))
    if isinstance(value, dict):
        return {key: evaluated(item) for key, item in value.items()}
    return value.run() if isinstance(value, Call) else value.value if isinstance(value, Given) else value
