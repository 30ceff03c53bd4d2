"""The native loops with which threads walk a plan.

Threads claim items and wait for work to finish, never for each other, so a helper that is asleep delays nobody.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

from pronk.jit.compiler import compile_function
from pronk.jit.control import loop, when, while_
from pronk.jit.isa import host_family, supported_isas
from pronk.jit.maths import maximum, minimum
from pronk.jit.memory import Ptr, Var
from pronk.jit.plan import ARGS, CLAIMED, COUNT, FINISHED, FUNCTION, ITEMS_EACH, RECORD_WORDS, WAITS
from pronk.jit.trace import i8, i32, i64
from pronk.jit.values import Val, const, void_intrinsic

# The words of a team's control block; those that are polled have a cache line each.
OPEN, BUSY, AWAKE, PLAN, LENGTH, THREADS, YIELD, CLOSED = 0, 8, 16, 24, 25, 26, 27, 28
CONTROL_WORDS = 32

_SPINS_BEFORE_YIELD = 2048  # tens of microseconds: past that, the awaited thread may have lost its core
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two, which outlasts Python's work between steps
_SPINS_PER_YIELD = 64

Native = Callable[[int, int, int], None]


@cache
def entry_points() -> tuple[Native, Native, Native]:
    """(alone, lead, help). Each takes an address, a number of records and scratch, and releases the GIL."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    alone, lead, assist = (
        signature(compile_function(record, "", record, supported_isas()[0])) for record in (_alone, _lead, _help)
    )
    return alone, lead, assist


def yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_ADDRESS, _LENGTH, _SCRATCH = Ptr(i64, "%args"), Val(i64, "%item"), Ptr(i8, "%scratch")


def _n_items(record: Ptr) -> Val:
    return record.pointer(COUNT, i64)[0] * record[ITEMS_EACH]


def _run_items(record: Ptr, start: Val | int, stop: Val) -> None:
    with loop(start, stop) as item:
        record.pointer(FUNCTION, i8).call(record + ARGS, item, _SCRATCH)


def _alone() -> None:
    with loop(0, _LENGTH) as n:
        record = _ADDRESS + n * RECORD_WORDS
        _run_items(record, 0, _n_items(record))


def _relax(control: Ptr, spins: Var) -> None:
    spins.v += 1
    if host_family() == "x86":
        void_intrinsic("llvm.x86.sse2.pause")
    elif host_family() == "arm":
        void_intrinsic("llvm.aarch64.isb", const(i32, 15))
    with when((spins.v > _SPINS_BEFORE_YIELD) & (spins.v % _SPINS_PER_YIELD == 0)):
        control.pointer(YIELD, i8).call()


def _wait_while(control: Ptr, condition: Callable[[], Val]) -> None:
    spins = Var(const(i64, 0))
    with while_(condition):
        _relax(control, spins)


def _work(control: Ptr) -> None:
    plan, length = control.pointer(PLAN, i64), control[LENGTH]
    settled = Var(const(i64, 0))  # every record before this one has finished
    with loop(0, length) as n:
        record = plan + n * RECORD_WORDS
        with when(record[WAITS] != 0):
            with loop(settled.v, n) as earlier:
                other = plan + earlier * RECORD_WORDS
                _wait_while(control, lambda: (other + FINISHED).peek() < _n_items(other))
            settled.v = n
        n_items, done = _n_items(record), Var(const(i64, 0))
        claimed = Var((record + CLAIMED).peek())
        with while_(lambda: claimed.v < n_items):
            # Long runs first keep memory reads sequential; short ones last even out the finish.
            run = maximum((n_items - claimed.v) // (2 * control[THREADS]), 1)
            first = (record + CLAIMED).atomic("add", run)
            stop = minimum(first + run, n_items)
            _run_items(record, first, stop)
            done.v += maximum(stop - first, 0)
            claimed.v = (record + CLAIMED).peek()
        with when(done.v > 0):
            (record + FINISHED).atomic("add", done.v)


def _lead() -> None:
    control = _ADDRESS
    control[LENGTH] = _LENGTH
    with loop(0, _LENGTH) as n:
        control.pointer(PLAN, i64)[n * RECORD_WORDS + CLAIMED] = const(i64[2], 0)
    (control + OPEN).atomic("add", 1)  # odd while a plan runs
    _work(control)
    (control + OPEN).atomic("add", 1)
    _wait_while(control, lambda: (control + BUSY).peek() != 0)  # every item is claimed; helpers finish theirs


def _help() -> None:
    control = _ADDRESS
    spins, last = Var(const(i64, 0)), Var(const(i64, 0))
    (control + AWAKE).atomic("add", 1)
    with while_(lambda: (spins.v < _SPINS_BEFORE_SLEEP) & ((control + CLOSED).peek() == 0)):
        _relax(control, spins)
        turn = (control + OPEN).peek()
        with when((turn % 2 == 1) & (turn != last.v)):
            (control + BUSY).atomic("add", 1)
            with when((control + OPEN).peek() == turn):  # the plan cannot change while anyone is busy
                _work(control)
            (control + BUSY).atomic("sub", 1)
            spins.v, last.v = 0, turn
    (control + AWAKE).atomic("sub", 1)
