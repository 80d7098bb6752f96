"""The requests that a server has taken on, as its event loop sees them. Only that thread uses this module."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from .errors import Refusal
from .jobs import Job, Piece
from .limits import Limits
from .scheduler import Scheduler

Receive = Callable[[], Awaitable[Mapping[str, Any]]]


class Admission:
    """Lets jobs through to a scheduler while there is room, and takes each back when its response ends."""

    def __init__(self, scheduler: Scheduler, limits: Limits) -> None:
        self._scheduler, self._limits = scheduler, limits
        self._open: dict[Job, asyncio.Task[None]] = {}
        self._is_closed = False

    def require_room(self, texts: int = 1, size: int = 0) -> None:
        if self._is_closed:
            raise _stopping()
        if (held := sum(len(job.choices) for job in self._open)) + texts > self._limits.max_queue:
            message = f"The queue has {held} texts, and holds {self._limits.max_queue}. Try again shortly."
            raise Refusal(message, status=429, code="queue_full")
        if sum(job.size for job in self._open) + size > self._limits.held_bytes:
            message = f"Open requests may capture {self._limits.held_bytes:,} bytes together. Try again shortly."
            raise Refusal(message, "capture", 429, "queue_full")

    def admit(self, job: Job, receive: Receive) -> AsyncIterator[list[Piece]]:
        """Starts the job, and gives its pieces step by step. `receive` is the request's, whose body has been read."""
        self.require_room(len(job.choices), job.size)
        events: asyncio.Queue[list[Piece] | Refusal] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        job.deliver = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        self._open[job] = loop.create_task(self._hold(job, receive))
        self._scheduler.submit(job)
        return _until_finished(events, len(job.choices))

    def close(self) -> None:
        """Ends the open requests, and refuses any later one."""
        self._is_closed = True
        for job in self._open:
            job.deliver(_stopping())

    async def _hold(self, job: Job, receive: Receive) -> None:
        """ASGI reports a disconnect both when the client has left and when the response is complete."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            del self._open[job]
            self._scheduler.cancel(job)
            job.deliver(Refusal("The client has left."))


async def _until_finished(events: asyncio.Queue[list[Piece] | Refusal], unfinished: int) -> AsyncIterator[list[Piece]]:
    while unfinished:
        if isinstance(event := await events.get(), Refusal):
            raise event
        unfinished -= sum(piece.end is not None for piece in event)
        yield event


def _stopping() -> Refusal:
    return Refusal("The server is stopping.", status=503)
