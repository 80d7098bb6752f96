"""JSON Lines and Parquet, whose values have types of their own."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .labels import from_values
from .table import Table, prompt_column

_MOST_KEYS = 1000


def read_json_lines(lines: list[str], column: str | None) -> Table:
    """A line is an object, or just a prompt."""
    decode, rows, places = json.JSONDecoder(object_pairs_hook=_object).decode, [], []
    for place, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = decode(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"Line {place} is not JSON ({error.msg}, at character {error.pos + 1}). JSON Lines has one whole "
                    'value a line, such as {"text": "Hello"}, with no comma after it.'
                ) from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"In line {place}: {error}") from None
            rows.append(row if isinstance(row, dict) else {column or "text": row})
            places.append(place)
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) > _MOST_KEYS:  # each line would get a cell for every other line's keys
        raise ValueError(
            f"Its lines have {len(names):,} different keys, and the limit is {_MOST_KEYS:,}. Nest or drop some."
        )
    return _table(names, [[row.get(name) for row in rows] for name in names], column, places, "line")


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


def _table(names: list[str], columns: list[list[Any]], column: str | None, places: Sequence[int], unit: str) -> Table:
    filled = [any(value not in (None, "") for value in row) for row in zip(*columns, strict=True)]
    if not any(filled):
        return Table([], {}, [])
    name = prompt_column(names, column, "the file")
    kept = {own: list(itertools.compress(values, filled)) for own, values in zip(names, columns, strict=True)}
    return Table.of(kept, name, from_values, list(itertools.compress(places, filled)), unit)
