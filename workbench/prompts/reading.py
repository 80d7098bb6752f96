"""`read_prompts`: from a file's name to its format, and from its bytes to lines."""

import io
import json
import os
from pathlib import Path
from typing import Literal

import pandas as pd

from . import delimited, records
from .names import ColumnError
from .table import Table

MOST_BYTES = 10**9
_FORMATS = {"txt": "txt", "csv": "csv", "tsv": "csv", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= dict.fromkeys(("json", "jsonl", "ndjson"), "json")
_BY_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_SPREADSHEETS = ("xlsx", "xlsm", "xlsb", "xls", "ods", "numbers")


def read_prompts(
    path: str | os.PathLike[str],
    column: str | None = None,
    *,
    format: Literal["txt", "csv", "tsv", "json", "jsonl", "parquet"] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    header_line: int | None = None,
    quotes: bool = True,
) -> pd.DataFrame:
    """Read the prompts of a .txt, CSV, TSV, JSON, JSON Lines or Parquet file of up to 1 GB. See docs/prompts.md.

    Parameters
    ----------
    path
        The file.
    column
        The column of the prompts, unless it is called text, prompt or messages, or the file holds pairs.
    format
        The file's format, if its suffix does not tell it.
    encoding
        For text that is neither UTF-8 nor UTF-16. A file that starts with a byte-order mark is read as that says.
    separator
        For CSV and TSV, the character between cells. With a space, as in ", ", that space is no part of a cell.
    header_line
        For CSV and TSV, the line of the header, counted from 1.
    quotes
        For CSV and TSV, false takes quotation marks as plain text.

    Returns
    -------
    pandas.DataFrame
        The prompts in the column `text`, and the file's other columns, which experiments take as labels. In a file of
        pairs, `clean` becomes `text`, and the other parts are called `corrupt`, `correct` and `wrong`.

    Examples
    --------
    >>> with open("prompts.csv", "w") as file:
    ...     print("topic,prompt", "sea,The ferry left at dawn", file=file, sep="\\n")
    >>> wb.read_prompts("prompts.csv").to_dict("records")
    [{'text': 'The ferry left at dawn', 'topic': 'sea'}]
    """
    path = Path(path).expanduser()
    try:
        size, kind = path.stat().st_size, _format(path, format)
        _check_size(size, "has")
        if kind == "parquet":
            _check_size(records.unpacked_size(path), "unpacks to")
            return records.read_parquet(path, column).to_frame()
        lines = _lines(path.read_bytes(), encoding)
        if kind == "json":
            return records.read_json(lines, column).to_frame()
        asks_for_table = (column, separator, header_line) != (None, None, None)
        if kind == "csv" or (format is None and (asks_for_table or _is_table(lines))):
            return delimited.read_table(lines, column, separator, header_line, quotes).to_frame()
        places = [place for place, line in enumerate(lines, 1) if line.strip()]
        return Table([lines[place - 1].rstrip("\r\n") for place in places], {}, places).to_frame()
    except ColumnError as error:
        raise ColumnError(f"Cannot read {path.name}. {error}", error.columns) from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path.name}. {error}") from None


def _format(path: Path, chosen: str | None) -> str:
    name = (chosen or path.suffix).lower().removeprefix(".")
    if path.is_dir():
        raise ValueError("It is a folder. Name one file in it.")
    if name in _SPREADSHEETS:
        raise ValueError("It is a spreadsheet's own format. Save the sheet as 'CSV UTF-8', and read that.")
    if name not in _FORMATS:
        raise ValueError(f"The format {name!r} is not known. Pass format='txt', 'csv', 'tsv', 'json' or 'parquet'.")
    return _FORMATS[name]


def _check_size(size: int, verb: str) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"It {verb} {size / 1e6:,.0f} MB, and the limit is {MOST_BYTES / 1e6:,.0f} MB. Split it, or give capture "
            "a stream, such as datasets.load_dataset(..., streaming=True)."
        )


def _lines(content: bytes, encoding: str | None) -> list[str]:
    """With their ends. Only CR and LF end a line: `str.splitlines` would also cut a prompt at a form feed."""
    own = json.detect_encoding(content)
    try:
        text = content.decode(own if own in _BY_BYTE_ORDER_MARK else encoding or own).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {error.encoding.upper()} text: it has the byte {error.object[error.start]:#04x}. Save "
            "the file as UTF-8, or name its encoding, such as encoding='cp1252' for Excel's plain CSV in Western "
            "languages."
        ) from None
    except LookupError:
        raise ValueError(f"There is no encoding {encoding!r}. Name one such as 'utf-8' or 'cp1252'.") from None
    # A program that turned every break into CRLF or CR did so inside prompts too. Mixed breaks are meant.
    is_uniform = text.count("\n") == text.count("\r\n")
    return io.StringIO(text, newline=None if is_uniform else "").readlines()


def _is_table(lines: list[str]) -> bool:
    """Of a .txt file, which is also what Excel calls its tables with tabs."""
    if (header := delimited.find_header(lines, None, "\t")) is not None and len(header.cells) > 1:
        return True
    header = delimited.find_header(lines[:1], None, delimited.SEPARATORS)
    if header is not None and all(name.isidentifier() for name in header.names):
        raise ValueError(
            f"Line 1, {lines[0].strip()!r}, could be a header or a prompt. Pass format='csv' if it is a header, "
            "or format='txt' if it is a prompt."
        )
    return False
