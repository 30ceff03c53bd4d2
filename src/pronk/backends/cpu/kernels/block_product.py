"""The inner loops of a product with block-quantized weights, generated from the format's description.

For each group of 16 or 32 columns: an exact integer dot product with 8-bit inputs, then one float32 multiply-add.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pronk.backends.common.tiles import QUADS, STRIP, TileLayout
from pronk.backends.cpu.kernels.inputs import ByteInput
from pronk.backends.cpu.kernels.primitives import add_pairs, dot_pairs, dot_quads, look_up
from pronk.backends.cpu.kernels.unpack import ITEM_ROWS, BlockRows, tile_rows
from pronk.jit import Isa, Ptr, Val, const, f32, fma, i16, i32, loop, pin, scratch, target
from pronk.quant.formats import BlockFormat


import os

X = eval(os.environ.get("X", "{}"))


@dataclass(frozen=True)
class Arithmetic:
    """How a format's levels are fed to an instruction set's byte multiplier."""

    input: ByteInput
    lift: int  # added to each level to make the byte that is multiplied
    centre: int  # taken from each level, and given back through the group's addend
    in_nibbles: bool  # the byte is multiplied as two halves

    @staticmethod
    def choose(form: BlockFormat, isa: Isa) -> "Arithmetic":
        low, high = min(form.levels), max(form.levels)
        in_pairs, is_wide = isa.dot in ("pairs", "plain"), high - low > 127
        lift = (0 if isa.dot == "sdot" else 128) if is_wide else -low
        # Pairs are summed in 16 bits, which may wrap on the way so long as the true sum of half a group fits.
        overflows = in_pairs and not is_wide and max(high, -low) * 127 * form.group // 2 >= 1 << 15
        centre = (high + 1) // 2 if overflows else 0
        in_nibbles = in_pairs and is_wide
        offset = (lift + centre) // (16 if in_nibbles else 1)
        return Arithmetic(ByteInput(form.group, offset, in_pairs, form.dmin_at is not None), lift, centre, in_nibbles)


class BlockProduct:
    def __init__(self, form: BlockFormat) -> None:
        isa = target()
        self._form, self._layout, self._lanes = form, TileLayout(form, tile_rows(isa)), isa.lanes
        self._arithmetic = Arithmetic.choose(form, isa)
        self._n_planes = 1 + self._arithmetic.in_nibbles
        self._groups = STRIP // form.group  # in a strip
        self.input = self._arithmetic.input
        n_strips = self.input.columns // STRIP
        self._panel = scratch(i32, n_strips * QUADS * self._n_planes * ITEM_ROWS)
        self._scales = scratch(f32, n_strips * self._groups * 2 * ITEM_ROWS)
        self.chunk_bytes = self._layout.rows * form.row_bytes(self.input.columns)
        self._n_dots = X.get("n", 8) if self.input.in_pairs else isa.registers * 3 // 4
        self.tile_tokens = self._n_dots // (4 if isa.lanes == 4 and isa.registers == 32 else 2)
        self.direct_tokens = X.get("d", 4)

    def vectors_for(self, n_tokens: int) -> int:
        return self._n_dots // self._n_planes // n_tokens

    def begin(self, tiles: Sequence[Ptr], n_columns: Val, staged: bool) -> None:
        """Start on a chunk of the item's tiles. If `staged`, it is unpacked once for the many tokens that follow."""
        self._tiles, self._n_strips, self._staged = tiles, n_columns // STRIP, False
        if self._form.block > STRIP:
            self._stage_scales_of_whole_block()
        if staged:
            with loop(0, self._n_strips) as strip:
                for row in range(0, ITEM_ROWS, self._lanes):
                    if self._form.block == STRIP:
                        self._stage_scales(strip, row, self._scale_and_addend(strip, 0, row))
                    for quad in range(QUADS):
                        for plane, operand in enumerate(self._operands(strip, quad, row)):
                            self._panel[self._panel_offset(strip, quad, plane, row)] = operand
            self._staged = True

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int]) -> None:
        """Add the chunk's products for these tokens and these vectors of rows."""
        with loop(0, self._n_strips) as strip:
            records = [token + strip * self.input.strip_bytes for token in inputs]
            for group in range(self._groups):
                dots = self._dot_group(records, strip, group, rows)
                for j, row in enumerate(rows):
                    scale, addend = self._scale_and_addend(strip, group, row)
                    for record, token, of_token in zip(records, sums, dots, strict=True):
                        both_scales = scale * (record + self.input.scale_at).view(f32)[0]
                        dot = self._finish(of_token[j * self._n_planes :])
                        total = fma(dot.to(f32), both_scales, token.load(row, self._lanes))
                        if addend is not None:
                            total = fma(addend, (record + self.input.sum_at(group)).view(f32)[0], total)
                        token[row] = total

    def _dot_group(self, records: list[Ptr], strip: Val, group: int, rows: Sequence[int]) -> list[list[Val]]:
        """Running dot products for each token: each vector of rows in turn, plane by plane."""
        zero = const(i32[self._lanes], 0)

        def word(record: Ptr, at: int) -> Val:
            return const(zero.type, (record + at).view(i32)[0])

        starts = [word(record, self.input.start_at(group)) if self.input.offset else zero for record in records]
        dots = [[start, zero][: self._n_planes] * len(rows) for start in starts]
        quads = QUADS // self._groups
        for quad in range(group * quads, (group + 1) * quads):
            operands = [plane for row in rows for plane in self._operands(strip, quad, row)]
            for record, of_token in zip(records, dots, strict=True):
                four = word(record, 4 * quad)
                of_token[:] = self._add_dots(of_token, operands, four)
        return dots

    def _add_dots(self, dots: list[Val], operands: list[Val], four: Val) -> list[Val]:
        if not self.input.in_pairs:
            return [pin(dot_quads(dot, weights, four)) for dot, weights in zip(dots, operands, strict=True)]
        if X.get("ma"):
            return [pin(dot.view(i16) + dot_pairs(weights, four)) for dot, weights in zip(dots, operands, strict=True)]
        added = []
        for first in range(0, len(dots), 2):  # two multiplies, then their two adds, spread best over the ports
            products = [pin(dot_pairs(weights, four)) for weights in operands[first : first + 2]]
            added += [pin(dot.view(i16) + product) for dot, product in zip(dots[first:], products, strict=False)]
        return added

    def _finish(self, planes: list[Val]) -> Val:
        if self._arithmetic.in_nibbles:
            return add_pairs(planes[0], 16) + add_pairs(planes[1], 1)
        return add_pairs(planes[0], 1) if self.input.in_pairs else planes[0]

    def _rows(self, strip: Val | int, row: int) -> BlockRows:
        tile, within = divmod(row, self._layout.rows)
        block = self._tiles[tile] + (strip * self._layout.block_bytes if self._form.block == STRIP else 0)
        return BlockRows(self._layout, block, within, self._lanes)

    def _panel_offset(self, strip: Val, quad: int, plane: int, row: int) -> Val:
        return strip * (QUADS * self._n_planes * ITEM_ROWS) + ((quad * self._n_planes + plane) * ITEM_ROWS + row)

    def _operands(self, strip: Val, quad: int, row: int) -> list[Val]:
        """The bytes to multiply: one vector, or the high and the low nibbles."""
        if self._staged:
            return [
                self._panel.load(self._panel_offset(strip, quad, n, row), self._lanes) for n in range(self._n_planes)
            ]
        form, how = self._form, self._arithmetic
        codes = self._rows(strip, row).codes(0 if form.block == STRIP else strip, quad)
        if form.table:
            lifted = [level + how.lift for level in form.table]
            tables = [[x >> 4 for x in lifted], [x & 15 for x in lifted]] if how.in_nibbles else [lifted]
            return [look_up(table, codes) for table in tables]
        if how.in_nibbles:
            return [codes >> 4 & 0x0F0F0F0F, codes & 0x0F0F0F0F]
        return [codes if how.lift == form.zero else codes ^ 0x80808080]

    def _scale_and_addend(self, strip: Val, group: int, row: int) -> tuple[Val, Val | None]:
        if not self._staged and self._form.block == STRIP:
            return self._recentre(*self._rows(strip, row).factors())
        staged = self._scales + ((strip * self._groups + group) * 2 * ITEM_ROWS + row)
        return staged.load(0, self._lanes), staged.load(ITEM_ROWS, self._lanes) if self.input.has_sums else None

    def _recentre(self, scale: Val, addend: Val | None) -> tuple[Val, Val | None]:
        if addend is None or not self._arithmetic.centre:
            return scale, addend
        return scale, fma(scale, self._arithmetic.centre, addend)

    def _stage_scales(self, group: Val | int, row: int, both: tuple[Val, Val | None]) -> None:
        for n, vector in enumerate(both):
            if vector is not None:
                self._scales[(group * 2 + n) * ITEM_ROWS + row] = vector

    def _stage_scales_of_whole_block(self) -> None:
        for row in range(0, ITEM_ROWS, self._lanes):
            rows = self._rows(0, row)
            factors = rows.factors()
            for group in range(self._form.block // self._form.group):
                self._stage_scales(group, row, self._recentre(*rows.scale_and_addend(group, factors)))
