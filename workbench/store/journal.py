"""A growing file of JSON lines with checksums. A line counts once it has ended, so a reader never needs a lock.

A store's index, a run's log and the index of its artifacts are such files.
"""

import os
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checksums import decode_lines
from .errors import StoreError


class Journal:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._stream = file.open("a+b", buffering=0)
        self.size = self._stream.seek(0, os.SEEK_END)
        if self.size and os.pread(self._stream.fileno(), 1, self.size - 1) != b"\n":
            self.size = file.read_bytes().rfind(b"\n") + 1
            self._stream.truncate(self.size)  # a killed writer may have left half a line

    def append(self, line: bytes) -> None:
        """Once this returns, the line survives a kill of the process."""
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


def commit_line(file: Path, line: bytes) -> None:
    """Add one line to a journal, so that it survives a power cut."""
    with closing(Journal(file)) as journal:
        journal.append(line)
        journal.sync()


@dataclass(frozen=True)
class Bookmark:
    """How far a journal has been read. The start of its last line has a checksum, and so tells it from any other."""

    lines: int = 0
    size: int = 0
    last_offset: int = 0
    last_start: bytes = b""


def read_lines(file: Path, mark: Bookmark) -> tuple[list[Any], Bookmark]:
    """The whole lines after a bookmark, and the bookmark after them.

    If the file no longer holds what was read, as when its run was deleted and started again, these are all its lines.
    """
    with file.open("rb") as stream:
        stream.seek(mark.last_offset)
        if stream.read(len(mark.last_start)) != mark.last_start or os.fstat(stream.fileno()).st_size < mark.size:
            mark = Bookmark()
        stream.seek(mark.size)
        content = stream.read()
    try:
        lines, size = decode_lines(content, format1=True)
    except ValueError as error:
        raise StoreError(f"The file {file} is damaged. Restore it from a copy, or delete its bad line.") from error
    if not lines:
        return [], mark
    last = content.rfind(b"\n", 0, size - 1) + 1
    return lines, Bookmark(mark.lines + len(lines), mark.size + size, mark.size + last, content[last:size][:64])


def intact_lines(file: Path) -> list[Any]:
    """All the lines that are not damaged."""
    lines = []
    with file.open("rb") as stream:
        for line in stream:
            with suppress(ValueError):
                lines += decode_lines(line, format1=True)[0]
    return lines
