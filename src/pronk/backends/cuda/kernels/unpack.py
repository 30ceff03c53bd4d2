# mypy: ignore-errors
"""Read tiled weights in any format: see `backends/common/tiles.py`. Rows are always the last, contiguous axis."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from pronk.backends.common.gpu import kernels
from pronk.backends.common.tiles import FLOAT_COLUMNS, STRIP, TileLayout, packed_row_bytes, round_up
from pronk.backends.cuda.kernels.basics import as_float
from pronk.quant.formats import BlockFormat, field_bits

_TILE = tl.constexpr(kernels.TILE_ROWS)


@dataclass(frozen=True)
class Weights:
    """A slab's format as plain numbers, on which Triton keys its cache. Offsets count the buffer's elements."""

    n_columns: int
    stored_columns: int
    tile_size: int
    bits: int = 0  # of a code; 0 for floats
    zero: int = 0
    table_low: int = 0  # eight levels, as signed bytes
    table_high: int = 0
    strips: int = 0  # in a block
    block_size: int = 0
    codes_at: int = 0
    d_is_exponent: bool = False
    dmin_at: int = 0
    dmin_sign: int = 0
    group: int = 0
    steps_at: int = 0
    step_bits: int = 0
    scale_bits: int = 0
    minimum_bits: int = 0
    scale_zero: int = 0


@cache
def describe(slab: kernels.Slab) -> Weights:
    form, stored = slab.format, round_up(slab.n_columns, FLOAT_COLUMNS)
    shape = slab.n_columns, stored
    if not isinstance(form, BlockFormat):
        return Weights(*shape, kernels.TILE_ROWS * stored)
    layout, table = TileLayout(form, kernels.TILE_ROWS), bytes(level % 256 for level in form.table)
    return Weights(
        *shape,
        tile_size=kernels.TILE_ROWS * packed_row_bytes(form, slab.n_columns) // 4,
        bits=form.bits,
        zero=form.zero,
        table_low=int.from_bytes(table[:8], "little", signed=True),
        table_high=int.from_bytes(table[8:], "little", signed=True),
        strips=form.block // STRIP,
        block_size=layout.block_bytes // 4,
        codes_at=layout.codes_at // 4,
        d_is_exponent=form.d_is_exponent,
        dmin_at=layout.dmin_at // 4,
        dmin_sign=0 if form.dmin_at is None else 1 if form.adds_minimum else -1,
        group=form.group,
        steps_at=layout.steps_at // 4,
        step_bits=layout.step_bits,
        scale_bits=field_bits(form.scales),
        minimum_bits=field_bits(form.minimums),
        scale_zero=form.scale_zero,
    )


@triton.jit
def locate(weights, top, rows_left, ROWS: tl.constexpr, W: tl.constexpr):
    """Where the tile of row `top` is; and for `ROWS` from there, each one's tile after that and its place in it.

    Past the end the last tile is repeated, so no load needs a mask.
    """
    rows = tl.arange(0, ROWS)
    tiles = tl.minimum(rows // _TILE, (rows_left - 1) // _TILE) if ROWS > _TILE else rows // _TILE
    return weights + (top // _TILE).to(tl.int64) * W.tile_size, tiles * W.tile_size, rows % _TILE


@triton.jit
def _halves(words, places, TYPE: tl.constexpr):
    return tl.load(words.to(tl.pointer_type(TYPE)) + places)


@triton.jit
def _step_half(steps, places, word, odd, W: tl.constexpr):
    """The half of a word of steps that belongs to even groups, or to odd ones."""
    WHOLE: tl.constexpr = W.step_bits // 32
    half = tl.load(steps + tl.minimum(word, WHOLE - 1) * _TILE + places) >> 16 * odd & 0xFFFF
    if W.step_bits % 32 != 0:
        short = _halves(steps + WHOLE * _TILE, places, tl.int16).to(tl.int32)
        half = tl.where(word < WHOLE, half, short >> 8 * odd & 0xFF)
    return half


@triton.jit
def find_blocks(matrix, strips, W: tl.constexpr):
    """For these strips of a located matrix: each row's block, the strip's number in that, and the row's place."""
    base, tiles, places = matrix
    block = base + (strips // W.strips * W.block_size)[:, None] + tiles[None, :]
    return block, (strips % W.strips)[:, None], places[None, :]


@triton.jit
def read_codes(blocks, quad, W: tl.constexpr):
    """The codes of this run of four columns of each strip, one in each byte."""
    block, strip, places = blocks
    words = block + W.codes_at + strip * (W.bits * _TILE) + places
    codes = 0
    for power in tl.static_range(3, -1, -1):
        if W.bits >> power & 1:
            codes |= _plane(words, quad, 1 << power, W.bits >> power + 1 << power + 1)
    return codes


@triton.jit
def read_factors(blocks, quad, W: tl.constexpr):
    """A value there is `scale * level + addend`."""
    block, strip, places = blocks
    if W.d_is_exponent:
        exponent = _halves(block, places, tl.uint8).to(tl.int32)
        scale = as_float(tl.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))
    else:
        scale = _halves(block, places, tl.float16).to(tl.float32)
    addend = 0.0
    if W.dmin_sign != 0:
        addend = _halves(block + W.dmin_at, places, tl.float16).to(tl.float32) * W.dmin_sign
    if W.scale_bits != 0:
        BITS: tl.constexpr = W.scale_bits + W.minimum_bits
        group = (strip * 32 + quad * 4) // W.group
        bit = group // 2 * BITS
        steps = _step_half(block + W.steps_at, places, bit // 16, group % 2, W)
        if 16 % BITS != 0:
            steps |= _step_half(block + W.steps_at, places, bit // 16 + 1, group % 2, W) << 16
        steps >>= bit % 16
        scale *= _small_float(steps & (1 << W.scale_bits) - 1, W.scale_zero)
        if W.minimum_bits != 0:
            addend *= _small_float(steps >> W.scale_bits & (1 << W.minimum_bits) - 1, 0)
    return scale, addend


@triton.jit
def _plane(words, quad, WIDTH: tl.constexpr, LOW: tl.constexpr):
    bits = tl.load(words + (LOW + quad * WIDTH // 8) * _TILE)
    if WIDTH < 8:
        bits = (bits >> quad * WIDTH % 8 & 0x01010101 * ((1 << WIDTH) - 1)) << LOW
    return bits


@triton.jit
def _small_float(code, ZERO: tl.constexpr):
    """`code - ZERO`, through the low bits of 2 ** 23: converting an integer runs at an eighth of the speed."""
    return as_float(code | 0x4B000000) - (8388608.0 + ZERO)


@triton.jit
def levels(codes, COLUMN: tl.constexpr, W: tl.constexpr):
    """Of one column of each quad."""
    if W.table_low != 0:
        codes >>= 8 * COLUMN
        table = tl.where(codes & 8 == 0, tl.full([], W.table_low, tl.int64), tl.full([], W.table_high, tl.int64))
        v = _small_float((table >> (codes & 7) * 8).to(tl.int32) & 0xFF ^ 0x80, 128)
    elif COLUMN % 2 == 0:
        v = _small_float(codes >> 8 * COLUMN & 0xFF, W.zero)
    else:  # a byte higher it counts ones in 2 ** 15, which saves the shift
        v = as_float(codes >> 8 * (COLUMN - 1) & 0xFF00 | 0x47000000) - (32768.0 + W.zero)
    return v


@triton.jit
def read(matrix, start, COLUMNS: tl.constexpr, W: tl.constexpr):
    """[COLUMNS, rows] from column `start`: floats as stored, and other formats in float32."""
    base, tiles, places = matrix
    if W.bits == 0:
        w = tl.load(base + (wrapped(start, COLUMNS, W.stored_columns) * _TILE)[:, None] + (tiles + places)[None, :])
    else:
        quads = wrapped(start // 4, COLUMNS // 4, W.n_columns // 4)
        blocks, quad = find_blocks(matrix, quads // 8, W), (quads % 8)[:, None]
        codes = read_codes(blocks, quad, W)
        scale, addend = read_factors(blocks, quad, W)
        even, odd = tl.join(levels(codes, 0, W), levels(codes, 2, W)), tl.join(levels(codes, 1, W), levels(codes, 3, W))
        w = tl.join(even, odd) * scale[:, :, None, None]
        if W.dmin_sign != 0:
            w += addend[:, :, None, None]
        w = tl.reshape(tl.permute(w, 0, 2, 3, 1), [COLUMNS, places.shape[0]])
    return w


@triton.jit
def wrapped(start, COUNT: tl.constexpr, END: tl.constexpr):
    """Indices that stay below `END`. What they meet past it is multiplied by zero."""
    indices = start + tl.arange(0, COUNT)
    if END % COUNT != 0:
        indices %= END
    return indices
