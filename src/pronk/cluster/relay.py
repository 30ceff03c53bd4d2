"""Get one job answered by the replicas. Its deltas stay here, so it can resume wherever it must."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf

from pronk.api.adapters import weighted
from pronk.cluster.fleet import Fleet
from pronk.cluster.host import News
from pronk.cluster.loop import Loop
from pronk.cluster.replica import Replica
from pronk.cluster.routing import prefix_keys
from pronk.cluster.session import ClusterError
from pronk.engine.driver import Dispatcher
from pronk.engine.job import Job
from pronk.engine.request import Request, Resume
from pronk.errors import CancelledError


class Relay(Dispatcher):
    def __init__(self, fleet: Fleet, loop: Loop, request: Request) -> None:
        """The request's prompt is token ids, and its seed is set."""
        self._fleet, self._loop, self._request = fleet, loop, request
        self._adapters = self._adapters_now()

    def add(self, job: Job) -> None:
        self._future = self._loop.start(self._run(job))
        self._future.add_done_callback(lambda _: job.end(CancelledError("the model is closed")))

    def cancel(self, job: Job) -> None:
        if not job.done:
            job.end(CancelledError("the request was cancelled"))
            self._loop.cancel(self._future)

    def _keep_working(self) -> None:
        """Replicas work whether anyone waits or not."""

    def _adapters_now(self) -> tuple[object, ...]:
        chosen = weighted(self._request.options.get("adapter"), "adapter")
        return tuple((self._fleet.adapters.get(str(name)), weight) for name, weight in chosen)

    async def _run(self, job: Job) -> None:
        try:
            keys = prefix_keys(job.prompt, (self._adapters, job.cache_salt))
            await self._fleet.run(partial(self._answer, job), keys, self._request.n)
            job.end()
        except Exception as error:
            job.end(error)

    async def _answer(self, job: Job, replica: Replica) -> None:
        if job.deltas and self._adapters != self._adapters_now():
            raise ClusterError("the request's replica was lost, and its adapter has since been replaced")
        parts = []
        for first, request in self._remaining(job):
            take = partial(_take, job, first, request.resume is not job.resume)
            parts.append(asyncio.create_task(replica.answer(request, take, partial(_is_streamed, job))))
        try:
            await asyncio.gather(*parts)
        finally:
            for part in parts:
                part.cancel()  # so that no late delta follows the point from which the job resumes

    def _remaining(self, job: Job) -> Iterator[tuple[int, Request]]:
        """What is left to do, as requests; each with the number of its first sample."""
        if not job.deltas:
            yield 0, self._request
            return
        for index, first_state in enumerate(job.random_states):
            deltas = [delta for delta in job.deltas if delta.index == index]
            if deltas and deltas[-1].finish_reason:
                continue
            start = job.resume or Resume([], first_state)
            tokens = [*start.tokens, *(token for delta in deltas for token in delta.tokens)]
            resume = Resume(tokens, (deltas[-1] if deltas else start).random_state)
            options = self._request.options.copy()
            if index or deltas:
                options.pop("prompt_logprobs", None)
            yield index, replace(self._request, options=options, n=1, resume=resume)


def _is_streamed(job: Job) -> bool:
    """Unless all who wait for it want only its end. A reader does not wait while it handles a token."""
    return min(job.watchers.copy().values(), default=0) < inf


def _take(job: Job, first: int, is_resumed: bool, news: News) -> None:
    if news.prompt_logprobs is not None:
        job.prompt_scores = news.prompt_logprobs
    for delta in news.deltas:
        delta.index += first
        progress, now = job.progress[delta.index], time.perf_counter()
        if not progress.first_token_at:
            progress.started_at, progress.first_token_at = job.submitted_at, now
            progress.n_cached_tokens = news.n_cached_tokens
        progress.finished_at = now
        job.post(delta)
    if isinstance(news.outcome, list) and not is_resumed:  # the replica's own clock is the finer one
        for progress, (n_cached_tokens, timings) in zip(job.progress, news.outcome, strict=True):
            progress.n_cached_tokens = n_cached_tokens
            progress.started_at = job.submitted_at + timings.queue_seconds
            progress.first_token_at = progress.started_at + timings.prompt_seconds
            progress.finished_at = progress.first_token_at + timings.generate_seconds
