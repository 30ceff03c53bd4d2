# mypy: ignore-errors
"""Choose experts, list each one's rows, and sum their results."""

import triton
import triton.language as tl

from pronk.backends.cuda.kernels.basics import N_TOKENS, PAGE_SIZE, POSITION, page_table, record
from pronk.backends.cuda.kernels.machine import await_inputs


@triton.jit
def _place(pages, position):
    return tl.load(pages + position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def running_mean(
    step, x, sums, out, GROUP: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr
):
    """One program walks down the rows, as a chunk may carry on from one before it in the same batch."""
    own = tl.arange(0, BLOCK)
    await_inputs()
    for row in range(tl.load(step + N_TOKENS)):
        position, pages = record(step, row, POSITION), page_table(step, row, GROUP)
        before = sums + _place(pages, tl.maximum(position - 1, 0)) * WIDTH + own
        total = tl.load(x + row * STRIDE + own, own < WIDTH) + tl.where(position > 0, tl.load(before, own < WIDTH), 0.0)
        tl.store(sums + _place(pages, position) * WIDTH + own, total, own < WIDTH)
        tl.store(out + row * STRIDE + own, total / (position + 1).to(tl.float32), own < WIDTH)
        tl.debug_barrier()


# fmt: off
@triton.jit
def route(
    step, x, chosen, shares,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    TOP_K: tl.constexpr, RENORMALISE: tl.constexpr,
):
    # fmt: on
    row, own = tl.program_id(0), tl.arange(0, BLOCK)
    if row < tl.load(step + WORD):
        await_inputs()
        scores = tl.load(x + row * STRIDE + own, own < WIDTH, float("-inf"))
        # Whatever the scores, the choices must be real and distinct.
        left = tl.where(own < WIDTH, tl.where(scores > -3e38, scores, -3e38), float("-inf"))
        ranks = tl.full([BLOCK], TOP_K, tl.int32)
        for rank in tl.static_range(TOP_K):
            wins = own == tl.argmax(left, 0, tie_break_left=True)
            ranks, left = tl.where(wins, rank, ranks), tl.where(wins, float("-inf"), left)
        weights = tl.exp(scores - tl.max(scores))
        if RENORMALISE:
            weights = tl.where(ranks < TOP_K, weights, 0.0)
        tl.store(chosen + row * TOP_K + ranks, own, ranks < TOP_K)
        tl.store(shares + row * TOP_K + ranks, weights / tl.sum(weights), ranks < TOP_K)


@triton.jit
def enlist(step, chosen, members, WORD: tl.constexpr, COPIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    expert, n_rows, found = tl.program_id(0), tl.load(step + WORD) * COPIES, 0
    await_inputs()
    for start in range(0, n_rows, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + rows, rows < n_rows, -1) == expert).to(tl.int32)
        tl.store(members + expert * WIDTH + found + tl.cumsum(mine, 0), rows, mine != 0)
        found += tl.sum(mine)
    tl.store(members + expert * WIDTH, found)


# fmt: off
@triton.jit
def combine(
    step, x, shares, residual, out,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr,
):
    # fmt: on
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(step + WORD):
        await_inputs()
        total = tl.zeros([BLOCK], tl.float32)
        for n in tl.static_range(TOP_K):
            copy = row * TOP_K + n
            total += tl.load(shares + copy) * tl.load(x + copy * STRIDE + columns, columns < WIDTH)
        if residual is not None:
            total += tl.load(residual + row * STRIDE + columns, columns < WIDTH)
        tl.store(out + row * STRIDE + columns, total, columns < WIDTH)
