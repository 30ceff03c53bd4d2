"""One life of a replica, seen from the front: its actors, and the requests that it is answering."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from pronk.cluster.host import Description, Host, News
from pronk.cluster.pipeline import Stage
from pronk.cluster.plan import Plan
from pronk.cluster.routing import Prefixes
from pronk.cluster.session import ClusterError
from pronk.cluster.slots import Slot, WorkerLostError, plain_errors
from pronk.cluster.worker import Location
from pronk.engine.request import Request
from pronk.engine.results import Stats

_START_SECONDS = 60  # for a process to appear; loading then takes as long as it takes
_CHECK_SECONDS = 2  # between two looks at the earlier stages, whose death an idle engine would not notice


class Replica:
    """Its stages share one set of page tables, so they live and die together. Only the front's event loop uses it."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._threads = slots[0].threads
        self._actors = [*(slot.start(Stage) for slot in slots[:-1]), slots[-1].start(Host)]
        self._host = self._actors[-1]
        self.load, self.prefixes, self.locations = 0, Prefixes(0), list[Location]()
        self.is_lost = asyncio.Event()
        self._in_order = asyncio.Lock()  # Ray may reorder the calls to an actor that has an event loop
        self._tickets = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[News]] = {}

    async def start(self, plan: Plan) -> None:
        try:
            with plain_errors():
                async with asyncio.timeout(_START_SECONDS):
                    self.locations = [await actor.locate.remote() for actor in self._actors]
        except TimeoutError:
            raise ClusterError(f"no node had room to start a worker within {_START_SECONDS} s") from None
        await self._ask("load", plan.source, plan.options | {"threads": self._threads}, self._actors[:-1])
        stats: Stats = await self.call("stats")
        self.prefixes = Prefixes(stats.pages_total)

    async def serve(self) -> None:
        """Returns once any of its workers is lost."""
        tasks = [asyncio.create_task(each) for each in (self._collect(), self._check_stages(), self.is_lost.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def stop(self) -> None:
        self.is_lost.set()
        for inbox in self._inboxes.values():
            inbox.put_nowait(News(outcome=WorkerLostError("a worker was lost")))
        for actor in self._actors:
            ray.kill(actor)

    async def describe(self) -> Description:
        description: Description = await self._ask("describe")
        return description

    async def call(self, method: str, *arguments: object, keywords: Mapping[str, object] | None = None) -> Any:
        """A method of its `Model`."""
        return await self._ask("call", method, arguments, keywords or {})

    async def set_adapter(self, name: str, source: object | None) -> None:
        """Load or unload one, after the requests that were sent before."""
        async with self._in_order:
            await (self.call("unload_adapter", name) if source is None else self.call("load_adapter", name, source))

    async def answer(self, request: Request, take: Callable[[News], None]) -> None:
        if self.is_lost.is_set():  # `stop` may have woken the waiting requests already
            raise WorkerLostError("a worker was lost")
        ticket, news = next(self._tickets), News()
        inbox = self._inboxes[ticket] = asyncio.Queue()
        try:
            async with self._in_order:
                await _uninterrupted(self._ask("submit", ticket, request))
            while news.outcome is None:
                take(news := await inbox.get())
        finally:
            del self._inboxes[ticket]
            if news.outcome is None:
                self._host.cancel.remote(ticket)
        if isinstance(news.outcome, WorkerLostError):
            self.is_lost.set()
        if isinstance(news.outcome, Exception):
            raise news.outcome

    async def _ask(self, method: str, *arguments: object) -> Any:
        try:
            with plain_errors():
                return await getattr(self._host, method).remote(*arguments)
        except WorkerLostError:
            self.is_lost.set()
            raise

    async def _collect(self) -> None:
        while True:
            for ticket, news in (await self._ask("collect")).items():
                if inbox := self._inboxes.get(ticket):
                    inbox.put_nowait(news)

    async def _check_stages(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for stage in self._actors[:-1]:
                await stage.locate.remote()


async def _uninterrupted(work: Any) -> None:
    """If the caller is cancelled, the work still ends first: a cancellation must not overtake its request."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
