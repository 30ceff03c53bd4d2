"""The threads that run plans."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import suppress

import numpy as np

from pronk.jit import walk
from pronk.jit.cores import usable_cores
from pronk.jit.memory import SCRATCH_BYTES
from pronk.jit.plan import RECORD_WORDS, Call, Plan, address_of, aligned_zeros


class Team:
    """Runs a plan on the calling thread and `threads - 1` helpers, which sleep when idle and end with the team."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._alone, self._lead, self._help = walk.entry_points()
        self._scratch = aligned_zeros(SCRATCH_BYTES, np.uint8)
        self._scratch_address = address_of(self._scratch)
        self._start()

    def _start(self) -> None:
        self._lock = threading.Lock()
        control = aligned_zeros(walk.CLAIMS + self.threads * walk.MOST_RECORDS, np.int64)
        control[walk.THREADS], control[walk.YIELD] = self.threads, walk.yield_address()
        self._control, self._control_address = control.data, address_of(control)
        self._alarms: list[threading.Lock] = []
        weakref.finalize(self, _dismiss, self._control, self._alarms)

    def run(self, plan: Plan, start: int = 0, stop: int | None = None, alone: bool = False) -> None:
        """Run calls `start` to `stop`. Work of a few microseconds is quicker `alone`, without the helpers."""
        first, length = plan.address + 8 * RECORD_WORDS * start, (len(plan.calls) if stop is None else stop) - start
        with self._lock:
            if alone or self.threads == 1:
                self._alone(first, length, self._scratch_address)
                return
            if self._control[walk.AWAKE] < self.threads - 1:
                self._wake()
            for done in range(0, length, walk.MOST_RECORDS):
                self._control[walk.PLAN] = first + 8 * RECORD_WORDS * done
                self._lead(self._control_address, min(length - done, walk.MOST_RECORDS), self._scratch_address)

    def call(self, call: Call) -> None:
        """Run one call, once."""
        self.run(Plan([call]))

    def _wake(self) -> None:
        while len(self._alarms) < self.threads - 1:
            self._alarms.append(threading.Lock())
            args = (self._help, self._control, self._control_address, len(self._alarms), self._alarms[-1])
            threading.Thread(target=_serve, args=args, name="pronk-compute", daemon=True).start()
        _ring(self._alarms)


def _serve(assist: walk.Native, control: memoryview, control_address: int, number: int, alarm: threading.Lock) -> None:
    scratch = aligned_zeros(SCRATCH_BYTES, np.uint8)
    while not control[walk.CLOSED]:
        alarm.acquire()
        assist(control_address, number, address_of(scratch))


def _ring(alarms: list[threading.Lock]) -> None:
    """Unlike setting an Event, this never blocks: the collector may dismiss a team from within its own helper."""
    for alarm in alarms:
        with suppress(RuntimeError):  # it is ringing already
            alarm.release()


def _dismiss(control: memoryview, alarms: list[threading.Lock]) -> None:
    control[walk.CLOSED] = 1
    _ring(alarms)


_teams: weakref.WeakValueDictionary[int, Team] = weakref.WeakValueDictionary()
_teams_lock = threading.Lock()


def shared_team(threads: int | None = None) -> Team:
    """The process's team of this size, so that a model, its draft and its sampler never compete for cores."""
    threads = threads or usable_cores()
    with _teams_lock:
        return _teams.get(threads) or _teams.setdefault(threads, Team(threads))


def _restart_after_fork() -> None:
    for team in _teams.values():
        team._start()  # a fork copies locks and counters, but no helper


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
