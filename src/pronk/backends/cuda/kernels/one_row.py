# mypy: ignore-errors
"""One row of input times one tile of weights, which should take no longer than reading the tile.

Every value here is [threads, what one thread holds], and a load of weights is 16 bytes a thread. Triton then has just
one layout to choose, so the loops have no shuffle, no barrier and no shared memory. Threads meet once, at the end.
"""

import triton
import triton.language as tl

from pronk.backends.cuda.kernels.basics import as_float, measure, normalised, widen
from pronk.backends.cuda.kernels.machine import prefetch
from pronk.backends.cuda.kernels.unpack import STRIP, TILE, find_strips, read_codes, read_factors, within

# Masked out of its word and called a float, a code at bit `n` is the subnormal `code * 2 ** (n - 149)`, which a card
# multiplies at full speed. So a weight costs one AND and one FMA. Inputs are raised by `2 ** (_RAISE - n)` to meet it,
# which is exact for those from 2 ** -57 to 2 ** 48.
_RAISE = tl.constexpr(80)


@triton.jit
def fetch_ahead(tile, start, COLUMNS: tl.constexpr, P: tl.constexpr, W: tl.constexpr):
    """Ask for `COLUMNS` columns of the tile, or as many as it has from `start`."""
    PIECE: tl.constexpr = 512 // tile.dtype.element_ty.primitive_bitwidth  # 64 bytes, as memory delivers them
    PIECES: tl.constexpr = W.tile_size // PIECE
    COUNT: tl.constexpr = min(COLUMNS * PIECES // W.stored_columns, PIECES)
    if start < W.n_columns:
        first = start // COLUMNS * COUNT + tl.arange(0, P.threads)
        for n in tl.static_range((COUNT - 1) // P.threads + 1):
            prefetch(tile + tl.minimum(first + n * P.threads, PIECES - 1) * PIECE)


@triton.jit
def one_row(row, gain, tile, up_tile, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    """[1, rows] for the tile, and for any second one."""
    NORM: tl.constexpr = P.norm
    mean, factor = measure(row, NORM)
    early, late = 1.0, factor
    if NORM is not None and NORM.has_bias:
        early, late = factor, 1.0
    if UP is None or (W.bits == 0 and tile.dtype == up_tile.dtype) or W.bits * UP.bits != 0:
        total, up = _sums(row, gain, mean, early, tile, up_tile, P, W, UP)
    else:
        total, _ = _sums(row, gain, mean, early, tile, None, P, W, None)
        up, _ = _sums(row, gain, mean, early, up_tile, None, P, UP, None)
    return total * late, up * late


@triton.jit
def _sums(row, gain, mean, factor, tile, up_tile, P: tl.constexpr, W: tl.constexpr, UP: tl.constexpr):
    NORM: tl.constexpr = P.norm
    ROWS: tl.constexpr = 128 // tile.dtype.element_ty.primitive_bitwidth  # of each thread
    TEAMS: tl.constexpr = P.threads * ROWS // TILE  # each covers the tile's rows
    COLUMNS: tl.constexpr = P.block_columns
    threads = tl.arange(0, P.threads)[:, None]
    team, places = threads // (TILE // ROWS), threads % (TILE // ROWS) * ROWS + tl.arange(0, ROWS)[None, :]
    total = tl.full([P.threads, ROWS], 0, tl.float32)
    up = total
    for start in range(0, W.n_columns, COLUMNS):
        if P.ahead != 0:
            fetch_ahead(tile, start + P.ahead, COLUMNS, P, W)
            if UP is not None:
                fetch_ahead(up_tile, start + P.ahead, COLUMNS, P, UP)
        if W.bits == 0:
            for first in tl.static_range(0, COLUMNS, TEAMS):
                columns = start + first + team
                v = normalised(row, gain, columns, _inside(columns, P, W), mean, factor, NORM)
                at = within(columns, COLUMNS, W.stored_columns) * TILE + places
                total += v * widen(tl.load(tile + at))
                if UP is not None:
                    up += v * widen(tl.load(up_tile + at))
        else:
            for first in tl.static_range(0, COLUMNS // STRIP, TEAMS):
                strips, v = start // STRIP + first + team, ()
                inside = _inside(strips * STRIP, P, W)
                for quad in tl.static_range(0, STRIP, 4):
                    columns = strips * STRIP + quad + tl.arange(0, 4)[None, :]
                    v += _apart(normalised(row, gain, columns, inside, mean, factor, NORM))
                strips = within(strips, COLUMNS // STRIP, W.n_columns // STRIP)
                total = _add_strips(total, v, find_strips(tile, strips, places, W), W)
                if UP is not None:
                    up = _add_strips(up, v, find_strips(up_tile, strips, places, UP), UP)
    total = tl.sum(tl.reshape(total, [TEAMS, TILE]), 0)[None, :]
    return total, total if UP is None else tl.sum(tl.reshape(up, [TEAMS, TILE]), 0)[None, :]


@triton.jit
def _inside(columns, P: tl.constexpr, W: tl.constexpr):
    return (columns < W.n_columns) | (W.n_columns % P.block_columns == 0)


@triton.jit
def _apart(quad):
    even, odd = tl.split(tl.reshape(quad, [quad.shape[0], 1, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _add_strips(total, v, found, W: tl.constexpr):
    GROUP: tl.constexpr = W.group
    words = read_codes(found, W)
    for group in tl.static_range(STRIP // GROUP):
        products, inputs = _term(v, words, group * GROUP), v[group * GROUP]
        for column in tl.static_range(group * GROUP + 1, (group + 1) * GROUP):
            products += _term(v, words, column)
            inputs += v[column]
        scale, addend = read_factors(found, group, W)
        total = total + products * 2.0 ** (149 - _RAISE) * scale + inputs * addend
    return total


@triton.jit
def _term(v, words, COLUMN: tl.constexpr):
    WIDTH: tl.constexpr = len(words)  # of a code, in bits
    BIT: tl.constexpr = COLUMN % 4 * 8 + COLUMN // 4 * WIDTH % 8
    DOWN: tl.constexpr = 8 * (BIT >= 24)  # the top byte would be an exponent
    word = words[COLUMN * WIDTH // STRIP]
    if DOWN != 0:
        word >>= DOWN
    return as_float(word & (1 << WIDTH) - 1 << BIT - DOWN) * (v[COLUMN] * 2.0 ** (_RAISE - BIT + DOWN))
