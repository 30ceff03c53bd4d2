"""Many requests at once, answered in order."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sized
from dataclasses import replace
from typing import Self, TypeAlias

from pronk.engine.handle import Handle
from pronk.engine.request import Options, Prompt, Request
from pronk.engine.results import Completion
from pronk.errors import OptionError

Item: TypeAlias = Prompt | Request

_HELD_BACK = 16  # times as many results may wait behind a slow one as there are requests at work


class Window:
    """Submits items only as far ahead as keeps `width` of them at work, so memory is flat however many there are."""

    def __init__(
        self, submit: Callable[[Request], Handle], items: Iterable[Item], options: Options, width: int, progress: bool | None
    ) -> None:
        if isinstance(items, str) or not isinstance(items, Iterable):
            raise OptionError("prompts must be a list or another iterable of prompts", "prompts")
        self._submit, self._items, self._options, self._width = submit, iter(items), options, width
        self._total, self._progress = len(items) if isinstance(items, Sized) else None, progress
        self._handles: deque[Handle] = deque()
        self._at_work: list[Handle] = []
        self._exhausted = False
        self._refusal: Exception | None = None  # raised in its turn, after the results before it

    def results(self) -> Iterator[Completion]:
        with self:
            while self._refill():
                for _ in self._handles[0]:
                    self._refill()
                yield from self._handles.popleft().results()

    async def aresults(self) -> AsyncIterator[Completion]:
        from asyncio import to_thread

        with self:
            while await to_thread(self._refill):
                async for _ in self._handles[0]:
                    if any(handle.done for handle in self._at_work):
                        await to_thread(self._refill)
                for result in self._handles.popleft().results():
                    yield result

    def __enter__(self) -> Self:
        from tqdm import tqdm

        hide = None if self._progress is None else not self._progress
        self._bar = tqdm(total=self._total, unit="prompt", disable=hide, delay=0 if self._progress else 1)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._bar.close()
        self._exhausted = True
        for handle in self._handles.copy():
            handle.cancel()
        if self._refusal and not failure:
            raise self._refusal

    def _refill(self) -> bool:
        """Returns whether any result is still to come."""
        n_before, self._at_work = len(self._at_work), [handle for handle in self._at_work if not handle.done]
        self._bar.update(n_before - len(self._at_work))
        while not self._exhausted and len(self._at_work) < self._width and len(self._handles) < _HELD_BACK * self._width:
            try:
                handle = self._submit(self._request(next(self._items)))
            except StopIteration:
                self._exhausted = True
            except Exception as error:
                self._exhausted, self._refusal = True, error
            else:
                self._handles.append(handle)
                self._at_work.append(handle)
        return bool(self._handles)

    def _request(self, item: Item) -> Request:
        if isinstance(item, Request):
            return replace(item, options=self._options | item.options)
        return Request(item, self._options)
