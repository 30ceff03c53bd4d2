"""The forms in which a row of activations is written: plainly, or as a matrix product wants to read it.

A product's input is [chunks of columns, rows, chunk], so that it streams through the rows for each chunk of weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from pronk.backends.common.tiles import STRIP
from pronk.jit import Ptr, Val, Var, across, const, f32, fma, i8, i16, i32, loop, maximum, scratch, select, target
from pronk.jit.maths import round_to_int

Reader = Callable[[Val, int], Val]  # (column, count) -> that many floats


@dataclass(frozen=True)
class FloatInput:
    in_bfloats: bool

    columns = 128  # in a chunk
    block = STRIP  # columns that are written at once

    @property
    def block_bytes(self) -> int:
        return self.block * (2 if self.in_bfloats else 4)

    @property
    def chunk_bytes(self) -> int:
        return self.columns // self.block * self.block_bytes

    def write(self, record: Ptr, read: Reader, column: Val, count: int) -> None:
        values = read(column, count).padded(self.block)
        if self.in_bfloats:
            bits = values.view(i32)
            record.view(i16)[0] = (select(values != values, bits, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(i16)
        else:
            record.view(f32)[0] = values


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

    def write(self, record: Ptr, read: Reader, column: Val, count: int) -> None:
        # Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits.
        floats, peaks = scratch(f32, self.block), Var(const(i32[target().lanes], _TINY_BITS))
        sizes = scratch(f32, self.block // 4)
        with loop(0, self.block, STRIP) as at:
            floats[at] = values = read(column + at, STRIP)
            if self.n_steps:  # rounding four values may add 2 to their sum, which must stay below 129
                sizes[at // 4] = values = (_sum_fours(abs(values)) + abs(_sum_fours(values))) * (0.5 * 127 / 126.9)
            peaks.v = maximum(across(maximum, values.view(i32) & 0x7FFFFFFF, down_to=peaks.v.lanes), peaks.v)
        peak, largest = across(maximum, peaks.v).view(f32), 127.0 * (self.n_steps or 1)
        (record + self.scale_at).view(f32)[0] = scale = peak * (1 / largest)
        inverse = largest / peak
        with loop(0, self.block, STRIP) as at:
            factors = inverse
            if self.n_steps:
                steps = round_to_int(fma(sizes.load(at // 4, STRIP // 4), inverse * (1 / 127), 0.501))
                (record + self.steps_at).view(i16)[at // 4] = steps.to(i16)
                factors = (inverse / steps.to(f32)).pick(_FOUR_OF)
            levels = round_to_int(floats.load(at, STRIP) * factors)
            record[at] = levels.to(i8)
            if self.n_steps:
                levels *= steps.pick(_FOUR_OF)
            for first in range(0, STRIP, self.run) if self.offset else ():
                quad = across(add, levels.pick(range(first, first + self.run)), down_to=4) * -self.offset
                halves = quad.pick([0, 2]) + quad.pick([1, 3])
                word = halves.to(i16).view(i32) if self.in_pairs else halves[0] + halves[1]
                (record + self.starts_at).view(i32)[(at + first) // self.run] = word
            for first in range(0, STRIP, self.group) if self.group else ():
                total = across(add, levels.pick(range(first, first + self.group)))
                if self.block == STRIP:
                    (record + self.sums_at).view(f32)[0] = total.to(f32) * scale
                else:
                    (record + self.sums_at).view(i16)[(at + first) // self.group] = total.to(i16)


Input = FloatInput | ByteInput

_TINY_BITS = 0x0D000000  # about 4e-31: keeps the reciprocal of an all-zero strip finite
_FOUR_OF = [column // 8 * 2 + column // 2 % 2 for column in range(STRIP)]  # a pair from each of two quads


def _sum_fours(values: Val) -> Val:
    pairs = values.pick(range(0, STRIP, 2)) + values.pick(range(1, STRIP, 2))
    firsts = [n for n in range(STRIP // 2) if n % 4 < 2]
    return pairs.pick(firsts) + pairs.pick(n + 2 for n in firsts)


def input_bytes(form: Input, n_columns: int, n_rows: int) -> int:
    return -(-n_columns // form.columns) * n_rows * form.chunk_bytes
