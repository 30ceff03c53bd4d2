"""Every weight format, described once. Decoders, quantizers and kernel generators all read these.

A block format stores `block` consecutive values of a row as

    value = d * (scale - scale_zero) * level(code) - dmin * minimum

where `d` and `dmin` belong to the block, `scale` and `minimum` to a group of `group` values within it,
and `level(code)` is `table[code]`, or `code - zero` without a table. Absent factors are 1.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """`width` adjacent bits of each item; `place(i)` is item i's byte in the block and its shift within that byte."""

    width: int
    place: Callable[[int], tuple[int, int]]


Field = tuple[Run, ...]  # an unsigned integer per item, low bits first


def field_bits(field: Field) -> int:
    return sum(run.width for run in field)


@dataclass(frozen=True, repr=False, eq=False)
class WeightFormat:
    """A GGUF tensor type. The base class alone stands for types that only `gguf` decodes, which load widened."""

    name: str
    gguf_id: int
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes

    @property
    def bits_per_value(self) -> float:
        return 8 * self.block_bytes / self.block

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # formats are singletons, named in this module


@dataclass(frozen=True, repr=False, eq=False)
class FloatFormat(WeightFormat):
    """One float per value."""


@dataclass(frozen=True, repr=False, eq=False)
class BlockFormat(WeightFormat):
    codes: Field
    d_at: int  # byte offset of a float16, or of a power of two if `d_is_exponent`
    zero: int = 0
    table: tuple[int, ...] = ()
    signed_codes: bool = False  # two's complement: flipping the top bit gives the unsigned code
    group: int = 32
    scales: Field = ()
    scale_zero: int = 0
    signed_scales: bool = False
    minimums: Field = ()
    dmin_at: int | None = None
    adds_minimum: bool = False  # the block stores -dmin
    d_is_exponent: bool = False  # one byte e, meaning 2 ** (e - 128)

    @property
    def bits(self) -> int:
        return field_bits(self.codes)

    @property
    def levels(self) -> tuple[int, ...]:
        """The integer that each unsigned code stands for."""
        return self.table or tuple(range(-self.zero, (1 << self.bits) - self.zero))


def _striped(width: int, at: int, stripe: int) -> Run:
    """`stripe` items take the low bits of as many bytes, the next `stripe` the bits above, until the bytes are full."""
    per_byte = 8 // width
    return Run(width, lambda i: (at + i // (stripe * per_byte) * stripe + i % stripe, i // stripe % per_byte * width))


def _six_bit(at: int, top_nibble: int) -> Field:
    """Eight 6-bit items of Q4_K: the first four are whole in their bytes, whose spare bits finish the last four."""
    return (
        Run(4, lambda i: (at + i, 0) if i < 4 else (12 + i - 4, 4 * top_nibble)),
        Run(2, lambda i: (at + i, 4) if i < 4 else (at + i - 4, 6)),
    )


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

F32 = FloatFormat("F32", 0, 1, 4)
F16 = FloatFormat("F16", 1, 1, 2)
BF16 = FloatFormat("BF16", 30, 1, 2)

# fmt: off
Q4_0 = BlockFormat("Q4_0", 2, 32, 18, (_striped(4, 2, 16),), d_at=0, zero=8)
Q4_1 = BlockFormat("Q4_1", 3, 32, 20, (_striped(4, 4, 16),), d_at=0, dmin_at=2, adds_minimum=True)
Q5_0 = BlockFormat("Q5_0", 6, 32, 22, (_striped(4, 6, 16), _striped(1, 2, 1)), d_at=0, zero=16)
Q5_1 = BlockFormat("Q5_1", 7, 32, 24, (_striped(4, 8, 16), _striped(1, 4, 1)), d_at=0, dmin_at=2, adds_minimum=True)
Q8_0 = BlockFormat("Q8_0", 8, 32, 34, (_striped(8, 2, 1),), d_at=0, zero=128, signed_codes=True)
Q2_K = BlockFormat("Q2_K", 10, 256, 84, (_striped(2, 16, 32),), d_at=80, dmin_at=82, group=16,
                   scales=(Run(4, lambda i: (i, 0)),), minimums=(Run(4, lambda i: (i, 4)),))
Q3_K = BlockFormat("Q3_K", 11, 256, 110, (_striped(2, 32, 32), _striped(1, 0, 32)), d_at=108, zero=4, group=16,
                   scales=(_striped(4, 96, 8), _striped(2, 104, 4)), scale_zero=32)
Q4_K = BlockFormat("Q4_K", 12, 256, 144, (_striped(4, 16, 32),), d_at=0, dmin_at=2,
                   scales=_six_bit(4, 0), minimums=_six_bit(8, 1))
Q5_K = BlockFormat("Q5_K", 13, 256, 176, (_striped(4, 48, 32), _striped(1, 16, 32)), d_at=0, dmin_at=2,
                   scales=_six_bit(4, 0), minimums=_six_bit(8, 1))
Q6_K = BlockFormat("Q6_K", 14, 256, 210, (_striped(4, 0, 64), _striped(2, 128, 32)), d_at=208, zero=32, group=16,
                   scales=(_striped(8, 192, 1),), scale_zero=128, signed_scales=True)
IQ4_NL = BlockFormat("IQ4_NL", 20, 32, 18, (_striped(4, 2, 16),), d_at=0, table=_NONLINEAR)
IQ4_XS = BlockFormat("IQ4_XS", 23, 256, 136, (_striped(4, 8, 16),), d_at=0, table=_NONLINEAR,
                     scales=(_striped(4, 4, 1), _striped(2, 2, 1)), scale_zero=32)
MXFP4 = BlockFormat("MXFP4", 39, 32, 17, (_striped(4, 1, 16),), d_at=0, table=_DOUBLED_FP4, d_is_exponent=True)
TQ2_0 = BlockFormat("TQ2_0", 35, 256, 66, (_striped(2, 0, 32),), d_at=64, zero=1)
# fmt: on

IQ2_XXS = WeightFormat("IQ2_XXS", 16, 256, 66)
IQ2_XS = WeightFormat("IQ2_XS", 17, 256, 74)
IQ3_XXS = WeightFormat("IQ3_XXS", 18, 256, 98)
IQ1_S = WeightFormat("IQ1_S", 19, 256, 50)
IQ3_S = WeightFormat("IQ3_S", 21, 256, 110)
IQ2_S = WeightFormat("IQ2_S", 22, 256, 82)
IQ1_M = WeightFormat("IQ1_M", 29, 256, 56)
TQ1_0 = WeightFormat("TQ1_0", 34, 256, 54)

FORMATS = {value.name: value for value in list(globals().values()) if isinstance(value, WeightFormat)}
BY_GGUF_ID = {weight_format.gguf_id: weight_format for weight_format in FORMATS.values()}
