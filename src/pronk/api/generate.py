"""The ways to continue text. All of them come down to `submit`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, Unpack, overload

from pronk.api.jobs import check_request
from pronk.api.progress import slow_progress
from pronk.engine.request import Options, Prompt, Request
from pronk.errors import Error, OptionError

if TYPE_CHECKING:
    from pronk.engine.handle import Handle
    from pronk.engine.results import Completion

T = TypeVar("T")

_MOST_UNFINISHED = 128  # twice the largest batch, so that the next requests are always ready to join
_MOST_HELD = 4096  # finished results that wait for a slow one before them


class GenerateMethods(ABC):
    """The part of `Model` that continues a prompt, given as text or as token ids."""

    @abstractmethod
    def submit(self, request: Request) -> Handle: ...

    @abstractmethod
    def _checked(self, request: Request) -> Request:
        """With its prompt encoded, unless `submit` would refuse it."""

    def generate(self, prompt: Prompt = "", **options: Unpack[Options]) -> Completion:
        """The text that follows `prompt`. No chat template is applied; `chat` does that."""
        return self.sample(prompt, 1, **options)[0]

    def sample(self, prompt: Prompt, n: int, **options: Unpack[Options]) -> list[Completion]:
        """`n` continuations of one prompt, which is computed once. The first is the one that `generate` gives."""
        with self.submit(Request(prompt, options, n)) as handle:
            return handle.results()

    def stream(self, prompt: Prompt = "", **options: Unpack[Options]) -> Iterator[str]:
        """`generate`'s text, piece by piece. Dropping the iterator cancels the rest."""
        return (delta.text for delta in self.submit(Request(prompt, options)) if delta.text)

    async def agenerate(self, prompt: Prompt = "", **options: Unpack[Options]) -> Completion:
        """`generate`, without blocking the event loop."""
        with await self._asubmit(Request(prompt, options)) as handle:
            return (await handle.aresults())[0]

    async def astream(self, prompt: Prompt = "", **options: Unpack[Options]) -> AsyncIterator[str]:
        """`stream`, without blocking the event loop."""
        with await self._asubmit(Request(prompt, options)) as handle:
            async for delta in handle:
                if delta.text:
                    yield delta.text

    @overload
    def generate_many(
        self, prompts: Collection[Prompt | Request], *, progress: bool | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self, prompts: Iterator[Prompt | Request], *, progress: bool | None = None, **options: Unpack[Options]
    ) -> Iterator[Completion]: ...

    def generate_many(
        self, prompts: Iterable[Prompt | Request], *, progress: bool | None = None, **options: Unpack[Options]
    ) -> Iterable[Completion]:
        """Each prompt's result, in order, computing many at once. A list is checked first, and gives a list.

        An iterator gives an iterator, and is read only as needed, so memory stays flat. An item may be a `Request`,
        whose options are laid over the common ones. An item that fails raises its error when its turn comes.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise OptionError("generate_many takes several prompts; for one, use generate", "prompts")
        requests = (_as_request(item, options) for item in prompts)
        if isinstance(prompts, Collection):
            checked = [_on_item(self._checked, request, n) for n, request in enumerate(requests)]
            return list(self._in_order(iter(checked), len(checked), progress))
        return self._in_order(requests, None, progress)

    def _in_order(self, requests: Iterator[Request], total: int | None, progress: bool | None) -> Iterator[Completion]:
        queue: deque[Handle] = deque()
        unfinished: list[Handle] = []
        n_submitted, refusal = 0, None

        def top_up() -> None:
            nonlocal n_submitted, refusal
            unfinished[:] = [handle for handle in unfinished if not handle.done]
            report(n_submitted - len(unfinished), total)
            while not refusal and len(unfinished) < _MOST_UNFINISHED and len(queue) < _MOST_HELD:
                if (request := next(requests, None)) is None:
                    return
                try:
                    queue.append(_on_item(self.submit, request, n_submitted))
                except Error as error:
                    refusal = error
                else:
                    unfinished.append(queue[-1])
                    n_submitted += 1

        with slow_progress("Generating", progress, unit="prompt") as report:
            try:
                top_up()
                while queue:
                    for _ in queue[0].steps():
                        top_up()
                    yield from queue.popleft().results()
                    top_up()
            finally:
                for handle in queue:
                    handle.cancel()
        if refusal:
            raise refusal

    async def _asubmit(self, request: Request) -> Handle:
        """Tokenizing a long prompt or compiling a grammar takes a while."""
        import asyncio

        return await asyncio.to_thread(self.submit, request)


def _on_item(function: Callable[[Request], T], request: Request, number: int) -> T:
    try:
        return function(request)
    except Error as error:
        error.add_note(f"in item {number} of the prompts, counting from 0")
        raise


def _as_request(item: Prompt | Request, options: Options) -> Request:
    if not isinstance(item, Request):
        return Request(item, options)
    check_request(item)
    return replace(item, options=options | item.options)
