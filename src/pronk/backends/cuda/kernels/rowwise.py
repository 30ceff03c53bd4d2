# mypy: ignore-errors
"""Kernels that take each row by itself."""

import triton
import triton.language as tl

from pronk.backends.common.gpu import kernels
from pronk.backends.cuda.kernels.basics import (
    N_TOKENS,
    OUTPUT,
    TOKEN,
    activate,
    measure,
    normalised,
    record,
    store,
    tanh,
    widen,
)
from pronk.backends.cuda.kernels.unpack import locate, read

_TILE, _N_CANDIDATES = map(tl.constexpr, (kernels.TILE_ROWS, kernels.N_CANDIDATES))


@triton.jit
def embed(
    step,
    weights0,
    out,
    W: tl.constexpr,
    FIRST: tl.constexpr,
    N_ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, start = tl.program_id(0), tl.program_id(1) * COLUMNS
    if row < tl.load(step + N_TOKENS):
        token = record(step, row, TOKEN) - FIRST
        if (token >= 0) & (token < N_ROWS):
            base, tiles, places = locate(weights0, token, 1, 1, W)
            v = widen(read((base, tiles, places + token % _TILE), start, COLUMNS, W))
            columns = (start + tl.arange(0, COLUMNS))[:, None]
            tl.store(out + row * STRIDE + columns, v * SCALE, columns < W.n_columns)


# fmt: off
@triton.jit
def rowwise(
    step, x, gain, times, residual, out,
    WORD: tl.constexpr, COPIES: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    GATHERS: tl.constexpr, NORM: tl.constexpr, SOFTCAP: tl.constexpr, ACTIVATION: tl.constexpr,
):
    # fmt: on
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(step + WORD) * COPIES:
        source = x + (record(step, row, OUTPUT) if GATHERS else row) * STRIDE
        at, inside = row * STRIDE + columns, columns < WIDTH
        mean, factor = measure(source, NORM)
        v = normalised(source, gain, columns, inside, mean, factor, NORM)
        if SOFTCAP != 0:
            v = SOFTCAP * tanh(v / SOFTCAP)
        v = activate(v, ACTIVATION)
        if times is not None:
            v *= tl.load(times + at, inside)
        if residual is not None:
            v += tl.load(residual + at, inside)
        store(out + at, v, inside)


@triton.jit
def best(
    step, x, out,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr,
):
    row, part = tl.program_id(0), tl.program_id(1)
    if row < tl.load(step + WORD):
        first, own = tl.minimum(part * LENGTH, WIDTH - LENGTH), tl.arange(0, BLOCK)
        v = tl.load(x + row * STRIDE + first + own, own < LENGTH, float("-inf"))
        winner = first + tl.argmax(tl.where(v != v, float("inf"), v), 0, tie_break_left=True)
        tl.store(out + row * 2 * _N_CANDIDATES + part, tl.load(x + row * STRIDE + winner))
        tl.store(out + (row * 2 + 1) * _N_CANDIDATES + part, winner.to(tl.float32))
