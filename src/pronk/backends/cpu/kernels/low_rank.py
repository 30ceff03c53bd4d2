"""Adapters: `shrink` takes each row down to an adapter's rank, and `expand` adds what comes back up.

The kernels know no adapter. They follow tables that each step fills, so any mix of adapters and ranks shares a plan.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pronk.backends.common.dots import dots
from pronk.jit import (
    Body,
    Ptr,
    Val,
    Var,
    const,
    f32,
    fma,
    i32,
    i64,
    kernel,
    loop,
    minimum,
    target,
    when,
    while_,
)  # fmt: skip

# An update's words; an adapter has a table of them, one for each site. The rank is 0 where it changes nothing.
DOWN, UP, STRETCH, RANK, SLOT = range(5)
UPDATE_WORDS = 5

# A term's words: one adapter on a few rows. WEIGHTS is the address of the first row's first slot.
UPDATES, ROWS, N_ROWS, WEIGHTS, ROW_STEP, SLOT_STEP, INNER = range(7)
TERM_WORDS = 7

RANK_PIECES = 4  # `shrink` has this many items for each term
COLUMNS = 512  # in an item of `expand`
_RANKS_AT_ONCE = 4
_ROWS_AT_ONCE = 3


@dataclass(frozen=True)
class _Tile:
    """A few rows of a term."""

    rows: list[Val]
    weights: list[Val]
    inner: list[Ptr]  # each row's [rank] values between the two kernels


def _tiles(term: Ptr, update: Ptr, inner: Ptr) -> Iterator[_Tile]:
    """Loop over a term's rows, passing over those that X-LoRA's top-k gave no weight."""
    weights, done = term.pointer(WEIGHTS, f32) + update[SLOT] * term[SLOT_STEP], Var(const(i64, 0))
    for size in (_ROWS_AT_ONCE, 2, 1):
        with while_(lambda size=size: done.v + size <= term[N_ROWS]):  # type: ignore[misc]
            members = [done.v + n for n in range(size)]
            tile = _Tile(
                [term.pointer(ROWS, i64)[member] for member in members],
                [weights[member * term[ROW_STEP]] for member in members],
                [inner + (term[INNER] + member * update[RANK]) for member in members],
            )
            with when(sum(map(abs, tile.weights), const(f32, 0)) != 0.0):
                yield tile
            done.v += size


@kernel(i64.ptr, i64, f32.ptr, i64, f32.ptr)
def shrink(width: int) -> Body:
    def body(item: Val, terms: Ptr, site: Val, x: Ptr, stride: Val, inner: Ptr) -> None:
        term = terms + item // RANK_PIECES * TERM_WORDS
        update = term.pointer(UPDATES, i64) + site * UPDATE_WORDS
        share = (update[RANK] + (RANK_PIECES * _RANKS_AT_ONCE - 1)) // (RANK_PIECES * _RANKS_AT_ONCE) * _RANKS_AT_ONCE
        first = item % RANK_PIECES * share
        with loop(first, minimum(first + share, update[RANK]), _RANKS_AT_ONCE) as top:
            ranks = [minimum(top + n, update[RANK] - 1) for n in range(_RANKS_AT_ONCE)]  # the last may repeat
            downs = [update.pointer(DOWN, f32) + rank * width for rank in ranks]
            for tile in _tiles(term, update, inner):
                products = dots([x + row * stride for row in tile.rows], downs, width)
                for out, of_row in zip(tile.inner, products, strict=True):
                    for rank, product in zip(ranks, of_row, strict=True):
                        out[rank] = product

    return body


@kernel(i64.ptr, i64, i32.ptr, i64, f32.ptr)
def shrink_tokens() -> Body:
    """For the embedding, whose input is one-hot. An item is a term."""

    def body(item: Val, terms: Ptr, site: Val, tokens: Ptr, vocab_size: Val, inner: Ptr) -> None:
        term = terms + item * TERM_WORDS
        update = term.pointer(UPDATES, i64) + site * UPDATE_WORDS
        for tile in _tiles(term, update, inner):
            with loop(0, update[RANK]) as rank:
                for row, out in zip(tile.rows, tile.inner, strict=True):
                    out[rank] = update.pointer(DOWN, f32)[rank * vocab_size + tokens[row].to(i64)]

    return body


@kernel(i64.ptr, i64.ptr, i64, f32.ptr, f32.ptr, f32.ptr, i64)
def expand(width: int) -> Body:
    """An item is some columns of the rows that share terms `bounds[n]` to `bounds[n + 1]`, which apply in order."""
    n_items = -(-width // COLUMNS)

    def body(item: Val, bounds: Ptr, terms: Ptr, site: Val, inner: Ptr, bias: Ptr, y: Ptr, stride: Val) -> None:
        def add(update: Ptr, tile: _Tile, at: Val, n: int) -> None:
            up, stretch = update.pointer(UP, f32) + at, update.pointer(STRETCH, f32)
            outs = [y + (row * stride + at) for row in tile.rows]
            sums = [Var(const(f32[n], 0)) for _ in outs]
            with loop(0, update[RANK]) as rank:
                column = up.load(rank * width, n)
                for line in range(0, n, 16):  # each rank is a stream of its own: too many for the processor to notice
                    up.prefetch(rank * width + (line + 2 * n))
                for total, values in zip(sums, tile.inner, strict=True):
                    total.v = fma(column, values[rank], total.v)
            with when(stretch.address != 0):
                offset = Var(const(f32[n], 0))
                with when(bias.address != 0):
                    offset.v = bias.load(at, n)
                for total, out in zip(sums, outs, strict=True):
                    total.v = fma(stretch.load(at, n), out.load(0, n) - offset.v, total.v)
            for total, out, weight in zip(sums, outs, tile.weights, strict=True):
                out[0] = fma(total.v, weight, out.load(0, n))

        group, left = bounds + item // n_items, item % n_items * COLUMNS
        with loop(group[0], group[1]) as number:
            term = terms + number * TERM_WORDS
            update = term.pointer(UPDATES, i64) + site * UPDATE_WORDS
            with when(update[RANK] > 0):
                for tile in _tiles(term, update, inner):
                    step = 4 * target().lanes
                    with loop(left, minimum(left + COLUMNS, width // step * step), step) as at:
                        add(update, tile, at, step)
                    if width % step:
                        with when(left + COLUMNS >= width):
                            add(update, tile, const(i64, width // step * step), width % step)

    return body
