"""The two small files that say what a store holds, so that opening it reads no shard.

`manifest.json` names the current generation, and is only ever replaced whole. The generation's index has one line for
each shard, and only ever grows: a shard is committed once its line has ended. Both carry checksums.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .checksums import decode_document, decode_lines, encode_document, encode_object_line
from .errors import StoreError
from .journal import commit_line
from .schema import Schema

FORMAT = "workbench-store"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LOCK = "writer.lock"

_GENERATION_FILE = re.compile(r"[0-9a-f]{12}(\.jsonl|-\d{6,}-[0-9a-f]{8}\.h5(\.tmp)?)")
_DROP_BOX = re.compile(r"incoming-[0-9a-f]{16}")


@dataclass(frozen=True)
class Manifest:
    generation: str
    dtype: str
    origin: dict[str, Any]
    shards: int | None = None  # their number once the writer has finished; None until then
    format_version: int = FORMAT_VERSION
    began_in_format_1: bool = False  # then its first shards and their lines have no checksums

    @classmethod
    def new(cls, dtype: str, origin: dict[str, Any]) -> Manifest:
        return cls(secrets.token_hex(6), dtype, origin)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        file = folder / MANIFEST
        if not folder.exists():
            raise FileNotFoundError(f"There is no store at {folder}: the path does not exist.")
        if not file.is_file():
            raise StoreError(f"{folder} is not a store: a store is a folder with a {MANIFEST}, as capture(to=) writes.")
        try:
            data = json.loads(content := file.read_bytes())
            # A manifest whose "format" is damaged is still known by its other keys.
            if not isinstance(data, dict) or not (data.get("format") == FORMAT or {"generation", "shards"} < set(data)):
                raise StoreError(f"{folder} is not a store: its {MANIFEST} belongs to something else.")
            check_version(f"The file {file}", version := data["format_version"])
            data = decode_document(content)
            is_old = version == 1 or data["began_in_format_1"]
            return cls(data["generation"], data["dtype"], data["origin"], data["shards"], version, is_old)
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(file, "cannot be read") from error

    def write(self, folder: Path) -> None:
        content = encode_document({"format": FORMAT, "format_version": self.format_version} | asdict(self))
        write_atomically(folder / MANIFEST, [(0, memoryview(content))])

    @property
    def index_name(self) -> str:
        return f"{self.generation}.jsonl"

    def shard_name(self, number: int) -> str:
        return f"{self.generation}-{number:06d}-{secrets.token_hex(4)}.h5"

    @property
    def attrs(self) -> dict[str, Any]:
        """The origin, flat enough for netCDF: whatever is not text or a number becomes its JSON."""
        origin = {
            name: value if type(value) in (str, int, float) else json.dumps(value)
            for name, value in self.origin.items()
        }
        return {**origin, "format_version": self.format_version, "storage_dtype": self.dtype}


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of the index: a shard, and where its arrays lie in it."""

    file: str
    size: int
    checksum: int
    rows: int
    samples: int
    digest: str
    keys: int  # the size of `key` in this shard
    arrays: dict[str, list[Any]]  # name -> [stored type, byte offset, ...]; see docs/store.md
    blocks: dict[str, list[Any]] | None = None  # where the arrays' checksums lie; None in format 1
    salt: int = 0


@dataclass(frozen=True)
class Index:
    entries: list[Entry]
    schema: Schema | None  # of all entries together; None while there are none

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Index:
        file = folder / manifest.index_name
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            raise _damaged(file, "is missing") from None
        try:
            lines, _ = decode_lines(content, format1=manifest.began_in_format_1)
            schemas = [line.pop("schema") for line in lines if "schema" in line]
            index = cls([Entry(**line) for line in lines], Schema.from_json(schemas[-1]) if lines else None)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _damaged(file, "cannot be read") from error
        if len(lines) < (manifest.shards or 0):
            raise _damaged(file, f"lists {len(lines)} of {manifest.shards} shards")
        return index


def check_version(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{what} has format {version}, which is newer than this version of precompute-workbench reads "
            f"({FORMAT_VERSION}). Upgrade the package. If no newer version wrote it, it is damaged."
        )


def commit(folder: Path, manifest: Manifest, entry: Entry, schema: Schema | None) -> None:
    """Add a shard to the index, with the store's schema if this shard changed it."""
    line = {name: getattr(entry, name) for name in Entry.__slots__} | ({"schema": asdict(schema)} if schema else {})
    commit_line(folder / manifest.index_name, encode_object_line(line))


def write_atomically(file: Path, parts: Iterable[tuple[int, memoryview]]) -> None:
    """Write bytes at their offsets, so that after any crash the file is there whole or not at all."""
    temporary = file.with_name(file.name + ".tmp")
    try:
        with temporary.open("wb") as stream:
            for offset, part in parts:
                stream.seek(offset)
                stream.write(part)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(file.parent)


def sync_folder(folder: Path) -> None:
    """A rename lasts only once this is done."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_blank(folder: Path) -> bool:
    """Whether a folder is empty, or holds only what a writer killed before its first manifest leaves."""
    return folder.is_dir() and all(
        file.name in (LOCK, MANIFEST + ".tmp") or (_GENERATION_FILE.fullmatch(file.name) and not file.stat().st_size)
        for file in folder.iterdir()
    )


def delete_unlisted(folder: Path, keep: set[str]) -> None:
    """Delete the shards and indexes that are not in `keep`. A user's own files in the folder stay."""
    for file in list(folder.iterdir()):
        if file.name not in keep and _GENERATION_FILE.fullmatch(file.name):
            file.unlink(missing_ok=True)


def new_drop_box(folder: Path) -> Path:
    return folder / f"incoming-{secrets.token_hex(8)}"


def discard_drop_boxes(folder: Path) -> None:
    for box in folder.glob("incoming-*"):
        if _DROP_BOX.fullmatch(box.name):
            # Under another name, nothing is added to it while it is emptied. NFS keeps files that are still open.
            shutil.rmtree(box.rename(new_drop_box(folder)), ignore_errors=True)


def _damaged(file: Path, fault: str) -> StoreError:
    return StoreError(
        f"The store is damaged: {file} {fault}. Restore it from a copy, or capture again to a new path. "
        "Each .h5 shard beside it still opens with xarray.open_dataset."
    )
