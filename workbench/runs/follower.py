"""What stands for a run's writer on the ranks of a split model that leave the writing to rank 0."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .record import Record
from .writer import Writer


@dataclass(frozen=True)
class Shared:
    """What rank 0 tells the others of a run."""

    path: Path
    record: Record
    is_resumed: bool
    topic: str  # under which it posts what comes of its writing


class Follower(Writer):
    """It takes no lock, starts no thread, and drops what is logged."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record, self.is_closed = folder, record, False
        self.closing = ExitStack()

    def check(self) -> None:
        self._check_open()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self.check()

    def close(self, status: str, error: str | None = None) -> None:
        self.closing.close()
        self.is_closed = True
