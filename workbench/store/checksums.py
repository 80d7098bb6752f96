"""Checksums of bytes, of JSON lines and of small JSON files, so that damaged data is refused and never served.

Every reader here raises a `ValueError` on damage. Its caller knows the file, and names it in a `StoreError`.
"""

import json
import re
from typing import Any

import xxhash

from .text import to_json

_OBJECT_START = b'{"line_checksum":"'
_DOCUMENT_START = re.compile(rb'\{\n  "checksum": "([0-9a-f]{16})",')


def checksum(data: bytes | memoryview) -> str:
    """The XXH3 hash of some bytes, as 16 hex digits."""
    return xxhash.xxh3_64_hexdigest(data)


def encode_line(value: Any) -> bytes:
    """The JSON line `["<checksum>",<value>]`, with its newline. The checksum covers the value's bytes."""
    text = to_json(value)
    return b'["%b",%b]\n' % (checksum(text).encode(), text)


def encode_object_line(fields: dict[str, Any]) -> bytes:
    """A line that stays a JSON object, of one field or more. Its first key covers the bytes after its comma."""
    text = to_json(fields)[1:]
    return b'%b%b",%b\n' % (_OBJECT_START, checksum(text).encode(), text)


def decode_line(line: bytes, *, format1: bool = False) -> Any:
    """The value of a line of either kind, with or without its newline. With `format1`, it may lack a checksum."""
    return json.loads(_verified(line.removesuffix(b"\n"), format1))


def decode_lines(content: bytes, *, format1: bool = False) -> tuple[list[Any], int]:
    """The values of the lines that have ended, and the number of bytes that those lines take.

    What follows the last newline was left by a killed writer, and is ignored, unless it is a whole line whose newline
    was damaged. With `format1`, lines with no checksum are accepted too.
    """
    *lines, rest = content.split(b"\n")
    # A power cut can leave a zero in the place of the newline, which is then an unfinished line like any other.
    if rest[-1:] != b"\0" and _if_intact(rest[:-1]):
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


def _if_intact(line: bytes) -> bytes | None:
    """The JSON of the line's value, if the line has a checksum and matches it."""
    if line.startswith(_OBJECT_START):
        text = line[36:]
        return b"{" + text if line[18:36] == b'%b",' % checksum(text).encode() else None
    text = line[20:-1]
    return text if line == b'["%b",%b]' % (checksum(text).encode(), text) else None


def _verified(line: bytes, format1: bool) -> bytes:
    if text := _if_intact(line):
        return text
    if format1 and not line.startswith((b'["', _OBJECT_START)):  # no line of format 1 starts so
        return line
    raise ValueError("A line does not match its checksum.")
