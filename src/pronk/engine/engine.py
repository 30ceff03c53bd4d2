"""One step: plan a batch, run it, draw a token for each sequence, and post the results."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pronk.engine.generation import Generation
from pronk.engine.job import Job
from pronk.engine.kv_cache import KVCache
from pronk.engine.results import Stats, TokenLogprob
from pronk.engine.sampling.sampler import Sampler
from pronk.engine.scheduler import Scheduler
from pronk.engine.sequence import HIDDEN_LANE
from pronk.engine.speculation import Speculator
from pronk.errors import NumericError
from pronk.jit import address_of
from pronk.model.runner import Batch, Chunk, Finished, Pending, Runner
from pronk.text.tokenizer import Tokenizer


class Engine:
    """Any thread may `add` or `cancel`; the rest is for one thread at a time.

    Ctrl-C can strike between any two lines of a step. Rather than guard each, the next step notices, and rebuilds
    every sequence from what its job has been sent. The prefix cache survives, so little is computed again.
    """

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, threads: int, speculate: bool = True, draft: Runner | None = None
    ) -> None:
        self._runner, self._tokenizer, self._spec = runner, tokenizer, runner.spec
        self._cache = KVCache(self._spec, runner.release)
        self._scheduler = Scheduler[Generation](self._spec, self._cache)
        self._sampler = Sampler(self._spec.vocab_size, self._spec.max_outputs, threads)
        self._speculator = Speculator(self._spec, speculate, draft, threads)
        self.jobs: dict[Job, list[Generation]] = {}  # with the unfinished samples of each
        self._changed: deque[Job] = deque()  # added or cancelled since the last step
        self._in_flight: deque[tuple[list[Generation], list[Chunk], Pending]] = deque()
        self._suspects: set[Job] = set()  # were in a batch that the runner failed on
        self._mid_step = False
        self._totals = Stats()

    def add(self, job: Job) -> None:
        self.jobs[job] = []
        self._changed.append(job)

    def cancel(self, job: Job, error: Exception) -> None:
        job.end(error)
        self._changed.append(job)

    def step(self) -> None:
        if self._mid_step or self._changed:
            self.catch_up()
        self._mid_step = True
        sequences: list[Generation] = []
        try:
            while len(self._in_flight) < self._spec.depth:
                sequences, chunks = self._scheduler.plan()
                if not chunks:
                    break
                self._launch(sequences, chunks)
            if self._in_flight:
                sequences, chunks, pending = self._in_flight.popleft()
                began, rows = time.perf_counter(), pending.result()
                self._totals.computing_seconds += time.perf_counter() - began
                self._land(sequences, chunks, rows)
        except Exception as error:
            self._blame({sequence.job for sequence in sequences} or set(self.jobs), error)
        else:
            self._mid_step = False

    def catch_up(self) -> None:
        """Take in new jobs and drop cancelled ones."""
        if self._mid_step:
            self._rebuild()
        self._mid_step = True
        while self._changed:
            job = self._changed.popleft()
            if job.done:
                self._drop(job)
            elif self.jobs.get(job) == []:
                self._start(job)
        self._mid_step = False

    def stats(self) -> Stats:
        pools, scheduler = self._cache.pools, self._scheduler
        return replace(
            self._totals,
            queued=len(scheduler.waiting) + sum(len(job.progress) for job in self._changed.copy() if not job.done),
            running=len(scheduler.running),
            pages_in_use=sum(pool.n_held for pool in pools),
            pages_cached=sum(pool.n_idle for pool in pools),
            pages_total=sum(pool.n_pages for pool in pools),
            preemptions=scheduler.n_preemptions,
        )

    def _start(self, job: Job) -> None:
        finished = {delta.index for delta in job.deltas if delta.finish_reason}
        unfinished = [index for index in range(len(job.progress)) if index not in finished]
        try:
            samples = [Generation(job, index, self._tokenizer, self._spec.vocab_size) for index in unfinished]
        except Exception as error:
            self.cancel(job, error)
            return
        self.jobs[job] = samples
        for sample in samples:
            if job in self._suspects:
                sample.lane = (sample.usual_lane, sample.id)
            self._scheduler.add(sample)
        if not samples:
            job.end()
            self._drop(job)

    def _drop(self, job: Job) -> None:
        """Samples that are in flight stay until they land."""
        for sample in [sample for sample in self.jobs.get(job, ()) if not sample.in_flight]:
            self._retire(sample)
        if not self.jobs.get(job):
            self._suspects.discard(job)
            self.jobs.pop(job, None)

    def _retire(self, sample: Generation) -> None:
        self._scheduler.remove(sample)
        if isinstance(sample.job.error, NumericError):  # a NaN can spread to earlier positions of its step
            self._cache.withdraw(sample)
        self._speculator.forget(sample)
        self.jobs[sample.job].remove(sample)

    def _rebuild(self) -> None:
        self._in_flight.clear()
        self._scheduler.remove_all()
        self._speculator.forget_all()
        for job in list(self.jobs):
            self.jobs[job] = []
            self._changed.append(job)
            job.wake()

    def _blame(self, jobs: set[Job], error: Exception) -> None:
        """A batch failed as a whole. Its jobs try again alone, and one that fails alone gets the error."""
        for job in jobs:
            if len(jobs) == 1 or job in self._suspects:
                job.end(error)
        self._suspects |= jobs

    def _launch(self, sequences: list[Generation], chunks: list[Chunk]) -> None:
        totals = self._totals
        for sequence in sequences:
            if not (progress := sequence.progress).started_at:
                progress.started_at = time.perf_counter()
                progress.n_cached_tokens = min(sequence.n_computed, len(sequence.job.prompt))
                totals.requests += 1
                totals.prompt_tokens += len(sequence.job.prompt)
                totals.cached_tokens += progress.n_cached_tokens
        for sequence, chunk, draft in self._speculator.propose(sequences, chunks):
            sequence.draft = draft[: self._scheduler.extend(sequence, chunk, draft)]
            totals.drafted_tokens += len(sequence.draft)
        totals.steps += 1
        cuts = [sequence.cut for sequence in sequences if sequence.cut and not sequence.reading]
        batch = Batch(chunks, sequences[0].usual_lane == HIDDEN_LANE, cuts=cuts if len(cuts) == len(chunks) else None)
        began, pending = time.perf_counter(), self._runner.submit(batch)
        if type(pending) is Finished:
            totals.computing_seconds += time.perf_counter() - began
        else:
            totals.queueing_seconds += time.perf_counter() - began
        self._in_flight.append((sequences, chunks, pending))

    def _land(self, sequences: list[Generation], chunks: list[Chunk], rows: NDArray[np.float32]) -> None:
        at_end: list[Generation] = []
        n_rows = 0
        for sequence, chunk in zip(sequences, chunks, strict=True):
            end, n_drafted = chunk.start + len(chunk.tokens), len(sequence.draft)
            sequence.n_computed = end - n_drafted
            n_rows += chunk.n_outputs
            if sequence.reading and chunk.n_outputs:
                try:
                    sequence.read(end - chunk.n_outputs, rows[n_rows - chunk.n_outputs : n_rows], self._sampler)
                except Exception as error:
                    sequence.job.end(error)
            if sequence.n_computed == len(sequence.tokens) and not sequence.job.done:
                sequence.row = n_rows - 1 - n_drafted
                if sequence.n_computed >= sequence.max_length and not sequence.finish_reason:
                    sequence.finish_reason = "length"
                at_end.append(sequence)

        # A token depends on the one before, so a draft is checked a row at a time, by the very draws of plain decoding.
        drawing = at_end
        while drawing:
            drawing = self._draw(drawing, rows)
        for sequence in at_end:
            if not sequence.job.done:
                self._totals.generated_tokens += sequence.post()
        for sequence in sequences:
            self._settle(sequence)

    def _draw(self, sequences: list[Generation], rows: NDArray[np.float32]) -> list[Generation]:
        """Give each its next token. Returns those whose draft had it, and which can so draw again."""
        first, stride = address_of(rows), rows.strides[0]
        ready, entries, again = [], [], []
        for sequence in sequences:
            if not sequence.finish_reason:
                try:
                    entries.append(sequence.prepare(rows, first + sequence.row * stride))
                    ready.append(sequence)
                except Exception as error:
                    sequence.job.end(error)
        chosen, to_score = [], []
        for sequence, entry, drawn in zip(ready, entries, self._sampler.draw(entries), strict=True):
            try:
                chosen.append((sequence, token := sequence.choose(drawn, entry, self._sampler)))
                if sequence.job.logprobs is not None:
                    to_score.append((first + sequence.row * stride, token, sequence.job.logprobs))
            except Exception as error:
                sequence.job.end(error)
        scores: list[TokenLogprob] = self._sampler.score(to_score)[::-1] if to_score else []
        for sequence, token in chosen:
            try:
                sequence.accept(token, None if sequence.job.logprobs is None else scores.pop())
            except Exception as error:
                sequence.job.end(error)
                continue
            if n_drafted := len(sequence.draft):
                if sequence.check_draft():
                    again.append(sequence)
                self._totals.accepted_tokens += n_drafted - len(sequence.draft)
        return again

    def _settle(self, sequence: Generation) -> None:
        job = sequence.job
        sequence.draft, sequence.lane = [], sequence.usual_lane
        self._scheduler.land(sequence)
        if self._suspects:
            self._suspects.discard(job)
        if job.done or (sequence.finish_reason and sequence.generating):
            self._retire(sequence)
            if job.done or not self.jobs[job]:
                job.end()
                self._drop(job)
