"""Decides whether a stored tensor is read through the system's page cache or around it."""

import random
import time
from enum import IntEnum
from functools import cached_property

from ..room import free_memory
from .checkpoint import File, Stored, in_page_cache
from .open_files import OpenFile

_SHARE_OF_FREE = 0.8
_MANY_FILES = 32  # each takes up to three descriptors, of which a process may have as few as 256
_PLACES_ASKED = 4
_TRUST_SECONDS = 1  # before the cache is asked about a tensor again, since a miss costs a read from the disk
_RETRY_SECONDS = 60  # before an evicted tensor is let in again, if all fit
_USES_TO_GATHER = 16  # moving a tensor into huge pages costs at least as much as mapping small ones so many times


class Route(IntEnum):
    CACHED = 0  # it is in the cache, so using it will not wait for the disk
    THROUGH = 1  # it is read through the cache, and may have to come from the disk
    AROUND = 2  # it is read from the disk, and the cache is left as it is


class PageCache:
    """The cache beats any disk, so it serves what it holds, and takes in what it has room for.

    Left alone, the kernel meets a cyclic scan larger than RAM by evicting each page just before it is needed again. So
    a tensor is let in only while there is room; one that was evicted is then read around the cache, which leaves the
    others in it.
    """

    def __init__(self) -> None:
        self._admitted: dict[Stored, float] = {}  # when
        self._uses_left: dict[Stored, int] = {}  # until it is gathered
        self._random = random.Random(0)
        self._routes: dict[Stored, tuple[Route, float]] = {}  # and until when each is trusted
        self._files: dict[File, OpenFile] = {}

    def opened(self, file: File) -> OpenFile:
        if file not in self._files:
            self._files[file] = OpenFile(file)
        return self._files[file]

    @property
    def has_many_open(self) -> bool:
        return len(self._files) > _MANY_FILES

    def close(self) -> None:
        """Let go of the files, and ask anew what is cached."""
        self._routes.clear()
        self._files.clear()

    def route(self, stored: Stored) -> Route:
        now, known = time.monotonic(), self._routes.get(stored)
        if known is not None and now < known[1]:
            return known[0]
        route = self._choose(stored, now)
        if route is not Route.THROUGH:
            self._routes[stored] = route, now + _TRUST_SECONDS
        return route

    def map(self, stored: Stored, file: OpenFile) -> None:
        """Map a cached tensor that is about to be used."""
        if stored not in self._uses_left:  # at random, so that no one pass stalls for all of them
            self._uses_left[stored] = self._random.randrange(_USES_TO_GATHER, 2 * _USES_TO_GATHER)
        self._uses_left[stored] -= 1
        if not self._uses_left[stored]:
            file.gather(stored)
        file.map(stored)

    @cached_property
    def _room(self) -> float:
        """Measured at the first read, when the resident weights have taken their share."""
        return free_memory() * _SHARE_OF_FREE

    def _choose(self, stored: Stored, now: float) -> Route:
        # Asking about a page brings it in, so the same few pages would soon vouch for a tensor that is on disk.
        places = (stored.offset + int(self._random.random() * stored.meta.nbytes) for _ in range(_PLACES_ASKED))
        is_cached, since = in_page_cache(self.opened(stored.file).descriptor, places), self._admitted.get(stored)
        if is_cached is None:
            return Route.THROUGH
        is_due = since is None or now - since >= _RETRY_SECONDS
        if not is_cached and not (is_due and self._room >= stored.meta.nbytes):
            return Route.AROUND
        if since is None:  # the cache counts as free memory, so what it holds already takes room too
            self._room -= stored.meta.nbytes
        if since is None or not is_cached:
            self._admitted[stored] = now
        return Route.CACHED if is_cached else Route.THROUGH
