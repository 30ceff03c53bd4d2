"""The actor that holds a replica's engine, and what it sends back."""

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pronk.api.load import load, load_onto
from pronk.api.model import Model
from pronk.api.onnx import is_onnx
from pronk.api.options import LoadOptions
from pronk.cluster.pipeline import PipelineRunner
from pronk.cluster.worker import Worker, naming_node, with_own_card
from pronk.engine.handle import Handle
from pronk.engine.results import Delta, Timings, TokenLogprob
from pronk.errors import UnsupportedError
from pronk.model.runner import RunnerSpec
from pronk.text.templates import BUILT_IN
from pronk.text.vocabulary import Vocabulary

Mail = list[tuple[int, bytes | None]]  # for each ticket, a pickled request or None to cancel it


def gather_seconds(n_streams: int) -> float:
    """How long tokens wait for others, unless one begins or ends a reply. A message costs each end about 1 ms."""
    return min(0.04 * n_streams, 0.1) or 1.0  # with no reader, they travel only to limit the work that a loss undoes


@dataclass(frozen=True)
class Description:
    """All that it takes to check requests and to word answers, so that the front needs no copy of the model."""

    name: str
    spec: RunnerSpec
    vocabulary: Vocabulary
    template: str | None  # a built-in one that stands in for the model's own
    end_ids: frozenset[int]
    sampling: Mapping[str, float]


@dataclass
class News:
    """Of one request, since it was last collected."""

    deltas: Sequence[Delta] = ()
    n_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob | None] | None = None
    outcome: list[tuple[int, Timings]] | Exception | None = None  # at the end: each sample's cached tokens and times


@dataclass
class _Reply:
    handle: Handle
    follower: asyncio.Task[None]
    n_sent: int = 0  # deltas
    has_sent_prompt: bool = False

    def news(self) -> News | None:
        handle, is_done = self.handle, self.handle.done  # asked first, since the engine works on meanwhile
        news = News(handle.deltas[self.n_sent :], handle.n_cached_tokens)
        self.n_sent += len(news.deltas)
        if not self.has_sent_prompt and any(delta.index == 0 for delta in news.deltas):
            news.prompt_logprobs, self.has_sent_prompt = handle.prompt_logprobs, True
        if is_done:
            try:
                news.outcome = [(each.n_cached_tokens, each.timings) for each in handle.results()]
            except Exception as error:
                news.outcome = error
        return news if news.deltas or is_done else None


class Host(Worker):
    """Ray runs its methods on one event loop, while the engine has a thread of its own."""

    def __init__(self) -> None:
        self._replies: dict[int, _Reply] = {}
        self._is_urgent = asyncio.Event()

    async def load(self, source: str | Path, options: LoadOptions, stages: Sequence[Any]) -> None:
        with naming_node():
            self._model = await asyncio.to_thread(_load, source, options, stages)

    async def pulse(self) -> int | None:
        """The engine's count of steps, if it has work. A count that stands still means a step that does not end."""
        stats = self._model.stats() if hasattr(self, "_model") else None
        return stats.steps if stats and (stats.running or stats.queued) else None

    def describe(self) -> Description:
        model, jobs = self._model, self._model._jobs
        source = model.template.source if model.template else None
        template = next((name for name, each in BUILT_IN.items() if each.source == source), None)
        return Description(model.name, jobs.spec, model.tokenizer.vocabulary, template, jobs.end_ids, model.sampling)

    async def call(self, method: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
        """Any method of the model that returns plain data."""
        with naming_node():
            return await asyncio.to_thread(getattr(self._model, method), *arguments, **keywords)

    async def deliver(self, mail: Mail) -> dict[int, Exception]:
        """Returns the refusals. Requests that come together start together."""
        requests = {ticket: request for ticket, request in dict(mail).items() if request}
        handles, refusals = await asyncio.to_thread(self._submit, requests)
        for ticket, handle in handles.items():
            self._replies[ticket] = _Reply(handle, asyncio.create_task(self._follow(handle)))
        for ticket, request in mail:
            if request is None and (reply := self._replies.pop(ticket, None)):
                reply.handle.cancel()
        return refusals

    async def collect(self, n_streams: int) -> dict[int, News]:
        """Waits for news of any request, and returns that of all. Waking for each token would slow the engine."""
        found: dict[int, News] = {}
        while not found:
            with suppress(TimeoutError):
                async with asyncio.timeout(gather_seconds(n_streams) if self._replies else None):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            found = {ticket: news for ticket, reply in self._replies.items() if (news := reply.news())}
        for ticket, news in found.items():
            if news.outcome is not None:
                del self._replies[ticket]
        return found

    def _submit(self, requests: Mapping[int, bytes]) -> tuple[dict[int, Handle], dict[int, Exception]]:
        handles, refusals = {}, {}
        for ticket, request in requests.items():
            try:
                handles[ticket] = self._model.submit(pickle.loads(request))
            except Exception as error:
                refusals[ticket] = error
        return handles, refusals

    async def _follow(self, handle: Handle) -> None:
        """Waiting is also what keeps the engine at work."""
        with suppress(Exception):  # the news will have it
            await anext(aiter(handle))
            self._is_urgent.set()
            await handle.aresults()
        self._is_urgent.set()


def _load(source: str | Path, options: LoadOptions, stages: Sequence[Any]) -> Model:
    if not stages:
        return load(source, progress=False, **with_own_card(options))
    if is_onnx(source, options.get("revision")) or options.get("providers"):
        raise UnsupportedError("an ONNX model cannot be split into stages; replicas can serve it")
    return load_onto(
        lambda decoder, settings, *_: PipelineRunner(stages, source, decoder, settings, options),
        source,
        with_own_card(options),
        False,
    )
