"""The forms in which a row of activations is written: plainly, or as a matrix product wants to read it.

A product's input is [chunks of columns, rows, chunk], so that it streams through the rows for each chunk of weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from pronk.backends.common.tiles import FIXED_COLUMNS, STRIP
from pronk.backends.cpu.kernels.fixed_point import write_fixed
from pronk.jit import Ptr, Val, Var, across, const, f32, fma, i8, i16, i32, loop, maximum, scratch, spans, target
from pronk.jit.maths import round_to_int

Reader = Callable[[Val, int], Val]  # (column, count) -> that many floats


@dataclass(frozen=True)
class FloatInput:
    columns = 128  # in a chunk
    chunk_bytes = 4 * columns

    def write(self, chunk: Ptr, read: Reader, column: Val, count: int) -> None:
        for at, n in spans(count, STRIP):
            chunk.view(f32)[at] = read(column + at, n).padded(STRIP)


@dataclass(frozen=True)
class FixedInput:
    """Each chunk is 16-bit integers, and then the float32 unit that they count."""

    columns = FIXED_COLUMNS
    chunk_bytes = 2 * columns + 4

    def write(self, chunk: Ptr, read: Reader, column: Val, count: int) -> None:
        floats = scratch(f32, self.columns)
        for at, n in spans(count, STRIP):
            floats[at] = read(column + at, n)
        chunk.view(f32)[self.columns // 2] = write_fixed(chunk.view(i16), floats, count)


@dataclass(frozen=True)
class ByteInput:
    """Each block is its signed bytes and their float32 scale, then whichever of these the weights need:

    - for each four columns that share a 16-bit sum, a 16-bit step that multiplies their scale. It is the least that
      keeps the sums of their positive and of their negative bytes within 128, so any unsigned weights' products fit;
    - for each run of columns that is summed in one go, a word to start from, which cancels the weights' `offset`;
    - for each of the weights' groups, the sum that its minimum multiplies: in float32 for a block of one strip,
      else as an unscaled 16-bit integer.
    """

    block: int
    run: int
    offset: int  # the weights are stored this much too high
    in_pairs: bool  # a starting word is two 16-bit halves, for the first and last two bytes of each quad
    n_steps: int  # about the largest step; 0 if there are none
    group: int  # 0 if the weights have no minimums

    columns = 256

    @property
    def scale_at(self) -> int:
        return self.block

    @property
    def steps_at(self) -> int:
        return self.scale_at + 4

    @property
    def starts_at(self) -> int:
        return self.steps_at + (self.block // 2 if self.n_steps else 0)

    @property
    def sums_at(self) -> int:
        return self.starts_at + (4 * self.block // self.run if self.offset else 0)

    @property
    def block_bytes(self) -> int:
        return self.sums_at + (max(4, 2 * self.block // self.group) if self.group else 0)

    @property
    def chunk_bytes(self) -> int:
        return self.columns // self.block * self.block_bytes

    def write(self, chunk: Ptr, read: Reader, column: Val, count: int) -> None:
        """In short loops whose turns are independent: one long chain for each block would leave the core waiting."""
        floats, inverses = (scratch(f32, self.columns) for _ in range(2))
        sizes, steps = scratch(f32, self.columns // 2), scratch(i32, self.columns // 2)
        largest = 127.0 * (self.n_steps or 1)

        def record_of(at: Val) -> Ptr:
            return chunk + at // self.block * self.block_bytes

        with loop(0, count, STRIP) as at:
            floats[at] = read(column + at, STRIP)
        with loop(0, count, self.block) as first:
            peak = self._peak(floats + first, sizes + first // 2)
            (record_of(first) + self.scale_at).view(f32)[0], inverses[first] = peak * (1 / largest), largest / peak
        if self.n_steps:
            with loop(0, count, STRIP) as at:
                least = fma(sizes.load(at // 2, _HALF), inverses[at & -self.block] * (1 / 127), 0.501)
                steps[at // 2] = step = round_to_int(least)
                (record_of(at) + self.steps_at).view(i16)[at % self.block // 4] = step.pick(range(0, _HALF, 2)).to(i16)
        with loop(0, count, STRIP) as at:
            factor = inverses[at & -self.block]
            if self.n_steps:
                step = steps.load(at // 2, _HALF)
                factor = (factor / step.to(f32)).pick([*range(_HALF)] * 2)
            levels = round_to_int(floats.load(at, STRIP) * factor)
            record_of(at)[at % self.block] = levels.to(i8)
            if self.n_steps:
                levels = (across(add, levels, down_to=_HALF) * step).padded(STRIP)  # only their sum is needed
            self._write_sums(record_of(at), at % self.block, levels)

    def _peak(self, floats: Ptr, sizes: Ptr) -> Val:
        """Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits."""
        peaks = Var(const(i32[target().lanes], _TINY_BITS))
        with loop(0, self.block, STRIP) as at:
            values = floats.load(at, STRIP)
            if self.n_steps:  # rounding four values may add 2 to their sum, which must stay below 129
                sizes[at // 2] = values = (_sum_fours(abs(values)) + abs(_sum_fours(values))) * (0.5 * 127 / 126.9)
            peaks.v = maximum(across(maximum, abs(values).view(i32), down_to=peaks.v.lanes), peaks.v)
        return across(maximum, peaks.v).view(f32)

    def _write_sums(self, record: Ptr, at: Val, levels: Val) -> None:
        for first in range(0, STRIP, self.run) if self.offset else ():
            quad = across(add, levels.pick(range(first, first + self.run)), down_to=4) * -self.offset
            halves = quad.pick([0, 2]) + quad.pick([1, 3])
            word = halves.to(i16).view(i32) if self.in_pairs else halves[0] + halves[1]
            (record + self.starts_at).view(i32)[(at + first) // self.run] = word
        for first in range(0, STRIP, self.group) if self.group else ():
            total = across(add, levels.pick(range(first, first + self.group)))
            if self.block == STRIP:
                (record + self.sums_at).view(f32)[0] = total.to(f32) * (record + self.scale_at).view(f32)[0]
            else:
                (record + self.sums_at).view(i16)[(at + first) // self.group] = total.to(i16)


Input = FloatInput | FixedInput | ByteInput

_HALF = STRIP // 2
_TINY_BITS = 0x0D000000  # about 4e-31: keeps the reciprocal of an all-zero strip finite


def _sum_fours(values: Val) -> Val:
    """For each column in the first half of a strip: it, its neighbour, and the same two in the second half."""
    twos = across(add, values, down_to=_HALF)
    return twos + twos.pick(lane ^ 1 for lane in range(twos.lanes))


def input_bytes(form: Input, n_columns: int, n_rows: int) -> int:
    return -(-n_columns // form.columns) * n_rows * form.chunk_bytes
