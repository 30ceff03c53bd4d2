# mypy: ignore-errors
"""Read tiled weights in any format: see `backends/common/tiles.py`.

A thread takes a whole strip of 32 columns, so it works out each scale once, and all its shifts are constants.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from pronk.backends.common import tiles
from pronk.backends.common.gpu import kernels
from pronk.backends.cuda.kernels.basics import as_float
from pronk.backends.cuda.kernels.machine import pick_bytes
from pronk.quant.formats import BlockFormat, field_bits

TILE, STRIP = tl.constexpr(kernels.TILE_ROWS), tl.constexpr(tiles.STRIP)


@dataclass(frozen=True)
class Weights:
    """A slab's format as plain numbers, on which Triton keys its cache. Offsets count the buffer's elements."""

    n_columns: int
    stored_columns: int
    tile_size: int
    bits: int = 0  # of a stored code; 0 for floats
    zero: int = 0
    table: int = 0  # sixteen bytes: each level plus `zero`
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
    form, stored = slab.format, tiles.round_up(slab.n_columns, tiles.FLOAT_COLUMNS)
    shape = slab.n_columns, stored
    if not isinstance(form, BlockFormat):
        return Weights(*shape, kernels.TILE_ROWS * stored)
    layout, zero = tiles.TileLayout(form, kernels.TILE_ROWS), -min(form.levels)
    return Weights(
        *shape,
        tile_size=kernels.TILE_ROWS * tiles.packed_row_bytes(form, slab.n_columns) // 4,
        bits=form.bits,
        zero=zero,
        table=int.from_bytes(bytes(level + zero for level in form.table), "little"),
        strips=form.block // tiles.STRIP,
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
def locate(weights, row, W: tl.constexpr):
    """The tile that holds `row`."""
    return weights + (row // TILE).to(tl.int64) * W.tile_size


@triton.jit
def within(indices, COUNT: tl.constexpr, END: tl.constexpr):
    """Indices taken `COUNT` at a time, kept below `END`. What they meet past it is multiplied by zero."""
    if END % COUNT != 0:
        indices = tl.minimum(indices, END - 1)
    return indices


@triton.jit
def find_strips(tile, strips, places, W: tl.constexpr):
    """For these strips of the rows at `places` in their tiles: the block, the strip's number in it, and the place."""
    return tile + strips // W.strips * W.block_size, strips % W.strips, places


@triton.jit
def read_codes(found, W: tl.constexpr):
    """A strip's words. Each byte holds one code; or, with 4 bits and no table, two, whose columns are four apart."""
    block, strip, places = found
    first = block + W.codes_at + strip * (W.bits * TILE) + places
    stored, words = (), ()
    for n in tl.static_range(tl.constexpr(W.bits)):
        stored += (tl.load(first + n * TILE),)
    if W.table != 0:
        for n in tl.static_range(4):
            low, high = _look_up(stored[n], W), _look_up(stored[n] >> 16, W)
            words += (pick_bytes(low, high, 0x6420), pick_bytes(low, high, 0x7531))
    elif W.bits % 4 == 0:
        words = stored
    else:
        for quad in tl.static_range(8):
            codes = 0
            for power in tl.static_range(2, -1, -1):
                if W.bits >> power & 1:
                    codes |= _plane(stored, quad, 1 << power, W.bits >> power + 1 << power + 1)
            words += (codes,)
    return words


