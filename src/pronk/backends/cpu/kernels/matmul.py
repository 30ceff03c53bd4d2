"""The matrix product: one kernel for each weight format, for any shape and any number of tokens.

An item is 32 rows, in tiles from far apart in the matrix, as a core reads several streams faster than one. It goes
through the columns a chunk at a time: the first few tokens use the weights as they arrive, and the rest find them
in the cache.
"""

from collections.abc import Sequence

from pronk.backends.cpu.kernels.block_product import BlockProduct, block_product
from pronk.backends.cpu.kernels.dots import Dots
from pronk.backends.cpu.kernels.float_product import FloatProduct, float_product
from pronk.backends.cpu.kernels.inputs import Input
from pronk.backends.cpu.kernels.unpack import ITEM_ROWS, Turn, tile_rows
from pronk.jit import (
    Body,
    Ptr,
    Val,
    Var,
    const,
    current_isa,
    f32,
    i1,
    i8,
    i64,
    kernel,
    loop,
    minimum,
    scratch,
    target,
    when,
    while_,
)  # fmt: skip
from pronk.quant.formats import BlockFormat, FloatFormat

GROUP_WORDS = 3  # which matrix of a stack, its first input row, and its number of rows
_PASS_TOKENS = 288  # whose running sums are kept at once
_LINE = 64

Product = FloatProduct | BlockProduct


def input_for(form: FloatFormat | BlockFormat) -> Input:
    return FloatProduct.input_for(form) if isinstance(form, FloatFormat) else Dots.choose(form, current_isa()).input


@kernel(i8.ptr, i64, i64, i64, i64.ptr, i8.ptr, i64, f32.ptr, f32.ptr, f32.ptr, i64)
def matmul(form: FloatFormat | BlockFormat) -> Body:
    """`out = weights @ inputs + bias + addend`; the last two may be null. Each group has `n_items` items."""

    def body(
        item: Val, weights: Ptr, n_items: Val, n_columns: Val, row_bytes: Val, groups: Ptr,
        inputs: Ptr, capacity: Val, bias: Ptr, addend: Ptr, out: Ptr, stride: Val,
    ) -> None:  # fmt: skip
        product = float_product(form) if isinstance(form, FloatFormat) else block_product(form)
        group, height = groups + item // n_items * GROUP_WORDS, tile_rows(target())
        matrix_top, stop = group[0] * ITEM_ROWS * n_items, group[1] + group[2]
        tops = [(item % n_items + n * n_items) * height for n in range(ITEM_ROWS // height)]
        tiles = [weights + (matrix_top + top) * row_bytes for top in tops]
        sums = scratch(f32, _PASS_TOKENS * ITEM_ROWS)
        with loop(group[1], stop, _PASS_TOKENS) as first:
            n_tokens = minimum(stop - first, _PASS_TOKENS)
            with loop(0, n_tokens) as token:
                sums[token * ITEM_ROWS] = const(f32[ITEM_ROWS], 0)
            _sweep(product, tiles, n_columns, inputs + first * product.input.chunk_bytes, capacity, n_tokens, sums)
            with loop(0, n_tokens) as token:
                for n, top in enumerate(tops):
                    at = (first + token) * stride + top
                    total = Var(sums.load(token * ITEM_ROWS + n * height, height))
                    with when(bias.address != 0):
                        total.v += bias.load(matrix_top + top, height)
                    with when(addend.address != 0):
                        total.v += addend.load(at, height)
                    out[at] = total.v

    return body


def _sweep(
    product: Product, tiles: list[Ptr], n_columns: Val, inputs: Ptr, capacity: Val, n_tokens: Val, sums: Ptr
) -> None:
    """Run over the columns, a chunk at a time."""
    columns, input_bytes = product.input.columns, product.input.chunk_bytes
    n_chunks = (n_columns + columns - 1) // columns

    def begin(chunk: Val) -> Ptr:
        product.begin(
            [tile + chunk * product.chunk_bytes for tile in tiles], minimum(n_columns - chunk * columns, columns)
        )
        return inputs + chunk * capacity * input_bytes

    smaller = (8, 4, 3, 2, 1) if target().family else (1,)  # portable code is long, and slow to compile
    sizes = [product.tile_tokens, *(size for size in smaller if size < product.tile_tokens)]
    leading = 4 if target().family else 1
    many = Var(const(i1, 1))
    for size in sizes:
        with when(n_tokens == size), loop(0, n_chunks) as chunk:
            _multiply(product, begin(chunk), sums, size, Turn.ONLY)
        many.v &= n_tokens != size

    with when(many.v), loop(0, n_chunks) as chunk:
        chunk_inputs, done, ahead = begin(chunk), Var(const(i64, leading)), Var((chunk + 1) * product.chunk_bytes)
        _multiply(product, chunk_inputs, sums, leading, Turn.FIRST)
        for size in sizes:
            with while_(lambda size=size: done.v + size <= n_tokens):  # type: ignore[misc]
                _fetch_some(tiles, ahead, (chunk + 2) * product.chunk_bytes, product.chunk_bytes // 4)
                _multiply(product, chunk_inputs + done.v * input_bytes, sums + done.v * ITEM_ROWS, size, Turn.LATER)
                done.v += size


def _fetch_some(tiles: Sequence[Ptr], ahead: Var, limit: Val, n_bytes: int) -> None:
    """Bring part of the next chunk from memory while this one is multiplied."""
    with loop(ahead.v, minimum(ahead.v + n_bytes, limit), _LINE) as offset:
        for tile in tiles:
            tile.prefetch(offset, level=2)
    ahead.v += n_bytes


def _multiply(product: Product, inputs: Ptr, sums: Ptr, n_tokens: int, turn: Turn) -> None:
    """As many rows at once as the registers hold sums for."""
    rows = range(0, ITEM_ROWS, target().lanes)
    at_once = 1 << max(1, product.vectors_for(n_tokens)).bit_length() - 1
    for first in range(0, len(rows), at_once):
        product.accumulate(
            [inputs + token * product.input.chunk_bytes for token in range(n_tokens)],
            [sums + token * ITEM_ROWS for token in range(n_tokens)],
            rows[first : first + at_once],
            turn,
        )
