"""Read a stored block's fields inside a kernel, from the format's description."""

from collections.abc import Sequence

from pronk.jit import Ptr, Val, const, i8, i16, select
from pronk.quant.formats import Field, Run, field_bits


def read_field(block: Ptr, field: Field, items: Sequence[int], signed: bool = False) -> Val:
    """These items as unsigned bytes, one per lane. Only bytes of the block itself are touched."""
    total, low = const(i8[len(items)], 0), 0
    for run in field:
        total |= _read_run(block.view(i8), run, items) << low
        low += run.width
    return total ^ (1 << field_bits(field) - 1) if signed else total


def _read_run(block: Ptr, run: Run, items: Sequence[int]) -> Val:
    places, shifts = zip(*map(run.place, items), strict=True)
    first = min(places)
    stored = block.load(first, max(places) - first + 1).pick(place - first for place in places)
    if run.width == 1:  # a test against a mask needs no shift that differs by lane
        return select((stored & const(i8, [1 << shift for shift in shifts])) != 0, const(stored.type, 1), 0)
    if len(items) % 2 or shifts[::2] != shifts[1::2]:
        return stored >> const(i8, shifts) & (1 << run.width) - 1
    return (stored.view(i16) >> const(i16, shifts[::2])).view(i8) & (1 << run.width) - 1  # x86 cannot shift bytes