@triton.jit
def _plane(stored, QUAD: tl.constexpr, WIDTH: tl.constexpr, LOW: tl.constexpr):
    bits = stored[LOW + QUAD * WIDTH // 8]
    bits = bits >> QUAD * WIDTH % 8 - LOW if QUAD * WIDTH % 8 >= LOW else bits << LOW - QUAD * WIDTH % 8
    return bits & 0x01010101 * ((1 << WIDTH) - 1 << LOW)


@triton.jit
def _look_up(codes, W: tl.constexpr):
    """The table's bytes for the four lowest nibbles."""
    low = pick_bytes(W.table & 0xFFFFFFFF, W.table >> 32 & 0xFFFFFFFF, codes & 0x7777)
    high = pick_bytes(W.table >> 64 & 0xFFFFFFFF, W.table >> 96, codes & 0x7777)
    return pick_bytes(low, high, codes >> 1 & 0x4444 | 0x3210)


@triton.jit
def _narrow_field(words, places, TYPE: tl.constexpr):
    """Of an array of bytes or halves. A thread with one row loads a whole word, as nothing less is copied ahead."""
    if len(places.shape) == 1:
        BITS: tl.constexpr = TYPE.primitive_bitwidth
        v = (tl.load(words + places // (32 // BITS)) >> places * BITS % 32).to(TYPE)
    else:
        v = tl.load(words.to(tl.pointer_type(TYPE)) + places)
    return v


@triton.jit
def _half(words, places):
    return _narrow_field(words, places, tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _step_word(steps, places, word, W: tl.constexpr):
    """Even groups are in its low half, and odd ones in its high half."""
    WHOLE: tl.constexpr = W.step_bits // 32
    v = tl.load(steps + tl.minimum(word, WHOLE - 1) * TILE + places)
    if W.step_bits % 32 != 0:
        short = _narrow_field(steps + WHOLE * TILE, places, tl.int16).to(tl.int32)
        v = tl.where(word < WHOLE, v, pick_bytes(short, 0, 0x4140))
    return v


@triton.jit
def read_factors(found, GROUP: tl.constexpr, W: tl.constexpr):
    """In this group of each strip, a value is `scale * code + addend`."""
    block, strip, places = found
    if W.d_is_exponent:
        exponent = _narrow_field(block, places, tl.uint8).to(tl.int32)
        scale = as_float(tl.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))
    else:
        scale = _half(block, places)
    if W.dmin_sign != 0:
        addend = _half(block + W.dmin_at, places) * W.dmin_sign
    if W.scale_bits != 0:
        BITS: tl.constexpr = W.scale_bits + W.minimum_bits
        if W.group == STRIP:
            bit, odd = strip // 2 * BITS, strip % 2
        else:
            bit, odd = strip * BITS, GROUP
        steps = _step_word(block + W.steps_at, places, bit // 16, W)
        if 16 % BITS == 0:
            steps >>= bit % 16 + 16 * odd
        else:
            following = _step_word(block + W.steps_at, places, bit // 16 + 1, W)
            steps = pick_bytes(steps, following, 0x5410 + 0x2222 * odd) >> bit % 16
        scale *= ((steps & (1 << W.scale_bits) - 1) - W.scale_zero).to(tl.float32)
        if W.minimum_bits != 0:
            addend *= (steps >> W.scale_bits & (1 << W.minimum_bits) - 1).to(tl.float32)
    if W.dmin_sign == 0:
        addend = scale * -W.zero
    else:
        tl.static_assert(W.zero == 0)
    return scale, addend


@triton.jit
def decode(found, W: tl.constexpr):
    """[strips, 32] in float32, where each strip is of one row. A value may be off by 1/256 of its scale."""
    words = read_codes(found, W)
    if len(words) == 4:
        codes = tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))
        codes = tl.join(codes, codes >> 4) & 0x0F0F0F0F
    else:
        even = tl.join(tl.join(words[0], words[4]), tl.join(words[2], words[6]))
        codes = tl.join(even, tl.join(tl.join(words[1], words[5]), tl.join(words[3], words[7])))
    # As the second byte of 2 ** 15, a code is a float in one instruction. The addend takes the 2 ** 15 off.
    even = tl.join(pick_bytes(0x47000000, codes, 0x3040), pick_bytes(0x47000000, codes, 0x3060))
    odd = tl.join(pick_bytes(0x47000000, codes, 0x3050), pick_bytes(0x47000000, codes, 0x3070))
    scale, addend = read_factors(found, 0, W)
    later_scale, later_addend = scale, addend
    if W.group != STRIP:
        later_scale, later_addend = read_factors(found, 1, W)
    addends = tl.join(addend - 32768 * scale, later_addend - 32768 * later_scale)[:, :, None]
    levels = tl.reshape(as_float(tl.join(even, odd)), [scale.shape[0], 2, 16])
    return tl.reshape(levels * tl.join(scale, later_scale)[:, :, None] + addends, [scale.shape[0], STRIP])
