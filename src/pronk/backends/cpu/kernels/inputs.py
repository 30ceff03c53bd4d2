"""The forms in which a row of activations is written: plainly, or as a matrix product wants to read it.

A product's input is [chunks of columns, rows, chunk], so that it streams through the rows for each chunk of weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from pronk.backends.common.tiles import STRIP
from pronk.jit import Ptr, Val, Var, across, const, f32, i8, i16, i32, loop, maximum, scratch, select, target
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

    - for each run of columns that is summed in one go, a word to start from, which cancels the weights' `offset`;
    - for each of the weights' groups, the sum that its minimum multiplies: in float32 for a block of one strip,
      else as an unscaled 16-bit integer.
    """

    block: int
    run: int
    offset: int  # the weights are stored this much too high
    in_pairs: bool  # a starting word is two 16-bit halves, for the first and last two bytes of each quad
    mirrored: bool  # each quad of bytes is followed by its negation
    group: int  # 0 if the weights have no minimums

    columns = 256

    @property
    def quad_bytes(self) -> int:
        return 8 if self.mirrored else 4

    @property
    def scale_at(self) -> int:
        return self.block // 4 * self.quad_bytes

    @property
    def starts_at(self) -> int:
        return self.scale_at + 4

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
        with loop(0, self.block, STRIP) as at:
            floats[at] = values = read(column + at, STRIP)
            peaks.v = maximum(across(maximum, values.view(i32) & 0x7FFFFFFF, down_to=peaks.v.lanes), peaks.v)
        peak = across(maximum, peaks.v).view(f32)
        (record + self.scale_at).view(f32)[0] = scale = peak * (1 / 127)
        inverse = 127.0 / peak
        with loop(0, self.block, STRIP) as at:
            levels = round_to_int(floats.load(at, STRIP) * inverse)
            quads = levels.to(i8).view(i32)
            if self.mirrored:
                quads = quads.pick(
                    (n // 2 + n % 2 * quads.lanes for n in range(2 * quads.lanes)), (-quads.view(i8)).view(i32)
                )
            (record + at * (self.quad_bytes // 4)).view(i32)[0] = quads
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


def input_bytes(form: Input, n_columns: int, n_rows: int) -> int:
    return -(-n_columns // form.columns) * n_rows * form.chunk_bytes
