"""Who runs the engine's steps.

A lone caller runs them itself while it waits, so a token costs no switch between threads. As soon as a second thread
or a coroutine waits, one background thread takes over, until there is no work left.
"""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from pronk.engine.engine import Engine
from pronk.engine.job import Job
from pronk.engine.results import Stats
from pronk.errors import CancelledError, Error


class Dispatcher(ABC):
    """Gets jobs answered, in this process or elsewhere, and lets callers wait for them."""

    @abstractmethod
    def add(self, job: Job) -> None: ...

    @abstractmethod
    def cancel(self, job: Job) -> None: ...

    def wait(self, job: Job, n_seen: float) -> None:
        """Return once the job is done, or has more than `n_seen` deltas."""
        while not job.done and len(job.deltas) <= n_seen:
            alarm = SimpleQueue[None]()
            with self._watching(job, n_seen, lambda alarm=alarm: alarm.put(None)):  # type: ignore[misc]
                alarm.get()

    async def wait_async(self, job: Job, n_seen: float) -> None:
        import asyncio

        loop, alarm = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(alarm.set)

        if not job.done and len(job.deltas) <= n_seen:
            with self._watching(job, n_seen, wake):
                await alarm.wait()

    @abstractmethod
    def _keep_working(self) -> None:
        """A caller is about to sleep, so work must go on without it."""

    @contextmanager
    def _watching(self, job: Job, n_seen: float, wake: Callable[[], object]) -> Iterator[None]:
        try:
            job.watchers[wake] = n_seen
            self._keep_working()
            job.wake()  # in case it got there meanwhile
            yield
        finally:
            job.watchers.pop(wake, None)


class Driver(Dispatcher):
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._reset_threads()
        _drivers.add(self)

    def _reset_threads(self) -> None:
        self._stepping = threading.Lock()
        self._stepper: int | None = None
        self._callers: set[int] = set()  # threads inside `wait`
        self._worker_lock = threading.Lock()
        self._has_worker = False

    def add(self, job: Job) -> None:
        self._open_engine().add(job)
        if self._engine is None:  # closed just now
            job.end(CancelledError("the model is closed"))

    def cancel(self, job: Job) -> None:
        """Takes no lock, so that it is safe in a finalizer."""
        if not job.done and (engine := self._engine):
            engine.cancel(job, CancelledError("the request was cancelled"))

    def wait(self, job: Job, n_seen: float) -> None:
        me, callers, deltas = threading.get_ident(), self._callers, job.deltas
        if self._stepper == me and self._stepping.locked():
            raise Error("a logits_function cannot call the model that is calling it")
        try:
            callers.add(me)
            if len(callers) == 1 and not self._has_worker and (engine := self._engine):
                with self._stepping:
                    try:
                        self._stepper = me
                        while not job.done and len(deltas) <= n_seen and not self._has_worker:
                            engine.step()
                    finally:
                        self._stepper = None
            super().wait(job, n_seen)
        finally:
            callers.discard(me)

    def stats(self) -> Stats:
        engine = self._open_engine()
        if self._stepping.acquire(blocking=False):
            try:
                engine.catch_up()
            finally:
                self._stepping.release()
        return engine.stats()

    def close(self) -> None:
        """Cancel every job, wait for the step in progress, and let go of the engine."""
        engine, self._engine = self._engine, None
        if engine:
            for job in list(engine.jobs):
                engine.cancel(job, CancelledError("the model is closed"))
            if self._stepper != threading.get_ident():
                with self._stepping:
                    engine.catch_up()

    def _open_engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise Error("the model is closed")
        return engine

    def _keep_working(self) -> None:
        with self._worker_lock:
            if not self._has_worker:
                threading.Thread(target=self._work, name="pronk-engine", daemon=True).start()
                self._has_worker = True

    def _work(self) -> None:
        while True:
            with self._worker_lock:
                engine = self._engine
                self._has_worker = bool(engine and engine.jobs)
                if not engine or not self._has_worker:
                    return
            with self._stepping:
                self._stepper = threading.get_ident()
                try:
                    engine.step()
                except BaseException as error:  # such as SystemExit in a logits_function: nobody may wait for ever
                    for job in list(engine.jobs):
                        engine.cancel(job, Error(f"the engine was stopped by {error!r}"))
                self._stepper = None

    def _after_fork(self) -> None:
        """The child has none of the parent's other threads, so nobody there waits for the parent's jobs."""
        self._reset_threads()
        if engine := self._engine:
            for job in list(engine.jobs):
                job.watchers.clear()
                engine.cancel(job, CancelledError("the request belongs to the process that this one was forked from"))


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()


def _restart_after_fork() -> None:
    for driver in _drivers:
        driver._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
