"""The search for the grid, `scale * level - offset`, that best fits a group of values. All of it is traced.

Each lane holds a group of its own, so nothing is summed across lanes. The search tries many grids, rounds the values
to each, moves the grid to its least-squares place for those levels, and keeps the one with the least weighted error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import NamedTuple

from pronk.jit import Ptr, Val, Var, const, f32, fma, i16, i32, loop, maximum, minimum, rint, scratch, select

_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding this leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class Vectors:
    """An array in scratch whose items are vectors of `width` floats."""

    start: Ptr
    width: int

    @staticmethod
    def allocate(count: int, width: int) -> Vectors:
        return Vectors(scratch(f32, count * width), width)

    def __add__(self, index: Val | int) -> Vectors:
        return Vectors(self.start + index * self.width, self.width)

    def __getitem__(self, index: Val | int) -> Val:
        return self.start.load(index * self.width, self.width)

    def __setitem__(self, index: Val | int, value: Val) -> None:
        self.start[index * self.width] = value


class Grid(NamedTuple):
    scale: Val
    offset: Val


class Best:
    """In each lane, the grid with the least error so far. An error of NaN never wins."""

    def __init__(self, first: Grid) -> None:
        self._kept = [Var(x) for x in (const(first.scale.type, inf), *first)]

    def offer(self, error: Val, grid: Grid) -> None:
        is_better = error < self._kept[0].v
        for kept, value in zip(self._kept, (error, *grid), strict=True):
            kept.v = select(is_better, value, kept.v)

    @property
    def grid(self) -> Grid:
        return Grid(self._kept[1].v, self._kept[2].v)


def reciprocal(x: Val) -> Val:
    return select(abs(x) > 1e-30, 1.0 / x, 0.0)


def clamp(x: Val, low: float, high: float) -> Val:
    return minimum(maximum(x, low), high)


@dataclass(frozen=True)
class Levels:
    """The integers that a grid multiplies: all from `bottom` to `top`, or only those in `table`."""

    bottom: int
    top: int
    zero: int = 0  # the code of level 0, without a table
    table: tuple[int, ...] = ()
    has_offset: bool = False
    offset_is_positive: bool = False

    @property
    def count(self) -> int:
        return len(self.table) or self.top - self.bottom + 1

    def places(self, grid: Grid) -> Callable[[Val], Val]:
        """A function from values to their places on `grid`, measured in levels."""
        inverse = reciprocal(grid.scale)
        start = grid.offset * inverse
        return lambda x: fma(x, inverse, start) if self.has_offset else x * inverse

    def nearest(self, place: Val) -> Val:
        if self.table:
            return self._look_up(place, lambda level: level).to(f32)
        return self._round(place).view(f32) - (_ROUNDER + self.zero)

    def nearest_code(self, place: Val) -> Val:
        return self._look_up(place, self.table.index).to(i32) if self.table else self._round(place) - _ROUNDER_BITS

    def _round(self, place: Val) -> Val:
        # Clamping as integers leaves the float units free.
        low, high = (_ROUNDER_BITS + self.zero + level for level in (self.bottom, self.top))
        return clamp((place + (_ROUNDER + self.zero)).view(i32), low, high)

    def _look_up(self, place: Val, result: Callable[[int], int]) -> Val:
        """Climb the table, in 16-bit fixed point so that an instruction covers twice the lanes."""
        fixed = (clamp(place, self.bottom, self.top) * 256.0).to(i32).to(i16)
        total = const(fixed.type, result(self.bottom))
        for below, above in pairwise(sorted(set(self.table))):
            total += (fixed > (below + above) * 128).to(i16) * (result(above) - result(below))
        return total


@dataclass(frozen=True)
class Group:
    """Values that share a grid, and the weight of each one's squared error."""

    levels: Levels
    size: int
    values: Vectors
    weights: Vectors

    def fold(self, initial: list[float], step: Callable[..., tuple[Val, ...]]) -> list[Val]:
        """Run `step(index, value, *totals) -> totals` over the group."""
        totals = [Var(const(f32[self.values.width], value)) for value in initial]
        with loop(0, self.size) as i:
            for total, value in zip(totals, step(i, self.values[i], *(total.v for total in totals)), strict=True):
                total.v = value
        return [total.v for total in totals]

    def error(self, grid: Grid) -> Val:
        place = self.levels.places(grid)

        def step(i: Val, x: Val, total: Val) -> tuple[Val]:
            miss = fma(self.levels.nearest(place(x)), -grid.scale, x + grid.offset if self.levels.has_offset else x)
            return (fma(self.weights[i] * miss, miss, total),)

        return self.fold([0], step)[0]


