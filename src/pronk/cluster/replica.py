"""One life of a replica, seen from the front: its actors, and the requests that it is answering."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray import cloudpickle

from pronk.cluster.host import Description, Host, Mail, News
from pronk.cluster.pipeline import Stage
from pronk.cluster.plan import Plan
from pronk.cluster.routing import Prefixes
from pronk.cluster.session import ClusterError
from pronk.cluster.slots import Slot, WorkerLostError, plain_errors
from pronk.cluster.worker import Location
from pronk.engine.request import Request
from pronk.engine.results import Stats

T = TypeVar("T")

START_SECONDS = 60  # for a process to appear; loading then takes as long as it takes
_PULSE_SECONDS = 2


class Replica:
    """Its stages share one set of page tables, so they live and die together. Only the front's event loop uses it."""

    def __init__(self, plan: Plan, slots: Sequence[Slot]) -> None:
        self._plan, self._slots, self._actors = plan, slots, list[Any]()
        self.load, self.prefixes, self.locations = 0, Prefixes(0), list[Location]()
        self._loss: asyncio.Future[WorkerLostError] = asyncio.get_running_loop().create_future()
        self._tickets = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[News]] = {}
        self._is_streamed: dict[int, Callable[[], bool]] = {}
        self._outbox: Mail = []
        self._has_mail = asyncio.Event()
        self._in_order = asyncio.Lock()  # Ray may reorder the calls to an actor that has an event loop

    @property
    def is_lost(self) -> bool:
        return self._loss.done()

    async def start(self) -> None:
        plan, slots = self._plan, self._slots
        self._actors += (slot.start(Host if slot is slots[-1] else Stage) for slot in slots)
        try:
            self.locations = await within(START_SECONDS, self._ask_all("locate"))
        except TimeoutError:
            raise ClusterError(f"no node had room to start a worker within {START_SECONDS} s") from None
        options = plan.options | {"threads": slots[0].threads}
        await _first_of(self._ask("load", plan.source, options, self._actors[:-1]), self._watch())
        stats: Stats = await self._in_time(self.call("stats"))
        self.prefixes = Prefixes(stats.pages_total)

    async def serve(self) -> Exception:
        """Until any of its workers is lost or hangs. Returns the cause."""
        try:
            await _first_of(self._send(), self._collect(), self._watch(), asyncio.wait([self._loss]))
        except Exception as error:
            return error
        return self._loss.result()

    def stop(self) -> None:
        loss = self._lose(WorkerLostError("a worker was lost"))
        for inbox in self._inboxes.values():
            inbox.put_nowait(News(outcome=loss))
        for actor in self._actors:
            ray.kill(actor)

    async def describe(self) -> Description:
        description: Description = await self._ask("describe")
        return description

    async def call(self, method: str, *arguments: object, keywords: Mapping[str, object] | None = None) -> Any:
        """A method of its `Model`."""
        return await self._ask("call", method, arguments, keywords or {})

    async def set_adapter(self, name: str, source: object | None) -> None:
        """Load or unload one, after the requests that were sent before. Later ones do not wait for it."""
        await self._flush()
        await self._in_time(
            self.call("unload_adapter", name) if source is None else self.call("load_adapter", name, source)
        )

    async def answer(self, request: Request, take: Callable[[News], None], is_streamed: Callable[[], bool]) -> None:
        if self.is_lost:  # `stop` may have woken the waiting requests already
            raise self._loss.result()
        ticket, news = next(self._tickets), News()
        # Pickled by itself, so that it can fail no other.
        self._post(ticket, cloudpickle.dumps(request))  # type: ignore[no-untyped-call]
        inbox = self._inboxes[ticket] = asyncio.Queue()
        self._is_streamed[ticket] = is_streamed
        try:
            while news.outcome is None:
                take(news := await inbox.get())
        finally:
            del self._inboxes[ticket], self._is_streamed[ticket]
            if news.outcome is None:
                self._post(ticket, None)
        if isinstance(news.outcome, WorkerLostError):
            raise self._lose(news.outcome)
        if isinstance(news.outcome, Exception):
            raise news.outcome

    def _post(self, ticket: int, request: bytes | None) -> None:
        self._outbox.append((ticket, request))
        self._has_mail.set()

    async def _send(self) -> None:
        while await self._has_mail.wait():
            self._has_mail.clear()
            await self._flush()

    async def _flush(self) -> None:
        async with self._in_order:
            mail, self._outbox = self._outbox, []
            if mail:
                refusals = await self._in_time(self._ask("deliver", mail))
                self._hand_out({ticket: News(outcome=error) for ticket, error in refusals.items()})

    async def _collect(self) -> None:
        while True:
            self._hand_out(await self._ask("collect", sum(each() for each in self._is_streamed.values())))

    def _hand_out(self, found: Mapping[int, News]) -> None:
        for ticket, news in found.items():
            if inbox := self._inboxes.get(ticket):
                inbox.put_nowait(news)

    async def _watch(self) -> None:
        """Ray notices a process that dies, but not one that hangs."""
        steps, still_seconds = None, 0
        while still_seconds < self._plan.stall_seconds:
            await asyncio.sleep(_PULSE_SECONDS)
            before, (*_, steps) = steps, await self._in_time(self._ask_all("pulse"))
            still_seconds = still_seconds + _PULSE_SECONDS if steps is not None and steps == before else 0
        raise self._hung("a step did not end")

    async def _in_time(self, work: Awaitable[T]) -> T:
        try:
            return await within(self._plan.stall_seconds, work)
        except TimeoutError:
            raise self._hung("a worker did not answer") from None

    def _hung(self, what: str) -> WorkerLostError:
        limit = self._plan.stall_seconds
        return self._lose(WorkerLostError(f"{what} within {limit} s; if it is only slow, raise stall_seconds"))

    def _lose(self, cause: WorkerLostError) -> WorkerLostError:
        """Returns the first cause."""
        if not self.is_lost:
            self._loss.set_result(cause)
        return self._loss.result()

    async def _ask(self, method: str, *arguments: object, stage: int = -1) -> Any:
        try:
            with plain_errors():
                return await getattr(self._actors[stage], method).remote(*arguments)
        except WorkerLostError as error:
            raise self._lose(error) from None

    async def _ask_all(self, method: str) -> list[Any]:
        return [await self._ask(method, stage=stage) for stage in range(len(self._actors))]


async def within(seconds: int, work: Awaitable[T]) -> T:
    """`asyncio.wait_for`, but time for which the front itself was suspended hardly counts."""
    task = asyncio.ensure_future(work)
    try:
        for _ in range(seconds):
            await asyncio.wait([task], timeout=1)
            if task.done():
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


async def _first_of(*works: Coroutine[Any, Any, object]) -> None:
    """Runs them until one returns or raises."""
    tasks = list(map(asyncio.create_task, works))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
