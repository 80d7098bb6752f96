"""CSV and TSV as people and spreadsheets write them. The header decides the separator, and every row must agree.

pandas' reader is not used: it pads short rows, and cannot tell on which line of the file a row stands.
"""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .labels import from_cells
from .names import ColumnError, matches, prompt_column, refuse_half_a_pair
from .spaces import QUOTE_MARK, is_spaced, marked_quotes, require_clear_spaces, spaced_before_quotes
from .table import Table

SEPARATORS = ",;\t|"
_UNSEEN = "\ud800"  # a separator that no prompt can hold
_HEADER_WITHIN = 20  # lines that are not blank
_MOST_TITLE_LINES = 5
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return list(filter(None, self.cells))


def read_table(
    lines: list[str], column: str | None, separator: str | None, header_line: int | None, quotes: bool
) -> Table:
    if separator is not None and not re.fullmatch(r'[^"\r\n] ?', separator):
        raise ValueError(
            f"separator= is one character, such as ';' or '\\t', or one and a space, as in ', '; not {separator!r}."
        )
    is_said_spaced, separator = len(separator or "") == 2, separator and separator[0]
    if header_line is not None and not 1 <= header_line <= len(lines):
        raise ValueError(f"header_line= is one of the lines 1 to {len(lines)}, not {header_line}.")
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0].rstrip("\r\n"))):
        lines, separator = ["\n", *lines[1:]], separator or hint[1]
    separators = separator or SEPARATORS
    header = find_header(lines, column, separators, header_line) or _refuse(lines, column, separators, header_line)
    name = prompt_column(header.names, column, f"line {header.line}")
    first = next((line for line in lines[header.line :] if line.strip(f"{header.separator} \r\n")), "")
    spaced = is_said_spaced or is_spaced(lines[header.line - 1], first, header.separator, len(header.names), quotes)
    numbered = _all_rows(lines, header, quotes, spaced)
    places, rows = [place for place, _ in numbered], [row for _, row in numbered]
    columns = _columns(header, places, rows)

    def unquoted(column: str) -> list[tuple[int, str]]:
        marked = lines[: header.line] + marked_quotes(lines[header.line :], header.separator)
        again, index = (
            dict(_all_rows(marked, header, quotes, spaced) if quotes else numbered),
            header.cells.index(column),
        )
        cells = ((place, again[place][index]) for place in places)
        return [(place, cell) for place, cell in cells if cell and not cell.startswith(QUOTE_MARK)]

    if rows and not is_said_spaced:
        require_clear_spaces(columns, name, header.separator, spaced, unquoted)
    return Table.of(columns, name, lambda cells: from_cells(cells, header.separator), places)


def find_header(lines: list[str], column: str | None, separators: str, line: int | None = None) -> Header | None:
    """The first line that names the prompts' column, if all above it can be a title."""
    head = _head(lines, line)
    found = [
        header
        for index, number in enumerate(head)
        for header in _readings(lines, number, separators)
        if matches(header.cells, column) and _is_title(lines, head[:index], header)
    ]
    if not found:
        return None
    first = found[0]
    if len(found) > 1 and len(first.names) == 1 and not matches(first.names, column or "text"):  # "Prompts"
        second = found[1]
        if len(second.names) == 1 or f"{second.separator} " in lines[second.line - 1]:  # it reads like a prompt too
            raise ValueError(f"The header could be line {first.line} or line {second.line}. Pass header_line=.")
        found = found[1:]
    if len(rivals := [header.separator for header in found if header.line == found[0].line]) > 1:
        raise ValueError(f"The columns of line {found[0].line} could be split at any of {rivals}. Pass separator=.")
    return found[0]


def _head(lines: list[str], only: int | None) -> list[int]:
    filled = (number for number, line in enumerate(lines, 1) if line.strip(f'{SEPARATORS}" \r\n'))
    return [only] if only else list(itertools.islice(filled, _HEADER_WITHIN))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _readings(lines: list[str], number: int, separators: str) -> list[Header]:
    """The line as a header, with each separator that splits it, or else whole."""
    split = (Header(number, separator, _cells(lines[number - 1], separator)) for separator in separators)
    whole = Header(number, _UNSEEN, _cells(lines[number - 1], _UNSEEN))
    return [header for header in split if len(header.cells) > 1] or [whole]


