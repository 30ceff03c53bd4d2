"""The few instructions that differ between instruction sets. Every other line of every kernel is shared."""

from collections.abc import Sequence

from pronk.jit import Val, const, i8, i16, i32, intrinsic, pin, select, target


def dot_quads(total: Val, weights: Val, inputs: Val) -> Val:
    """Add to each 32-bit lane the dot product of its four bytes. Weights are unsigned on x86, signed on ARM."""
    isa = target()
    name = "aarch64.neon.sdot.v4i32.v16i8" if isa.dot == "sdot" else f"x86.avx512.vpdpbusd.{32 * isa.lanes}"
    return intrinsic("llvm." + name, total.type, total, weights.view(i8), inputs.view(i8))


def dot_pairs(weights: Val, inputs: Val) -> Val:
    """In each 16-bit lane, the dot product of its two bytes, unsigned by signed. It must fit."""
    if target().dot == "pairs":
        return intrinsic("llvm.x86.avx2.pmadd.ub.sw", i16[16], weights.view(i8), inputs.view(i8))
    w, x = weights.view(i16), inputs.view(i16)
    return (w & 0xFF) * (x << 8).shift_signed(8) + (w >> 8) * x.shift_signed(8)


def dot_halves(x: Val, y: Val) -> Val:
    """In each 32-bit lane, the dot product of its two signed 16-bit halves."""
    isa, x, y = target(), x.view(i16), y.view(i16)
    if isa.family == "x86" and x.lanes == 2 * isa.lanes:
        name = "llvm.x86.avx2.pmadd.wd" if isa.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return intrinsic(name, i32[isa.lanes], x, y)
    products = x.to(i32) * y.to(i32)
    return products.pick(range(0, x.lanes, 2)) + products.pick(range(1, x.lanes, 2))


def add_halves(x: Val, y: Val, total: Val) -> Val:
    """`total + dot_halves(x, y)`, which is one instruction with VNNI."""
    total += dot_halves(x, y)
    return pin(total) if total.lanes == target().lanes else total


def look_up(table: Sequence[int], codes: Val) -> Val:
    """Replace each byte, which is below 16, with its entry in the table."""
    isa, indices = target(), codes.view(i8)
    if not isa.family:
        entries = [const(indices.type, entry) for entry in table]
        for bit in (1, 2, 4, 8):
            is_odd = (indices & bit) != 0
            entries = [select(is_odd, odd, even) for even, odd in zip(entries[::2], entries[1::2], strict=True)]
        return entries[0].view(i32)
    name = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[isa.lanes]
    return intrinsic("llvm." + name, indices.type, const(i8, [*table] * (isa.lanes // 4)), indices).view(i32)
