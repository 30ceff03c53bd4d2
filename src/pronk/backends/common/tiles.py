"""How a matrix is laid out for kernels: in tiles of 8, 16 or 32 rows, with the rows across the lanes.

A vector then holds the same few columns of many rows. No sum is ever horizontal, a block's scales are one
vector, and one layout serves one token or hundreds. Rows are padded with zeros to a multiple of 32.

A float tile is [columns, rows], with the columns padded to a multiple of 8. In `FIXED16` it is, for each 256 of those
columns, [rows] float32 powers of two and then the [pairs of columns, rows, 2] 16-bit integers that they multiply.

A block format's tile is, for each of its blocks, in no more bytes than the file uses:

    d       [rows] float16, or one byte each if it is an exponent
    dmin    [rows] float16, if the format has it
    steps   [words, rows] uint32 (the last may be uint16): the groups' scales and minimums; see `step_parts`
    codes   [strips of 32 columns, bits, rows] uint32: see `TileLayout.code_parts`
"""

from dataclasses import dataclass
from typing import NamedTuple

from pronk.quant.formats import BlockFormat, FloatFormat, WeightFormat, field_bits

ROW_MULTIPLE = 32
STRIP = 32  # columns
QUADS = STRIP // 4
FLOAT_COLUMNS = 8

FIXED16 = FloatFormat("FIXED16", -1, block=2, block_bytes=4)  # what bfloat16 becomes where integers are faster
FIXED_COLUMNS = 256
# Integers of this Euclidean length fit 16 bits after rounding, and two such have a 32-bit dot product.
LONGEST = 32700.0


class Part(NamedTuple):
    """`width` bits at `shift` in a row's word number `word`; they are bits `low` and up of the value."""

    word: int
    shift: int
    width: int
    low: int


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded_rows(n_rows: int) -> int:
    return round_up(n_rows, ROW_MULTIPLE)


def packed_row_bytes(form: WeightFormat, n_columns: int) -> int:
    if not isinstance(form, FloatFormat):
        return form.row_bytes(n_columns)
    n_units = -(-n_columns // FIXED_COLUMNS) if form is FIXED16 else 0
    return form.row_bytes(round_up(n_columns, FLOAT_COLUMNS)) + 4 * n_units


def matrix_bytes(form: WeightFormat, n_rows: int, n_columns: int) -> int:
    return padded_rows(n_rows) * packed_row_bytes(form, n_columns)


@dataclass(frozen=True)
class TileLayout:
    """Byte offsets within one block of one tile."""

    form: BlockFormat
    rows: int

    @property
    def dmin_at(self) -> int:
        return self.rows * (1 if self.form.d_is_exponent else 2)

    @property
    def steps_at(self) -> int:
        return self.dmin_at + (0 if self.form.dmin_at is None else 2 * self.rows)

    @property
    def step_bits(self) -> int:
        """For each row."""
        return self.form.block // self.form.group * field_bits(self.form.scales + self.form.minimums)

    @property
    def codes_at(self) -> int:
        return self.steps_at + self.rows * self.step_bits // 8

    @property
    def strip_bytes(self) -> int:
        return 4 * self.rows * self.form.bits

    @property
    def block_bytes(self) -> int:
        return self.rows * self.form.block_bytes

    def step_word_bits(self, word: int) -> int:
        return min(32, self.step_bits - 32 * word)

    def step_parts(self, group: int, minimum: bool) -> list[Part]:
        """Where a group's unsigned scale or minimum is.

        Even groups are packed along the low halves of the words and odd ones along the high halves, so that one
        shift and mask extracts a pair.
        """
        scale_bits, minimum_bits = field_bits(self.form.scales), field_bits(self.form.minimums)
        word, shift = divmod(group // 2 * (scale_bits + minimum_bits) + scale_bits * minimum, 16)
        width = minimum_bits if minimum else scale_bits
        fits = min(width, 16 - shift)
        parts = [Part(word, shift, fits, 0), Part(word + 1, 0, width - fits, fits)][: 1 + (fits < width)]
        return [part._replace(shift=part.shift + group % 2 * self.step_word_bits(part.word) // 2) for part in parts]

    def code_parts(self, quad: int) -> list[Part]:
        """Where the unsigned codes of a strip's columns 4 * quad onwards are: one in each of a word's four bytes."""
        parts, low = [], 0
        for width in (8, 4, 2, 1):
            if self.form.bits & width:
                word, shift = divmod(quad * width, 8)
                parts.append(Part(low + word, shift, width, low))
                low += width
        return parts
