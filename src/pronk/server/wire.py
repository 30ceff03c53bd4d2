"""Bodies in and answers out, over HTTP."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from itertools import count

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from pronk.errors import Error
from pronk.server.catalog import Submitted
from pronk.server.config import BODY_SECONDS, MAX_BODY_BYTES
from pronk.server.dialects.bodies import Json
from pronk.server.dialects.exchange import Exchange, to_json
from pronk.server.problems import Problem

log = logging.getLogger("pronk.server")

# Waking up to write takes a core from the model, so all streams are written together, at most this often.
WRITE_SECONDS = 0.025
_KEEP_ALIVE_SECONDS = 15
_MOST_EVENTS = 256  # in one write: a client that fell behind must not hold up the others while it catches up
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PROBLEM_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content), status, _PROBLEM_HEADERS.get(status), "application/json")


def refusal(problem: Problem, path: str) -> Response:
    """In the error shape of the dialect that `path` belongs to."""
    is_anthropic = path.startswith("/v1/messages")
    return json_response(problem.for_anthropic() if is_anthropic else problem.for_openai(), problem.status)


def problem_of(error: Exception | asyncio.CancelledError, fields: Json) -> Problem:
    if isinstance(error, asyncio.CancelledError):
        return Problem(503, "the server is shutting down")
    if not isinstance(error, Error):
        log.error("a request failed", exc_info=error)
    return Problem.of(error, fields)


async def read_body(request: Request) -> bytearray:
    """The Content-Type is not looked at, so that a bare `curl -d` works."""
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            chunks = request.stream()
            while max(declared, len(body)) <= MAX_BODY_BYTES:
                if not (chunk := await anext(chunks)):
                    return body
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise Problem(408, "the body did not arrive") from None
    raise Problem(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def parse_body(body: bytearray) -> Json:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Problem(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise Problem(400, "the body must be a JSON object")
    return fields


async def while_connected(receive: Receive, work: Awaitable[None]) -> None:
    """Cancels `work` if the client goes. Call it once the body has been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.create_task(watch())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if tasks[0].done():
        tasks[0].result()


async def send_text(send: Send, text: str, more: bool) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def send_stream(send: Send, exchange: Exchange, handles: Sequence[Submitted]) -> None:
    """The first text and the end go at once. What comes between waits for the next tick."""
    pending: list[str] = []
    ready, may_read = asyncio.Event(), asyncio.Event()

    async def read() -> None:
        try:
            async for text in exchange.events(handles):
                pending.append(text)
                ready.set()
                if len(pending) >= _MOST_EVENTS:
                    may_read.clear()
                await may_read.wait()
        finally:
            ready.set()

    async def wait_for_end() -> None:
        with suppress(Exception):  # the reader meets it too
            await handles[-1].aresults()

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    reader, end = asyncio.create_task(read()), asyncio.create_task(wait_for_end())
    try:
        for n_writes in count():
            may_read.set()
            await asyncio.sleep(0)  # for the reader to catch up
            if not pending and not reader.done():
                ready.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(ready.wait(), _KEEP_ALIVE_SECONDS)
            is_behind = not may_read.is_set()
            may_read.clear()
            text, ended = "".join(pending) or ":\n\n", reader.done()  # a comment keeps the connection alive
            pending.clear()
            await send_text(send, text, more=not ended or reader.exception() is not None)
            if ended:
                return reader.result()
            if n_writes and not is_behind:  # some dialects write once before the first token
                await asyncio.wait([end], timeout=WRITE_SECONDS - time.monotonic() % WRITE_SECONDS)
    finally:
        reader.cancel()
        end.cancel()
