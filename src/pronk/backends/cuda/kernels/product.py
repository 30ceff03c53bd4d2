# mypy: ignore-errors
"""Matrix products: plain multiply-adds for a row or two, bound by memory, and tensor cores for more."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pronk.backends.cuda.kernels.basics import Norm, activate, dot, measure, narrow, normalised, store, widen
from pronk.backends.cuda.kernels.unpack import find_blocks, levels, locate, read, read_codes, read_factors, wrapped


@dataclass(frozen=True)
class Settings:
    word: int
    copies: int
    x_stride: int
    tiled: bool
    norm: Norm | None
    activation: str
    n_experts: int
    spread: int
    list_words: int
    block_tokens: int
    block_rows: int
    block_columns: int


@dataclass(frozen=True)
class Extent:
    """The rows of one output."""

    first_block: int  # in the grid
    first: int
    n_rows: int
    padded_rows: int
    stride: int


# fmt: off
@triton.jit
def product(
    step, x, gain, residual, chosen, members,
    weights0, bias0, out0, weights1, bias1, out1, weights2, bias2, out2,
    P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr, E0: tl.constexpr, E1: tl.constexpr, E2: tl.constexpr,
):
    # fmt: on
    """Up to three outputs whose matrices are all like `W`; or one, gated, whose second matrix is like `UP`.

    Input rows vary fastest in the grid, so that blocks which share weights run together and find them in L2.
    """
    n_rows, start, expert = tl.load(step + P.word) * P.copies, tl.program_id(0), 0
    if P.tiled and P.n_experts != 0:
        expert, start = start % P.n_experts, start // P.n_experts
        n_rows = tl.load(members + expert * P.list_words)
    start *= P.block_tokens
    if start < n_rows:
        weights, out = _pick(weights0, weights1, weights2, E1, E2), _pick(out0, out1, out2, E1, E2)
        first_block, first, own_rows, padded_rows, stride = _extent(E0, E1, E2)
        top, numbers = (tl.program_id(1) - first_block) * P.block_rows, start + tl.arange(0, P.block_tokens)
        rows = tl.minimum(numbers, n_rows - 1)
        if members is not None:
            rows = tl.load(members + expert * P.list_words + 1 + rows)
        if chosen is not None:
            expert = tl.load(chosen + start)
        matrix = locate(weights, expert * padded_rows + top, padded_rows - top, P.block_rows, W)
        up_matrix = matrix
        if UP is not None:
            up_matrix = locate(weights1, expert * padded_rows + top, padded_rows - top, P.block_rows, UP)
        if P.tiled:
            v, up = _many_rows(x + rows // P.spread * P.x_stride, matrix, up_matrix, P, W, UP)
        else:
            v, up = _one_row(x + start // P.spread * P.x_stride, gain, matrix, up_matrix, P, W, UP)

        own = (top + tl.arange(0, P.block_rows))[None, :]
        if bias0 is not None:
            v += tl.load(_pick(bias0, bias1, bias2, E1, E2) + expert * stride + first + own, own < own_rows)
        v = activate(v, tl.constexpr(P.activation))
        if UP is not None:
            if bias1 is not None:
                up += tl.load(bias1 + expert * stride + first + own, own < own_rows)
            v *= up
        at, inside = rows[:, None] * stride + first + own, (numbers < n_rows)[:, None] & (own < own_rows)
        if residual is not None:
            v += tl.load(residual + at, inside)
        store(out + at, v, inside)


@triton.jit
def _pick(own, second, third, E1: tl.constexpr, E2: tl.constexpr):
    """This block's. A branch round each output's whole product would take shared memory for all three."""
    if E1 is not None:
        own = tl.where(tl.program_id(1) >= E1.first_block, second, own)
    if E2 is not None:
        own = tl.where(tl.program_id(1) >= E2.first_block, third, own)
    return own


@triton.jit
def _extent(E0: tl.constexpr, E1: tl.constexpr, E2: tl.constexpr):
    A: tl.constexpr = E0 if E1 is None else E1
    B: tl.constexpr = E0 if E2 is None else E2
    return (
        _pick(E0.first_block, A.first_block, B.first_block, E1, E2),
        _pick(E0.first, A.first, B.first, E1, E2),
        _pick(E0.n_rows, A.n_rows, B.n_rows, E1, E2),
        _pick(E0.padded_rows, A.padded_rows, B.padded_rows, E1, E2),
        _pick(E0.stride, A.stride, B.stride, E1, E2),
    )


@triton.jit
def _many_rows(rows, matrix, up_matrix, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    COLUMNS: tl.constexpr = P.block_columns
    total = tl.full([P.block_tokens, P.block_rows], 0, tl.float32)
    up = total
    for start in range(0, W.n_columns, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        if W.n_columns % COLUMNS == 0:
            v = tl.load(rows[:, None] + columns)
        else:
            v = tl.load(rows[:, None] + columns, columns < P.x_stride, 0.0)
        total = dot(v, _operand(matrix, start, COLUMNS, W), total)
        if UP is not None:
            up = dot(v, _operand(up_matrix, start, COLUMNS, UP), up)
    return total, up


@triton.jit
def _operand(matrix, start, COLUMNS: tl.constexpr, W: tl.constexpr):
    w = read(matrix, start, COLUMNS, W)
    if W.bits != 0:
        w = narrow(w, tl.bfloat16)
    return w


@triton.jit
def _one_row(row, gain, matrix, up_matrix, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    NORM: tl.constexpr = P.norm
    mean, factor = measure(row, NORM)
    if UP is None or (W.bits == 0) == (UP.bits == 0):
        total, up = _sums(row, gain, mean, factor, matrix, up_matrix, P, W, UP)
    else:
        total, _ = _sums(row, gain, mean, factor, matrix, None, P, W, None)
        up, _ = _sums(row, gain, mean, factor, up_matrix, None, P, UP, None)
    return total, up


@triton.jit
def _sums(row, gain, mean, factor, matrix, up_matrix, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    """Threads keep their own sums, and meet once at the end.

    The input is loaded in the weights' shape, once for every row. That costs nothing, and gives both one layout:
    the loop then has no shuffle and no barrier.
    """
    NORM: tl.constexpr = P.norm
    RUN: tl.constexpr = 1 if W.bits == 0 else 8  # columns that a thread takes together, under one scale
    RUNS: tl.constexpr = P.block_columns // RUN
    total = tl.full([RUNS, P.block_rows], 0, tl.float32)
    up = total
    firsts = RUN * tl.arange(0, RUNS)[:, None] + tl.full([RUNS, P.block_rows], 0, tl.int32)
    for start in range(0, W.n_columns, P.block_columns):
        at = tl.max_contiguous(start + firsts, [1, 1])
        inside = at < W.n_columns
        v = (normalised(row, gain, at, inside, mean, factor, NORM),)
        for column in tl.static_range(1, RUN):
            v += (normalised(row, gain, at + column, inside, mean, factor, NORM),)
        total += _terms(v, matrix, start, P.block_columns, W)
        if UP is not None:
            up += _terms(v, up_matrix, start, P.block_columns, UP)
    return tl.sum(total, 0)[None, :], tl.sum(up, 0)[None, :]


@triton.jit
def _terms(v, matrix, start, COLUMNS: tl.constexpr, W: tl.constexpr):
    if W.bits == 0:
        terms = v[0] * widen(read(matrix, start, COLUMNS, W))
    else:
        blocks = find_blocks(matrix, wrapped(start // 8, COLUMNS // 8, W.n_columns // 8) // 4, W)
        quad = (tl.arange(0, COLUMNS // 8) % 4 * 2)[:, None]
        codes = (read_codes(blocks, quad, W), read_codes(blocks, quad + 1, W))
        terms, inputs = v[0] * levels(codes[0], 0, W), v[0]
        for column in tl.static_range(1, 8):
            terms += v[column] * levels(codes[column // 4], column % 4, W)
            inputs += v[column]
        scale, addend = read_factors(blocks, quad, W)
        terms *= scale
        if W.dmin_sign != 0:
            terms += addend * inputs
    return terms
