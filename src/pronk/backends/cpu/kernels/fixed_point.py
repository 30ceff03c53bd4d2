"""Choosing the scale at which a vector of floats becomes integers. NaN anywhere in it makes the scale NaN."""

from operator import add

from pronk.backends.common.tiles import LONGEST
from pronk.jit import Ptr, Val, Var, across, const, f32, fma, i16, i32, maximum, spans, sqrt
from pronk.jit.maths import round_to_int

TINY = 1e-30  # keeps the inverses finite

_LANES = 16


def write_fixed(out: Ptr, x: Ptr, size: int) -> Val:
    """Write floats as the longest 16-bit vector that is safe to multiply, and give the unit that it counts."""
    factor = LONGEST * inverse_length(x, size)
    for at, n in spans(size, _LANES):
        out[at] = round_to_int(x.load(at, n) * factor).to(i16)
    return 1.0 / factor


def inverse_length(x: Ptr, size: int) -> Val:
    squares = Var(const(f32[_LANES], TINY))
    for at, n in spans(size, _LANES):
        part = x.load(at, n).padded(_LANES)
        squares.v = fma(part, part, squares.v)
    return inverse_root(squares.v)


def inverse_root(squares: Val) -> Val:
    return 1.0 / sqrt(across(add, squares))


def inverse_peak(x: Ptr, size: int) -> Val:
    bits = Var(const(f32[_LANES], TINY).view(i32))  # as integers, so that NaN wins
    for at, n in spans(size, _LANES):
        bits.v = maximum(abs(x.load(at, n)).padded(_LANES).view(i32), bits.v)
    return 1.0 / across(maximum, bits.v).view(f32)
