"""The inner loops of a product with block-quantized weights: integer dot products, scaled in float32 once a block."""

from collections.abc import Callable, Sequence

from pronk.backends.common.tiles import QUADS, STRIP, TileLayout
from pronk.backends.cpu.kernels.dots import Dots, Method
from pronk.backends.cpu.kernels.primitives import dot_halves
from pronk.backends.cpu.kernels.unpack import ITEM_ROWS, BlockRows, Turn, tile_rows
from pronk.jit import Ptr, Val, Var, const, f32, fma, i16, i32, loop, scratch, target
from pronk.quant.formats import BlockFormat

_TOKENS_TO_PREFETCH = 3  # with fewer, loads come so quickly that the processor's own guesses do better
_BYTES_AHEAD = 2048


class _Cell:
    """Like a `Var`, but in memory: a tile's dot products need the registers more than its running sums do."""

    def __init__(self, at: Ptr) -> None:
        self._at = at

    @property
    def v(self) -> Val:
        return self._at.load(0, target().lanes)

    @v.setter
    def v(self, value: Val) -> None:
        self._at[0] = value


class BlockProduct:
    """What both sizes of block share: a chunk's codes, read in place or from a panel."""

    def __init__(self, form: BlockFormat) -> None:
        isa = target()
        self._form, self._layout, self._lanes = form, TileLayout(form, tile_rows(isa)), isa.lanes
        self._dots = Dots.choose(form, isa)
        self.input = self._dots.input
        self.chunk_bytes = self._layout.rows * form.row_bytes(self.input.columns)
        self._n_dots = isa.registers * 3 // 4 if self._dots.method is Method.QUADS else 8
        self.tile_tokens = self._n_dots // (4 if isa.dot == "sdot" else 2)
        self._panel = scratch(i32, self.input.columns // 4 * ITEM_ROWS)
        self._factors = scratch(f32, self.input.columns // STRIP * 2 * ITEM_ROWS)

    def vectors_for(self, n_tokens: int) -> int:
        return self._n_dots // n_tokens

    def begin(self, tiles: Sequence[Ptr], n_columns: Val) -> None:
        """Start on a chunk of the item's tiles."""
        self._tiles, self._n_strips = tiles, n_columns // STRIP

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int], turn: Turn) -> None:
        """Add the chunk's products for these tokens and these vectors of rows."""
        raise NotImplementedError

    def _block(self, strip: Val | int, row: int) -> BlockRows:
        tile, within = divmod(row, self._layout.rows)
        block = self._tiles[tile] + (strip * self._layout.block_bytes if self._form.block == STRIP else 0)
        return BlockRows(self._layout, block, within, self._lanes)

    def _shared(self, turn: Turn, places: Sequence[Ptr], unpack: Callable[[], Sequence[Val]]) -> Sequence[Val]:
        """What `unpack` gives; on a later turn, as the first left it."""
        if turn is Turn.LATER:
            return [place.load(0, self._lanes) for place in places]
        vectors = unpack()
        for place, vector in zip(places, vectors, strict=True) if turn is Turn.FIRST else ():
            place[0] = vector
        return vectors

    def _dot_run(
        self, records: Sequence[Ptr], strip: Val, run: int, rows: Sequence[int], turn: Turn
    ) -> list[list[Val]]:
        if turn is not Turn.LATER and run == 0 and len(records) >= _TOKENS_TO_PREFETCH:
            self._fetch_ahead(strip, rows)
        within = 0 if self._form.block == STRIP else strip

        def levels(quad: int, vector: int) -> Val:
            place = self._panel + ((strip * QUADS + quad) * ITEM_ROWS + rows[vector])
            block = self._block(strip, rows[vector])
            return self._shared(turn, [place], lambda: [self._dots.levels(block.codes(within, quad))])[0]

        return self._dots.of_run(records, within, run, len(rows), levels)

    def _fetch_ahead(self, strip: Val, rows: Sequence[int]) -> None:
        n_bytes = self.chunk_bytes * STRIP // self.input.columns
        for tile in {row // self._layout.rows for row in rows}:
            for line in range(0, n_bytes, 64):
                self._tiles[tile].prefetch(strip * n_bytes + line + _BYTES_AHEAD, level=2)

    def _factors_of(self, block: Val | int, row: int, turn: Turn) -> Sequence[Val]:
        places = [self._factors + ((2 * block + n) * ITEM_ROWS + row) for n in range(1 + bool(self.input.group))]
        return self._shared(turn, places, self._block(block, row).factors)

    def _fits_registers(self, n_sums: int) -> bool:
        return 2 * n_sums + 4 <= target().registers


class SmallBlockProduct(BlockProduct):
    """Blocks of one strip, each with its own float scale."""

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int], turn: Turn) -> None:
        cells = [[_Cell(token + row) for row in rows] for token in sums]
        in_registers = self._fits_registers(len(sums) * len(rows))
        totals = [[Var(cell.v) if in_registers else cell for cell in token] for token in cells]
        one = self._dots.multiplier(const(i16[2 * self._lanes], 1), 0)
        with loop(0, self._n_strips) as strip:
            records = [token + strip * self.input.block_bytes for token in inputs]
            for run in range(STRIP // self.input.run):
                dots = self._dot_run(records, strip, run, rows, turn)
                for j, row in enumerate(rows):
                    d, *dmin = self._factors_of(strip, row, turn)
                    for record, of_token, total in zip(records, dots, (token[j] for token in totals), strict=True):
                        scale = d * (record + self.input.scale_at).view(f32)[0]
                        value = fma(self._dots.finish(of_token[j], one).to(f32), scale, total.v)
                        if dmin and run == 0:
                            value = fma(dmin[0], (record + self.input.sums_at).view(f32)[0], value)
                        total.v = value
        for own_cells, own_totals in zip(cells, totals, strict=True) if in_registers else ():
            for cell, total in zip(own_cells, own_totals, strict=True):
                cell.v = total.v


class LargeBlockProduct(BlockProduct):
    """Blocks of a whole chunk, whose groups have integer scales and minimums. These are applied in integers."""

    def __init__(self, form: BlockFormat) -> None:
        super().__init__(form)
        self._n_groups = form.block // form.group
        self._multipliers = scratch(i32, self._n_groups * ITEM_ROWS)
        self._minimums = scratch(i32, self._n_groups // 2 * ITEM_ROWS)
        self._wholes = scratch(i32, self.tile_tokens * ITEM_ROWS)

    def begin(self, tiles: Sequence[Ptr], n_columns: Val) -> None:
        super().begin(tiles, n_columns)
        for row in range(0, ITEM_ROWS, self._lanes):
            block = self._block(0, row)
            for pair in range(self._n_groups // 2):
                steps = block.step_pair(pair, minimum=False)
                for half in range(2):
                    self._multipliers[(2 * pair + half) * ITEM_ROWS + row] = self._dots.multiplier(steps, half)
                if self.input.group:
                    self._minimums[pair * ITEM_ROWS + row] = block.step_pair(pair, minimum=True).view(i32)

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int], turn: Turn) -> None:
        zero, in_registers = const(i32[self._lanes], 0), self._fits_registers(len(sums) * len(rows))
        wholes = [
            [Var(zero) if in_registers else _Cell(self._wholes + (n * ITEM_ROWS + row)) for row in rows]
            for n in range(len(sums))
        ]
        for token in wholes:
            for whole in token:
                whole.v = zero
        with loop(0, self._form.block // STRIP) as strip:
            for run in range(STRIP // self.input.run):
                dots = self._dot_run(inputs, strip, run, rows, turn)
                group = strip * (STRIP // self._form.group) + run * self.input.run // self._form.group
                for j, row in enumerate(rows):
                    multiplier = self._multipliers.load(group * ITEM_ROWS + row, self._lanes)
                    for token, of_token in zip(wholes, dots, strict=True):
                        token[j].v += self._dots.finish(of_token[j], multiplier)
        for j, row in enumerate(rows):
            d, *dmin = self._factors_of(0, row, turn)
            for record, token, total in zip(inputs, wholes, sums, strict=True):
                value = d * token[j].v.to(f32)
                if dmin:
                    value = fma(dmin[0], self._sum_minimums(record, row).to(f32), value)
                total[row] = fma(value, (record + self.input.scale_at).view(f32)[0], total.load(row, self._lanes))

    def _sum_minimums(self, record: Ptr, row: int) -> Val:
        total = const(i32[self._lanes], 0)
        for pair in range(self._n_groups // 2):
            two_sums = const(total.type, (record + self.input.sums_at).view(i32)[pair])
            total += dot_halves(self._minimums.load(pair * ITEM_ROWS + row, self._lanes), two_sums)
        return total


def block_product(form: BlockFormat) -> BlockProduct:
    return SmallBlockProduct(form) if form.block == STRIP else LargeBlockProduct(form)
