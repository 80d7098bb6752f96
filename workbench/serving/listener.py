"""The running parts of a server: its socket, uvicorn on a thread with an event loop of its own, and the scheduler."""

import asyncio
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn

from ..anatomy.models import context_length
from ..hooks.scope import Hooks
from .admission import Admission
from .app import Routes, application
from .limits import Limits
from .planning import Planner
from .scheduler import Scheduler, token_loop

_USUAL_CONTEXT = 8192  # for a model that states none, so that every text still ends
_GRACE = 2  # seconds that a stopping server gives a client to take its last reply


class Listener:
    """It answers from the moment that it is made. All that can fail does so here, on the caller's thread."""

    def __init__(
        self,
        model: Any,
        hooks: Mapping[str, Hooks],
        address: tuple[str, int],
        token: str,
        origins: Sequence[str],
        limits: Limits,
    ) -> None:
        with token_loop(model, limits.rows) as loop:
            longest = loop.longest
        if limits.max_tokens is not None and limits.max_tokens > longest:
            raise ValueError(f"max_tokens is {limits.max_tokens}, and this model can be served up to {longest}.")
        usual = longest if context_length(model) else min(longest, _USUAL_CONTEXT)
        planner = Planner(model, hooks, limits, limits.max_tokens or usual)
        self._scheduler = Scheduler(model, limits.rows)
        self._admission = Admission(self._scheduler, limits)
        app = application(Routes(planner, self._admission), token, origins)
        # The process's logging is left as the user has set it.
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=_GRACE)
        config.load()
        self._uvicorn = uvicorn.Server(config)

        self._socket = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token waits for the one after it
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="workbench-serve-http", daemon=True)
        self._scheduler.start()
        self._thread.start()

    def _run(self) -> None:
        with self._socket, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([self._socket]))

    def stop(self) -> None:
        """If it is interrupted, it may be called again."""
        if not self._uvicorn.should_exit:
            self._loop.call_soon_threadsafe(self._admission.close)
            self._scheduler.stop()
            self._uvicorn.should_exit = True
        self._thread.join()
