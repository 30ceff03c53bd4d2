"""The forms in which a row of activations is written: plainly, or as a matrix product wants to read it.

A product's input is [chunks of columns, rows, chunk], so that it streams through the rows for each chunk of weights.
"""

from dataclasses import dataclass
from operator import add

from pronk.backends.common.tiles import STRIP
from pronk.jit import Ptr, Val, across, f32, i8, i16, i32, maximum
from pronk.jit.maths import round_to_int


@dataclass(frozen=True)
class FloatInput:
    columns = 128  # in a chunk
    chunk_bytes = 4 * 128

    def write(self, chunk: Ptr, strip: Val, values: Val) -> None:
        chunk.view(f32)[strip * STRIP] = values


@dataclass(frozen=True)
class ByteInput:
    """Each strip is 32 signed bytes and their float32 scale, then what the weights need for each of its groups."""

    group: int
    offset: int  # the weights are stored this much too high: a word that starts each dot product cancels it
    in_pairs: bool  # that word is two 16-bit halves, for the first and last two bytes of each quad
    has_sums: bool  # the weights have minimums, which multiply the float32 sum of the group

    columns = 256
    scale_at = STRIP

    def start_at(self, group: int) -> int:
        return STRIP + 4 + 4 * group

    def sum_at(self, group: int) -> int:
        return self.start_at(STRIP // self.group * bool(self.offset) + group)

    @property
    def strip_bytes(self) -> int:
        return self.sum_at(STRIP // self.group * self.has_sums)

    @property
    def chunk_bytes(self) -> int:
        return self.columns // STRIP * self.strip_bytes

    def write(self, chunk: Ptr, strip: Val, values: Val) -> None:
        record = chunk + strip * self.strip_bytes
        # Compared as integers, NaN is the largest magnitude, so it reaches the scale and then the logits.
        peak = maximum(across(maximum, values.view(i32) & 0x7FFFFFFF), _TINY_BITS).view(f32)
        scale, levels = peak * (1 / 127), round_to_int(values * (127.0 / peak))
        record[0] = levels.to(i8)
        (record + self.scale_at).view(f32)[0] = scale
        for group in range(STRIP // self.group):
            members = levels.pick(range(group * self.group, (group + 1) * self.group))
            quad = across(add, members, down_to=4)
            halves = quad.pick([0, 2]) + quad.pick([1, 3])
            total = halves[0] + halves[1]
            if self.offset and self.in_pairs:
                (record + self.start_at(group)).view(i16)[0] = halves.to(i16) * -self.offset
            elif self.offset:
                (record + self.start_at(group)).view(i32)[0] = total * -self.offset
            if self.has_sums:
                (record + self.sum_at(group)).view(f32)[0] = total.to(f32) * scale


Input = FloatInput | ByteInput

_TINY_BITS = 0x0D000000  # about 4e-31: keeps the reciprocal of an all-zero strip finite


def input_bytes(form: Input, n_columns: int, n_rows: int) -> int:
    return -(-n_columns // form.columns) * n_rows * form.chunk_bytes
