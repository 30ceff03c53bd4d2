"""Rotary positions. Angles are computed for each step's rows, so a long context costs no table."""

from math import factorial, tau

from pronk.backends.cpu.kernels.schedule import CHUNK, LONG, POSITION, ROW_WORDS
from pronk.jit import Body, Ptr, Val, const, f32, f64, fma, i32, i64, kernel, loop, spans, target

_ROUNDER = 1.5 * 2**52


@kernel(i32.ptr, i64.ptr, f64.ptr, f64, f32.ptr)
def angles(n_pairs: int) -> Body:
    """An item is a row: its cosines, then its sines. `frequencies` is [short and long, pairs]."""

    def body(row: Val, rows: Ptr, chunks: Ptr, frequencies: Ptr, magnitude: Val, out: Ptr) -> None:
        position = rows[row * ROW_WORDS + POSITION].to(f64)
        frequencies += chunks[rows[row * ROW_WORDS + CHUNK] + LONG] * n_pairs
        for at, n in spans(n_pairs, target().lanes):
            turns = frequencies.load(at, n) * position * (1 / tau)
            x = (turns - (turns + _ROUNDER - _ROUNDER)) * tau  # within half a turn of zero
            for odd, leading in enumerate((magnitude, x * magnitude)):
                series = const(x.type, 0)
                for power in reversed(range(odd, 22, 2)):
                    series = fma(series, -(x * x), 1 / factorial(power))
                out[(2 * row + odd) * n_pairs + at] = (series * leading).to(f32)

    return body


@kernel(f32.ptr, f32.ptr, f32.ptr, i64, i64)
def rotate(n_pairs: int, head_size: int) -> Body:
    """An item is a row. `out` may be `x`."""

    def body(row: Val, x: Ptr, turns: Ptr, out: Ptr, stride: Val, width: Val) -> None:
        turns += row * 2 * n_pairs
        with loop(row * stride, row * stride + width, head_size) as head:
            for at, n in spans(n_pairs, target().lanes):
                cos, sin = turns.load(at, n), turns.load(n_pairs + at, n)
                a, b = x.load(head + at, n), x.load(head + n_pairs + at, n)
                out[head + at], out[head + n_pairs + at] = a * cos - b * sin, a * sin + b * cos
            for at, n in spans(head_size - 2 * n_pairs, target().lanes):
                out[head + 2 * n_pairs + at] = x.load(head + 2 * n_pairs + at, n)

    return body
