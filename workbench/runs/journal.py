"""A growing file of JSON lines with checksums. A line counts once it has ended, so a reader never needs a lock."""

import os
from pathlib import Path
from typing import Any

from ..store.checksums import decode_lines, encode_line
from ..store.errors import StoreError


class Journal:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._stream = file.open("a+b", buffering=0)
        self.size = file.read_bytes().rfind(b"\n") + 1
        self._stream.truncate(self.size)  # a killed writer may have left half a line

    def append(self, entry: Any) -> None:
        """Once this returns, the line survives a kill of the process."""
        line = encode_line(entry)
        try:
            done = 0
            while done < len(line):
                done += self._stream.write(line[done:])
            self.size += done
        except BaseException:
            self._stream.truncate(self.size)
            raise

    def sync(self) -> None:
        """Once this returns, its lines survive a power cut."""
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._stream.close()


def read_lines(file: Path, start: int = 0) -> tuple[list[Any], int]:
    """The whole lines from an offset on, and the offset of their end."""
    with file.open("rb") as stream:
        stream.seek(start)
        content = stream.read()
    try:
        lines, size = decode_lines(content, format1=True)
        # No line of format 1 starts with a text, so this is one whose checksum is no longer hex digits.
        if any(type(line) is list and type(line[0]) is str for line in lines):
            raise ValueError("A line's checksum is damaged.")
        return lines, start + size
    except ValueError as error:
        raise StoreError(f"The file {file} is damaged. Restore it from a copy, or delete its bad line.") from error
