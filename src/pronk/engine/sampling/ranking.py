"""Where a running sum over tokens, heaviest first, crosses a target: found without sorting them.

Weights lie in [0, 1], so their bits order as integers do. One histogram of those bits finds the bucket that holds the
crossing, and a quickselect finishes among its few members. Of equal weights, the lower id comes first.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from pronk.jit import Ptr, Val, Var, const, f32, f64, i1, i32, i64, intrinsic, loop, scratch, select, when, while_

LANES = 32  # one word of a token mask; LLVM splits such a vector to fit the processor
BLOCK = 8 * LANES
_ONE = 0x3F800000  # the bits of 1.0
_LAST_ID = 0x7FFFFFFF


@contextmanager
def each_set(mask: Val) -> Iterator[Val]:
    """Loop over the numbers of the true lanes."""
    bits = Var(mask.view(i32)[0])
    with while_(lambda: bits.v != 0):
        yield intrinsic("llvm.cttz.i32", i32, bits.v, const(i1, 1)).to(i64)
        bits.v &= bits.v - 1


@dataclass(frozen=True)
class Weights:
    """Few tokens are heavy, so a search passes over every block whose greatest weight is too light."""

    values: Ptr
    size: int  # a whole number of blocks
    peaks: Ptr | None = None  # of each block

    @contextmanager
    def each_between(self, lightest: Val, heaviest: Val | float = 1.0) -> Iterator[Val]:
        """Loop over the tokens with such weights."""
        with (
            loop(0, self.size, BLOCK) as start,
            when(self.peaks[start // BLOCK] >= lightest) if self.peaks else nullcontext(),
            loop(start, start + BLOCK, LANES) as at,
        ):
            values = self.values.load(at, LANES)
            with each_set((values >= lightest) & (values <= heaviest)) as lane:
                yield at + lane


class Ranking:
    """The weights that reach `floor`. They add up as they are or, if `counting`, as one each."""

    def __init__(self, weights: Weights, floor: Val, members: Ptr, counting: bool = False) -> None:
        self._weights, self._keys, self._members, self._counting = weights, weights.values.view(i32), members, counting
        self._floor = floor.view(i32)
        self._n_buckets = min(1024, max(64, weights.size // 32))
        self._buckets = scratch(f64, self._n_buckets)
        shift = Var(const(i32, 0))
        with while_(lambda: (_ONE - self._floor) >> shift.v >= self._n_buckets):
            shift.v += 1
        self._shift = shift.v
        with loop(0, self._n_buckets) as bucket:
            self._buckets[bucket] = 0.0
        with weights.each_between(floor) as token:
            key = self._keys[token]
            self._buckets[(_ONE - key) >> self._shift] += self._amount(key)

    def crossing(self, target: Val) -> tuple[Val, Val]:
        """The first token that takes the sum above `target`, or else the last; and the sum up to and with it."""
        bucket, before, total = Var(const(i64, 0)), Var(const(f64, 0)), Var(const(f64, 0))
        n = Var(const(i64, 0))
        with while_(lambda: (n.v < self._n_buckets) & (total.v <= target)):
            with when(self._buckets[n.v] > 0):
                bucket.v, before.v = n.v, total.v
            total.v += self._buckets[n.v]
            n.v += 1
        return self._quickselect(self._gather(bucket.v.to(i32)), before, target)

    def _amount(self, key: Val) -> Val:
        return const(f64, 1) if self._counting else key.view(f32).to(f64)

    def _gather(self, bucket: Val) -> Val:
        """List a bucket's members as distinct words that order as the tokens do, and return their number."""
        count = Var(const(i64, 0))
        highest = _ONE - (bucket << self._shift)
        lowest = highest - (const(i32, 1) << self._shift) + 1
        lowest = select(lowest > self._floor, lowest, self._floor)
        with self._weights.each_between(lowest.view(f32), highest.view(f32)) as token:
            self._members[count.v] = self._keys[token].to(i64) << 32 | _LAST_ID - token
            count.v += 1
        return count.v

    def _quickselect(self, n_members: Val, before: Var, target: Val) -> tuple[Val, Val]:
        members, count = self._members, Var(n_members)
        found, found_sum, dice = Var(const(i64, _LAST_ID)), Var(before.v), Var(const(i64, 1))
        with while_(lambda: count.v > 0):
            dice.v = dice.v * 6364136223846793005 + 1
            pivot, above = members[(dice.v >> 33) % count.v], Var(before.v)
            with loop(0, count.v) as n:
                above.v += select(members[n] > pivot, self._amount((members[n] >> 32).to(i32)), 0.0)
            through = above.v + self._amount((pivot >> 32).to(i32))
            found.v, found_sum.v = pivot, through
            go_up, go_down = above.v > target, through <= target
            before.v = select(go_down, through, before.v)
            kept = Var(const(i64, 0))
            with loop(0, count.v) as n:
                members[kept.v] = member = members[n]
                kept.v += (go_up & (member > pivot) | go_down & (member < pivot)).to(i64)
            count.v = kept.v
        return _LAST_ID - (found.v & _LAST_ID), found_sum.v
