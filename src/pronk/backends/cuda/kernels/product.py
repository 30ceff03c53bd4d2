# mypy: ignore-errors
"""Matrix products: plain multiply-adds for a row or two, bound by memory, and tensor cores for more."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pronk.backends.cuda.kernels.basics import Norm, activate, store
from pronk.backends.cuda.kernels.machine import await_inputs
from pronk.backends.cuda.kernels.many_rows import many_rows
from pronk.backends.cuda.kernels.one_row import fetch_ahead, one_row
from pronk.backends.cuda.kernels.unpack import locate


@dataclass(frozen=True)
class Settings:
    word: int
    copies: int
    x_stride: int
    tiled: bool
    norm: Norm | None
    activation: str
    n_experts: int
    expert_block: int  # a power of two that holds them
    spread: int
    list_words: int
    block_tokens: int
    block_rows: int
    block_columns: int
    threads: int
    shares: int  # of the columns, among warps
    ahead: int  # columns that are prefetched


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
    weights, out = _pick(weights0, weights1, weights2, E1, E2), _pick(out0, out1, out2, E1, E2)
    first_block, first, own_rows, padded_rows, stride = _extent(E0, E1, E2)
    top, block, expert = (tl.program_id(1) - first_block) * P.block_rows, tl.program_id(0), 0
    if P.ahead != 0 and P.n_experts == 0:  # so that memory is kept busy from one kernel to the next
        fetch_ahead(locate(weights, top, W), 0, P.ahead, P, W)
        if UP is not None:
            fetch_ahead(locate(weights1, top, UP), 0, P.ahead, P, UP)
    n_rows = tl.load(step + P.word) * P.copies
    await_inputs()
    if members is not None:
        expert, block, n_rows = _find_expert(members, block, P)
    start = block * P.block_tokens
    if start < n_rows:
        numbers = start + tl.arange(0, P.block_tokens)
        rows = tl.minimum(numbers, n_rows - 1)
        if members is not None:
            rows = tl.load(members + expert * P.list_words + 1 + rows)
        if chosen is not None:
            expert = tl.load(chosen + start)
        tile = locate(weights, expert * padded_rows + top, W)
        up_tile = tile if UP is None else locate(weights1, expert * padded_rows + top, UP)
        if P.tiled:
            v, up = many_rows(x + rows // P.spread * P.x_stride, tile, up_tile, padded_rows - top, P, W, UP)
        else:
            v, up = one_row(x + start // P.spread * P.x_stride, gain, tile, up_tile, P, W, UP)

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
def _find_expert(members, block, P: tl.constexpr):
    """The experts' blocks follow each other in the grid. Whose is this, which of its blocks, and of how many rows?"""
    experts = tl.arange(0, P.expert_block)
    counts = tl.load(members + experts * P.list_words, experts < P.n_experts, 0)
    blocks = tl.cdiv(counts, P.block_tokens)
    before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    return expert, block - tl.sum(tl.where(before, blocks, 0)), tl.sum(tl.where(experts == expert, counts, 0))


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
