# mypy: ignore-errors
"""LoRA, with each row's own adapters and weights: see `backends/common/gpu/adapters.py`."""

import triton
import triton.language as tl

from pronk.backends.common.gpu import adapters as store
from pronk.backends.common.gpu import step as table
from pronk.backends.cuda.kernels.basics import N_TOKENS, OUTPUT, TOKEN, as_float, record
from pronk.backends.cuda.kernels.machine import await_inputs

_N_ADAPTERS, _ADAPTERS = map(tl.constexpr, (table.N_ADAPTERS, table.ADAPTERS))
_N_SLOTS, _SCALINGS = map(tl.constexpr, (table.N_SLOTS, table.SCALINGS))
_ENTRY_WORDS, _RANK, _SLOT = map(tl.constexpr, (store.ENTRY_WORDS, store.RANK, store.SLOT))
_DOWN, _UP, _STRETCH = map(tl.constexpr, (store.DOWN, store.UP, store.STRETCH))
_RANKS = tl.constexpr(16)  # that `expand` loads at once


@triton.jit
def _entry(step, adapters0, token_row, n):
    return adapters0 + tl.load(step + record(step, token_row, _ADAPTERS) + n) * _ENTRY_WORDS


# fmt: off
@triton.jit
def shrink(
    step, adapters0, x, out,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, LOW_STRIDE: tl.constexpr,
):
    # fmt: on
    """A program has one row and one rank, counted through all of the row's adapters."""
    row, rank, down = tl.program_id(0), tl.program_id(1), -1
    if row < tl.load(step + WORD):
        await_inputs()
        token_row = row if WORD == N_TOKENS else record(step, row, OUTPUT)
        for n in range(record(step, token_row, _N_ADAPTERS)):
            entry = _entry(step, adapters0, token_row, n)
            down = tl.where((rank >= 0) & (rank < tl.load(entry + _RANK)), tl.load(entry + _DOWN) + rank * WIDTH, down)
            rank -= tl.load(entry + _RANK)
        if down >= 0:
            if x is None:
                v = as_float(tl.load(adapters0 + down + record(step, token_row, TOKEN)))
            else:
                total = tl.zeros([BLOCK], tl.float32)
                for start in range(0, WIDTH, BLOCK):
                    columns = start + tl.arange(0, BLOCK)
                    factors = as_float(tl.load(adapters0 + down + columns, columns < WIDTH, 0))
                    total += factors * tl.load(x + row * STRIDE + columns, columns < WIDTH, 0.0)
                v = tl.sum(total)
            tl.store(out + row * LOW_STRIDE + tl.program_id(1), v)


# fmt: off
@triton.jit
def expand(
    step, adapters0, x, bias, out,
    WORD: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, LOW_STRIDE: tl.constexpr,
):
    # fmt: on
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row < tl.load(step + WORD):
        await_inputs()
        token_row, inside = row if WORD == N_TOKENS else record(step, row, OUTPUT), columns < WIDTH
        y, low, offset = tl.load(out + row * STRIDE + columns, inside), row * LOW_STRIDE, tl.zeros([BLOCK], tl.float32)
        if bias is not None:
            offset = tl.load(bias + columns, inside)
        n_adapters = record(step, token_row, _N_ADAPTERS)
        for n in range(n_adapters):
            entry = _entry(step, adapters0, token_row, n)
            rank, stretch = tl.load(entry + _RANK), tl.load(entry + _STRETCH)
            change = tl.zeros([BLOCK], tl.float32)
            if stretch != 0:
                change = as_float(tl.load(adapters0 + stretch + columns, inside, 0)) * (y - offset)
            for first in range(0, rank, _RANKS):
                ranks = (first + tl.arange(0, _RANKS))[:, None]
                up = adapters0 + tl.load(entry + _UP) + ranks * WIDTH + columns[None, :]
                factors = as_float(tl.load(up, (ranks < rank) & inside[None, :], 0))
                change += tl.sum(factors * tl.load(x + low + ranks, ranks < rank, 0.0), 0)
            slot = tl.minimum(tl.load(entry + _SLOT), record(step, token_row, _N_SLOTS) - 1)
            y += as_float(tl.load(step + record(step, token_row, _SCALINGS) + slot * n_adapters + n)) * change
            low += rank
        tl.store(out + row * STRIDE + columns, y, inside)
