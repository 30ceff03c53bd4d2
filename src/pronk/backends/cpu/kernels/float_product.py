"""The inner loops of a product with float weights, as they are or in fixed point."""

from collections.abc import Sequence

from pronk.backends.common.tiles import FIXED16, FLOAT_COLUMNS, packed_row_bytes
from pronk.backends.cpu.kernels.inputs import FixedInput, FloatInput
from pronk.backends.cpu.kernels.outer_product import add_outer_product, sum_registers
from pronk.backends.cpu.kernels.primitives import add_halves
from pronk.backends.cpu.kernels.unpack import Turn, read_floats, tile_rows
from pronk.jit import Ptr, Val, Var, const, f32, fma, i32, loop, target
from pronk.quant.formats import FloatFormat

_UNROLL = 4


class FloatProduct:
    """Widening a weight is so cheap that every tile of tokens does it again."""

    @staticmethod
    def input_for(form: FloatFormat) -> FloatInput | FixedInput:
        return FixedInput() if form is FIXED16 else FloatInput()

    def __init__(self, form: FloatFormat) -> None:
        self._form, self._lanes, self._tile_rows = form, target().lanes, tile_rows(target())
        self.input = self.input_for(form)
        self.chunk_bytes = self._tile_rows * packed_row_bytes(form, self.input.columns)
        self.tile_tokens = 6 if self._lanes < 16 else 12

    def vectors_for(self, n_tokens: int) -> int:
        return sum_registers() // n_tokens

    def begin(self, tiles: Sequence[Ptr], n_columns: Val) -> None:
        """Start on a chunk of the item's tiles."""
        self._tiles, self._n_columns = tiles, (n_columns + FLOAT_COLUMNS - 1) & -FLOAT_COLUMNS

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int], turn: Turn) -> None:
        """Add the chunk's products for these tokens and these vectors of rows."""
        totals = [[Var(token.load(row, self._lanes)) for row in rows] for token in sums]
        with loop(0, self._n_columns, _UNROLL) as first:
            for step in range(_UNROLL):
                self._add_column(totals, inputs, rows, first + step)
        for token, of_token in zip(sums, totals, strict=True):
            for row, total in zip(rows, of_token, strict=True):
                token[row] = total.v

    def _add_column(self, totals: list[list[Var]], inputs: Sequence[Ptr], rows: Sequence[int], column: Val) -> None:
        def weights(vector: int) -> Val:
            tile, within = divmod(rows[vector], self._tile_rows)
            return read_floats(self._form, self._tiles[tile], column * self._tile_rows + within, self._lanes)

        add_outer_product(
            totals,
            lambda token: inputs[token].view(f32)[column],
            weights,
        )


class FixedProduct(FloatProduct):
    """A chunk is summed exactly, in integers, and then scaled."""

    def accumulate(self, inputs: Sequence[Ptr], sums: Sequence[Ptr], rows: Sequence[int], turn: Turn) -> None:
        lanes, height, n_pairs = self._lanes, self._tile_rows, self.input.columns // 2
        units = [self._tiles[row // height].view(f32) + row % height for row in rows]
        dots = [[Var(const(i32[lanes], 0)) for _ in rows] for _ in sums]
        with loop(0, self._n_columns // 2, _UNROLL) as first:
            for pair in (first + step for step in range(_UNROLL)):
                add_outer_product(
                    dots,
                    lambda token: inputs[token].view(i32)[pair],  # noqa: B023
                    lambda vector: units[vector].view(i32).load((pair + 1) * height, lanes),  # noqa: B023
                    add_halves,
                )
        for record, token, of_token in zip(inputs, sums, dots, strict=True):
            for row, unit, dot in zip(rows, units, of_token, strict=True):
                scale = unit.load(0, lanes) * record.view(f32)[n_pairs]
                token[row] = fma(dot.v.to(f32), scale, token.load(row, lanes))


def float_product(form: FloatFormat) -> FloatProduct:
    return FixedProduct(form) if form is FIXED16 else FloatProduct(form)
