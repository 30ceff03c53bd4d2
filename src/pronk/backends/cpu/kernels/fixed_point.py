"""Choosing the scale at which a vector of floats becomes integers. NaN anywhere in it makes the scale NaN."""

from operator import add

from pronk.jit import Ptr, Val, Var, across, const, f32, fma, i32, maximum, spans, sqrt

# A vector of this length fits 16 bits even after rounding, and the dot product of two fits 32, whatever their size.
LONGEST = 32700.0
TINY = 1e-30  # keeps the inverses finite

_LANES = 16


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
