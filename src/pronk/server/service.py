"""The life of a POST: admit it, read it, work on it off the event loop, answer, and let go whatever happens."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from pronk.errors import OptionError
from pronk.server.catalog import Submitted
from pronk.server.dialects.bodies import Json
from pronk.server.dialects.exchange import Exchange
from pronk.server.problems import Problem
from pronk.server.wire import (
    json_response,
    parse_body,
    problem_of,
    read_body,
    refusal,
    send_stream,
    send_text,
    while_connected,
)

# Runs in a thread. Given the body's fields and a way to ask if the client has gone, it answers or says what to submit.
Handler: TypeAlias = Callable[[Json, Callable[[], bool]], Json | Exchange]


class Queue:
    """Counts the sequences that are running or waiting. Only the event loop touches it."""

    def __init__(self, size: int) -> None:
        self.size, self.n_held = size, 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.n_held + count > self.size:
            raise Problem(429, f"the server's queue of {self.size} is full; try again shortly", code="queue_full")
        self.n_held += count
        try:
            yield
        finally:
            self.n_held -= count


class Endpoint:
    """An ASGI application. It leaves its exchange, and any problem, in the scope for the log."""

    def __init__(self, handler: Handler, queue: Queue, threads_for: Callable[[int], ThreadPoolExecutor]) -> None:
        """`threads_for` is given the size of a body."""
        self._handler, self._queue, self._threads_for = handler, queue, threads_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fields: Json = {}
        try:
            with self._queue.places(1):
                body = await read_body(Request(scope, receive))
                await while_connected(receive, self._answer(body, fields, scope, receive, send))
        except (Exception, asyncio.CancelledError) as error:
            problem = problem_of(error, fields)
            scope["problem"] = problem
            if scope.get("streaming"):
                await send_text(send, scope["exchange"].failure(problem), more=False)
            else:
                await refusal(problem, scope["path"])(scope, receive, send)

    async def _answer(self, body: bytearray, fields: Json, scope: Scope, receive: Receive, send: Send) -> None:
        def handle() -> Json | Exchange:
            fields.update(parse_body(body))
            return self._handler(fields, gone.is_set)

        def submit(exchange: Exchange) -> None:
            for request in exchange.requests:
                if not gone.is_set():
                    handles.append(exchange.target.model.submit(request))
            if gone.is_set():
                let_go()

        def let_go() -> None:
            gone.set()
            for each in handles:
                each.cancel()

        loop, gone, handles = asyncio.get_running_loop(), threading.Event(), list[Submitted]()
        threads = self._threads_for(len(body))
        with ExitStack() as stack:
            stack.callback(let_go)
            answer = await loop.run_in_executor(threads, handle)
            if isinstance(exchange := answer, Exchange):
                scope["exchange"], n_sequences = exchange, sum(request.n for request in exchange.requests)
                if n_sequences > self._queue.size:
                    raise OptionError(f"prompts times n must be at most {self._queue.size}, the queue's length", "n")
                stack.enter_context(self._queue.places(n_sequences - 1))
                await loop.run_in_executor(threads, submit, exchange)
                if exchange.stream:
                    scope["streaming"] = True
                    return await send_stream(send, exchange, handles)
                answer = await exchange.answer(handles)
        assert isinstance(answer, dict)
        return await json_response(answer)(scope, receive, send)
