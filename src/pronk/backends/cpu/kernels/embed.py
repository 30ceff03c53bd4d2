"""Read single rows out of tiles, so that a tied embedding is stored once."""

from pronk.backends.common.tiles import FIXED16, FIXED_COLUMNS, QUADS, STRIP, TileLayout, packed_row_bytes
from pronk.backends.cpu.kernels.unpack import BlockRows, read_floats, tile_rows
from pronk.jit import Body, Ptr, Val, const, f32, i8, i16, i32, i64, kernel, loop, scratch, target
from pronk.quant.formats import BlockFormat, FloatFormat


@kernel(i8.ptr, i32.ptr, f32, f32.ptr, i64)
def embed(form: FloatFormat | BlockFormat, width: int) -> Body:
    """An item is a token."""
    rows = tile_rows(target())

    def body(item: Val, table: Ptr, tokens: Ptr, factor: Val, out: Ptr, stride: Val) -> None:
        token, out = tokens[item].to(i64), out + item * stride
        tile, row = table + token // rows * (rows * packed_row_bytes(form, width)), token % rows
        if form is FIXED16:
            with loop(0, width // 2) as pair:
                words, chunk = tile.view(i32) + row, 2 * pair // FIXED_COLUMNS
                unit = words.view(f32)[chunk * (FIXED_COLUMNS // 2 + 1) * rows]
                out[2 * pair] = words.load((pair + chunk + 1) * rows, 1).view(i16).to(f32) * unit * factor
        elif isinstance(form, FloatFormat):
            with loop(0, width) as column:
                out[column] = read_floats(form, tile, column * rows + row, 1) * factor
        else:
            _decode_row(TileLayout(form, rows), tile, row, width, factor, out)

    return body


def _decode_row(layout: TileLayout, tile: Ptr, row: Val, width: int, factor: Val, out: Ptr) -> None:
    form = layout.form
    codes, table = scratch(i8, form.block), scratch(i8, 16)
    if form.table:
        table[0] = const(i8, form.table)
    with loop(0, width // form.block) as index:
        block = BlockRows(layout, tile + index * layout.block_bytes, row, 1)
        with loop(0, form.block // STRIP) as strip:
            for quad in range(QUADS):
                codes.view(i32)[strip * QUADS + quad] = block.codes(strip, quad)
        with loop(0, form.block) as at:
            codes[at] = table[codes[at]] if form.table else codes[at] - form.zero
        d, *dmin = block.factors()
        for group in range(form.block // form.group):
            pair, half = divmod(group, 2)
            scale = d[0] * block.step_pair(pair, minimum=False)[half].to(f32)
            values = codes.load(group * form.group, form.group).to(f32) * scale
            if dmin:
                values += dmin[0][0] * block.step_pair(pair, minimum=True)[half].to(f32)
            out[index * form.block + group * form.group] = values * factor
