"""The front's event loop, on a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from pronk.errors import CancelledError

T = TypeVar("T")


class Loop:
    """Any thread may use it. Whatever is started ends, even if another thread closes the loop just then."""

    def __init__(self) -> None:
        self.is_closed, self._closing = False, threading.RLock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pronk-cluster", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        with self._closing:
            if not self.is_closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        (refused := futures.Future[T]()).cancel()
        return refused

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self.start(work).result()
        except futures.CancelledError:
            raise CancelledError("the model is closed") from None

    def cancel(self, future: futures.Future[T]) -> None:
        """Takes no lock, so that it is safe in a finalizer."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(future.cancel)

    def close(self) -> None:
        with self._closing:
            was_closed, self.is_closed = self.is_closed, True
        if not was_closed:
            asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
