"""A loaded model, and what can be asked of it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from pronk.api.chat import ChatMethods
from pronk.api.infill import InfillMethods
from pronk.api.many import Item, Window
from pronk.api.requests import RequestChecker, checked_number
from pronk.api.rows import Logits, Pooled, Pooling
from pronk.engine.driver import Driver
from pronk.engine.engine import Engine
from pronk.engine.handle import Handle
from pronk.engine.job import Job
from pronk.engine.request import Options, Prompt, Request
from pronk.engine.results import Completion, Stats
from pronk.model.runner import Runner

if TYPE_CHECKING:
    from pronk.text.chat import ChatTemplate
    from pronk.text.tokenizer import Tokenizer


class Model(ChatMethods, InfillMethods):
    """Made by `pronk.load`. Any number of threads and coroutines may call it at once, and they share batches."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        *,
        name: str,
        end_ids: frozenset[int],
        sampling: Mapping[str, float],
        template: ChatTemplate | None,
        threads: int,
        speculate: bool,
        draft: Runner | None,
    ) -> None:
        self.name, self.tokenizer, self.template, self.end_ids = name, tokenizer, template, end_ids
        self.spec = runner.spec
        self._checker = RequestChecker(runner.spec, tokenizer, end_ids, sampling)
        self.context = self._checker.longest  # the most tokens in one sequence
        self.sampling = self._checker.defaults  # for the options that a call leaves out
        self._driver = Driver(Engine(runner, tokenizer, threads, speculate, draft))

    def __repr__(self) -> str:
        return f"<pronk.Model {self.name}>"

    @overload
    def generate(self, prompt: Prompt = "", *, n: None = None, **options: Unpack[Options]) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt = "", *, n: int, **options: Unpack[Options]) -> list[Completion]: ...
    def generate(
        self, prompt: Prompt = "", *, n: int | None = None, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """Continue text or token ids. Given `n`, returns a list of that many samples."""
        with self.submit(Request(prompt, options, 1 if n is None else n)) as handle:
            return handle.results()[0] if n is None else handle.results()

    @overload
    async def agenerate(self, prompt: Prompt = "", *, n: None = None, **options: Unpack[Options]) -> Completion: ...
    @overload
    async def agenerate(self, prompt: Prompt = "", *, n: int, **options: Unpack[Options]) -> list[Completion]: ...
    async def agenerate(
        self, prompt: Prompt = "", *, n: int | None = None, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """`generate`, without blocking the event loop."""
        with await self.asubmit(Request(prompt, options, 1 if n is None else n)) as handle:
            results = await handle.aresults()
        return results[0] if n is None else results

    def stream(self, prompt: Prompt = "", **options: Unpack[Options]) -> Iterator[str]:
        """The text of `generate`, piece by piece. Closing or dropping the iterator cancels the rest."""
        return _pieces(self.submit(Request(prompt, options)))

    async def astream(self, prompt: Prompt = "", **options: Unpack[Options]) -> AsyncIterator[str]:
        """`stream`, for `async for`."""
        with await self.asubmit(Request(prompt, options)) as handle:
            async for delta in handle:
                if delta.text:
                    yield delta.text

    def generate_many(
        self, prompts: Iterable[Item], *, progress: bool | None = None, **options: Unpack[Options]
    ) -> Iterator[Completion]:
        """Results in the order of `prompts`, which are batched, and read only as they are needed.

        An item may be a `Request`, whose options override these. By default the progress bar shows on a terminal.
        """
        return self._window(prompts, options, progress).results()

    def agenerate_many(
        self, prompts: Iterable[Item], *, progress: bool | None = None, **options: Unpack[Options]
    ) -> AsyncIterator[Completion]:
        """`generate_many`, for `async for`."""
        return self._window(prompts, options, progress).aresults()

    def logits(self, token_ids: Prompt, *, last: int | None = None) -> NDArray[np.float32]:
        """[len(token_ids), vocab], or only the `last` rows. Row i scores the token after token i."""
        ids = self._checker.prompt(token_ids)
        n_rows = len(ids) if last is None else checked_number(last, "last", int, 1, len(ids))
        logits = Logits(len(ids) - n_rows, n_rows, self.spec.vocab_size)
        self._finish([Job(ids, reader=logits.reader)])
        return logits.values

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, pooling: Pooling = "mean", normalize: bool = True
    ) -> NDArray[np.float32]:
        """The final hidden states, pooled over the tokens: [width] for one prompt, [len(prompts), width] for a list."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int | np.integer))
        all_ids = [self._checker.prompt(prompt) for prompt in ([prompts] if single else prompts)]  # type: ignore[arg-type]
        pools = [Pooled(len(ids), self.spec.width, pooling) for ids in all_ids]
        self._finish([Job(ids, reader=pool.reader) for ids, pool in zip(all_ids, pools, strict=True)])
        vectors = np.array([pool.vector(normalize) for pool in pools], np.float32).reshape(-1, self.spec.width)
        return vectors[0] if single else vectors

    def submit(self, request: Request) -> Handle:
        """Check a request and queue it. Everything that generates goes through here."""
        return Handle(self._driver, self._checker.job(request))

    async def asubmit(self, request: Request) -> Handle:
        """`submit`, with the prompt tokenized and any grammar compiled off the event loop."""
        from asyncio import to_thread

        return await to_thread(self.submit, request)

    def stats(self) -> Stats:
        """The present load, and totals so far. It never waits for a step."""
        return self._driver.stats()

    def close(self) -> None:
        """Cancel all requests, and free the weights and threads. Dropping the model frees them too."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _window(self, prompts: Iterable[Item], options: Options, progress: bool | None) -> Window:
        self._checker.options(options)
        return Window(self.submit, prompts, options, 2 * self.spec.max_outputs * self.spec.depth, progress)

    def _finish(self, jobs: list[Job]) -> None:
        handles = [Handle(self._driver, job) for job in jobs]
        try:
            for handle in handles:
                handle.results()
        finally:
            for handle in handles:
                handle.cancel()


def _pieces(handle: Handle) -> Iterator[str]:
    with handle:
        for delta in handle:
            if delta.text:
                yield delta.text
