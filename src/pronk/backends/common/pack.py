"""Repack a tensor's stored rows into tiles, natively and a few megabytes at a time."""

from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.tiles import (
    FIXED16,
    FIXED_COLUMNS,
    LONGEST,
    QUADS,
    STRIP,
    TileLayout,
    packed_row_bytes,
)
from pronk.errors import UnsupportedError
from pronk.jit import (
    Body,
    Call,
    Ptr,
    Team,
    Val,
    Var,
    const,
    f32,
    fma,
    i8,
    i16,
    i32,
    i64,
    kernel,
    loop,
    minimum,
    sqrt,
    when,
)
from pronk.jit.maths import round_to_int
from pronk.quant.fields import read_field
from pronk.quant.formats import BlockFormat, FloatFormat
from pronk.quant.tensor import Tensor


def pack(tensor: Tensor, tiles: NDArray[np.uint8], tile_rows: int, team: Team, fixed: bool = False) -> None:
    """Fill `tiles`, which must hold `matrix_bytes` zeros. If `fixed`, bfloat16 becomes `FIXED16`."""
    form, per_tile = tensor.format, tile_rows * packed_row_bytes(FIXED16 if fixed else tensor.format, tensor.n_columns)
    if fixed:
        packer = _pack_fixed(tile_rows)
    elif isinstance(form, BlockFormat):
        packer = _pack_blocks(form, tile_rows)
    elif isinstance(form, FloatFormat):
        packer = _pack_floats(form.block_bytes, tile_rows)
    else:
        raise UnsupportedError(f"{tensor.name}: no kernel reads {form.name}, so it must be widened first")
    for first, rows in tensor.pieces(tile_rows):
        n_tiles = -(-len(rows) // tile_rows)
        target = tiles[first // tile_rows * per_tile :][: n_tiles * per_tile].reshape(n_tiles, per_tile)
        source = np.ascontiguousarray(rows).reshape(len(rows), tensor.row_bytes)
        team.call(Call(packer, [source, target, len(rows), tensor.n_columns // form.block, per_tile], n_tiles))


@kernel(i8.ptr, i8.ptr, i64, i64, i64)
def _pack_floats(value_bytes: int, tile_rows: int) -> Body:
    element = i16 if value_bytes == 2 else i32

    def body(tile: Val, source: Ptr, target: Ptr, n_rows: Val, n_columns: Val, per_tile: Val) -> None:
        source, target = source.view(element) + tile * tile_rows * n_columns, (target + tile * per_tile).view(element)
        _copy_across(source, n_columns, target, tile_rows, n_rows - tile * tile_rows, n_columns)

    return body


@kernel(i8.ptr, i8.ptr, i64, i64, i64)
def _pack_fixed(tile_rows: int) -> Body:
    """As the unit is a power of two, some 95% of the weights stay exact. It is infinite if any weight is not finite."""
    most_pairs = FIXED_COLUMNS // 2

    def halves(words: Val) -> list[Val]:
        return [(words << 16).view(f32), (words & 0xFFFF0000).view(f32)]

    def body(tile: Val, source: Ptr, target: Ptr, n_rows: Val, n_columns: Val, per_tile: Val) -> None:
        stride = n_columns // 2
        with loop(0, stride, most_pairs) as first:
            units = (target + tile * per_tile).view(f32) + (first + first // most_pairs) * tile_rows
            pairs, n_pairs = units.view(i32) + tile_rows, minimum(stride - first, most_pairs)
            rows = source.view(i32) + (tile * tile_rows * stride + first)
            _copy_across(rows, stride, pairs, tile_rows, n_rows - tile * tile_rows, n_pairs)
            squares = Var(const(f32[tile_rows], 1e-30))
            with loop(0, n_pairs * tile_rows, tile_rows) as at:
                low, high = halves(pairs.load(at, tile_rows))
                squares.v += fma(low, low, high * high)
            units[0] = unit = ((sqrt(squares.v) * (2 / LONGEST)).view(i32) & 0x7F800000).view(f32)
            inverse = 1.0 / unit
            with loop(0, n_pairs * tile_rows, tile_rows) as at:
                low, high = (round_to_int(half * inverse) for half in halves(pairs.load(at, tile_rows)))
                pairs[at] = low & 0xFFFF | high << 16

    return body


def _copy_across(source: Ptr, stride: Val, target: Ptr, tile_rows: int, rows_left: Val, n_columns: Val) -> None:
    """[rows, columns] to [columns, tile_rows]."""
    side, rows = 128 // source.element.bits, minimum(rows_left, tile_rows)
    whole = rows // tile_rows * (n_columns & -side)
    with loop(0, whole, side) as column:
        for top in range(0, tile_rows, side):
            square = [source.load((top + row) * stride + column, side) for row in range(side)]
            for n, vector in enumerate(_transpose(square)):
                target[(column + n) * tile_rows + top] = vector
    with loop(0, rows) as row, loop(whole, n_columns) as column:
        target[column * tile_rows + row] = source[row * stride + column]


def _transpose(vectors: list[Val]) -> list[Val]:
    n, half = len(vectors), len(vectors) // 2
    zips = [[start + lane // 2 + lane % 2 * n for lane in range(n)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].pick(order, vectors[i + half]) for i in range(half) for order in zips]
    return vectors


@kernel(i8.ptr, i8.ptr, i64, i64, i64)
def _pack_blocks(form: BlockFormat, tile_rows: int) -> Body:
    layout = TileLayout(form, tile_rows)

    def body(tile: Val, source: Ptr, target: Ptr, n_rows: Val, n_blocks: Val, per_tile: Val) -> None:
        with loop(0, n_blocks) as index, loop(0, tile_rows) as row, when(tile * tile_rows + row < n_rows):
            block = source + ((tile * tile_rows + row) * n_blocks + index) * form.block_bytes
            packed = target + (tile * per_tile + index * layout.block_bytes)
            scale_type = i8 if form.d_is_exponent else i16
            packed.view(scale_type)[row] = (block + form.d_at).view(scale_type)[0]
            if form.dmin_at is not None:
                (packed + layout.dmin_at).view(i16)[row] = (block + form.dmin_at).view(i16)[0]
            if form.scales:
                _pack_steps(layout, block, packed + layout.steps_at, row)
            for strip in range(form.block // STRIP):
                codes = read_field(block, form.codes, range(strip * STRIP, (strip + 1) * STRIP), form.signed_codes)
                words = (packed + (layout.codes_at + strip * layout.strip_bytes)).view(i32) + row
                _pack_codes(layout, codes.view(i32), words)

    return body


def _pack_steps(layout: TileLayout, block: Ptr, packed: Ptr, row: Val) -> None:
    form = layout.form
    groups = range(form.block // form.group)
    words = [const(i32, 0)] * -(-layout.step_bits // 32)
    for is_minimum, field in enumerate(filter(None, (form.scales, form.minimums))):
        steps = read_field(block, field, groups, form.signed_scales)
        for group in groups:
            for part in layout.step_parts(group, bool(is_minimum)):
                bits = steps[group].to(i32, signed=False) >> part.low & (1 << part.width) - 1
                words[part.word] |= bits << part.shift
    for n, word in enumerate(words):
        stored = i32 if layout.step_word_bits(n) == 32 else i16
        (packed + 4 * layout.rows * n).view(stored)[row] = word.to(stored)


def _pack_codes(layout: TileLayout, quads: Val, words: Ptr) -> None:
    for plane in layout.code_parts(0):
        bits = quads >> plane.low & 0x01010101 * ((1 << plane.width) - 1)
        per_word = 8 // plane.width
        merged = reduce(or_, (bits.pick(range(n, QUADS, per_word)) << n * plane.width for n in range(per_word)))
        for n in range(plane.width):
            words[(plane.word + n) * layout.rows] = merged[n]
