"""The native loops with which threads walk a plan.

Each thread starts on its own share of a call's items, which keeps its reads sequential, and then takes what is left
of the others'. Threads wait for work to finish, never for each other, so a helper that is asleep delays nobody.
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
from pronk.jit.plan import ARGS, COUNT, FUNCTION, ITEMS_EACH, RECORD_WORDS, STAGE_LENGTH
from pronk.jit.trace import i8, i32, i64
from pronk.jit.values import Val, const, void_intrinsic

# The words of a team's control block; those that are polled have a cache line each.
OPEN, BUSY, AWAKE, FINISHED = 0, 16, 32, 48
PLAN, LENGTH, THREADS, YIELD, CLOSED = range(64, 69)
CLAIMS = 80  # [threads, MOST_RECORDS]: how many items of each share are taken
MOST_RECORDS = 2048  # in one native call

_SPINS_BEFORE_YIELD = 2048  # tens of microseconds: past that, the awaited thread may have lost its core
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two, which outlasts Python's work between steps
_SPINS_PER_YIELD = 64

Native = Callable[[int, int, int], None]


@cache
def entry_points() -> tuple[Native, Native, Native]:
    """(alone, lead, help). Each takes an address, a number of records (or the helper's own) and scratch."""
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


def _work(control: Ptr, thread: Val | int) -> None:
    plan, length, threads = control.pointer(PLAN, i64), control[LENGTH], control[THREADS]
    first, due = Var(const(i64, 0)), Var(const(i64, 0))  # FINISHED counts the items of the whole plan
    with while_(lambda: first.v < length):
        stop = minimum(first.v + plan[first.v * RECORD_WORDS + STAGE_LENGTH], length)
        with loop(first.v, stop) as n:
            due.v += _n_items(plan + n * RECORD_WORDS)
        turn = Var(const(i64, 0))
        with while_(lambda: (turn.v < threads) & ((control + FINISHED).peek() < due.v)):
            owner, done = (turn.v + thread) % threads, Var(const(i64, 0))
            with loop(first.v, stop) as n:
                done.v += _run_share(
                    plan + n * RECORD_WORDS, control + (CLAIMS + owner * MOST_RECORDS + n), owner, threads
                )
            with when(done.v > 0):
                (control + FINISHED).atomic("add", done.v)
            turn.v += 1
        _wait_while(control, lambda: (control + FINISHED).peek() < due.v)
        first.v = stop


def _run_share(record: Ptr, claimed: Ptr, owner: Val, threads: Val) -> Val:
    """Run what is left of one thread's share, and return how many items that was."""
    n_items, done = _n_items(record), Var(const(i64, 0))
    start, stop = ((n_items * part + threads - 1) // threads for part in (owner, owner + 1))
    left = Var(stop - start - claimed.peek())
    with while_(lambda: left.v > 0):
        run = maximum(left.v // 8, 1)  # ever shorter, to even out the finish
        low = start + claimed.atomic("add", run)
        high = minimum(low + run, stop)
        _run_items(record, low, high)
        done.v += maximum(high - low, 0)
        left.v = stop - high
    return done.v


def _lead() -> None:
    control = _ADDRESS
    control[LENGTH], control[FINISHED] = _LENGTH, 0
    with loop(0, control[THREADS]) as thread, loop(0, _LENGTH, 8) as n:
        control[CLAIMS + thread * MOST_RECORDS + n] = const(i64[8], 0)
    (control + OPEN).atomic("add", 1)  # odd while a plan runs
    _work(control, 0)
    (control + OPEN).atomic("add", 1)
    _wait_while(control, lambda: (control + BUSY).peek() != 0)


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
                _work(control, _LENGTH)
            (control + BUSY).atomic("sub", 1)
            spins.v, last.v = 0, turn
    (control + AWAKE).atomic("sub", 1)
