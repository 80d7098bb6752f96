"""An array in its stored form, and the way back to its values. Stores and runs both read through here.

A file's description gives each array a *place*: `[kind, offset]`, and for text also the width of its characters, or
the offset and size of its table. See docs/store.md.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .checksums import checksum
from .precision import raw_dtype, widen
from .text import factorize, to_json

_WIDEST_CHARS = 256  # every row is as wide as the longest text, so longer ones go in a table


@dataclass(frozen=True)
class Column:
    kind: str  # a dtype's name, "chars" or "table"
    stored: np.ndarray
    table: np.ndarray | None = None
    block: int = 1 << 14  # how many bytes each checksum covers


def text_column(values: np.ndarray, escaped: bool) -> Column:
    codes, distinct = factorize(values.ravel().tolist())
    if not escaped and max(map(len, encoded := [text.encode() for text in distinct]), default=0) <= _WIDEST_CHARS:
        chars = np.array(encoded or [b""], "S")
        return Column("chars", chars[codes].view("S1").reshape(*values.shape, chars.itemsize))
    return Column("table", codes.reshape(values.shape), np.frombuffer(to_json(distinct), np.uint8))


def stored_dtype(place: Sequence[Any]) -> np.dtype:
    """The type of one stored element: a number, the UTF-8 bytes of a text, or a text's number in the table."""
    kind = place[0]
    return np.dtype(f"S{place[2]}") if kind == "chars" else raw_dtype("int32" if kind == "table" else kind)


def read_table(descriptor: int, place: Sequence[Any], expected: str | None) -> np.ndarray | None:
    """The distinct texts of a table, or None if they do not match the `expected` checksum. Format 1 has none."""
    packed = os.pread(descriptor, place[3], place[2])
    is_intact = expected in (None, checksum(packed))
    return np.array(json.loads(packed.decode("utf-8", "surrogatepass")), object) if is_intact else None


def decode(kind: str, stored: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """The values of stored elements. Equal texts share one object."""
    if kind == "chars":
        codes, distinct = factorize(stored.ravel().tolist())
        return np.array([text.decode() for text in distinct], object)[codes].reshape(stored.shape)
    return widen(stored, kind) if table is None else table[stored.ravel()].reshape(stored.shape)
