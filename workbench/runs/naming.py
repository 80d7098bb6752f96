"""What is stored of a config, and the name that it gives a run."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .config import flattened, plain
from .credentials import Secrecy, looks_random
from .hiding import HIDDEN, Hider

_PREFIX = 48
_SHORT = 80  # a longer text, or last part of a path, gives nothing to a name
# Addresses, assignments and command lines have these. They give nothing to a name, whether or not they hold a secret.
_NOT_PLAIN = re.compile(r"[:@?=&]|%[0-9A-Fa-f]{2}|.</|(?<!\S)--?[A-Za-z]")
_FIRST = ("name", "experiment", "model", "model_name", "model_type")  # these lead a name


@dataclass(frozen=True)
class Identity:
    """A config as the disk knows it."""

    stored: dict[str, Any]  # without all that may be a credential
    name: str  # such as gpt2-lr_0.0003-3fa9c01b77
    secrets: list[str] = field(repr=False)  # the texts that were taken out of `stored`
    _unfiltered_name: str = field(repr=False)

    @classmethod
    def of(cls, config: Any) -> Identity:
        """The digest covers all that is not surely a credential. The rest of the name has only short, plain values."""
        given, hider = plain(config), Hider(Secrecy.MAYBE)
        stored, counted = hider.value(given), _comparable(Hider(Secrecy.SURELY).value(given))
        digest = hashlib.sha256(json.dumps(counted, sort_keys=True).encode()).hexdigest()[:10]
        settings, shown = flattened(counted), flattened(stored)
        readable = {key: value for key, value in settings.items() if shown.get(key) == value and _is_plain(key, value)}
        return cls(stored, _name(readable, digest, _number), hider.secrets, _name(settings, digest, "{:g}".format))

    def home(self, root: Path) -> Path:
        """The folder of the config's attempts. Runs of format 1 stay where they are.

        They were named by all values, with every number rounded to six digits.
        """
        return root / (self._unfiltered_name if (root / self._unfiltered_name).is_dir() else self.name)


def _label(key: str, value: Any) -> str:
    """The text that stands for a setting in a name: the end of a path, or the key of a number."""
    return value.rstrip("/").rpartition("/")[2] if isinstance(value, str) else key.rpartition(".")[2]


def _is_plain(key: str, value: Any) -> bool:
    label = _label(key, value)
    text = value if isinstance(value, str) else label
    if len(text if re.search(r"\s", text) else label) > _SHORT or HIDDEN in label or _NOT_PLAIN.search(text):
        return False
    return not looks_random(label, 16) and not re.search("[a-z]{25}|[A-Z]{20}", label)


def _number(value: float) -> str:
    """A whole number, such as a seed, is not rounded."""
    return (
        str(value) if isinstance(value, int) and abs(value) < 2**64 and float(f"{value:g}") != value else f"{value:g}"
    )


def _name(settings: Mapping[str, Any], digest: str, number: Callable[[float], str]) -> str:
    parts: list[str] = []
    for key in sorted(settings, key=lambda key: (key not in _FIRST, key.count("."), key)):
        part = slug(_label(key, value := settings[key]))
        if not isinstance(value, str):
            part = f"{part}_{number(value)}" if type(value) in (int, float) else ""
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
