"""The kernels that encode weights: one for every block format, and one for the float formats."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_

from pronk.jit import (
    Body,
    Ptr,
    Val,
    Var,
    across,
    const,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    kernel,
    loop,
    minimum,
    spans,
    target,
    when,
    widen_bfloat,
)  # fmt: skip
from pronk.quant.fit import Fields, fit_block
from pronk.quant.formats import BF16, F16, F32, BlockFormat, Field, WeightFormat, field_bits
from pronk.quant.grids import Vectors

_QUAD = 4  # 32-bit items that every instruction set shuffles cheaply


def blocks_per_item(lanes: int) -> int:
    return 2 * lanes  # two registers of independent sums hide each other's latency


@kernel(i8.ptr, i8.ptr, i64.ptr, i64, f32.ptr, i64)
def encode_blocks(source: WeightFormat, form: BlockFormat, has_importance: bool, n_trials: int) -> Body:
    """An item is `blocks_per_item` blocks. `failed` is set if a value is not finite, or too large for the format."""
    width = blocks_per_item(target().lanes)

    def body(item: Val, floats: Ptr, out: Ptr, failed: Ptr, n_blocks: Val, importance: Ptr, per_row: Val) -> None:
        blocks = [minimum(item * width + lane, n_blocks - 1) for lane in range(width)]  # spare lanes repeat the last
        values, weights = (Vectors.allocate(form.block, width) for _ in range(2))
        _spread([floats + n * source.row_bytes(form.block) for n in blocks], source, form.block, values)
        if has_importance:
            _spread([importance + n % per_row * form.block for n in blocks], F32, form.block, weights)
        fields = fit_block(form, values, weights, has_importance, n_trials)
        _flag_unless_finite(fields.checksum, failed)
        _store(form, fields, [out + n * form.block_bytes for n in blocks])

    return body


@kernel(i8.ptr, i8.ptr, i64.ptr)
def encode_floats(source: WeightFormat, form: WeightFormat, n_columns: int) -> Body:
    """An item is a row. Values round to the nearest, ties to even. `failed` is set if a result is not finite."""
    lanes = target().lanes

    def body(row: Val, floats: Ptr, out: Ptr, failed: Ptr) -> None:
        checksum = Var(const(i32[lanes], 0))
        for column, count in spans(n_columns, lanes):
            at = row * n_columns + column
            stored = x = _load_floats([floats], source, at, count)
            if form is BF16:
                bits = x.view(i32)
                stored = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(i16)
            elif form is F16:
                stored = x.to(f16).view(i16)
            out.view(stored.type[None])[at] = stored
            checksum.v |= (x - x + _widen(stored, form) * 0.0).view(i32).padded(lanes)  # zero or NaN
        _flag_unless_finite(checksum.v.view(f32), failed)

    return body


def _flag_unless_finite(x: Val, failed: Ptr) -> None:
    with when(across(or_, (x - x != 0.0).to(i32)) != 0):
        failed[0] = 1


def _widen(stored: Val, form: WeightFormat) -> Val:
    return stored if form is F32 else widen_bfloat(stored) if form is BF16 else stored.view(f16).to(f32)


def _load_floats(rows: Sequence[Ptr], source: WeightFormat, at: Val, count: int) -> Val:
    """`count` values from each of `rows`, end to end."""
    parts = [row.view(f32 if source is F32 else i16).load(at, count) for row in rows]
    while len(parts) > 1:
        parts = [a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return _widen(parts[0], source)


def _transpose_quads(rows: Sequence[Val]) -> list[Val]:
    """Transpose each 4 x 4 square of four vectors."""

    def mix(a: Val, b: Val, *order: int) -> Val:
        return a.pick([quad + n % _QUAD + n // _QUAD * a.lanes for quad in range(0, a.lanes, _QUAD) for n in order], b)

    a, b, c, d = rows
    halves = [(mix(a, b, *order), mix(c, d, *order)) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*half, *order) for half in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _spread(blocks: Sequence[Ptr], source: WeightFormat, count: int, into: Vectors) -> None:
    """Read `count` floats of each block into its lane."""
    with loop(0, count, _QUAD) as at:
        rows = [_load_floats(blocks[n::_QUAD], source, at, _QUAD) for n in range(_QUAD)]
        for n, column in enumerate(_transpose_quads(rows)):
            into[at + n] = column


def _store(form: BlockFormat, fields: Fields, blocks: Sequence[Ptr]) -> None:
    """Build the blocks a few 32-bit words at a time, and write each lane's words to its own block."""
    pieces, zero, step = _pieces(form, fields), const(i32[len(blocks)], 0), 4 * _QUAD
    for at in range(0, form.block_bytes, step):
        words = [reduce(or_, (bits() << shift for bits, shift in pieces[at // 4 + n]), zero) for n in range(_QUAD)]
        rows = [row.view(i8) for row in _transpose_quads(words)]
        for lane, block in enumerate(blocks):
            first = lane // _QUAD * step
            block[at] = rows[lane % _QUAD].pick(range(first, first + min(step, form.block_bytes - at)))


def _pieces(form: BlockFormat, fields: Fields) -> dict[int, list[tuple[Callable[[], Val], int]]]:
    """For each word of a block, its (bits, shift). The bits are traced only when their word is, to spare registers."""
    pieces: dict[int, list[tuple[Callable[[], Val], int]]] = defaultdict(list)

    def put(byte: int, shift: int, bits: Callable[[], Val]) -> None:
        pieces[byte // 4].append((bits, byte % 4 * 8 + shift))

    def put_field(field: Field, count: int, signed: bool, item: Callable[[int], Val]) -> None:
        def bits(i: int, low: int, width: int) -> Val:
            rest = (item(i) ^ (signed << field_bits(field) - 1)) >> low
            return rest & (1 << width) - 1 if low + width < field_bits(field) else rest

        for n, run in enumerate(field):
            for i in range(count):
                put(*run.place(i), partial(bits, i, field_bits(field[:n]), run.width))

    def half_bits(x: Val) -> Val:
        return x.to(f16).view(i16).to(i32, signed=False)

    n_groups, (d, dmin) = form.block // form.group, fields.unit
    put_field(form.codes, form.block, form.signed_codes, lambda i: fields.codes[i].view(i32))
    put_field(form.scales, n_groups, form.signed_scales, lambda g: fields.scales[g].to(i32) + form.scale_zero)
    put_field(form.minimums, n_groups, False, lambda g: fields.minimums[g].to(i32))
    put(form.d_at, 0, lambda: (d.view(i32) >> 23) + 1 if form.d_is_exponent else half_bits(d))
    if form.dmin_at is not None:
        put(form.dmin_at, 0, lambda: half_bits(-dmin if form.adds_minimum else dmin))
    return pieces
