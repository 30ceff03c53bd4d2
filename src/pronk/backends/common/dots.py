"""Dot products of plain float32 rows, for the small matrices that are used as they are, with no packing."""

from collections.abc import Sequence
from operator import add

from pronk.jit import Ptr, Val, Var, across, const, f32, fma, spans, target


def dots(lefts: Sequence[Ptr], rights: Sequence[Ptr], width: int) -> list[list[Val]]:
    """Each left row times each right row. A product's bits do not depend on which others are taken with it."""
    lanes = target().lanes
    sums = [[Var(const(f32[lanes], 0)) for _ in rights] for _ in lefts]
    for at, n in spans(width, lanes):
        held = [left.load(at, n).padded(lanes) for left in lefts]
        for j, right in enumerate(rights):
            streamed = right.load(at, n).padded(lanes)
            for row, left in zip(sums, held, strict=True):
                row[j].v = fma(left, streamed, row[j].v)
    return [[across(add, total.v) for total in row] for row in sums]
