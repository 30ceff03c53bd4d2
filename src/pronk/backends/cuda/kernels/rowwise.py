# mypy: ignore-errors
"""Kernels that take each row by itself."""

import triton
import triton.language as tl

from pronk.backends.common.gpu import kernels
from pronk.backends.common.gpu import step as table
from pronk.backends.cuda.kernels.basics import (
    N_TOKENS,
    OUTPUT,
    TOKEN,
    activate,
    as_float,
    measure,
    normalised,
    record,
    store,
    tanh,
    widen,
)
from pronk.backends.cuda.kernels.machine import await_inputs
from pronk.backends.cuda.kernels.unpack import STRIP, TILE, decode, find_strips, locate

_N_BUCKETS, _DEPTH, _SHARPNESS = map(tl.constexpr, (kernels.N_BUCKETS, kernels.BUCKET_DEPTH, table.SHARPNESS))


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
        await_inputs()
        token = record(step, row, TOKEN) - FIRST
        if (token >= 0) & (token < N_ROWS):
            tile, columns = locate(weights0, token, W), start + tl.arange(0, COLUMNS)
            if W.bits == 0:
                v = widen(tl.load(tile + columns * TILE + token % TILE, columns < W.n_columns))
            else:
                strips = tl.minimum(start // STRIP + tl.arange(0, COLUMNS // STRIP), W.n_columns // STRIP - 1)
                places = tl.full(strips.shape, token % TILE, tl.int32)
                v = tl.reshape(decode(find_strips(tile, strips, places, W), W), [COLUMNS])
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
        await_inputs()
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


# fmt: off
@triton.jit
def shortlist(
    step, x, out,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, BUCKETS: tl.constexpr,
):
    # fmt: on
    row, buckets = tl.program_id(0), tl.program_id(1) * BUCKETS + tl.arange(0, BUCKETS)
    if row < tl.load(step + WORD):
        await_inputs()
        lines = out + row * (2 * _DEPTH + 1) * _N_BUCKETS + buckets
        columns = tl.arange(0, BLOCK)[:, None] * _N_BUCKETS + buckets[None, :]
        left = columns < WIDTH
        v = tl.load(x + row * STRIDE + columns, left, float("-inf"))
        v = tl.where(v != v, float("inf"), v)
        for rank in tl.static_range(_DEPTH):
            peak = tl.max(tl.where(left, v, float("-inf")), 0)
            if rank == 0:
                weights = tl.exp((v - peak[None, :]) * as_float(record(step, row, _SHARPNESS)))
                weights = tl.where(left, tl.where(v == peak[None, :], 1.0, weights), 0.0)
                tl.store(lines + 2 * _DEPTH * _N_BUCKETS, tl.sum(weights, 0))
            winner = tl.min(tl.where(left & (v == peak[None, :]), columns, WIDTH), 0)
            tl.store(lines + rank * _N_BUCKETS, peak)
            tl.store(lines + (_DEPTH + rank) * _N_BUCKETS, winner.to(tl.float32))
            left &= columns != winner[None, :]
