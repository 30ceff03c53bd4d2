"""Read a tile's weights into vectors, a row in each lane. See `backends/common/tiles.py` for the layout."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from pronk.backends.common.tiles import ROW_MULTIPLE, Part, TileLayout
from pronk.jit import Isa, Ptr, Val, f16, f32, i16, i32, select, widen_bfloat
from pronk.quant.formats import BF16, F16, FloatFormat

ITEM_ROWS = ROW_MULTIPLE  # that one work item of a product covers


def tile_rows(isa: Isa) -> int:
    """As few as fill a vector, so that an item reads as many separate streams as it can."""
    return max(isa.lanes, 8)


def read_floats(form: FloatFormat, tile: Ptr, offset: Val | int, lanes: int) -> Val:
    if form is BF16:
        return widen_bfloat(tile.view(i16).load(offset, lanes))
    return tile.view(f16 if form is F16 else f32).load(offset, lanes).to(f32)


@dataclass(frozen=True)
class BlockRows:
    """`lanes` rows of one block of a tile, from `row` on."""

    layout: TileLayout
    block: Ptr
    row: Val | int
    lanes: int

    def codes(self, strip: Val | int, quad: int) -> Val:
        """Four unsigned codes in the bytes of each lane."""
        words = (self.block + (self.layout.codes_at + strip * self.layout.strip_bytes)).view(i32) + self.row
        parts = self.layout.code_parts(quad)
        return reduce(
            or_, (_move(words.load(part.word * self.layout.rows, self.lanes), part, 0x01010101) for part in parts)
        )

    def factors(self) -> tuple[Val, Val | None]:
        """The block's multipliers of scales and of minimums; the second has the sign with which it is added."""
        form = self.layout.form
        if form.d_is_exponent:
            exponent = self.block.load(self.row, self.lanes).to(i32, signed=False)
            return select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(f32), None
        d = self.block.view(f16).load(self.row, self.lanes).to(f32)
        if form.dmin_at is None:
            return d, None
        dmin = (self.block + self.layout.dmin_at).view(f16).load(self.row, self.lanes).to(f32)
        return d, dmin if form.adds_minimum else -dmin

    def scale_and_addend(self, group: int, factors: tuple[Val, Val | None]) -> tuple[Val, Val | None]:
        """A value of this group is `scale * level + addend`."""
        form, (d, dmin) = self.layout.form, factors
        if not form.scales:
            return factors
        scale = d * (self._step(group, minimum=False) - form.scale_zero).to(f32)
        return scale, None if dmin is None else dmin * self._step(group, minimum=True).to(f32)

    def _step(self, group: int, minimum: bool) -> Val:
        def word(number: int) -> Val:
            words = self.block + (self.layout.steps_at + 4 * self.layout.rows * number)
            stored = i32 if self.layout.step_word_bits(number) == 32 else i16
            return words.view(stored).load(self.row, self.lanes).to(i32, signed=False)

        return reduce(or_, (_move(word(part.word), part, 1) for part in self.layout.step_parts(group, minimum)))


def _move(word: Val, part: Part, repeat: int) -> Val:
    moved = word >> part.shift - part.low if part.shift >= part.low else word << part.low - part.shift
    return moved & repeat * ((1 << part.width) - 1 << part.low)
