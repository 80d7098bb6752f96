"""A config as plain data, and the name that it gives a run."""

import argparse
import dataclasses
import enum
import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from .credentials import HIDDEN, is_credential, scrubbed

_PREFIX = 48
_FIRST = ("name", "experiment", "model", "model_name", "model_type")  # these lead a name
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


def recorded(config: Any, secrets: list[str], where: str = "config") -> Any:
    """As JSON holds it. Credentials are moved to `secrets`."""
    value = _opened(config)
    if isinstance(value, dict):
        found = {}
        for key, item in value.items():
            name = scrubbed(str(key))
            if name in found:
                raise ValueError(f"{where} has two keys that both read {name!r}.")
            if is_credential(name, item):
                secrets += _texts(item)
                item = HIDDEN
            found[name] = recorded(item, secrets, f"{where}[{key!r}]")
        return found
    if isinstance(value, enum.Enum):
        return recorded(value.value, secrets, where)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's numbers and arrays
        return recorded(value.tolist(), secrets, where)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | os.PathLike):
        return scrubbed(os.fsdecode(value))
    if isinstance(value, Sequence | Set):
        items: list[Any] = []
        for index, item in enumerate(value):
            flag = items[-1] if items and isinstance(items[-1], str) and items[-1].startswith("--") else ""
            if isinstance(item, str) and not item.startswith("--") and "=" not in flag and is_credential(flag, item):
                secrets.append(item)  # a command line: ["--api-key", "..."]
                item = HIDDEN
            items.append(recorded(item, secrets, f"{where}[{index}]"))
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


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple | Set):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With nested keys joined by dots."""
    return dict(_leaves(config)) if config else {}


def name_of(config: Mapping[str, Any]) -> str:
    """For a recorded config: `gpt2-lr_0.0003-3fa9c01b77`."""
    settings = _comparable(config)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:10]
    items = sorted(flattened(settings).items(), key=lambda item: (item[0] not in _FIRST, item[0].count("."), item[0]))
    parts: list[str] = []
    for key, value in items:
        if isinstance(value, str):
            part = slug(value.rstrip("/").rpartition("/")[2])
        else:
            part = f"{slug(key.rpartition('.')[2])}_{value:g}" if type(value) in (int, float) else ""
        if part and len("-".join([*parts, part])) <= _PREFIX:
            parts.append(part.replace("+", ""))
    return "-".join([*(parts or ["run"]), digest])


def _comparable(value: Any) -> Any:
    """The same for equal values, such as 1 and 1.0, and whether or not a credential was given."""
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items() if item != HIDDEN}
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, int) and abs(value) > 1e308 else value


def slug(text: str) -> str:
    """Part of a file name on any system. Never all of one: it may be empty, or a name that Windows reserves."""
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:24].rstrip("_")
