"""A config as plain data."""

import argparse
import dataclasses
import enum
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from .credentials import secrecy
from .hiding import HIDDEN

_NOT_SETTINGS = ("transformers_version", "_commit_hash")


def as_dict(config: Any) -> dict[Any, Any]:
    """The config's own values, in dicts of our own."""
    found = _opened(config)
    if not isinstance(found, dict):
        raise TypeError(f"A config is a dict, a dataclass or a transformers config, not a {type(config).__name__}.")
    return found


def _opened(value: Any) -> Any:
    if isinstance(value, type):
        return value
    if hasattr(value, "to_dict") and not isinstance(value, Mapping):
        value = {key: item for key, item in value.to_dict().items() if key not in _NOT_SETTINGS}
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _opened(item) for key, item in value.items()}
    return list(map(_opened, value)) if isinstance(value, list) else value


def plain(config: Any, where: str = "config") -> Any:
    """The config as JSON holds it. Its credentials are still in it."""
    value = _opened(config)
    if isinstance(value, dict):
        found = {}
        for key, item in value.items():
            if (name := str(key)) in found:
                raise ValueError(f"{where} has two keys that both read {name!r}.")
            try:
                found[name] = plain(item, f"{where}[{key!r}]")
            except TypeError:
                if not secrecy(name, item):
                    raise
                found[name] = HIDDEN  # an object that holds a credential, such as a client's `auth`
        return found
    if isinstance(value, enum.Enum):
        return plain(value.value, where)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's numbers and arrays
        return plain(value.tolist(), where)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Sequence | Set):
        items = [plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if type(value).__name__.endswith(("dtype", "DType", "device", "date", "datetime")):
        return str(value)
    if callable(value) and _is_named(value):
        return f"{value.__module__}.{value.__qualname__}"
    raise TypeError(
        f"{where} is a {type(value).__name__}, which has no stable text to name a run by. "
        "Use numbers, text, lists, dicts, paths, dtypes, classes or named functions."
    )


def _is_named(function: Any) -> bool:
    """Whether its name says all: two closures, or the methods of two objects, share a name and differ."""
    name, owner = getattr(function, "__qualname__", "<lambda>"), getattr(function, "__self__", None)
    is_closure = "<locals>" in name and getattr(function, "__closure__", None)
    return "<lambda>" not in name and not is_closure and not (inspect.ismethod(function) and not inspect.isclass(owner))


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With nested keys joined by dots."""
    return dict(_leaves(config)) if config else {}
