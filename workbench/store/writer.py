"""Writing a store: who may write where, the background threads, and what each kind of ending leaves behind.

A piece becomes a shard (`shard.write_shard`, two at a time) and then a line of the index (`manifest.commit`, in order).
A kill between the two leaves a file that no reader sees and that the next writer deletes.
"""

import errno
import itertools
import json
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import filelock
import xarray as xr

from .drop_box import DropBox
from .errors import StoreError
from .interrupts import InterruptGuard
from .manifest import (
    FORMAT_VERSION,
    LOCK,
    MANIFEST,
    Entry,
    Index,
    Manifest,
    commit,
    delete_unlisted,
    discard_drop_boxes,
    is_blank,
    new_drop_box,
    sync_folder,
)
from .precision import check_dtype
from .reader import check_shards
from .schema import Schema, row_dim
from .shard import Written, write_shard
from .shard_reader import ShardReader

# One piece is encoded while the other waits for the disk. `append` blocks beyond that, so memory stays constant.
_PIECES_HELD = 2


class StoreWriter:
    """Append pieces to a store in the background, inside a `with` block. See docs/store.md.

    Every piece that was appended is committed, however the block ends, unless it overwrites. Ctrl-C waits while the
    writer opens, takes a piece or closes, so that the store is whole and free again after the block.
    `samples` and `digest` say what is committed, so that inputs can be skipped and checked on resuming.

    Parameters
    ----------
    path
        The store's folder. An existing store is refused without `resume` or `overwrite`.
    origin
        Where the values come from, as a dict that JSON can hold.
    dtype
        The storage dtype: "float32", "bfloat16", "float16" or "float64".
    resume
        Continue an existing store. It must have the same `dtype`, and the same `origin` but for versions and state.
    overwrite
        Replace an existing store, once the block has ended without an exception.

    Examples
    --------
    >>> from workbench.store import StoreWriter
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat", "post_mlp", layers=[0])
    >>> with StoreWriter("acts", {"model": "gpt2"}, dtype="float16") as writer:
    ...     writer.append(acts, digest="the first text")
    >>> wb.open_store("acts").sizes["token"]
    2
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        origin: Mapping[str, Any],
        *,
        dtype: str = "float32",
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        check_dtype(dtype)
        if resume and overwrite:
            raise ValueError("resume=True continues a store and overwrite=True replaces it: pass only one.")
        self.path = Path(path).expanduser().absolute()
        self.samples = 0
        """How many samples are committed."""
        self.digest = ""
        """The digest that came with the last committed piece."""
        self._resume, self._overwrite = resume, overwrite
        self._manifest = Manifest.new(dtype, json.loads(json.dumps(dict(origin))))
        self._schema: Schema | None = None
        self._shards = 0
        self._failure: BaseException | None = None
        self._is_new = self._is_replacing = self._made_folder = self._succeeded = False
        self._pool = ThreadPoolExecutor(_PIECES_HELD, "workbench-store-shard")
        self._pending: queue.SimpleQueue[Future[Written] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_PIECES_HELD)  # not the queue's own bound: the closing None must never wait
        self._thread = threading.Thread(target=self._commit_in_order, name="workbench-store-commit", daemon=True)
        self._lock = filelock.FileLock(self.path / LOCK, blocking=False, thread_local=False)
        self._guard = InterruptGuard(StoreWriter.__enter__, StoreWriter._add, StoreWriter.__exit__)
        self._existing()

    def __enter__(self) -> StoreWriter:
        self._guard.install()
        try:
            self._open()
            self._guard.deliver()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _open(self) -> None:
        self._made_folder = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StoreError(
                f"Another capture is writing to {self.path}. Wait for it to end, stop it, or choose another path."
            ) from None
        try:
            self._begin()
            self._numbers = itertools.count(self._shards)
            self._thread.start()
        except BaseException as error:
            self._lock.release()
            raise self._explained(error)  # noqa: B904  (it is `error` itself, or has `error` as its cause)

    def append(self, piece: xr.Dataset, digest: str) -> None:
        """Write the next samples as one shard. This waits only while the disk is behind.

        Parameters
        ----------
        piece
            A Dataset of consecutive whole samples, laid out like a capture. It must not be changed afterwards.
        digest
            A hash of all inputs up to these samples, which `writer.digest` gives back on resuming.
        """
        self._check_open()
        if piece.sizes[row_dim(piece)]:
            self._add(lambda file: write_shard(file, piece, self._manifest, digest))

    @contextmanager
    def drop_box(self) -> Iterator[DropBox]:
        """Open a folder for other processes to write shards into. Those not adopted are deleted when the writer ends.

        Returns
        -------
        context manager
            Its value is a box that can be pickled. Other processes call `box.write(piece)`.
        """
        self._check_open()
        (folder := new_drop_box(self.path)).mkdir()
        try:
            yield DropBox(folder, self._manifest)
        except OSError as error:
            raise self._explained(error)  # noqa: B904

    def adopt(self, box: DropBox, written: Written, digest: str) -> None:
        """Commit a shard from a drop box as the next samples.

        Parameters
        ----------
        box
            The box from `drop_box`.
        written
            What `box.write` returned.
        digest
            A hash of all inputs up to these samples, which `writer.digest` gives back on resuming.
        """

        def move(file: Path) -> Written:
            entry, schema = written
            (box.folder / entry.file).rename(file)
            sync_folder(self.path)
            return replace(entry, file=file.name, digest=digest), schema

        self._check_open()
        self._add(move)

    def _check_open(self) -> None:
        if self._failure is not None:
            raise self._failure
        if not self._thread.is_alive():
            raise RuntimeError("A StoreWriter takes pieces only inside its `with` block.")

    def _add(self, make: Callable[[Path], Written]) -> None:
        self._room.acquire()
        self._pending.put(self._pool.submit(make, self.path / self._manifest.shard_name(next(self._numbers))))
        self._guard.deliver()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if self._thread.is_alive():
                self._close(error)
        finally:
            self._guard.remove()

    def _close(self, error: BaseException | None) -> None:
        self._succeeded = error is None
        # The thread does the closing too, so an exception from another signal's handler cannot leave it half done.
        self._pending.put(None)
        self._thread.join()
        if self._failure is None or self._failure is error:
            return
        if error is None:
            raise self._failure
        error.add_note(f"Writing {self.path} failed too: {self._failure}")

    def _existing(self) -> Manifest | None:
        """The store at the path, if there is one and the caller may touch it."""
        if not self.path.exists() or is_blank(self.path):
            return None
        if not (self.path / MANIFEST).is_file():
            raise FileExistsError(
                f"{self.path} exists and is not a store, so it is neither resumed nor overwritten. Choose another path."
            )
        existing = Manifest.read(self.path)
        if not (self._resume or self._overwrite):
            raise FileExistsError(
                f"The store {self.path} exists. Pass resume=True to continue it or overwrite=True to replace it, "
                "or choose another path."
            )
        if self._resume and (differences := _differences(existing, self._manifest)):
            raise ValueError(
                f"Cannot resume {self.path}, which was written with other settings: {'; '.join(differences)}. "
                "Use the same settings, pass overwrite=True, or choose another path."
            )
        return existing

    def _begin(self) -> None:
        existing = self._existing()  # again, now that nobody else can change it
        discard_drop_boxes(self.path)
        self._is_new = existing is None
        self._is_replacing = existing is not None and self._overwrite
        if existing is not None and self._resume:
            index = Index.read(self.path, existing)
            check_shards(self.path, index.entries)
            if existing.shards is None:  # a damaged store must not be finished and marked complete
                self._verify(existing, index)
            self._keep_committed(existing, index)
            self._manifest, self._schema, self._shards = existing, index.schema, len(index.entries)
            self.samples = sum(entry.samples for entry in index.entries)
            self.digest = index.entries[-1].digest if index.entries else ""
            return
        if existing is not None:
            self._keep_generation(existing)  # a killed overwrite may have left much behind
        (self.path / self._manifest.index_name).touch()
        if existing is None:
            self._manifest.write(self.path)

    def _verify(self, manifest: Manifest, index: Index) -> None:
        for entry in index.entries:
            self._guard.deliver()  # this takes as long as reading the store does
            with ShardReader(self.path, manifest.generation, entry) as shard:
                shard.verify()

    def _commit_in_order(self) -> None:
        while (pending := self._pending.get()) is not None:
            try:
                entry, schema = pending.result()
                if self._failure is None:  # after a failure, later pieces would leave a gap in the samples
                    self._commit(entry, schema)
            except BaseException as error:  # whatever it is, this thread must go on to release the lock
                self._failure = self._failure or self._explained(error)
            self._room.release()
        try:
            self._pool.shutdown()
            self._end()
        except Exception as error:
            self._failure = self._failure or self._explained(error)
        finally:
            self._lock.release()

    def _commit(self, entry: Entry, own: Schema) -> None:
        schema = self._schema.merged(own) if self._schema else own
        # A finished store grows again, and an older one takes the format of its new shard.
        if self._manifest.shards is not None or self._manifest.format_version < FORMAT_VERSION:
            self._manifest = replace(self._manifest, shards=None, format_version=FORMAT_VERSION)
            self._manifest.write(self.path)
        commit(self.path, self._manifest, entry, schema if schema != self._schema else None)
        self._schema, self._shards = schema, self._shards + 1
        self.samples, self.digest = self.samples + entry.samples, entry.digest

    def _end(self) -> None:
        try:
            discard_drop_boxes(self.path)
            if self._succeeded and self._failure is None:
                replace(self._manifest, shards=self._shards).write(self.path)
            elif self._is_new and not self._shards:
                self._remove()
            elif not self._is_replacing:
                self._keep_committed(self._manifest, Index.read(self.path, self._manifest))
        finally:
            if self._is_replacing:
                self._keep_generation(Manifest.read(self.path))

    def _keep_committed(self, manifest: Manifest, index: Index) -> None:
        delete_unlisted(self.path, {manifest.index_name, *(entry.file for entry in index.entries)})

    def _keep_generation(self, manifest: Manifest) -> None:
        delete_unlisted(self.path, {file.name for file in self.path.glob(f"{manifest.generation}*")})

    def _remove(self) -> None:
        """Take back a store that never got a sample, so that the corrected call is not refused."""
        (self.path / MANIFEST).unlink()
        delete_unlisted(self.path, set())
        (self.path / LOCK).unlink(missing_ok=True)
        if self._made_folder:
            with suppress(OSError):
                self.path.rmdir()

    def _explained(self, error: BaseException) -> BaseException:
        if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        if error is self._failure:  # explained already
            return error
        if self._is_replacing:
            remedy = "The old store is unchanged. Free some space (an overwrite needs room for both) and run again"
        else:
            remedy = f"The {self.samples} samples committed are safe. Free some space and run again with resume=True"
        explained = OSError(error.errno, f"The disk is full ({error.strerror}) while writing {self.path}. {remedy}.")
        explained.__cause__ = error
        return explained


def _differences(stored: Manifest, wanted: Manifest) -> list[str]:
    found = [f"the storage dtype was {stored.dtype!r} and is now {wanted.dtype!r}"] * (stored.dtype != wanted.dtype)
    for name in sorted((stored.origin.keys() | wanted.origin.keys()) - {"versions", "state"}):
        was, now = (
            json.dumps(origin[name], sort_keys=True, ensure_ascii=False) if name in origin else "not set"
            for origin in (stored.origin, wanted.origin)
        )
        if was != now:
            found.append(f"{name} was {was} and is now {now}")
    return found
