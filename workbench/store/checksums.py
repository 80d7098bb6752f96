"""Checksums of bytes, of JSON lines and of small JSON files, so that damaged data is refused and never served.

Every reader here raises a `ValueError` on damage. Its caller knows the file, and names it in a `StoreError`.
"""

import json
import re
from typing import Any

import xxhash

from .text import to_json

_LINE_START = re.compile(rb'\["([0-9a-f]{16})",')
_DOCUMENT_START = re.compile(rb'\{\n  "checksum": "([0-9a-f]{16})",')


def checksum(data: bytes | memoryview) -> str:
    """The XXH3 hash of some bytes, as 16 hex digits."""
    return xxhash.xxh3_64_hexdigest(data)


def encode_line(value: Any) -> bytes:
    """The JSON line `["<checksum>",<value>]`, with its newline. The checksum covers the value's bytes."""
    text = to_json(value)
    return b'["%b",%b]\n' % (checksum(text).encode(), text)


def decode_line(line: bytes, *, format1: bool = False) -> Any:
    """The value of one line, which may lack its newline. With `format1`, a line with no checksum is accepted too."""
    return json.loads(_verified(line.removesuffix(b"\n"), format1))


def decode_lines(content: bytes, *, format1: bool = False) -> tuple[list[Any], int]:
    """The values of the lines that have ended, and the number of bytes that those lines take.

    What follows the last newline was left by a killed writer, and is ignored, unless it is a whole line whose newline
    was damaged. With `format1`, lines with no checksum are accepted too.
    """
    *lines, rest = content.split(b"\n")
    # A power cut can leave a zero in the place of the newline, which is then an unfinished line like any other.
    if rest[-1:] != b"\0" and _is_intact(rest[:-1]):
        raise ValueError("The newline of the last line is damaged.")
    # One call for all lines is several times faster than one for each.
    return json.loads(b"[%b]" % b",".join([_verified(line, format1) for line in lines])), len(content) - len(rest)


def encode_document(fields: dict[str, Any]) -> bytes:
    """An indented JSON object whose first key, `checksum`, covers all the bytes after its comma."""
    text = json.dumps(fields, indent=2).encode()[1:]
    return b'{\n  "checksum": "%b",%b' % (checksum(text).encode(), text)


def decode_document(content: bytes) -> Any:
    """What `encode_document` was given. Only an object whose `format_version` is 2 or more must have a checksum."""
    start, fields = _DOCUMENT_START.match(content), json.loads(content)
    if start and start[1].decode() == checksum(content[start.end() :]):
        del fields["checksum"]
    elif start or (isinstance(fields, dict) and fields.get("format_version", 1) != 1):
        raise ValueError("The file does not match its checksum.")
    return fields


def _is_intact(line: bytes) -> bool:
    return line == b'["%b",%b]' % (checksum(line[20:-1]).encode(), line[20:-1])


def _verified(line: bytes, format1: bool) -> bytes:
    """The JSON of the line's value."""
    if _is_intact(line):
        return line[20:-1]
    if format1 and not _LINE_START.match(line):
        return line
    raise ValueError("A line does not match its checksum.")
