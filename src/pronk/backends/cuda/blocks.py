"""How a product is cut into programs for a card. The sizes come from arithmetic and from the compiler, not timings."""

from dataclasses import dataclass

from pronk.backends.common.gpu.kernels import TILE_ROWS, Product, ceil_div, power_of_two
from pronk.backends.common.tiles import STRIP
from pronk.quant.formats import F32, BlockFormat, WeightFormat

SMALLEST_DOT = 16
_ROOM_FOR_TWO = 112 << 10  # shared memory with which two programs fit a multiprocessor of Hopper


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90
    n_multiprocessors: int
    shared_bytes: int  # that one program may have
    l2_bytes: int
    overlaps: bool  # a kernel may start while the one before it runs


H100 = Chip(90, 132, 227 << 10, 50 << 20, overlaps=True)


@dataclass(frozen=True)
class Blocks:
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int = 1
    shares: int = 1
    ahead: int = 0
    registers: int | None = None  # of a thread


def product_blocks(kernel: Product, n_rows: int, input_bytes: int, chip: Chip) -> Blocks:
    return _many_rows(kernel, n_rows, input_bytes, chip) if kernel.tiled else _one_row(kernel, chip)


def _n_blocks(kernel: Product, rows: int) -> int:
    return sum(ceil_div(slab.n_rows, rows) for slab in kernel.slabs[: 1 if kernel.gated else None])


def _one_row(kernel: Product, chip: Chip) -> Blocks:
    """In each turn a thread takes a strip, or four loads of floats."""
    per_warp = 256 if any(isinstance(slab.format, BlockFormat) for slab in kernel.slabs) else 64
    warps = min(8, power_of_two(ceil_div(kernel.slabs[0].n_columns, per_warp)))
    turns_ahead = 2 if _n_blocks(kernel, TILE_ROWS) <= 2 * chip.n_multiprocessors else 1
    if chip.l2_bytes < chip.n_multiprocessors << 18:  # as on RTX 30 cards: it would be evicted before its turn
        turns_ahead = 0
    # Left to itself, the assembler saves registers by putting off each load until the one before has been used.
    registers = 128 if kernel.gated or kernel.norm else 80
    return Blocks(1, TILE_ROWS, warps * per_warp, warps, ahead=turns_ahead * warps * per_warp, registers=registers)


def _many_rows(kernel: Product, n_rows: int, input_bytes: int, chip: Chip) -> Blocks:
    formats, sides = [slab.format for slab in kernel.slabs[: 1 + kernel.gated]], 1 + kernel.gated
    quantized = any(isinstance(form, BlockFormat) for form in formats)
    tokens = min(128, max(SMALLEST_DOT, power_of_two(n_rows // max(kernel.n_experts, 1))))

    def n_programs(tokens: int, rows: int) -> int:
        return ceil_div(n_rows, tokens) * _n_blocks(kernel, rows)

    if F32 in formats:
        return Blocks(min(tokens, 64), 64 // sides, 32, 4, 2)
    if tokens <= 32:  # bound by memory: narrow blocks, so that there are many
        rows, warps = 32 // sides, 8 if tokens == SMALLEST_DOT and chip.shared_bytes > _ROOM_FOR_TWO else 4
        shares, columns = warps, 64 * warps if quantized else 256
    else:
        widest = 128 if chip.capability == 90 else 128 // sides  # elsewhere the operands take registers too
        shapes = [(tokens, widest), (tokens, 64), (64, 64), (64, 32)][2 * (input_bytes == 4) :]
        tokens, rows = next((each for each in shapes if n_programs(*each) >= 0.9 * chip.n_multiprocessors), shapes[-1])
        shares, warps = 1, 8 if tokens == 128 else 4
        columns = max(64, 32 * warps * STRIP // rows) if quantized or rows == 32 else 64  # a strip for each thread

    stage_bytes = columns * (tokens * input_bytes + sum(rows * _staged_bits(form) // 8 for form in formats))
    decoded_bytes = quantized * 2 * sides * rows * columns
    room = chip.shared_bytes - decoded_bytes
    could_pair = n_programs(tokens, rows) > chip.n_multiprocessors and tokens * rows * sides <= 128 * 128
    if could_pair and decoded_bytes + 3 * stage_bytes <= _ROOM_FOR_TWO:
        room = min(room, _ROOM_FOR_TWO - decoded_bytes)
    return Blocks(tokens, rows, columns, warps, max(2, min(6 if tokens == 64 else 4, room // stage_bytes)), shares)


def _staged_bits(form: WeightFormat) -> int:
    """For each weight. A strip's codes come with up to four words of scales."""
    return form.bits + (4 if form.scales else 2) if isinstance(form, BlockFormat) else int(form.bits_per_value)
