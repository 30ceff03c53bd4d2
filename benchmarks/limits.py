"""This machine's limits, measured with pronk's own tracer: python -m benchmarks.limits"""

from statistics import median

import numpy as np

from benchmarks.race import timed
from pronk.backends.common.memory import reserve
from pronk.backends.cpu.kernels.primitives import add_halves, dot_pairs, dot_quads
from pronk.jit import (
    Call,
    Plan,
    Var,
    const,
    current_isa,
    f32,
    fma,
    i16,
    i32,
    kernel,
    loop,
    pin,
    scratch,
    shared_team,
    target,
)

_WORDS_PER_ITEM = 1 << 18
_STREAMS, _SUMS, _TURNS = 8, 12, 50_000


@kernel(i32.ptr)
def _read_megabyte():
    def body(item, data):
        total, each = Var(const(i32[16], 0)), _WORDS_PER_ITEM // _STREAMS
        with loop(0, each, 16) as at:
            for stream in range(_STREAMS):
                total.v += data.load(item * _WORDS_PER_ITEM + stream * each + at, 16)
        scratch(i32, 16)[0] = total.v

    return body


@kernel(i32.ptr)
def _multiply(kind):
    """Nothing but the instruction set's multiply and accumulate, in registers."""

    def body(_, data):
        isa = target()
        operand, sums = data.load(0, isa.lanes), [Var(data.load(16 * n, isa.lanes)) for n in range(_SUMS)]
        with loop(0, _TURNS):
            for total in sums:
                if kind == "float":
                    total.v = fma(operand.view(f32), operand.view(f32), total.v.view(f32)).view(i32)
                elif kind == "int16":
                    total.v = add_halves(operand, pin(operand), total.v)
                elif isa.dot in ("pairs", "plain"):
                    total.v = (total.v.view(i16) + dot_pairs(operand, pin(operand))).view(i32)
                else:
                    total.v = dot_quads(total.v, operand, operand)
        for total in sums:
            scratch(i32, 16)[0] = total.v

    return body


class Limits:
    def __init__(self, threads):
        self._team, self._data = shared_team(threads), reserve((512 * _WORDS_PER_ITEM,), np.int32)
        self._data[:] = 0

    def bandwidth(self):
        """Bytes a second, just now."""
        return self._data.nbytes / self._seconds(Call(_read_megabyte(), [self._data], 512))

    def peak(self, kind):
        """Operations a second in "float", "int16" or "int8", counting a multiply and an add as two."""
        n_items, each = 64 * self._team.threads, 2 * current_isa().lanes * {"float": 1, "int16": 2, "int8": 4}[kind]
        return n_items * _TURNS * _SUMS * each / self._seconds(Call(_multiply(kind), [self._data], n_items))

    def _seconds(self, call):
        plan = Plan([call])
        return median(timed(self._team.run, plan) for _ in range(3))


def describe_machine(threads=None):
    limits = Limits(threads)
    peaks = ", ".join(f"{limits.peak(kind) / 1e9:.0f} {kind} GOP/s" for kind in ("int8", "int16", "float"))
    return f"{current_isa().name}, {limits._team.threads} threads, {peaks}, {limits.bandwidth() / 1e9:.0f} GB/s read"


if __name__ == "__main__":
    print(describe_machine())
