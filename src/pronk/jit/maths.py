"""Arithmetic on traced values beyond the operators. Nothing here calls a runtime library."""

from collections.abc import Callable

from pronk.jit.trace import f32, i16, i32, target
from pronk.jit.values import Operand, Val, const, intrinsic, select, unify

LOG2_E = 1.4426950408889634


def fma(x: Operand, y: Operand, z: Operand) -> Val:
    """`x * y + z`, rounded once where the instruction set can."""
    a, b, c = unify(x, y, z)
    return intrinsic(f"llvm.fma.{a.type.suffix}", a.type, a, b, c) if target().has_fma_and_half else a * b + c


def maximum(x: Val, y: Operand) -> Val:
    """The larger; `y` if either is NaN."""
    return select(x > y, x, y)


def minimum(x: Val, y: Operand) -> Val:
    """The smaller; `y` if either is NaN."""
    return select(x < y, x, y)


def sqrt(x: Val) -> Val:
    return intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def rint(x: Val) -> Val:
    """The nearest whole float32, ties to even, for magnitudes below 2**22."""
    if target().has_fma_and_half:
        return intrinsic(f"llvm.rint.{x.type.suffix}", x.type, x)
    return x + _ROUNDER - _ROUNDER


def round_to_int(x: Val) -> Val:
    """As `rint`, but a 32-bit integer. Unlike a conversion, it is defined for NaN: it gives some number."""
    return (x + _ROUNDER).view(i32) - 0x4B400000


_ROUNDER = 1.5 * 2**23  # adding this leaves no bits for a fraction


def exp(x: Val) -> Val:
    """Within 2 units in the last place. Exactly 1 at 0, exactly 0 below -88, finite above; NaN stays NaN."""
    x = minimum(const(x.type, 88.0), maximum(const(x.type, -88.0), x))
    shifted = fma(x, LOG2_E, _ROUNDER + 127)
    n = shifted - (_ROUNDER + 127)
    return _power(shifted, fma(n, 2.12194440e-4, fma(n, -0.693359375, x)), 1.0)


def exp2(x: Val) -> Val:
    """2 ** x, for x that is not positive: like `exp`, and a third cheaper."""
    x = maximum(const(x.type, -127.0), x)
    shifted = x + (_ROUNDER + 127)
    return _power(shifted, x - (shifted - (_ROUNDER + 127)), 1 / LOG2_E)


def _power(shifted: Val, rest: Val, unit: float) -> Val:
    """The power of two whose exponent field is in the low bits of `shifted`, times e ** (rest * unit)."""
    series = const(rest.type, 0.00828929059 * unit**5)
    for power, coefficient in zip(
        range(4, -1, -1), (0.0418978221, 0.166676521, 0.499991506, 0.999999701, 1), strict=True
    ):
        series = fma(series, rest, coefficient * unit**power)
    return series * (shifted.view(i32) << 23).view(f32)


def tanh(x: Val) -> Val:
    # Near zero the exponential form cancels, so a series takes over.
    square = x * x
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3) * square, x, x)
    return select(square < 0.0625, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def across(combine: Callable[[Val, Val], Val], x: Val, down_to: int | None = None) -> Val:
    """Reduce a power of two of lanes, in a fixed order, to a scalar or to a shorter vector."""
    while x.lanes > (down_to or 1):
        half = x.lanes // 2
        x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
    return x if down_to else x[0]


def lane_numbers(lanes: int) -> Val:
    return const(i32, list(range(lanes)))


def widen_bfloat(bits: Val) -> Val:
    """bfloat16, held as 16-bit integers, to float32."""
    return (bits.view(i16).to(i32, signed=False) << 16).view(f32)
