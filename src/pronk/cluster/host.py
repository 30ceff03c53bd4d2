"""The actor that holds a replica's engine, and what it sends back."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pronk.api.load import load, load_onto
from pronk.api.model import Model
from pronk.api.onnx import is_onnx
from pronk.api.options import LoadOptions
from pronk.cluster.pipeline import PipelineRunner
from pronk.cluster.worker import Worker, naming_node
from pronk.engine.handle import Handle
from pronk.engine.request import Request
from pronk.engine.results import Delta, Timings, TokenLogprob
from pronk.errors import UnsupportedError
from pronk.model.runner import RunnerSpec
from pronk.text.templates import BUILT_IN
from pronk.text.vocabulary import Vocabulary

_GATHER_SECONDS = 0.04  # that tokens wait for others, unless one begins or ends a reply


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

    deltas: list[Delta] = field(default_factory=list)
    n_cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob | None] | None = None
    outcome: list[tuple[int, Timings]] | Exception | None = None  # at the end: each sample's cached tokens and times


class Host(Worker):
    """Ray runs its methods on one event loop, while the engine has a thread of its own."""

    def load(self, source: str | Path, options: LoadOptions, stages: Sequence[Any]) -> None:
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._news: dict[int, News] = defaultdict(News)
        self._has_news, self._is_urgent = asyncio.Event(), asyncio.Event()
        with naming_node():
            self._model = _load_pipeline(source, options, stages) if stages else load(source, progress=False, **options)

    def describe(self) -> Description:
        model, jobs = self._model, self._model._jobs
        source = model.template.source if model.template else None
        template = next((name for name, each in BUILT_IN.items() if each.source == source), None)
        return Description(model.name, jobs.spec, model.tokenizer.vocabulary, template, jobs.end_ids, model.sampling)

    async def call(self, method: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
        """Any method of the model that returns plain data."""
        with naming_node():
            return await asyncio.to_thread(getattr(self._model, method), *arguments, **keywords)

    async def submit(self, ticket: int, request: Request) -> None:
        handle = await asyncio.to_thread(self._model.submit, request)
        self._tasks[ticket] = task = asyncio.create_task(self._follow(ticket, handle))
        task.add_done_callback(lambda _: self._tasks.pop(ticket))
        task.add_done_callback(lambda _: handle.cancel())

    def cancel(self, ticket: int) -> None:
        if task := self._tasks.get(ticket):
            task.cancel()

    async def collect(self) -> dict[int, News]:
        """Waits for news of any request, and returns that of all. A call for each token would slow the engine."""
        await self._has_news.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_SECONDS):
                await self._is_urgent.wait()
        self._has_news.clear()
        self._is_urgent.clear()
        news, self._news = self._news, defaultdict(News)
        return dict(news)

    async def _follow(self, ticket: int, handle: Handle) -> None:
        has_begun = False
        try:
            async for delta in handle:
                news = self._news[ticket]
                news.deltas.append(delta)
                news.n_cached_tokens = handle.n_cached_tokens
                if delta.index == 0 and not has_begun:
                    news.prompt_logprobs, has_begun = handle.prompt_logprobs, True
                    self._is_urgent.set()
                self._has_news.set()
            self._news[ticket].outcome = [(each.n_cached_tokens, each.timings) for each in handle.results()]
        except Exception as error:
            self._news[ticket].outcome = error
        self._has_news.set()
        self._is_urgent.set()


def _load_pipeline(source: str | Path, options: LoadOptions, stages: Sequence[Any]) -> Model:
    if is_onnx(source, options.get("revision")) or options.get("providers"):
        raise UnsupportedError("an ONNX model cannot be split into stages; replicas can serve it")
    return load_onto(
        lambda decoder, settings, *_: PipelineRunner(stages, source, decoder, settings, options), source, options, False
    )
