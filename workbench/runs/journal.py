"""A file of JSON lines that only grows. A line counts once it has ended, so a reader never needs a lock."""

import json
import os
from pathlib import Path
from typing import Any

from ..store.errors import StoreError
from ..store.text import to_json


class Journal:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._stream = file.open("a+b", buffering=0)
        self.size = file.read_bytes().rfind(b"\n") + 1
        self._stream.truncate(self.size)  # a killed writer may have left half a line

    def append(self, entry: Any) -> None:
        """Once this returns, the line survives a kill of the process."""
        line = to_json(entry) + b"\n"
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
    end = content.rfind(b"\n") + 1
    try:
        return json.loads(b"[" + content[: max(end - 1, 0)].replace(b"\n", b",") + b"]"), start + end
    except ValueError as error:
        raise StoreError(f"The file {file} is damaged. Restore it from a copy, or delete its bad line.") from error
