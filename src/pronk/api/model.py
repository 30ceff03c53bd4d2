"""A loaded model."""

from __future__ import annotations

import reprlib
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pronk.api.adapters import Adapters, no_adapters, unknown_adapter, weighted
from pronk.api.chat import ChatMethods
from pronk.api.generate import GenerateMethods
from pronk.api.infill import InfillMethods
from pronk.api.jobs import JobMaker, whole
from pronk.engine.driver import Driver
from pronk.engine.engine import Engine
from pronk.engine.handle import Handle
from pronk.engine.job import Job, RowReader
from pronk.engine.request import AdapterChoice, Prompt, Request
from pronk.engine.results import Stats
from pronk.errors import OptionError
from pronk.jit import shared_team
from pronk.model.runner import Runner
from pronk.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pronk.text.chat import ChatTemplate

Floats = NDArray[np.float32]


class Model(GenerateMethods, ChatMethods, InfillMethods):
    """Made by `pronk.load`. Any number of threads and coroutines may call it at once, and they share batches.

    Dropping it, closing it or leaving its `with` block frees its memory and threads.
    """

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
        adapters: Adapters | None = None,
    ) -> None:
        self.name, self.tokenizer, self.template = name, tokenizer, template
        self.context, self.vocab_size, self.width = runner.spec.context, runner.spec.vocab_size, runner.spec.width
        self._jobs = JobMaker(runner.spec, tokenizer, end_ids, sampling)
        self._adapters, self._threads = no_adapters() if adapters is None else adapters, threads
        self._driver = Driver(Engine(runner, tokenizer, threads, speculate, draft))

    @property
    def longest_sequence(self) -> int:
        """The context, unless the KV cache holds less."""
        return self._jobs.longest

    @property
    def sampling(self) -> Mapping[str, float]:
        """The settings that a request has unless it gives its own."""
        return self._jobs.defaults

    @property
    def adapters(self) -> Mapping[str, str]:
        """The source of each LoRA adapter that a request may name."""
        return self._adapters

    def load_adapter(self, name: str, source: str | Path) -> None:
        """From a PEFT folder, a GGUF file or a hub id. It replaces any of that name, for requests from now on."""
        self._adapters.load(name, source)

    def unload_adapter(self, name: str) -> None:
        """Requests that already have it finish with it."""
        self._adapters.unload(name)

    def submit(self, request: Request) -> Handle:
        """Check and queue a request. Every way of generating comes down to this."""
        job = self._jobs.make(request)
        job.adapter = self._adapters.for_generation(request.options.get("adapter"), len(job.prompt))
        return Handle(self._driver, job)

    def logits(self, token_ids: Prompt, *, last: int | None = None, adapter: AdapterChoice = None) -> Floats:
        """[len(token_ids), vocab]: row i scores the token after token i. With `last`, only that many final rows."""
        ids = self._jobs.prompt_ids(token_ids)
        count = len(ids) if last is None else whole(last, "last", 1, len(ids))
        return self._rows(ids, count, self._adapters.blend(adapter), hidden=False)

    def scalings(self, token_ids: Prompt) -> Floats:
        """[len(token_ids), slots, adapters]: the weight that an X-LoRA gives each of its adapters, at each token."""
        from pronk.backends.common.xlora import SCALING_PASS, classify

        if not (xlora := self._adapters.xlora):
            raise OptionError("only an X-LoRA has scalings")
        ids = self._jobs.prompt_ids(token_ids)
        return classify(xlora, self._rows(ids, len(ids), SCALING_PASS, hidden=True), shared_team(self._threads))

    def embed(
        self, texts: str | Iterable[Prompt], *, pooling: Literal["mean", "last"] = "mean", adapter: AdapterChoice = None
    ) -> Floats:
        """[len(texts), width]: final hidden states, pooled and scaled to length 1. One text gives [width]."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], pooling=pooling, adapter=adapter)[0])
        if not isinstance(texts, Iterable):
            raise OptionError(f"embed takes a text or several, not {type(texts).__name__}", "texts")
        if not isinstance(pooling, str) or pooling not in ("mean", "last"):
            raise OptionError(f"pooling must be mean or last, not {reprlib.repr(pooling)}", "pooling")
        prompts, blend = [self._jobs.prompt_ids(text) for text in texts], self._adapters.blend(adapter)
        firsts, sums = (
            [0 if pooling == "mean" else len(ids) - 1 for ids in prompts],
            np.zeros((len(prompts), self.width)),
        )
        self._read(
            Job(ids, adapter=blend, reader=RowReader(_adding_to(total, first), first, hidden=True))
            for ids, first, total in zip(prompts, firsts, sums, strict=True)
        )
        return np.asarray(sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30), np.float32)

    def stats(self) -> Stats:
        return self._driver.stats()

    def close(self) -> None:
        """Cancel whatever is unfinished, and free the weights."""
        self._driver.close()
        self._adapters = no_adapters()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pronk.Model {self.name}>"

    def _checked(self, request: Request) -> Request:
        prompt = self._jobs.make(request).prompt
        for name, _ in weighted(request.options.get("adapter"), "adapter"):
            if str(name) not in self.adapters:
                raise unknown_adapter(name, self.adapters)
        return replace(request, prompt=array("i", prompt))

    def _rows(self, ids: list[int], count: int, adapter: Hashable, hidden: bool) -> Floats:
        """The logits or hidden states of the last `count` tokens."""
        rows, first = np.empty((count, self.width if hidden else self.vocab_size), np.float32), len(ids) - count

        def keep(position: int, part: Floats) -> None:
            rows[position - first :][: len(part)] = part

        self._read([Job(ids, adapter=adapter, reader=RowReader(keep, first, hidden))])
        return rows

    def _read(self, jobs: Iterable[Job]) -> None:
        handles = [Handle(self._driver, job) for job in jobs]
        try:
            for handle in handles:
                handle.results()
        finally:
            for handle in handles:
                handle.cancel()


def _adding_to(total: NDArray[np.float64], first: int) -> Callable[[int, Floats], None]:
    def add(position: int, rows: Floats) -> None:
        if position == first:
            total[:] = 0
        for row in rows:  # one at a time, so that the sum does not depend on how the prompt was cut
            total[:] += row

    return add