class Search:
    """Finds a group's grid. It first sets the group's weights to `weigh(index, value, largest magnitude)`."""

    def __init__(self, group: Group, weigh: Callable[[Val, Val, Val], Val]) -> None:
        self._group, self._levels = group, group.levels
        low, self._high = group.fold([inf, -inf], lambda i, x, low, high: (minimum(low, x), maximum(high, x)))
        self._low = minimum(low, 0.0) if self._levels.offset_is_positive else low
        self._extreme = select(self._high > -low, self._high, low)

        def step(i: Val, x: Val, sum_w: Val, sum_wx: Val, sum_wxx: Val) -> tuple[Val, ...]:
            group.weights[i] = w = weigh(i, x, abs(self._extreme))
            return sum_w + w, sum_wx + w * x, fma(w * x, x, sum_wxx)

        self.total_weight, self._sum, self.sum_of_squares = group.fold([0, 0, 0], step)

    def best(self, n_trials: int) -> Grid:
        """With no trials, the plain grid that just spans the values."""
        levels = self._levels
        # How many steps the extreme values may lie past the last level, or short of it. The finer the levels,
        # the less a slightly coarser grid costs, and the likelier that the values happen to fall near its points.
        past = min(1.1, n_trials / 16)
        short = max(past, min(n_trials / 4, levels.count / (24 if levels.has_offset else 12)))

        def overshoot(n: Val, irrational: float) -> Val:
            """0 at first. Multiples of an irrational number cover a range evenly, however few are taken."""
            turns = n * irrational + (short / (past + short) - 0.5)
            return (turns - rint(turns)) * (past + short) + (past - short) / 2

        zero = const(self._low.type, 0)
        best = Best(self._spanning(zero, zero))
        if n_trials == 1:
            best.offer(*self._refit(best.grid))
        elif n_trials:
            with loop(0, n_trials) as trial:
                n = const(zero.type, trial.to(f32))
                if levels.has_offset:
                    grid = self._spanning(overshoot(n, 0.7548777), overshoot(n, 0.5698403))
                else:
                    steps = overshoot(n, 0.618034)
                    grid = self._spanning(steps, steps, flip=trial % 2 == 1)
                best.offer(*self._refit(grid))
            with loop(0, n_trials // 8):
                best.offer(*self._refit(best.grid))
        return best.grid

    def _spanning(self, below: Val, above: Val, flip: Val | None = None) -> Grid:
        """The grid whose ends the values overshoot by so many steps. `flip` picks an uneven table's other end."""
        levels = self._levels
        if levels.has_offset:
            scale = (self._high - self._low) / (below + above + levels.top)
            return Grid(scale, -self._low - scale * below)
        step = 1.5 * (levels.top - levels.bottom) / levels.count if levels.table else 1  # tables thin out at the ends
        low_end, high_end = levels.bottom - below * step, levels.top + above * step
        end = low_end if levels.bottom else high_end
        if levels.table and flip is not None:
            end = select(flip, high_end, low_end)
        return Grid(self._extreme / end, const(end.type, 0))

    def _refit(self, grid: Grid) -> tuple[Val, Grid]:
        """The best grid for the levels that `grid` gives, and its error.

        A value's place t is its level q plus a miss r; a name such as `rq` is the weighted sum of that product.
        Regressing the misses on the levels, rather than the values, keeps float32 accurate enough for 8 bits.
        """
        levels, place = self._levels, self._levels.places(grid)

        def step(i: Val, x: Val, rr: Val, rt: Val, r: Val) -> tuple[Val, ...]:
            t = place(x)
            miss = t - levels.nearest(t)
            weighted = self._group.weights[i] * miss
            return fma(weighted, miss, rr), fma(weighted, t, rt), r + weighted

        rr, rt, r = self._group.fold([0, 0, 0], step)
        inverse, w = reciprocal(grid.scale), self.total_weight
        t, tt = self._sum * inverse, self.sum_of_squares * inverse * inverse
        if levels.has_offset:
            start = grid.offset * inverse
            t, tt = t + start * w, tt + start * (t + t + start * w)
        rq, q = rt - rr, t - r
        qq = tt - rt - rq

        limit = 2 / levels.count  # when one weight dwarfs the rest, the solution is mostly rounding error
        if levels.has_offset:
            stretch = clamp((w * rq - q * r) / (w * qq - q * q), -limit, limit)
            shift = (r - stretch * q) / w
            if levels.offset_is_positive:
                shift = minimum(shift, start)
                stretch = clamp((rq - shift * q) / qq, -limit, limit)
            rr += shift * (shift * w + 2.0 * (stretch * q - r))
            offset = grid.offset - grid.scale * shift
        else:
            stretch, offset = clamp(rq / qq, -limit, limit), grid.offset
        error = (rr + stretch * (stretch * qq - 2.0 * rq)) * grid.scale * grid.scale
        return error, Grid(fma(grid.scale, stretch, grid.scale), offset)
