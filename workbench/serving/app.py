"""The routes of a server, and the guards before them: the token, and the size of a body."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ..results.origin import approximation
from .admission import Admission
from .errors import Refusal
from .jobs import Piece
from .planning import Planner
from .protocol import Chat, Completion, Detokenize, Tokenize
from .replies import ChatReply, CompletionReply, Json, Reply, encode, event

_HELPERS = 2

log = logging.getLogger("workbench.serving")


def application(routes: Routes, token: str, origins: Sequence[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.get("/v1/models", response_model=None)(routes.models)
    app.get("/v1/models/{name:path}", response_model=None)(routes.model)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat)
    for root in ("/v1", ""):  # OpenAI has none of these, and the clients of other servers look for them at the root
        app.post(f"{root}/tokenize")(routes.tokenize)
        app.post(f"{root}/detokenize")(routes.detokenize)
        app.get(f"{root}/tokenizer_info", response_model=None)(routes.tokenizer_info)
    for kind in (Refusal, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_NeedsToken, token=token)
    if origins:  # outermost, since a browser asks for leave without the token
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


class _NeedsToken:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer":
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send the server's token as `Authorization: Bearer TOKEN`."
        await _refused(Refusal(message, status=401, code="invalid_api_key"))(scope, receive, send)


class Routes:
    """Reading a request and writing a large reply take time, so other threads do that, and streams keep flowing."""

    def __init__(self, planner: Planner, admission: Admission) -> None:
        self._planner, self._admission, self._helpers = planner, admission, asyncio.Semaphore(_HELPERS)
        self._vocabulary, self._marks, self._created = (
            planner.vocabulary,
            approximation(planner.model),
            int(time.time()),
        )
        self._reading = 0  # bytes of the bodies that are not yet understood

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self._planner.wirings]}

    async def model(self, name: str) -> Json:
        self._planner.require_model(name)
        about = {"id": name, "object": "model", "created": self._created, "owned_by": "workbench"}
        return about | {"max_model_len": self._planner.longest} | self._marks

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, Completion, CompletionReply)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, Chat, ChatReply)

    async def tokenize(self, request: Request) -> Response:
        return _json(await self._read(request, lambda body: encode(self._tokenized(Tokenize.parse(body)))))

    async def detokenize(self, request: Request) -> Response:
        return _json(await self._read(request, lambda body: encode(self._detokenized(Detokenize.parse(body)))))

    async def tokenizer_info(self) -> Json:
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        return {name: getattr(self._vocabulary.tokenizer, name) for name in names}

    def _tokenized(self, asked: Tokenize) -> Json:
        self._planner.require_model(asked.model)
        if asked.prompt is None:
            ids = self._vocabulary.of_chat(asked.messages or []).ids.tolist()
        else:
            ids = self._vocabulary.encode(asked.prompt, asked.add_special_tokens)
        return {"tokens": ids, "count": len(ids), "max_model_len": self._planner.longest}

    def _detokenized(self, asked: Detokenize) -> Json:
        self._planner.require_model(asked.model)
        self._vocabulary.require_known(asked.tokens, "tokens")
        return {"prompt": self._vocabulary.decode(asked.tokens)}

    async def _generate(self, request: Request, form: type[Completion | Chat], reply_form: type[Reply]) -> Response:
        self._admission.require_room()
        job = await self._read(request, lambda body: self._planner.plan(form.parse(body)))
        steps, reply = self._admission.admit(job, request.receive), reply_form(job, self._vocabulary, self._marks)
        about = job.request.model_dump(include={"model", "user", "safety_identifier"}, exclude_none=True)
        log.info("Request %s: %r", job.key, about | {"texts": len(job.choices)})
        if not job.request.stream:
            return _json(await self._aside(reply.whole, [piece async for pieces in steps for piece in pieces]))
        first = await anext(steps)  # so that a failure on the prompt still gets its own status
        events = self._events(reply, first, steps)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _events(
        self, reply: Reply, first: list[Piece], steps: AsyncIterator[list[Piece]]
    ) -> AsyncIterator[bytes]:
        try:
            yield await self._aside(reply.first_chunks, first)  # an echo may be long
            async for pieces in steps:
                yield reply.chunks(pieces)
            yield await self._aside(reply.last_chunks)
        except Exception as error:
            yield event(Refusal.of_failure(error).body)

    async def _read[T](self, request: Request, understand: Callable[[bytes], T]) -> T:
        """Reads no further than the limit, whatever length was declared."""
        limits, parts, size = self._planner.limits, [], 0
        limits.require_small_body(int(request.headers.get("content-length", 0)))
        try:
            async for part in request.stream():
                parts.append(part)
                size, self._reading = size + len(part), self._reading + len(part)
                limits.require_small_body(size)
                if self._reading > limits.unread_bytes:
                    raise Refusal("Too many large bodies are waiting. Try again shortly.", None, 429, "queue_full")
            return await self._aside(understand, b"".join(parts))
        finally:
            self._reading -= size

    async def _aside[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """On a thread that ends with the work, for the same reason as the scheduler's."""
        async with self._helpers:
            helper = ThreadPoolExecutor(1, "workbench-serve-helper")
            result = asyncio.wrap_future(helper.submit(work, *arguments))
            helper.shutdown(wait=False)
            return await result


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _refused(Refusal(f"{request.method} {request.url.path}: {error.detail}.", status=error.status_code))
    return _refused(Refusal.of_failure(error))


def _refused(refusal: Refusal) -> Response:
    return Response(encode(refusal.body), refusal.status, refusal.headers, "application/json")


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")