def _is_title(lines: list[str], above: list[int], header: Header) -> bool:
    """Lines as full as the header may be rows, of which one only happens to say "text". A gap sets a title off."""
    is_double_spaced = not "".join(lines[header.line : header.line + 1]).strip()
    if not above or (above[-1] < header.line - 1 and len(above) <= _MOST_TITLE_LINES and not is_double_spaced):
        return True
    if len(header.names) == 1:
        return len(above) == 1
    widths = (sum(map(bool, _cells(lines[number - 1], header.separator))) for number in above)
    return all(width < len(header.names) for width in widths)


def _refuse(lines: list[str], column: str | None, separators: str, header_line: int | None) -> Header:
    if not (head := _head(lines, header_line)):
        raise ValueError("There are no prompts in it.")
    for number in head[1:]:
        if find_header(lines, column, separators, number):
            raise ValueError(
                f"Line {number} looks like the header, but the lines above it look like rows. If it is, pass "
                f"header_line={number}. If line {head[0]} is, name its column of prompts with column=."
            )
    names = max(_readings(lines, head[0], separators), key=lambda header: len(header.names)).names
    refuse_half_a_pair(names, column, f"line {head[0]}")
    raise ColumnError(
        f"No column is named {column or 'text'!r}: line {head[0]} has {[name[:60] for name in names[:30]]}. Name the "
        "one with the prompts with column=, and pass separator= if these are split wrongly. If the file has no header, "
        "add one, or pass format='txt' to take each whole line as a prompt.",
        names,
    )


def _all_rows(lines: list[str], header: Header, quotes: bool, spaced: bool) -> list[tuple[int, tuple[str, ...]]]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        return list(_rows(lines, header, quotes, spaced))
    finally:
        csv.field_size_limit(limit)


def _rows(lines: list[str], header: Header, quotes: bool, spaced: bool) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each row that is not empty, with the line where it starts."""
    body, separator = lines[header.line :], header.separator
    if spaced and quotes:
        body = spaced_before_quotes(body, separator)
    joint = separator + " " * spaced
    marked = (line.replace(joint, _UNSEEN) for line in body) if spaced else body  # csv splits at one character
    reader = csv.reader(
        marked, delimiter=_UNSEEN if spaced else separator, quotechar='"' if quotes else None, strict=True
    )
    start, blank = 0, f"{separator} \t\r\n"
    try:
        for cells in reader:
            row = [cell.replace(_UNSEEN, joint) for cell in cells] if spaced else cells
            is_header_again = row == header.cells and len(header.names) > 1  # where files were joined
            if any(row) and body[start].strip(blank) and not is_header_again:
                yield header.line + start + 1, tuple(row)  # lists would set off full garbage collections
            start = reader.line_num
    except csv.Error:
        raise ValueError(
            f"A cell in line {header.line + start + 1} opens with a quotation mark and does not end with one: "
            f"{reprlib.repr(body[start].rstrip())}. Put the whole cell in quotes and double those inside, "
            "or pass quotes=False if quotation marks in this file are plain text."
        ) from None


def _columns(header: Header, places: list[int], rows: list[tuple[str, ...]]) -> dict[str, Sequence[str]]:
    width = max(index for index, name in enumerate(header.cells, 1) if name)
    is_even = len(set(map(len, rows))) == 1  # then empty cells at the ends are no sign of a prompt that was split
    for place, row in zip(places, rows, strict=True):
        is_long = (len(row) > len(header.cells) and not is_even) or "".join(row[width:]).strip()
        if is_long or len(row) < width:
            raise ValueError(
                f"Line {place} has {len(row)} cell{'s' * (len(row) > 1)}, {reprlib.repr(list(row))}, and the header "
                f"in line {header.line} names {len(header.names)}. "
                + (
                    f"Put a text that holds {header.separator!r} in double quotes, or name the further column."
                    if is_long
                    else "Separate its cells as the header does, empty ones too. Put a text of several lines in quotes."
                )
            )
    columns: dict[str, Sequence[str]] = {}
    for index, name in enumerate(header.cells[:width]):
        cells = [row[index] for row in rows]
        if not name and index == 0 and "index" not in header.cells and all(map(str.isdigit, cells)):
            name = "index"  # as pandas and R write their row numbers
        if name:
            columns[name] = cells
        elif stray := next((place for place, cell in zip(places, cells, strict=True) if cell.strip()), None):
            raise ValueError(f"Column {index + 1} has a value in line {stray}, and no name in the header. Give it one.")
    return columns
