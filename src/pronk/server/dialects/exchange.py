"""The one type that every dialect translates to."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from pronk.engine.request import Request
from pronk.engine.results import Completion
from pronk.server.catalog import Submitted, Target
from pronk.server.dialects.bodies import Json, StreamOptions
from pronk.server.problems import Problem

# Compact, since llama.vim drops a reply with a space after a colon. ASCII, since clients split lines at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
DONE = "data: [DONE]\n\n"


def event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


def named_event(name: str, /, **data: object) -> str:
    return f"event: {name}\n{event({'type': name, **data})}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    generated: int

    def for_openai(self) -> Json:
        counts = {"prompt_tokens": self.prompt, "completion_tokens": self.generated}
        details = {"cached_tokens": self.cached}
        return {**counts, "total_tokens": self.prompt + self.generated, "prompt_tokens_details": details}


class Exchange(ABC):
    """A checked body. Submit each of `requests` to `target.model`; the results make the response, or the events.

    Making one renders templates, so it can be slow. Without an event loop, all that it takes is
    `exchange.response([result for handle in handles for result in handle.results()])`.
    """

    def __init__(self, target: Target, requests: list[Request], stream: bool, id_prefix: str) -> None:
        self.target, self.requests, self.stream = target, requests, stream
        self.id, self.created = new_id(id_prefix), int(time.time())
        self.results: list[Completion] = []  # once `answer` or `events` has ended

    @abstractmethod
    def response(self, results: Sequence[Completion]) -> Json:
        """The whole answer, from every sample of every request in order."""

    @abstractmethod
    def events(self, handles: Sequence[Submitted]) -> AsyncIterator[str]:
        """The answer as server-sent events."""

    def failure(self, problem: Problem) -> str:
        """The event that ends a stream which has gone wrong."""
        return event(problem.for_openai())

    async def answer(self, handles: Sequence[Submitted]) -> Json:
        return await asyncio.to_thread(self.response, await self.collect(handles))

    async def collect(self, handles: Sequence[Submitted]) -> list[Completion]:
        self.results = [result for handle in handles for result in await handle.aresults()]
        return self.results

    def usage(self, results: Sequence[Completion]) -> Usage:
        firsts = results[:: self.requests[0].n]  # samples share their prompt
        return Usage(
            sum(result.n_prompt_tokens for result in firsts),
            sum(result.n_cached_tokens for result in firsts),
            sum(len(result.tokens) for result in results),
        )

    def envelope(self, kind: str, **content: object) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.target.name, **content}

    async def last_events(self, handles: Sequence[Submitted], kind: str, options: StreamOptions | None) -> str:
        """How OpenAI's chat and completion streams end."""
        usage = self.usage(await self.collect(handles)).for_openai()
        return event(self.envelope(kind, choices=[], usage=usage)) + DONE if options and options.include_usage else DONE
