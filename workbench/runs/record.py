"""`run.json`: what a run is, and how it stands. Its writer holds a lock for as long as it lives."""

import fcntl
import json
import os
import platform
import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from ..store.checksums import decode_document, encode_document
from ..store.errors import StoreError
from ..store.manifest import FORMAT_VERSION, LOCK, check_version, write_atomically
from ..versions import library_versions

RECORD = "run.json"
_FORMAT = "workbench-run"


@dataclass
class Record:
    config: dict[str, Any]
    repeat: int = 0
    status: str = "running"
    error: str | None = None
    sessions: list[dict[str, Any]] = field(default_factory=list)  # each: started, ended, versions
    step: int | None = None  # these two as of the last close, so that a listing reads no logs
    last: dict[str, Any] | None = None
    result: dict[str, Any] = field(default_factory=dict)
    stores: list[str] = field(default_factory=list)  # those written by the last close, so that a deleted one is missed
    segments: list[tuple[int, int]] = field(default_factory=list)  # those of the log that are sealed, likewise

    @classmethod
    def read(cls, folder: Path) -> Record:
        file = folder / RECORD
        try:
            content = file.read_bytes()
            check_version(f"The run {folder}", format_version := json.loads(content)["format_version"])
            data = decode_document(content)
            if data.pop("format") != _FORMAT:
                raise ValueError
            del data["format_version"]
            if format_version == 1 and len(data["sessions"]) > 1:
                data["step"] = data["last"] = None  # they left out all that an evaluation in a resumed run had hidden
            return cls(**data)
        except FileNotFoundError, NotADirectoryError:
            raise FileNotFoundError(f"There is no run at {folder}. wb.list_runs(root) gives the paths.") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StoreError(f"The run is damaged: {file} cannot be read. Restore it from a copy.") from error

    def write(self, folder: Path) -> None:
        content = encode_document({"format": _FORMAT, "format_version": FORMAT_VERSION, **asdict(self)})
        write_atomically(folder / RECORD, [(0, memoryview(content))])

    def begin(self) -> None:
        self.status, self.error, self.step, self.last = "running", None, None, None
        versions = {"python": platform.python_version()} | library_versions("numpy", "xarray")
        self.sessions.append({"started": now(), "ended": None, "versions": versions})


def standing(folder: Path) -> Record:
    """The record, with the status "killed" if its writer is gone and never said how it ended."""
    record = Record.read(folder)
    if record.status == "running" and (held := _try_lock(folder, "rb", fcntl.LOCK_SH)) is not None:
        with held:
            record = Record.read(folder)  # it may have ended in between
        if record.status == "running":
            record.status = "killed"
    return record


def lock(folder: Path) -> BinaryIO:
    for _ in range(50):  # readers take it for a moment
        if (held := _try_lock(folder, "ab", fcntl.LOCK_EX)) is not None:
            return held
        time.sleep(0.01)
    advice = "Stop it, or leave out resume= for a new attempt."
    if "TORCHELASTIC_RUN_ID" in os.environ:
        advice += " The ranks of a split model must pass it to wb.load before they resume a run."
    raise StoreError(f"Another process is writing the run {folder}. {advice}")


def unlock(held: BinaryIO) -> None:
    fcntl.flock(held, fcntl.LOCK_UN)  # closing is not enough: forked data loaders have the file open too
    held.close()


def _try_lock(folder: Path, mode: str, kind: int) -> Any:
    file = folder / LOCK
    stream = (file if mode == "ab" or file.exists() else folder / RECORD).open(mode)  # a copy may lack the lock
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        stream.close()
        return None
    return stream


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
