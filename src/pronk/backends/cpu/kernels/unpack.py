"""Read a tile's weights into vectors, a row in each lane. See `backends/common/tiles.py` for the layout."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from operator import or_

from pronk.backends.common.tiles import ROW_MULTIPLE, Part, TileLayout
from pronk.jit import Isa, Ptr, Val, const, f16, f32, i8, i16, i32, select, widen_bfloat
from pronk.quant.formats import BF16, F16, FloatFormat

ITEM_ROWS = ROW_MULTIPLE  # that one work item of a product covers


class Turn(Enum):
    """Which use of a chunk of weights this is. The first of several may leave it unpacked for the later ones."""

    ONLY = auto()
    FIRST = auto()
    LATER = auto()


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

    def factors(self) -> list[Val]:
        """The block's multiplier of scales and, if it has minimums, of those, with the sign that adds them."""
        form = self.layout.form
        if form.d_is_exponent:
            exponent = self.block.load(self.row, self.lanes).to(i32, signed=False)
            return [select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(f32)]
        d = self.block.view(f16).load(self.row, self.lanes).to(f32)
        if form.dmin_at is None:
            return [d]
        dmin = (self.block + self.layout.dmin_at).view(f16).load(self.row, self.lanes).to(f32)
        return [d, dmin if form.adds_minimum else -dmin]

    def step_pair(self, pair: int, minimum: bool) -> Val:
        """The integer scales, or minimums, of groups 2 * pair and 2 * pair + 1, in each lane's two 16-bit halves."""
        form = self.layout.form
        if not form.scales:
            return const(i16[2 * self.lanes], 1)

        def word(number: int) -> Val:
            words = self.block + (self.layout.steps_at + 4 * self.layout.rows * number)
            stored = i16 if self.layout.step_word_bits(number) == 32 else i8
            return words.view(stored).load(2 * self.row, 2 * self.lanes).to(i16, signed=False)

        steps = reduce(or_, (_move(word(part.word), part, 1) for part in self.layout.step_parts(2 * pair, minimum)))
        return steps if minimum else steps - form.scale_zero


def _move(word: Val, part: Part, repeat: int) -> Val:
    moved = word >> part.shift - part.low if part.shift >= part.low else word << part.low - part.shift
    return moved & repeat * ((1 << part.width) - 1 << part.low)
