"""JSON, JSON Lines and Parquet, whose values have types of their own."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .labels import as_text, from_values
from .names import matches, prompt_column
from .table import Table

_MOST_KEYS = 1000


def read_json(lines: list[str], column: str | None) -> Table:
    """One JSON value that holds all prompts, or JSON Lines. Each entry is an object, or just a prompt."""
    places: Sequence[int] = [place for place, line in enumerate(lines, 1) if line.strip()]
    if len(places) > 1 and _goes_on(lines[places[0] - 1]):
        places, values = places[:1], [_decoded("".join(lines), None)]
    else:
        values = [_decoded(lines[place - 1], place) for place in places]
    unit = "line"
    if len(values) == 1 and (items := _items(values[0], column)) is not None:
        values, places, unit = items, range(1, len(items) + 1), "item"
    rows = [value if isinstance(value, dict) else {column or "text": value} for value in values]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) > _MOST_KEYS:  # each row would get a cell for every other row's keys
        raise ValueError(
            f"Its {unit}s have {len(names):,} different keys, and the limit is {_MOST_KEYS:,}. Nest or drop some."
        )
    return _table(names, [[row.get(name) for row in rows] for name in names], column, places, unit)


def _goes_on(first_line: str) -> bool:
    """Whether this line opens an array or an object that later lines complete."""
    try:
        json.loads(first_line)
    except json.JSONDecodeError as error:
        return first_line.lstrip().startswith("[") or error.pos == len(first_line)
    except ValueError, RecursionError:
        pass
    return False


def _decoded(text: str, line: int | None) -> Any:
    """The value of one line, or, without a `line`, of the whole file."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {line or error.lineno} is not JSON ({error.msg}, at character "
            f"{error.colno if line is None else error.pos + 1}). The file must be one array, such as "
            '["Hello", "Goodbye"], or have one whole value a line, such as {"text": "Hello"}, with no comma after it.'
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"In line {line}: {error}" if line else str(error)) from None


def _items(value: Any, column: str | None) -> list[Any] | None:
    """The entries of a file's only value, or None if that is itself one entry."""
    if isinstance(value, list):
        is_ids = all(type(item) is int for item in value)
        is_chat = all(isinstance(item, dict) and item.get("role") and not matches(list(item), column) for item in value)
        return None if value and (is_ids or (is_chat and "content" in value[0])) else value
    if not isinstance(value, dict) or not value:
        return None
    lists = {name: x for name, x in value.items() if isinstance(x, list)}
    of_records = [name for name, x in lists.items() if len(lists) == 1 and x and isinstance(x[0], dict)]
    named = matches(list(value), column) or of_records
    name = (named or list(value))[0]
    first = value[name]
    if isinstance(first, dict) and all(isinstance(x, dict) and x.keys() == first.keys() for x in value.values()):
        return [{name: x[key] for name, x in value.items()} for key in first]  # as pandas' `to_json` writes a table
    if name not in lists or _items(first, column) is None or any(len(x) != len(first) for x in lists.values()):
        return None
    if name == "messages" and len(lists) == 1 and any(isinstance(turn, dict) for turn in first):
        return None
    # What stands beside the lists, as in {"name": "ioi", "prompts": [...]}, becomes a label of every prompt.
    shared = {key: as_text(x) if isinstance(x, dict) else x for key, x in value.items() if key not in lists}
    if of_records or len(value) == 1:  # such as {"data": [...]}
        return [_with_shared(item, shared) if isinstance(item, dict) else item for item in first]
    return [dict(zip(lists, row, strict=True)) | shared for row in zip(*lists.values(), strict=True)]


def _with_shared(record: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    return record | {f"file_{key}" if key in record else key: x for key, x in shared.items()}


def unpacked_size(path: Path) -> int:
    """Of a Parquet file, from its footer alone."""
    try:
        footer = pq.read_metadata(path)
    except pa.ArrowInvalid as error:
        raise ValueError(f"It is no Parquet file, or only part of one. Write it again. ({error})") from None
    return sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))


def read_parquet(path: Path, column: str | None) -> Table:
    with pq.ParquetFile(path) as file:
        table = file.read()
    # pandas adds a column for the row numbers of a table that was filtered.
    kept = [index for index, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    names, columns = [table.column_names[index] for index in kept], [table[index].to_pylist() for index in kept]
    return _table(names, columns, column, range(1, len(table) + 1), "row")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        twice = next(name for (name, _), first in zip(pairs, [*found, None], strict=False) if name != first)
        raise ValueError(f"The key {twice!r} stands twice. Rename or delete one.")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _table(names: list[str], columns: list[list[Any]], column: str | None, places: Sequence[int], unit: str) -> Table:
    filled = [any(value not in (None, "") for value in row) for row in zip(*columns, strict=True)]
    if not any(filled):
        return Table([], {}, [])
    name = prompt_column(names, column, "the file")
    kept = {own: list(itertools.compress(values, filled)) for own, values in zip(names, columns, strict=True)}
    return Table.of(kept, name, from_values, list(itertools.compress(places, filled)), unit)
