"""A caller's hold on a submitted request."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from math import inf
from typing import Self

from pronk.engine.driver import Dispatcher
from pronk.engine.job import Job
from pronk.engine.results import Completion, Delta, Timings, TokenLogprob


class Handle:
    """Iterate it, with `for` or `async for`, for the deltas from the first on; or wait for the results.

    Work goes on while anyone waits for any request of the model. Dropping the handle, or leaving its `with` block,
    cancels what is unfinished. A request that failed raises its error after the deltas that it did produce.
    """

    def __init__(self, driver: Dispatcher, job: Job) -> None:
        self._driver, self._job = driver, job
        driver.add(job)

    @property
    def prompt(self) -> list[int]:
        return self._job.prompt

    @property
    def done(self) -> bool:
        return self._job.done

    @property
    def deltas(self) -> Sequence[Delta]:
        """Those so far, without waiting."""
        return self._job.deltas

    @property
    def n_cached_tokens(self) -> int:
        """Prompt tokens that the prefix cache supplied. Known by the first delta."""
        return self._job.progress[0].n_cached_tokens

    @property
    def prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        """Whole by the first delta of sample 0."""
        return None if self._job.prompt_logprobs is None else self._job.prompt_scores

    def cancel(self) -> None:
        """Stop at the next step. What was computed stays in the prefix cache."""
        self._driver.cancel(self._job)

    def __iter__(self) -> Iterator[Delta]:
        job, n_seen = self._job, 0
        while not job.done or n_seen < len(job.deltas):
            if n_seen < len(job.deltas):
                yield job.deltas[n_seen]
                n_seen += 1
            else:
                self._driver.wait(job, n_seen)
        self._raise_error()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        job, n_seen = self._job, 0
        while not job.done or n_seen < len(job.deltas):
            await self._driver.wait_async(job, n_seen)
            for delta in job.deltas[n_seen:]:
                yield delta
                n_seen += 1
        self._raise_error()

    def steps(self) -> Iterator[None]:
        """Yields whenever the request has got further, until it is done."""
        while not self._job.done:
            self._driver.wait(self._job, len(self._job.deltas))
            yield

    def results(self) -> list[Completion]:
        """One for each sample."""
        if not self._job.done:
            self._driver.wait(self._job, inf)
        self._raise_error()
        by_sample: list[list[Delta]] = [[] for _ in self._job.progress]
        for delta in self._job.deltas:
            by_sample[delta.index].append(delta)
        return [self._completion(index, deltas) for index, deltas in enumerate(by_sample)]

    async def aresults(self) -> list[Completion]:
        await self._driver.wait_async(self._job, inf)
        return self.results()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def _raise_error(self) -> None:
        if self._job.error:
            raise self._job.error

    def _completion(self, index: int, deltas: list[Delta]) -> Completion:
        job, progress = self._job, self._job.progress[index]
        assert deltas[-1].finish_reason
        return Completion(
            text="".join([delta.text for delta in deltas]),
            tokens=[token for delta in deltas for token in delta.tokens],
            finish_reason=deltas[-1].finish_reason,
            stop=deltas[-1].stop,
            n_prompt_tokens=len(job.prompt),
            n_cached_tokens=progress.n_cached_tokens,
            timings=Timings(
                queue_seconds=progress.started_at - job.submitted_at,
                prompt_seconds=progress.first_token_at - progress.started_at,
                generate_seconds=progress.finished_at - progress.first_token_at,
            ),
            logprobs=None if job.logprobs is None else [score for delta in deltas for score in delta.logprobs or ()],
            prompt_logprobs=self.prompt_logprobs,
            constraint=job.constraint,
        )
