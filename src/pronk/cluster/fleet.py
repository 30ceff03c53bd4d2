"""Keep the replicas alive and alike, and move work from a lost one to another."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pronk.cluster.plan import Plan
from pronk.cluster.replica import START_SECONDS, Replica, within
from pronk.cluster.routing import choose
from pronk.cluster.session import ClusterError
from pronk.cluster.slots import Slot, WorkerLostError

T = TypeVar("T")

_MOST_LOSSES = 3  # that one request may live through, in case it is what kills the workers
_RETRY_SECONDS = 5

log = logging.getLogger("pronk")


class Fleet:
    """Only the front's event loop changes it."""

    def __init__(self, plan: Plan, slots: Sequence[Slot]) -> None:
        # From each name to its source, and an object that stands for this loading of it.
        self.adapters = {name: (source, object()) for name, source in (plan.options.get("adapters") or {}).items()}
        self._plan = replace(plan, options=plan.options | {"adapters": None})
        self._slots = [slots[first : first + plan.stages] for first in range(0, len(slots), plan.stages)]
        self._serving: dict[int, Replica] = {}
        self._failures: dict[int, Exception] = {}  # of the replicas whose last start failed
        self._changed, self._changing_adapters = asyncio.Condition(), asyncio.Lock()

    @property
    def live(self) -> list[Replica]:
        return [replica for _, replica in sorted(self._serving.copy().items()) if not replica.is_lost]

    async def start(self) -> None:
        """Returns once all replicas serve, or raises as soon as one cannot."""
        self._keepers = [asyncio.create_task(self._keep(number)) for number in range(len(self._slots))]
        async with self._changed:
            await self._changed.wait_for(lambda: self._failures or len(self._serving) == len(self._slots))
        for failure in self._failures.values():
            raise failure

    async def run(self, work: Callable[[Replica], Awaitable[T]], keys: Sequence[int] = (), weight: int = 1) -> T:
        """Do `work` on the replica that suits these prefix keys; and if that is lost, again on another."""
        for _ in range(_MOST_LOSSES + 1):
            while not (live := self.live):
                try:
                    await within(patience := START_SECONDS + self._plan.stall_seconds, self._await_any())
                except TimeoutError:
                    raise ClusterError(f"no replica is serving, and none has restarted within {patience} s") from None
            replica = choose(live, keys)
            replica.prefixes.add(keys)
            replica.load += weight
            try:
                return await work(replica)
            except WorkerLostError as error:
                cause = str(error)
            finally:
                replica.load -= weight
        raise ClusterError(f"{_MOST_LOSSES + 1} replicas in turn were lost while they worked on this request: {cause}")

    async def set_adapter(self, name: str, source: str | Path | None) -> None:
        """Load or unload one on every replica; or, if any refuses, on none."""
        async with self._changing_adapters:
            is_unloading = source is None and name in self.adapters  # its files may be what keeps replicas down
            if not (live := self.live) and not is_unloading:
                raise ClusterError("no replica is serving; try again once one has restarted")
            outcomes = await asyncio.gather(*(each.set_adapter(name, source) for each in live), return_exceptions=True)
            refusals = [error for error in outcomes if error and not isinstance(error, WorkerLostError)]
            if refusals or (outcomes and all(outcomes)):
                before = self.adapters[name][0] if name in self.adapters else None
                undoing = (
                    each.set_adapter(name, before) for each, error in zip(live, outcomes, strict=True) if not error
                )
                await asyncio.gather(*undoing, return_exceptions=True)
                raise next(filter(None, refusals or outcomes))
            if source is None:
                del self.adapters[name]
            else:
                self.adapters[name] = source, object()

    async def _keep(self, number: int) -> None:
        n_attempts = 0
        while True:
            n_attempts += 1
            replica = Replica(self._plan, self._slots[number])
            try:
                await replica.start()
                async with self._changing_adapters:
                    for name, (source, _) in self.adapters.items():
                        await replica.set_adapter(name, source)
                    self._serving[number] = replica
                self._failures.pop(number, None)
                n_attempts = 0
                await self._announce()
                log.warning("Replica %d is restarting: %s", number, await replica.serve())
            except Exception as error:
                # Until Ray notices that a node is dead, it may still put workers there.
                if not isinstance(error, WorkerLostError) or n_attempts > _MOST_LOSSES:
                    self._failures[number] = error
            finally:
                self._serving.pop(number, None)
                replica.stop()
            if number in self._failures:
                await self._announce()
                await asyncio.sleep(_RETRY_SECONDS)
                log.warning("Replica %d could not start (%s); trying again.", number, self._failures[number])

    async def _await_any(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self.live or len(self._failures) == len(self._slots))
            if not self.live:
                raise ClusterError(f"no replica is left, and none could be restarted: {self._failures[0]}")

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()
